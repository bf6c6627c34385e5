"""XOR-sampling: against PAWS, against an untuned solver, and how far it reaches."""

import os
import resource
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import qrgame
from qrgame.models.solvers import ANY_GAP, DIALECTS
from qrgame.oracle.queries import Oracle
from qrgame.paper.algorithms import PaperSgd
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import OutOfTime
from qrgame.samplers.xor.parities import Parities
from tests.benchmarks.timing import dense_model, report, starting_model, timed

ONE_POOL = qrgame.XorSampler(delta=1.31, gamma=0.2, pool_per_draw=True)  # mu = 32


def one_pool(sampler, model, seed):
    return timed(lambda: sampler.draw(model, 1, np.random.default_rng(seed)))


def paws(arguments):
    """Seconds for rates to 0.02. PAWS's are projected from its time for a few draws."""
    seed, drawn = arguments.seed, 12
    model = starting_model("benchmark", 30, seed)
    truth = qrgame.evaluate(model, sampler="exact").visit_rates
    estimate = partial(qrgame.evaluate, model, sampler="xor", seed=seed, effort=2048)
    estimate()
    ours, result = timed(estimate)
    assert np.abs(result.visit_rates - truth).max() < 0.02
    needed = np.ceil((truth * (1 - truth)).max() / 0.02**2)  # for one standard error, with no bias
    sampler = qrgame.PawsSampler(trials=1)
    first, _ = one_pool(sampler, model, seed)
    more, _ = timed(lambda: sampler.draw(model, 1 + drawn, np.random.default_rng(seed)))
    each = (more - first) / drawn
    report("benchmark 30", ours, first + each * (needed - 1), f"{needed:.0f} draws at {each:.2g} s")


def tuning(arguments):
    """Seconds for one pool with every cell sent to HiGHS. Both sides stop at the first point."""
    sampler = replace(ONE_POOL, every_cell=True)
    defaults = {"highs": DIALECTS["highs"]._replace(options={"mip_abs_gap": ANY_GAP})}
    for family in ("county", "trips"):
        model = starting_model(family, None, arguments.seed)
        one_pool(ONE_POOL, model, 0)
        ours, tuned = one_pool(sampler, model, arguments.seed)
        unreduced = mock.patch.object(Parities, "reduced", lambda self, k, _: (self.rows[:k], None))
        with mock.patch.dict(DIALECTS, defaults), unreduced:
            theirs, plain = one_pool(sampler, model, arguments.seed)
        assert (tuned.sets == plain.sets).all()
        report(
            f"{family} {model.size}",
            ours,
            theirs,
            f"{tuned.milp_solves} and {plain.milp_solves} queries",
        )


ROUTES = """
import runpy, qrgame
example = runpy.run_path({path!r})
example["connected_route"].__globals__["HOURS"] = {hours}
print(qrgame.solve(example["route_game"]({sites})[0]).status)
"""


def custom(arguments):
    """Whole runs of the route example: as it stands, and with 2,438 trips among 16 sites.

    QRGAME_RELEASED names the Python of another installed version, which gets five minutes for each.
    """
    path = str(Path(__file__).parents[2] / "docs/examples/routes.py")

    def run(python, sites, hours):
        command = [python, *["-I"] * (python != sys.executable), "-c"]
        script = ROUTES.format(path=path, hours=hours, sites=sites)
        try:
            return subprocess.check_output([*command, script], text=True, timeout=300).strip()
        except subprocess.TimeoutExpired:
            return "stopped"

    run(sys.executable, 8, 3.0)
    for sites, hours in ((30, 3.0), (16, 8.0)):
        ours, status = timed(partial(run, sys.executable, sites, hours))
        theirs, other = np.nan, "no peer"
        if peer := os.environ.get("QRGAME_RELEASED"):
            theirs, other = timed(partial(run, peer, sites, hours))
        report(f"routes, {sites} sites", ours, theirs, f"{status}; {other}")


def paper_steps(arguments):
    """Algorithm 1 at 64 sites, with a pool for each draw, against the 8,500 s of the paper."""
    game = qrgame.generate("benchmark", 64, arguments.seed)
    optimiser = PaperSgd(check_theorem=False)
    ours, result = timed(lambda: qrgame.solve(game, "zero-sum", sampler="xor", optimiser=optimiser))
    report("benchmark 64, 100 steps", ours, 8500, f"{result.milp_solves} queries")


def with_visits(model, visits):
    for _ in range(8):
        shift = np.log(visits / qrgame.evaluate(model, sampler="gibbs").visit_rates.sum())
        model = model.with_parameters(np.r_[model.linear + 0.8 * shift, model.couplings])
    return model


def reach(arguments):
    """Seconds for one pool at mu = 32, giving up at a minute and a half."""
    seed = arguments.seed
    models = {
        f"sparse 116, {visits} visits": (starting_model("county", 116, seed), visits)
        for visits in (4, 4.5, 5)
    }
    for spread in (0.1, 0.2, 0.25):
        models[f"dense 50, 3.5 visits, couplings {spread}"] = dense_model(50, spread, seed, -3), 3.5
    for label, (model, visits) in models.items():
        try:
            with time_limit(90):
                print(f"{label:40} {one_pool(ONE_POOL, with_visits(model, visits), seed)[0]:.1f}")
        except OutOfTime:
            print(f"{label:40} no pool")


def drift(arguments):
    """The same twenty queries early and late among 2,000, and the peak memory by then."""
    oracle = Oracle(qrgame.Solver(), starting_model("county", 14, arguments.seed))

    def twenty():
        cell = oracle.open(oracle.lowest)
        for _ in range(20):
            cell.ask()

    for turn in range(100):
        seconds, _ = timed(twenty)
        if turn in (1, 99):
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
            print(f"to query {oracle.solves}: {50 * seconds:.2f} ms each, {megabytes:.0f} MB")
