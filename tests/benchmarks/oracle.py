"""XOR-sampling: against PAWS, at the paper's sizes, and under custom constraints."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyomo.environ as pyo

import qrgame
from tests.benchmarks.timing import report, starting_model, timed

PAPER_SECONDS = {2: 148, 4: 155, 8: 196, 16: 302, 32: 699, 64: 8476}
"""XOR-Game's column of the paper's Table 1."""


def paws(arguments):
    """Seconds for rates to 0.02, with every cell a MILP. PAWS's are projected from a few draws."""
    seed = arguments.seed
    drawn = 6
    model = starting_model("benchmark", 30, seed)
    truth = qrgame.evaluate(model, sampler="exact").visit_rates
    xor = qrgame.XorSampler(every_cell=True)
    estimate = partial(qrgame.evaluate, model, sampler=xor, seed=seed, effort=2048)
    estimate()
    ours, result = timed(estimate)
    assert np.abs(result.visit_rates - truth).max() < 0.02
    assert result.hashed_queries > 0 == result.scanned_cells
    needed = np.ceil((truth * (1 - truth)).max() / 0.02**2)  # for one standard error, with no bias
    sampler = qrgame.PawsSampler(trials=1)
    first, _ = timed(lambda: sampler.draw(model, 1, np.random.default_rng(seed)))
    more, _ = timed(lambda: sampler.draw(model, 1 + drawn, np.random.default_rng(seed)))
    each = (more - first) / drawn
    report("benchmark 30", ours, first + each * (needed - 1), f"{needed:.0f} draws at {each:.2g} s")


def table1(arguments):
    """Algorithm 1 with a pool for each draw, against the paper's seconds; and on `envelope`."""
    optimiser = qrgame.PaperSgd(check_theorem=False)
    for sites, theirs in PAPER_SECONDS.items():
        game = qrgame.generate("benchmark", sites, arguments.seed)
        solve = partial(qrgame.solve, game, "zero-sum", optimiser=optimiser)
        ours, result = timed(partial(solve, sampler="xor"))
        envelope, _ = timed(partial(solve, sampler="envelope"))
        best = qrgame.solve(game, "zero-sum", sampler="fastest").objective
        last = qrgame.evaluate(game, result.last_rewards, "zero-sum").objective
        losses = f"loss {result.objective - best:.3g} (last {last - best:.3g})"
        remark = f"{losses}; {result.hashed_queries} hashed queries; envelope {envelope:.3g} s"
        report(f"benchmark {sites}", ours, theirs, remark)


def algorithm2(arguments):
    """The paper's Avicaching run, with scans and with every cell a MILP, against its day."""
    game = qrgame.generate("avicaching", 116, arguments.seed)
    optimiser = qrgame.PaperSgd(K=50, check_theorem=False)
    for every_cell in (False, True):
        sampler = qrgame.XorSampler(every_cell=every_cell)
        ours, result = timed(partial(qrgame.solve, game, sampler=sampler, optimiser=optimiser))
        remark = f"{result.hashed_queries} hashed queries, {result.scanned_cells} scanned cells"
        report("avicaching 116", ours, 24 * 3600, f"objective {result.objective:.4f}; {remark}")


def two_of_four_districts(block):
    block.open = pyo.Var(range(4), domain=pyo.Binary)
    block.needs = pyo.Constraint(range(20), rule=lambda _, k: block.x[k] <= block.open[k // 5])
    block.most = pyo.Constraint(expr=sum(block.open.values()) <= 2)


def block(arguments):
    """A whole solve with a Pyomo block on 20 of 200 sites."""
    game = qrgame.generate("county", 200, arguments.seed)
    game = game.replace(custom_constraints=two_of_four_districts)
    seconds, result = timed(partial(qrgame.solve, game))
    print(f"{seconds:.2f} s, {result.status}, {result.milp_solves} MILP solves")


ROUTES = """
import runpy, qrgame
example = runpy.run_path({path!r})
example["connected_route"].__globals__["HOURS"] = {hours}
print(qrgame.solve(example["route_game"]({sites})[0]).status)
"""


def custom(arguments):
    """Whole runs of the route example: as it stands, and with 2,438 trips among 16 sites."""
    path = str(Path(__file__).parents[2] / "docs/examples/routes.py")

    def run(sites, hours):
        script = ROUTES.format(path=path, hours=hours, sites=sites)
        return subprocess.check_output([sys.executable, "-c", script], text=True).strip()

    run(8, 3.0)
    for sites, hours in ((30, 3.0), (16, 8.0)):
        seconds, status = timed(partial(run, sites, hours))
        print(f"{sites} sites: {seconds:.1f} s, {status}", flush=True)
