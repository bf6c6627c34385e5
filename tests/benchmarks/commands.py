"""Whole commands: wall time and peak memory, with a warm compile cache."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import qrgame
from tests.benchmarks.timing import dense_model, report, timed

QRGAME = Path(sys.executable).with_name("qrgame")


def run(*arguments):
    """Seconds, peak megabytes (never less than this process's own), and the output."""
    started = time.perf_counter()
    with subprocess.Popen([QRGAME, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1000, output


def saved(folder, family, sites, seed):
    qrgame.save_game(qrgame.generate(family, sites, seed), path := Path(folder, f"{family}{sites}"))
    return path


def defaults(arguments):
    """`qrgame solve`, as it is and with `fastest`. "Open" is gap_bound over what was gained."""
    cases = [(name, None, "dm") for name in ("county", "rival-tours", "trips", "benchmark")]
    cases += [("patrol", 24, "zero-sum"), ("interdiction", None, "zero-sum")]
    cases += [("avicaching", 116, "dm"), ("benchmark", 80, "dm"), ("county", 1200, "dm")]
    cases += [("patrol", 1200, "zero-sum"), ("county", 20_000, "dm")]
    with TemporaryDirectory() as folder:
        for family, sites, kind in cases:
            command = "solve", saved(folder, family, sites, arguments.seed), "--game", kind
            for options in ([], ["--sampler", "fastest"]):
                seconds, megabytes, output = min(run(*command, *options, "--json") for _ in "12")
                result = json.loads(output)
                share = result["gap_bound"] / (result["initial_objective"] - result["objective"])
                print(
                    f"{family} {len(result['rates_after'])} {kind}: {seconds:.1f} s,",
                    f"{megabytes:.0f} MB, {result['sampler']}, {result['hashed_sites']} hashed,",
                    f"{result['hashed_queries']} of {result['milp_solves']} queries with parities,",
                    f"open {share:.2%}",
                    flush=True,
                )


def workers(arguments):
    """Two workers ("ours") against one ("peer"), on a dense model of 170 sites."""
    model = dense_model(170, 0.5, arguments.seed)
    with qrgame.LocalWorkers(2) as pair:
        samplers = qrgame.EnvelopeSampler(executor=pair), qrgame.EnvelopeSampler()
        two, one = (timed(partial(qrgame.evaluate, model, sampler=each), 15) for each in samplers)
    assert two[1].log_partition == one[1].log_partition
    report("envelope", two[0], one[0])


def scaling(arguments):
    """Each command on a tiny input and on a large one."""
    with TemporaryDirectory() as folder:
        print(f"--help: {min(run('--help')[0] for _ in range(5)):.2f} s")
        for sites, draws in ((2, 10), (30, 100_000), (1200, 100_000)):
            path = saved(folder, "county", sites, arguments.seed)
            sheet = "--sheet", Path(folder, f"{sites}.csv"), "--period", "1", "--whole-points"
            for command in (
                ("generate", "county", "--sites", sites),
                ("evaluate", path, "--game", "dm"),
                ("sample", path, "-n", draws, "--json"),
                ("solve", path, *sheet, "--report", Path(folder, "report.html")),
                (
                    "pilot",
                    path,
                    "--period",
                    "1",
                    "--period",
                    "2",
                    "-o",
                    Path(folder, f"p{sites}.csv"),
                ),
                ("compare", path, "--samplers", "fastest,gibbs"),
            ):
                seconds, megabytes, _ = run(*command)
                print(
                    f"{command[0]}, {sites} sites: {seconds:.1f} s, {megabytes:.0f} MB", flush=True
                )
