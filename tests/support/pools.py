"""Pools by brute force, to hold the solver and the scan to."""

import math

import numpy as np
import pytest

from qrgame.oracle.queries import Oracle
from qrgame.samplers.xor.parities import Parities
from qrgame.samplers.xor.pool import Hashing, list_pool
from qrgame.samplers.xor.top import TopSets
from tests.support.truth import BruteForce


def as_keys(sets):
    return sorted(x.tobytes() for x in sets)


def parities_met(sets, rows):
    holds = (sets.astype(int) @ rows[:, :-1].T.astype(int)) % 2 == rows[:, -1]
    return np.cumprod(holds, axis=1).sum(axis=1)


def listed(oracle, parities=None):
    """Every set that the solver offers, until it says that none is left."""
    cell = oracle.open(parities=parities)
    found = []
    while len(points := cell.ask()):
        found += list(points)
    return found


def check_pool(model, seed, solver, *, by_scan=False, allowed=None, mu=4):
    """By the seed, the top sets are none, the best few with a floor, or a few others without."""
    truth = BruteForce(model, allowed)
    count = (0, 3, 3)[seed % 3]
    if seed % 3 == 1 and len(truth.sets) > count:
        top = TopSets.among(model, truth.sets, -math.inf).head(count)
    else:
        top = TopSets.among(model, truth.sets[:count], math.inf)
    tau = truth.log_partition - math.log(mu) - 0.01
    oracle = Oracle(solver, model)
    pool = list_pool(oracle, Hashing(model, top, tau, by_scan), np.random.default_rng(seed))

    rows = Parities(model.size, np.random.default_rng(seed)).rows
    levels = np.maximum(np.floor((tau - truth.utilities) / math.log(2)), 0)
    member = parities_met(truth.sets, rows) >= levels
    member &= [x.tobytes() not in as_keys(top.sets) for x in truth.sets]
    weights = truth.utilities + levels * math.log(2)
    expected = {x.tobytes(): w for x, w in zip(truth.sets[member], weights[member], strict=True)}
    found = {x.tobytes(): w for x, w in zip(pool.sets, pool.log_weights, strict=True)}
    assert found == pytest.approx(expected)
    assert len(found) == len(pool.sets)
    assert (oracle.tally.scanned_cells, oracle.solves > 0) == (1, False) or not by_scan
    assert oracle.solves > 0 or by_scan
