"""The heuristic samplers are right where theory says that they must be."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.game.route import Route
from qrgame.runtime.errors import InputError, NoAllowedSet, OutOfReach
from qrgame.samplers.baselines.propagation import BpSampler, CbpSampler
from qrgame.samplers.mcmc.gibbs import GibbsSampler
from qrgame.samplers.mcmc.perfect import PerfectSampler
from qrgame.samplers.mcmc.tempered import TemperedSampler
from tests.samplers.test_chains import rows, visits_between
from tests.support.frequencies import FALSE_ALARM, assert_moments, frequency_p_value
from tests.support.truth import BruteForce, random_model

each_baseline = pytest.mark.parametrize(
    "sampler", [GibbsSampler(30), BpSampler(), CbpSampler()], ids=lambda sampler: sampler.name
)


def tree(seed, size, strength=1.5):
    rng = np.random.default_rng(seed)
    pairs = rng.permutation(size)[[(rng.integers(k), k) for k in range(1, size)]]
    return ChoiceModel.from_terms(rng.normal(size=size), pairs, rng.normal(0, strength, size - 1))


@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize("density", [0.1, 1])
def test_gibbs_matches_a_model_that_mixes(density, constrained):
    model = random_model(4, 8, density, 0.5)
    model = replace(model, constraints=visits_between(8, 4, 4)) if constrained else model
    truth, rng = BruteForce(model), np.random.default_rng(0)
    assert frequency_p_value(truth, GibbsSampler(20).draw(model, 20_000, rng).sets) > FALSE_ALARM
    assert_moments(truth, GibbsSampler().estimate(model, 20_000, rng).moments, 20_000)


def test_gibbs_matches_rates_near_a_thousandth_at_both_ends():
    model = ChoiceModel.from_terms([-7, -6.5, -9, 7, 6], [(0, 1), (1, 3), (2, 4)], [1, -0.5, 0.7])
    rates, rng, count = BruteForce(model).visit_rates, np.random.default_rng(0), 1_000_000
    least, most = stats.binom.interval(1 - FALSE_ALARM, count, rates)
    visits = GibbsSampler(4).draw(model, count, rng).sets.sum(axis=0)
    assert ((least <= visits) & (visits <= most)).all()
    np.testing.assert_allclose(GibbsSampler().estimate(model, 10_000, rng).visit_rates, rates, 0.01)


def test_gibbs_finds_the_one_allowed_set():
    rng = np.random.default_rng(0)
    wanted, weights = rng.random(16) < 0.5, rng.permutation(2.0 ** np.arange(16))[None]
    rows = Constraints(weights, weights @ wanted, weights @ wanted)
    draws = GibbsSampler(5).draw(replace(random_model(0, 16), constraints=rows), 7, rng)
    np.testing.assert_array_equal(draws.sets, np.tile(wanted, (7, 1)))


def test_gibbs_needs_a_sweep():
    with pytest.raises(InputError, match="sweeps"):
        GibbsSampler(0)


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.integers(2, 10), st.sampled_from([0.5, 3, 1000]))
def test_beliefs_are_exact_on_a_tree(seed, size, strength):
    model = replace(tree(seed, size, strength), offset=2.0)
    truth, estimate = BruteForce(model), BpSampler().estimate(model, 1, np.random.default_rng(0))
    np.testing.assert_allclose(estimate.moments, truth.moments, atol=1e-8)
    assert estimate.log_partition == pytest.approx(truth.log_partition, abs=1e-7)


def test_bp_draws_each_site_alone():
    model = tree(0, 6)
    rates = BruteForce(model).visit_rates
    product = BruteForce(ChoiceModel.from_terms(np.log(rates / (1 - rates))))
    draws = BpSampler().draw(model, 50_000, np.random.default_rng(0))
    assert frequency_p_value(product, draws.sets) > FALSE_ALARM


@pytest.mark.parametrize("seed", range(4))
def test_cbp_draws_whole_sets_rightly_on_a_tree(seed):
    model = tree(seed, 8)
    model = replace(model, constraints=visits_between(8, 1, 5)) if seed % 2 else model
    truth, rng = BruteForce(model), np.random.default_rng(seed)
    sets = CbpSampler().draw(model, 50_000, rng).sets
    assert frequency_p_value(truth, sets) > FALSE_ALARM
    assert frequency_p_value(truth, sets[:5000]) > FALSE_ALARM
    assert_moments(truth, CbpSampler().estimate(model, 10_000, rng).moments, 10_000)


@each_baseline
@pytest.mark.parametrize(
    "model",
    [
        ChoiceModel.from_terms([0.5]),
        ChoiceModel.from_terms([1000, -1000, 0, -1000], [(0, 1), (1, 3)], [1000, -1000]),
        ChoiceModel.from_terms([-1, -1, -2], constraints=visits_between(3, 1, 3)),
    ],
    ids=["one site", "huge", "at least one"],
)
def test_edge_cases_get_right_answers_marked_heuristic(sampler, model):
    truth, rng = BruteForce(model), np.random.default_rng(0)
    estimate = sampler.estimate(model, 4000, rng, normalise=True)
    assert_moments(truth, estimate.moments, 4000)
    assert (estimate.guarantee, estimate.delta) == ("heuristic", None)
    assert len(estimate.replicates) > 1 and estimate.weights.sum() == pytest.approx(1)
    assert truth.counts(estimate.sets).sum() == len(estimate.weights)
    assert estimate.log_partition in (None, pytest.approx(truth.log_partition))
    assert sampler.cost(model, rng) > 0


@each_baseline
def test_frustrated_couplings_give_finite_answers(sampler):
    model = random_model(0, 20, density=1, strength=300)
    moments = sampler.estimate(model, 32, np.random.default_rng(0)).moments
    assert ((moments >= 0) & (moments <= 1 + 1e-9)).all()


@each_baseline
def test_contradictory_constraints_are_named(sampler):
    model = replace(random_model(0, 6), constraints=visits_between(6, 2.2, 2.8))
    with pytest.raises(NoAllowedSet):
        sampler.draw(model, 5, np.random.default_rng(0))


@each_baseline
def test_custom_constraints_are_refused(sampler):
    model = replace(random_model(0, 4), constraints=replace(Constraints.none(4), custom=id))
    rng = np.random.default_rng(0)
    with pytest.raises(OutOfReach, match="custom"):
        sampler.cost(model, rng)
    with pytest.raises(OutOfReach, match="custom"):
        sampler.estimate(model, 5, rng)


@pytest.mark.parametrize("sampler", [BpSampler(), CbpSampler()], ids=["bp", "cbp"])
def test_beliefs_refuse_constraints_that_they_seldom_meet(sampler):
    model = ChoiceModel.from_terms(np.full(20, -3.0), constraints=visits_between(20, 12, 20))
    with pytest.raises(OutOfReach, match="rejection"):
        sampler.draw(model, 5, np.random.default_rng(0))


@pytest.mark.parametrize(
    "sampler", [GibbsSampler(), BpSampler(), CbpSampler(), PerfectSampler(), TemperedSampler()]
)
def test_routes_are_refused(sampler):
    route, rng = Route(np.array([0, 1, 0]), np.array([1, 2, 2]), 0, 2, 3), np.random.default_rng(0)
    model = replace(random_model(0, 3), constraints=replace(Constraints.none(3), route=route))
    with pytest.raises(OutOfReach, match="route"):
        sampler.cost(model, rng)
    for ask in (sampler.draw, sampler.estimate):
        with pytest.raises(OutOfReach, match="route"):
            ask(model, 5, rng)


def test_gibbs_gives_no_errors_where_its_moves_may_be_trapped():
    rng, model = np.random.default_rng(0), random_model(0, 4)
    free = GibbsSampler().estimate(replace(model, constraints=visits_between(4, 2, 2)), 99, rng)
    assert not free.doubts and (free.moment_errors > 0).all()
    model = replace(model, constraints=rows(([1, 2, 3, 4], 5, 5)))
    trapped = GibbsSampler().estimate(model, 99, rng)
    assert trapped.doubts and np.isnan(trapped.moment_errors).all()
    assert GibbsSampler().draw(model, 1, rng).doubts == trapped.doubts


@pytest.mark.parametrize("sampler", [BpSampler(), CbpSampler()], ids=["bp", "cbp"])
def test_beliefs_give_no_errors(sampler):
    estimate = sampler.estimate(random_model(0, 6, density=1), 99, np.random.default_rng(0))
    assert np.isnan(estimate.moment_errors).all() and np.isnan(estimate.log_partition_error)
