"""A short pass through every dependency, which CI runs on the lowest versions that we declare.

It needs nothing but an installed qrgame: python tests/smoke.py
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import qrgame

QRGAME = Path(sys.executable).with_name("qrgame")


def library():
    county = qrgame.example_game("county")
    solution = qrgame.solve(county)
    assert solution.status == "converged" and solution.hashed_queries > 0
    pairs = qrgame.pair_rates(county).to_dict()
    assert np.allclose(np.diag(pairs["pair_rates"]), qrgame.evaluate(county).visit_rates)
    roads = qrgame.generate("interdiction")
    assert qrgame.solve(roads, "zero-sum").status == "converged"
    for sampler in ("envelope", "perfect"):
        assert len(qrgame.sample(county, 5, sampler=sampler).sets) == 5
    assert len(qrgame.sample(roads, 5, sampler="perfect").sets) == 5


def commands(folder):
    def run(line):
        subprocess.run([QRGAME, *line.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    run("example .")
    run("learn visits.csv -o game.json")
    run(
        "solve game.json --points-to-double 5 --spread-evenly --max-points 10 --budget 40 "
        "--whole-points --period 2026-05-11 --sheet sheet.csv --report report.html"
    )
    assert Path(folder, "sheet.csv").stat().st_size and Path(folder, "report.html").stat().st_size


if __name__ == "__main__":
    library()
    with TemporaryDirectory() as scratch:
        commands(scratch)
