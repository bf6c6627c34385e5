"""Which sets a row allows, whatever its scale, against sums of exact fractions."""

from fractions import Fraction

import numpy as np
import pytest

import qrgame
from qrgame import ChoiceModel, Constraints, InputError, NoAllowedSet, OutOfReach
from qrgame.oracle.queries import Oracle, Solver
from tests.support.truth import every_set

SIZE = 7
SETS = every_set(SIZE)
BLUR = Fraction(1, 10**10)
"""A set that misses a row by less than this share of its terms may fall on either side."""


def wide_row(rng):
    """Weights that span up to 1e12, and bounds on which some set lies, or that it just misses."""
    digits = [
        [Fraction(int(k)) for k in rng.integers(1, 10, SIZE)],
        [Fraction(int(k), 10) for k in rng.integers(10, 100, SIZE)],
        [Fraction(int(k), 3) for k in rng.integers(3, 30, SIZE)],
        [Fraction(k) for k in rng.uniform(1, 10, SIZE)],
    ][rng.integers(4)]
    powers = rng.choice([0, 0, *rng.integers(13, size=2)], SIZE) - rng.choice([0, 3, 12])
    signs = rng.choice([1, -1, 0], SIZE, p=[0.5, 0.4, 0.1])
    weights = np.array(digits) * signs * [Fraction(10) ** int(power) for power in powers]
    chosen = (rng.random(SIZE) < 0.5) & (powers <= rng.choice(powers))
    miss = Fraction(int(rng.choice([0, 0, 1, -1])), 10**8) * abs(weights[chosen]).sum()
    end = weights[chosen].sum() + miss
    return weights, *[(end, np.inf), (-np.inf, end), (end, end)][rng.integers(3)]


def wide_rows(seed, count):
    """The constraints, the sets that meet them exactly, and those that nearly do."""
    rng = np.random.default_rng(seed)
    weights, lower, upper = map(np.array, zip(*(wide_row(rng) for _ in range(count)), strict=True))
    visits = SETS.astype(int).astype(object)
    used, blur = visits @ weights.T, visits @ abs(weights).T * BLUR
    exactly = ((used >= lower) & (used <= upper)).all(axis=1)
    nearly = ((used + blur >= lower) & (used - blur <= upper)).all(axis=1)
    return Constraints(*(part.astype(float) for part in (weights, lower, upper))), exactly, nearly


def among(sets):
    return np.isin(np.arange(len(SETS)), sets @ 2 ** np.arange(SIZE)[::-1])


def test_a_row_allows_the_sets_that_meet_it_and_no_others():
    for seed in range(250):
        constraints, exactly, nearly = wide_rows(seed, 1)
        allowed = constraints.allow(SETS)
        assert (exactly <= allowed).all() and (allowed <= nearly).all(), seed


@pytest.mark.parametrize(
    ("weights", "upper", "allowed"),
    [
        ([0.1, 0.2], 0.3, [1, 1, 1, 1]),
        ([1, 1e12], 1e12, [1, 1, 1, 0]),
        ([0.1, 1e12], 1e12, [1, 1, 1, 0]),
        ([1, -1e9], 0, [1, 1, 0, 1]),
        ([1e-12, -1], 0, [1, 1, 0, 1]),
        ([np.pi, -np.e * 1e20], 0, [1, 1, 0, 1]),
        ([-np.pi, -np.e * 1e12], -1e-9, [0, 1, 1, 1]),
        ([np.cos(np.pi / 2), 1], 0, [1, 0, 1, 0]),
    ],
)
def test_rounding_is_that_of_the_terms_in_play(weights, upper, allowed):
    constraints = Constraints(np.array([weights], float), np.array([-np.inf]), np.array([upper]))
    assert constraints.allow(every_set(2)).tolist() == allowed


def test_a_weight_that_is_not_a_number_is_refused_by_its_row():
    constraints = Constraints(np.array([[1, 1], [1, np.nan]]), np.zeros(2), np.ones(2))
    with pytest.raises(InputError, match=r"constraints\[1\]"):
        constraints.allow(every_set(2))


@pytest.mark.parametrize("name", ["exact", "envelope", "perfect", "tempered", "gibbs", "bp", "xor"])
def test_no_sampler_draws_a_forbidden_set_or_loses_an_allowed_one(name):
    answered = 0
    for seed in range(40 if name == "exact" else 8):
        constraints, exactly, nearly = wide_rows(seed, 1 + seed % 2)
        model = ChoiceModel.from_terms(np.zeros(SIZE), [(0, 1)], [0.1], constraints)
        try:
            drawn = qrgame.resolve(name).draw(model, 3000, np.random.default_rng(seed))
        except NoAllowedSet:
            assert not exactly.any(), seed
        except OutOfReach:
            assert name != "exact"
        else:
            answered += 1
            assert (among(drawn.sets) <= nearly).all(), seed
            assert drawn.doubts or (exactly <= among(drawn.sets)).all(), seed
    assert answered


def test_the_solver_finds_each_set_that_wide_rows_allow():
    for seed in range(6):
        constraints, exactly, nearly = wide_rows(seed, 2)
        oracle = Oracle(Solver(), ChoiceModel.from_terms(np.zeros(SIZE), constraints=constraints))
        cell, found = oracle.open(oracle.lowest), np.zeros(len(SETS), bool)
        while len(sets := cell.ask()):
            found |= among(sets)
        assert (exactly <= found).all() and (found <= nearly).all(), seed
