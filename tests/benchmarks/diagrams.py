"""Routes against Graphillion, wide models against cotengra, and how diagrams grow."""

import math
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np

import qrgame
from qrgame.game.choice import Graph
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.exact.frontier import Frontier
from qrgame.samplers.exact.rows import Rows
from tests.benchmarks.timing import report, timed
from tests.support.networks import as_flow_rows, on_route, street_grid


def afresh(model):
    """log Z and the rates, from new objects that no plan is kept for."""
    graph, constraints = Graph(model.size, model.graph.pairs), replace(model.constraints)
    model = replace(model, graph=graph, constraints=constraints)
    return qrgame.ExactSampler().estimate(model, 1, np.random.default_rng(0))


def graphillion_rates(model, order):
    """It is given our order of the links: with a shuffled one it runs out of memory."""
    from graphillion import DiGraphSet

    route = model.constraints.route
    links = list(zip(route.tails.tolist(), route.heads.tolist(), strict=True))
    DiGraphSet.set_universe([links[k] for k in order], traversal="as-is")
    paths = DiGraphSet.directed_st_paths(route.source, route.sink)
    chances = dict(zip(links, (1 / (1 + np.exp(-model.linear))).tolist(), strict=True))
    counts = [paths.including(link).probability(chances) for link in links]
    return np.array(counts) / paths.probability(chances)


def paths(arguments):
    """Seconds for every link's rate on an 8 by 8 two-way grid, building included."""
    model = on_route(street_grid(8, True, arguments.seed), seed=arguments.seed)
    afresh(model)
    ours, estimate = timed(partial(afresh, model), 1)
    rows = model.constraints
    order = Frontier(model.graph, Rows.of(rows), rows.route, rows.trips).order()
    theirs, rates = timed(partial(graphillion_rates, model, order))
    assert np.allclose(rates, estimate.visit_rates)
    report("8 by 8, two-way", ours, theirs)


def cotengra_log_partition(model, hyper=False):
    """By its default search, or its thorough one. None if that plan has a table of over 1 GB."""
    import cotengra

    inputs = [(site,) for site in range(model.size)] + list(map(tuple, model.graph.pairs.tolist()))
    logs = [np.array([0, each]) for each in model.linear]
    logs += [np.array([[0, 0], [0, each]]) for each in model.couplings]
    # Each site's own term is shared among its pairs, or the tables would underflow.
    degrees = np.bincount(model.graph.pairs.ravel(), minlength=model.size)
    for table, (i, j) in zip(logs[model.size :], model.graph.pairs, strict=True):
        table += logs[i][:, None] / degrees[i] + logs[j] / degrees[j]
    inputs, logs = inputs[model.size :], logs[model.size :]
    arrays = [np.exp(table - table.max()) for table in logs]
    sizes, search = dict.fromkeys(range(model.size), 2), cotengra.AutoOptimizer(cache=False)
    if hyper:
        search = cotengra.HyperOptimizer(parallel=False, max_time=10)
    tree = cotengra.array_contract_tree(inputs, (), sizes, optimize=search)
    if tree.contraction_width() > 27:
        return None
    mantissa, exponent = tree.contract(arrays, strip_exponent=True)
    shift = model.offset + sum(table.max() for table in logs)
    return math.log(mantissa) + exponent * math.log(10) + shift


def wide(arguments):
    """Seconds, planning included: ours for log Z and all rates, cotengra's for log Z alone.

    Ours is always warm. The very first call of cotengra also pays for its imports.
    """
    for name in "DBN_12", "Grids_15", "Grids_18":
        model = qrgame.read_uai(arguments.data / "uai" / f"{name}.uai")
        ours, estimate = timed(partial(afresh, model), 3)
        for label, hyper, seconds in (
            ("first call", False, 0),
            ("warm", False, 3),
            ("hyper", True, 0),
        ):
            theirs, log_partition = timed(partial(cotengra_log_partition, model, hyper), seconds)
            assert log_partition is None or math.isclose(log_partition, estimate.log_partition)
            remark = "" if log_partition else "its plan alone, which does not fit"
            report(f"{name}, {label}", ours, theirs, remark)


def growth(arguments):
    """Seconds to build, seconds a call after that, and the most memory."""
    rng, exact = np.random.default_rng(arguments.seed), qrgame.ExactSampler()

    def quota(count, size):
        rows = qrgame.Constraints(np.ones((1, size)), *np.full((2, 1), float(count)))
        return qrgame.ChoiceModel.from_terms(rng.normal(size=size), constraints=rows)

    def call(model):
        return exact.estimate(model.with_parameters(rng.normal(size=model.size)), 1, rng)

    def build(model):
        try:
            return afresh(model)
        except OutOfReach:
            return None

    models = {f"{k} of {20 * k}": quota(k, 20 * k) for k in (5, 50, 500)}
    for side in 16, 50:
        models[f"{side} by {side}, one-way"] = model = on_route(street_grid(side, False))
        models[f"{side} by {side}, as flow rows"] = as_flow_rows(model)
    models |= {f"{k} by {k}, two-way": on_route(street_grid(k, True)) for k in (8, 10, 11, 50)}
    afresh(models["5 of 100"])
    for label, model in models.items():
        seconds, fits = timed(partial(build, model))
        tracemalloc.start()
        build(model)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        again = f"then {timed(partial(call, model), 2 * seconds)[0]:.2g} s" if fits else "refused"
        print(f"{label:28} {seconds:8.2g} s {megabytes:7.1f} MB  {again}", flush=True)
