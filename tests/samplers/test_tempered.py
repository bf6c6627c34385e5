"""Sequential Monte Carlo against brute force, closed forms and published answers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from qrgame.formats.uai import read_uai
from qrgame.game.choice import ChoiceModel
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import InputError, NoAllowedSet, OutOfReach, OutOfTime
from qrgame.samplers.mcmc.gibbs import moves_cross
from qrgame.samplers.mcmc.tempered import TemperedSampler
from tests.samplers.test_chains import rows, visits_between
from tests.support.truth import BruteForce, random_model, reference

TEMPERED = TemperedSampler()


def clique(size, odds, coupling):
    """Equal sites that all interact, with log Z and the rate from a sum over set sizes."""
    pairs, visits = np.argwhere(np.tri(size, k=-1)), np.arange(size + 1)
    model = ChoiceModel.from_terms(np.full(size, odds), pairs, np.full(len(pairs), coupling))
    logs = np.log(special.comb(size, visits)) + visits * (odds + coupling * (visits - 1) / 2)
    return model, special.logsumexp(logs), special.softmax(logs) @ visits / size


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.integers(1, 10), st.sampled_from([0.5, 4]), st.booleans())
def test_small_models_lie_within_their_errors(seed, size, strength, constrained):
    model = replace(random_model(seed, size, 1, strength, constrained=constrained), offset=7.0)
    if not moves_cross(model.constraints):
        return
    truth, estimate = BruteForce(model), TEMPERED.estimate(model, 4096, np.random.default_rng(seed))
    assert (estimate.guarantee, estimate.delta, estimate.doubts) == ("heuristic", None, ())
    assert abs(estimate.log_partition - truth.log_partition) < 6 * estimate.log_partition_error < 1
    np.testing.assert_array_less(abs(estimate.moments - truth.moments), 6 * estimate.moment_errors)
    assert truth.counts(estimate.sets).sum() == len(estimate.weights) >= 4096
    weighted = model.moments(estimate.sets, estimate.weights)
    np.testing.assert_allclose(weighted, truth.moments, atol=0.08)


def test_two_distant_modes_get_their_true_shares():
    model, log_partition, rate = clique(40, -19.52, 1.0)
    rng = np.random.default_rng(0)
    estimate, draws = TEMPERED.estimate(model, 16384, rng), TEMPERED.draw(model, 5001, rng)
    assert 0.25 < rate < 0.35 and not estimate.doubts and len(draws.sets) == 5001
    assert abs(estimate.log_partition - log_partition) < 5 * estimate.log_partition_error < 0.5
    assert abs(estimate.visit_rates[0] - rate) < 5 * estimate.moment_errors[0] < 0.15
    assert draws.sets[:2000].mean() == pytest.approx(rate, abs=0.1)


def test_a_quota_that_random_sets_never_meet_is_reached():
    model = ChoiceModel.from_terms(np.full(100, 2.0), constraints=visits_between(100, 5, 5))
    estimate = TEMPERED.estimate(model, 1, np.random.default_rng(0))
    miss = estimate.log_partition - 10 - np.log(special.comb(100, 5))
    assert abs(miss) < 5 * estimate.log_partition_error < 1
    assert (estimate.sets.sum(axis=1) == 5).all()


def test_a_mode_that_cooling_passes_by_is_reported():
    # Visiting the whole clique is best, but it shuts out 180 sites that warm particles enjoy.
    model = clique(60, -27.2, 1.0)[0]
    wide = ChoiceModel.from_terms(
        np.r_[model.linear, np.zeros(180)],
        np.r_[model.graph.pairs, np.c_[np.arange(180) // 3, 60 + np.arange(180)]],
        np.r_[model.couplings, np.full(180, -5.0)],
    )
    estimate = TEMPERED.estimate(wide, 2048, np.random.default_rng(0))
    assert estimate.log_partition < wide.utility(np.arange(240)[None] < 60)[0]
    assert any("missed" in doubt for doubt in estimate.doubts)


def test_a_cold_glass_is_reported():
    model = random_model(0, 150, 0.04, 30)
    model.linear[:] = -model.coupling_matrix().sum(axis=1) / 2  # a set ties with its complement
    draws = TemperedSampler(1).draw(model, 5, np.random.default_rng(0))
    assert any("disagree" in doubt for doubt in draws.doubts)


def test_a_published_log_partition_lies_within_two_errors():
    model = read_uai(reference("real/uai/DBN_12.uai"))
    truth = float(reference("real/uai/DBN_12.uai.PR").read_text().split()[-1]) * np.log(10)
    estimates = [TEMPERED.estimate(model, 2048, np.random.default_rng(seed)) for seed in range(20)]
    assert sum(abs(e.log_partition - truth) < 2 * e.log_partition_error for e in estimates) >= 18


def test_refusals_name_their_cause():
    rng, model = np.random.default_rng(0), random_model(0, 4)
    with pytest.raises(OutOfReach, match="swaps"):
        TEMPERED.cost(replace(model, constraints=rows(([1, 2, 3, 4], 5, 5))), rng)
    with pytest.raises(NoAllowedSet):
        TEMPERED.draw(replace(model, constraints=visits_between(4, 2.2, 2.8)), 1, rng)
    with pytest.raises(InputError, match="sweeps"):
        TemperedSampler(0)
    with time_limit(0), pytest.raises(OutOfTime):
        TEMPERED.estimate(model, 1, rng)
