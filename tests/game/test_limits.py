"""Projection and the Frank-Wolfe gap under any rows, against SciPy's LP solver."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp

from qrgame.game import projection
from qrgame.game.limits import Limits


def random_limits(rng, most_rows=8):
    size, count = rng.integers(1, 25), rng.integers(0, most_rows + 1)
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


def test_projection_and_gap():
    for seed in range(150):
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


def keeps(limits, point):
    """By exact fractions, to a ten-millionth of each row's terms."""
    if not ((limits.lower <= point) & (point <= limits.upper)).all():
        return False
    for weights, least, most in zip(*limits.all_rows, strict=True):
        terms = [Fraction(w) * Fraction(r) for w, r in zip(weights, point, strict=True)]
        slack = 1e-7 * sum(map(abs, terms)) + 1e-11 * abs(weights) @ (point != 0)
        if not least - slack <= sum(terms) <= most + slack:
            return False
    return True


def test_a_cap_that_cannot_be_met_gives_way_and_the_limits_do_not():
    for seed in range(120):
        limits = random_limits(rng := np.random.default_rng(seed), most_rows=4)
        size = len(limits.lower)
        point, weights = rng.normal(0, 3, (2, size))
        least = lowest(limits, weights)
        most = least + rng.choice([-100, -1e-3, 0, 1e-3, 1])
        scale = 10 ** rng.uniform(0, rng.choice([1, 7]), size)
        found, multiplier = limits.project_under(point, scale, weights, most)
        assert keeps(limits, found) and 0 <= multiplier < np.inf, seed
        assert weights @ found <= max(most, least) + 1e-4, seed


def test_rows_whose_weights_span_far_are_kept_or_known_to_be_broken():
    for seed in range(120):
        rng = np.random.default_rng(seed)
        size, count = rng.integers(2, 9), rng.integers(1, 4)
        span = rng.integers(13)
        powers = rng.choice([0, 0, span], (count, size)) - rng.choice([0, 12])
        rows = rng.integers(-3, 4, (count, size)) * 10.0**powers
        used = rows @ rng.choice([0, 0, 1, 2.5, 10], size)
        least = np.where(rng.random(count) < 0.5, used, -np.inf)
        limits = Limits(np.zeros(size), np.full(size, 10.0), -np.inf, np.inf, rows, least, used)
        found = limits.project(rng.normal(3, 5, size))
        assert keeps(limits, found) if limits.allow(found) else span > 5, seed


def test_the_limits_are_kept_though_newton_gives_up(monkeypatch):
    monkeypatch.setattr(projection, "_NEWTON_STEPS", 1)
    for seed in range(30):
        limits = random_limits(rng := np.random.default_rng(seed))
        assert keeps(limits, limits.project(rng.normal(0, 3, len(limits.lower)))), seed


def test_hundreds_of_rows():
    rng = np.random.default_rng(0)
    rows, ends = 1.0 * (rng.random((300, 100)) < 0.1), np.tile([[-np.inf], [15]], 300)
    limits = Limits(np.zeros(100), np.full(100, 10.0), -np.inf, 200, rows, *ends)
    point = rng.normal(5, 3, 100)
    nearest = limits.project(point)
    assert limits.allow(nearest) and limits.gap(nearest, nearest - point) < 1e-3
    assert limits.gap(nearest, point) == pytest.approx(point @ nearest - lowest(limits, point))


@pytest.mark.parametrize(
    ("point", "key"),
    [
        ([2.5, 2.5], None),
        ([-3, 8], "rewards.lower"),
        ([np.nan, 2.5], "rewards.lower"),
        ([9, 0], "rewards.upper"),
        ([0, 0], "rewards.total"),
        ([2.4, 2.6], "rewards.constraints[0]"),
    ],
)
def test_a_broken_limit_is_named_whatever_its_scale(point, key):
    tie = np.array([[1e-12, -1e-12]])
    limits = Limits(np.full(2, -2.0), np.full(2, 8.0), 5, 5, tie, np.zeros(1), np.zeros(1))
    assert limits.broken(np.array(point, float)) == key
