"""Sweeps preserve the follower's choice, and annealing finds its modes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import OutOfTime
from qrgame.samplers.mcmc.chains import Chains
from qrgame.samplers.mcmc.gibbs import anneal, moves_cross
from tests.support.frequencies import FALSE_ALARM, assert_moments, frequency_p_value
from tests.support.truth import BruteForce, every_set, random_model


def sweep(model, starts, sweeps, rng, keep=1):
    observed = Chains(model).run(starts, sweeps, rng, keep=keep, replicates=1)
    return observed._replace(moments=observed.moments[0])


def visits_between(size, least, most):
    return Constraints(np.ones((1, size)), np.array([float(least)]), np.array([float(most)]))


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.integers(1, 7), st.booleans())
def test_sweeps_preserve_the_distribution(seed, size, constrained):
    model = random_model(seed, size, constrained=constrained)
    model = model.on_graph(Graph.joining(size, np.argwhere(np.tri(size, k=-1))))
    truth, rng = BruteForce(model), np.random.default_rng(seed)
    swept = sweep(model, rng.choice(truth.sets, 10_000, p=truth.probabilities), 3, rng)
    assert frequency_p_value(truth, swept.sets) > FALSE_ALARM
    assert_moments(truth, swept.moments, 10_000)


def test_swaps_reach_every_set_of_a_fixed_size():
    model = replace(random_model(1, 8), constraints=visits_between(8, 3, 3))
    truth = BruteForce(model)
    swept = sweep(model, truth.sets[:1].repeat(5000, axis=0), 30, np.random.default_rng(0))
    assert frequency_p_value(truth, swept.sets) > FALSE_ALARM


@pytest.mark.parametrize("pairs", [0, 12])
def test_swaps_see_sparse_couplings(pairs):
    rng, ends = np.random.default_rng(0), np.c_[np.arange(pairs), np.arange(pairs) + 2]
    terms = rng.normal(size=14), ends, rng.normal(0, 2, pairs)
    truth = BruteForce(model := ChoiceModel.from_terms(*terms, visits_between(14, 2, 2)))
    swept = sweep(model, truth.sets[:1].repeat(10_000, axis=0), 60, rng)
    assert frequency_p_value(truth, swept.sets) > FALSE_ALARM


@pytest.mark.parametrize("rows", [Constraints.none(20), visits_between(20, 0, 9)])
def test_kept_states_are_evenly_spaced_and_end_with_the_last(rows):
    model, start = replace(random_model(2, 20), constraints=rows), np.zeros((1, 20), bool)
    kept = sweep(model, start, 12, np.random.default_rng(0), keep=3).sets
    ends = [sweep(model, start, sweeps, np.random.default_rng(0)).sets[0] for sweeps in (4, 8, 12)]
    np.testing.assert_array_equal(kept, ends)
    assert not start.any()


def test_conditional_rates_leave_independent_sites_no_noise():
    odds = np.array([-1000, -30, 0, 2, 1000])
    swept = sweep(ChoiceModel.from_terms(odds), np.ones((1, 5), bool), 2, np.random.default_rng(0))
    np.testing.assert_allclose(swept.moments, np.exp(-np.logaddexp(0, -odds)), atol=1e-300)


@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_annealing_finds_the_best_set_of_a_peaked_model(seed, constrained):
    model = random_model(seed, 14, density=1, strength=10, constrained=constrained)
    found = anneal(model, 128, 100, np.random.default_rng(seed))
    assert len(found) > 64 and model.constraints.allow(found).all()
    assert model.utility(found).max() == pytest.approx(BruteForce(model).utilities.max())


def test_annealing_finds_both_of_two_distant_modes():
    pairs = np.argwhere(np.tri(20, k=-1))
    same_side = (pairs < 10).sum(axis=1) != 1
    model = ChoiceModel.from_terms(np.full(20, -3.0), pairs, np.where(same_side, 1.5, -3))
    found = {tuple(np.flatnonzero(x)) for x in anneal(model, 64, 100, np.random.default_rng(0))}
    assert {tuple(range(10)), tuple(range(10, 20))} <= found


def test_annealing_returns_nothing_when_nothing_is_allowed():
    model = replace(random_model(0, 5), constraints=visits_between(5, 2.2, 2.8))
    assert anneal(model, 8, 10, np.random.default_rng(0)).shape == (0, 5)


def test_sweeps_heed_the_time_limit():
    with time_limit(0), pytest.raises(OutOfTime):
        sweep(random_model(0, 5), np.ones((1, 5), bool), 5, np.random.default_rng(0))


def rows(*each):
    weights, lower, upper = (np.array(part, float) for part in zip(*each, strict=True))
    return Constraints(weights, lower, upper)


def test_moves_are_said_to_cross_only_what_they_do_cross():
    rng, sets, verdicts = np.random.default_rng(0), every_set(6), []
    for _ in range(1000):
        each, inside = [], rng.random(6) < 0.5
        for kind in rng.integers(4, size=rng.integers(1, 4)):
            weights = rng.integers(*[(1, 2), (0, 2), (0, 5), (-2, 3)][kind], size=6)
            below, above = rng.choice([0, 1, 2, np.inf], 2)
            each.append((weights, weights @ inside - below, weights @ inside + above))
        constraints = rows(*each)
        verdicts.append(moves_cross(constraints))
        if verdicts[-1]:
            allowed = sets[constraints.allow(sets)]
            added = (allowed[:, None] & ~allowed).sum(axis=2)
            assert connected_components((added <= 1) & (added.T <= 1))[0] == 1, each
    assert 0.3 < np.mean(verdicts) < 0.9


def test_moves_cross_the_usual_constraints():
    ones, hours, fees = np.ones(6), [1, 2, 3, 1.5, 2, 1], [3, 1, 1, 2, 2, 3]
    north, south = [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]
    assert moves_cross(Constraints.none(6))
    assert moves_cross(rows((hours, 3, 6)))
    assert moves_cross(rows((ones, 3, 3), (hours, 0, 6)))
    assert moves_cross(rows((ones, 1, np.inf), (hours, 0, 6), (fees, -np.inf, 5)))
    assert moves_cross(rows((north, 1, 2), (south, 1, 2), (ones, 3, 3)))
    assert not moves_cross(rows((hours, 5, 5)))
    assert not moves_cross(rows(([1, -1, 0, 0, 0, 0], 0, 0)))
