"""Runs the tutorial's commands word for word."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("sh"), reason="the tutorial is written for a POSIX shell")
def test_the_tutorial_goes_from_records_to_a_sheet(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.run(
        ["sh", "-ec", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    said, folder = " ".join(run.stdout.split()), tmp_path / "survey"
    assert "the points go to the quietest sites first" in said
    assert "count as zero" in said
    payouts = re.findall(r"Payout (\d+) points a period .*? range: (\d+) to (\d+)", said)
    assert len(payouts) == 3 and 470 < int(payouts[0][2]) <= 500
    assert all(int(low) < int(paid) < int(high) for paid, low, high in payouts)

    low, high = json.loads((folder / "game.json").read_bytes())["fit"]["reward_weight_interval"]
    assert 0 < low < 0.13 < high
    rows = list(csv.DictReader((folder / "sheet-05-18.csv").read_text().splitlines()))
    points = {row["name"]: int(row["reward"]) for row in rows if row["reward"] != "0"}
    assert set(points) == {"Far Heath", "Upland Pasture", "Beaver Dam"}
    assert set(points.values()) <= {2, 5, 10, 15}
    assert sum(float(row["payout"]) for row in rows) <= 500.1
    assert "Reward plan for 2026-05-18" in (folder / "report.html").read_text(encoding="utf-8")


def test_the_planning_example_keeps_its_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "planning.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    points = names["plan"].solution.rewards
    assert set(points) <= {0, 1, 2, 5, 10} and 0 < (points > 0).sum() <= 12
    assert 500 < names["plan"].forecast.payout.expected <= 600
