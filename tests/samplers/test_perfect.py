"""Coupling from the past against brute force and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.mcmc.chains import Chains, new_keys
from qrgame.samplers.mcmc.perfect import PerfectSampler
from tests.samplers.test_chains import visits_between
from tests.support.frequencies import FALSE_ALARM, assert_moments, frequency_p_value
from tests.support.truth import BruteForce, every_set, random_model

PERFECT = PerfectSampler()


def ring(size, odds, coupling):
    """Equal sites in a ring, with log Z from the transfer matrix."""
    pairs = np.c_[np.arange(size), (np.arange(size) + 1) % size]
    transfer = np.exp([[0, odds / 2], [odds / 2, odds + coupling]])
    small, large = np.linalg.eigvalsh(transfer)
    model = ChoiceModel.from_terms(np.full(size, odds), pairs, np.full(size, coupling))
    return model, size * np.log(large) + np.log1p((small / large) ** size)


def with_a_budget(model, share):
    """Add rows that about `share` of the draws meet, or more."""
    truth, costs = BruteForce(model), np.linspace(-1, 2, model.size)
    budget = np.quantile(
        truth.sets @ costs, share, weights=truth.probabilities, method="inverted_cdf"
    )
    weights = np.array([np.ones(model.size), costs])
    rows = Constraints(weights, np.array([1, -np.inf]), np.array([np.inf, max(budget, 0.5)]))
    return replace(model, constraints=rows)


MODELS = {
    "dense": random_model(0, 7, density=1),
    "sparse": ChoiceModel.from_terms(np.linspace(-2, 1, 9), [(0, 4), (4, 7), (0, 7)], [2, -3, 1.5]),
    "rare": replace(random_model(1, 8, mean=-3), constraints=visits_between(8, 1, np.inf)),
    "budget": replace(with_a_budget(random_model(2, 8), 0.2), offset=3.0),
    "fixed size": replace(random_model(3, 6), constraints=visits_between(6, 3, 3)),
    "two modes": ring(5, -4, 4)[0],
    "one site": ChoiceModel.from_terms([0.3]),
    "huge": ChoiceModel.from_terms([1000, -1000, 0, -1000], [(0, 1), (1, 3)], [1000, 1]),
}


@pytest.mark.parametrize("name", MODELS)
def test_draws_have_the_true_frequencies(name):
    draws = PERFECT.draw(MODELS[name], 100_000, np.random.default_rng(0))
    assert (draws.guarantee, draws.delta, len(draws.sets)) == ("bounded", 1.0, 100_000)
    assert frequency_p_value(BruteForce(MODELS[name]), draws.sets) > FALSE_ALARM


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.integers(1, 9), st.floats(0, 1), st.floats(-3, 1))
def test_any_mixed_sign_model_is_drawn_and_estimated(seed, size, density, mean):
    model, rng = random_model(seed, size, density, 0.7, mean), np.random.default_rng(seed)
    truth = BruteForce(model)
    assert frequency_p_value(truth, PERFECT.draw(model, 10_000, rng).sets) > FALSE_ALARM
    assert_moments(truth, PERFECT.estimate(model, 10_000, rng).moments, 10_000)


@pytest.mark.parametrize("name", ["dense", "sparse", "two modes"])
def test_a_run_that_has_met_gives_the_same_set_from_further_back(name):
    chains, keys = Chains(MODELS[name]), new_keys(2000, np.random.default_rng(0))
    distant, (times, _) = chains.from_past(keys, 1000)
    assert (times <= 1000).all()
    for sweeps in (1, 3, 10):
        recent, (times, _) = chains.from_past(keys, sweeps)
        met = times <= sweeps
        np.testing.assert_array_equal(recent[met], distant[met])
    assert met.any()


@pytest.mark.parametrize("name", MODELS)
def test_estimates_are_as_good_as_their_effort(name):
    truth = BruteForce(MODELS[name])
    estimate = PERFECT.estimate(MODELS[name], 40_000, np.random.default_rng(0), normalise=True)
    assert_moments(truth, estimate.moments, 40_000)
    assert truth.counts(estimate.sets).sum() == 40_000
    assert 1 <= 40_000 * estimate.resolution < 6
    assert estimate.weights.sum() == pytest.approx(1)
    error = estimate.log_partition_error
    assert abs(estimate.log_partition - truth.log_partition) < 5.5 * error < 0.1


@pytest.mark.parametrize(
    ("model", "log_partition"),
    [(MODELS[name], BruteForce(MODELS[name]).log_partition) for name in ("dense", "budget")]
    + [ring(60, -2.0, 2.0)],
)
def test_log_partition_error_bars_are_neither_narrow_nor_wide(model, log_partition):
    runs, rng = 60, np.random.default_rng(0)
    estimates = [PERFECT.estimate(model, 16, rng, normalise=True) for _ in range(runs)]
    misses = np.array(
        [(e.log_partition - log_partition) / e.log_partition_error for e in estimates]
    )
    least, most = stats.chi2.interval(1 - FALSE_ALARM, runs)
    assert least < (misses**2).sum() < most
    assert abs(misses.sum()) < 5 * np.sqrt(runs)


@pytest.mark.parametrize(
    ("mean", "strength", "least"), [(0, 1, 0), (-4, 3, 0), (-7, 2, 0), (-4, 1, 1)]
)
def test_rates_lie_within_two_errors_however_rare(mean, strength, least):
    misses = []
    for seed in range(60):
        model = random_model(seed, 10, 0.3, strength, mean)
        model = replace(model, constraints=visits_between(10, 1, 10)) if least else model
        estimate = PERFECT.estimate(model, 2048, np.random.default_rng(seed))
        assert (estimate.moment_errors > 0).all()
        misses.append((estimate.moments - BruteForce(model).moments) / estimate.moment_errors)
    sites, pairs = (
        np.abs(np.concatenate([each[part] for each in misses])) for part in np.s_[:10, 10:]
    )
    assert np.mean(sites < 2) > 0.92 and np.mean(pairs < 2) > 0.92
    assert np.mean(sites < 0.5) < 0.9


@pytest.mark.parametrize("bystanders", [0, 40])
def test_a_rare_sticky_mode_shows_as_often_as_the_resolution_says(bystanders):
    mode, rng = ring(5, -5.2, 4)[0], np.random.default_rng(0)
    linear, chance = np.r_[mode.linear, np.full(bystanders, -2)], BruteForce(mode).probabilities[-1]
    model = ChoiceModel.from_terms(linear, mode.graph.pairs, mode.couplings)
    estimates = [PERFECT.estimate(model, 2048, rng) for _ in range(300)]
    missed = sum(not each.sets[:, :5].all(axis=1).any() for each in estimates)
    allowed = np.mean([np.exp(-chance / each.resolution) for each in estimates])
    assert 0 < missed <= stats.binom.isf(1e-4, 300, allowed)


def test_weak_couplings_leave_pair_rates_little_noise():
    model = random_model(0, 12, density=1, strength=0.01, mean=-2)
    truth, estimate = BruteForce(model), PERFECT.estimate(model, 2048, np.random.default_rng(0))
    np.testing.assert_allclose(estimate.moments, truth.moments, rtol=0.005)


def test_a_large_sparse_model_keeps_a_bounded_sample(monkeypatch):
    monkeypatch.setattr("qrgame.samplers.mcmc.chains._KEPT_BYTES", 1_000_000)
    model, log_partition = ring(1200, -3.0, 1.0)
    estimate = PERFECT.estimate(model, 4000, np.random.default_rng(0), normalise=True)
    assert estimate.sets.nbytes <= 1_000_000 and estimate.resolution < 3 / 4000
    assert abs(estimate.log_partition - log_partition) < 5.5 * estimate.log_partition_error < 0.5


def test_conditional_rates_are_accurate_far_into_the_tails():
    odds = np.linspace(-600, 600, 241)
    estimate = PERFECT.estimate(ChoiceModel.from_terms(odds), 1, np.random.default_rng(0))
    np.testing.assert_allclose(estimate.visit_rates, special.expit(odds), rtol=1e-11)


def test_the_same_seed_gives_the_same_draws():
    first, again = (PERFECT.draw(MODELS["budget"], 99, np.random.default_rng(5)) for _ in range(2))
    np.testing.assert_array_equal(first.sets, again.sets)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (ring(12, -30.0, 30.0)[0], "too strong"),
        (replace(ring(30, -3.0, 0.1)[0], constraints=visits_between(30, 20, 30)), "rejection"),
        (replace(MODELS["dense"], constraints=replace(Constraints.none(7), custom=id)), "custom"),
    ],
)
def test_a_model_out_of_reach_is_refused_with_the_reason(model, reason):
    rng = np.random.default_rng(0)
    with pytest.raises(OutOfReach, match=reason):
        PERFECT.cost(model, rng)
    with pytest.raises(OutOfReach, match=reason):
        PERFECT.draw(model, 1, rng)
    with pytest.raises(OutOfReach, match=reason):
        PERFECT.estimate(model, 100, rng)


def test_contradictory_constraints_are_named():
    model = replace(MODELS["dense"], constraints=visits_between(7, 2.2, 2.8))
    assert not model.constraints.allow(every_set(7)).any()
    with pytest.raises(NoAllowedSet):
        PERFECT.draw(model, 1, np.random.default_rng(0))


@pytest.mark.parametrize(("size", "mean"), [(2, 6.0), (9, -6.0), (0, 3.0), (11, -3.0)])
def test_a_size_that_free_draws_would_never_have(size, mean):
    model = random_model(4, 11, density=1, strength=0.2, mean=mean)
    model = replace(model, constraints=visits_between(11, size, size), offset=1.5)
    truth = BruteForce(model)
    found = PERFECT.estimate(model, 8192, np.random.default_rng(0), normalise=True)
    assert found.model is model
    assert_moments(truth, found.moments, 2048)
    assert abs(found.log_partition - truth.log_partition) < 6 * found.log_partition_error
