"""Projection and the Frank-Wolfe gap under any rows, against SciPy's LP solver."""

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp

from qrgame.game.limits import Limits


def random_limits(rng):
    size, count = rng.integers(1, 25), rng.integers(0, 9)
    lower = rng.normal(0, 1, size)
    upper = lower + rng.choice([0, 1, 10], size, p=[0.1, 0.5, 0.4])
    inside = rng.uniform(lower, upper)
    rows = rng.choice([0, 0, 1, 1, -1, 2.5], (count, size)) * 10.0 ** rng.integers(
        -2, 3, (count, 1)
    )
    below, above = rng.choice([0, 0.5, np.inf], (2, count)) * (abs(rows).max(axis=1) + 1e-3)
    most = inside.sum() + rng.choice([0, 1, np.inf])
    return Limits(lower, upper, -np.inf, most, rows, rows @ inside - below, rows @ inside + above)


def lowest(limits, costs):
    rows = [LinearConstraint(limits.rows, limits.row_lower, limits.row_upper)] * bool(
        len(limits.rows)
    )
    budget = LinearConstraint(np.ones(len(costs)), limits.least, limits.most)
    return milp(costs, constraints=[*rows, budget], bounds=(limits.lower, limits.upper)).fun


@pytest.mark.parametrize("block", range(4))
def test_projection_and_gap(block):
    for seed in range(100 * block, 100 * block + 100):
        limits = random_limits(rng := np.random.default_rng(seed))
        size = len(limits.lower)
        scale = 10 ** rng.uniform(0, rng.choice([1, 7]), size)
        point = rng.normal(0, 3, size) * rng.choice([1, 1e4])
        nearest = limits.project(point, scale)
        assert limits.allow(nearest), seed
        # The nearest point is the one from which no allowed direction leads closer.
        slope = (nearest - point) / scale
        slope /= np.abs(slope).max() or 1
        assert slope @ nearest <= lowest(limits, slope) + 1e-4, seed
        costs = rng.normal(0, 1, size)
        gap = costs @ nearest - lowest(limits, costs)
        assert gap - 1e-7 <= limits.gap(nearest, costs) <= gap + 1e-4, seed
        assert lowest(limits.tightened(), costs) == pytest.approx(lowest(limits, costs), abs=1e-6)


def test_rows_bound_the_rewards_that_they_tie_together():
    rows = np.array([[2.0, 0, 0], [1, -1, 0]])
    limits = Limits(np.zeros(3), np.full(3, np.inf), -np.inf, np.inf, rows, *np.c_[[0, 8], [0, 0]])
    assert limits.tightened().upper.tolist() == [4, 4, np.inf]
