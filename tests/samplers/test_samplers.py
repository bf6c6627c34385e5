"""One conformance suite for every sampler, and the choice between them."""

import gc
import math
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import qrgame
from qrgame import ChoiceModel, Constraints, NoAllowedSet, OutOfReach, resolve
from tests.support.frequencies import FALSE_ALARM, assert_moments, frequency_p_value
from tests.support.truth import BruteForce, random_model

GUARANTEED = ["auto", "fastest", "xor", "exact", "perfect", "envelope"]
HEURISTIC = ["paws", "gibbs", "bp", "cbp"]


def rng(seed=0):
    return np.random.default_rng(seed)


def exactly(count, size):
    return Constraints(np.ones((1, size)), np.array([count]), np.array([count]))


@pytest.fixture(params=GUARANTEED + HEURISTIC)
def sampler(request):
    return resolve(request.param)


@pytest.fixture(params=GUARANTEED)
def guaranteed(request):
    return resolve(request.param)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_every_sampler_keeps_the_contract(sampler, size):
    model = random_model(size, size, strength=0.4)
    estimate, draws = sampler.estimate(model, 6, rng()), sampler.draw(model, 3, rng())
    assert sampler.cost(model, rng()) > 0
    assert (draws.sets.shape, draws.sets.dtype) == ((3, size), bool)
    assert estimate.replicates.shape[1] == len(model.parameters)
    assert (len(estimate.replicates) == 1) == (estimate.guarantee == "exact")
    assert ((estimate.moments >= 0) & (estimate.moments <= 1)).all()
    assert estimate.sets is None or estimate.weights.sum() == pytest.approx(1)
    for result in (estimate, draws):
        assert (result.guarantee == "heuristic") == (sampler.name in HEURISTIC)
        assert (result.delta is None) == (sampler.name in HEURISTIC)
    assert (sampler.draw(model, 3, rng()).sets == draws.sets).all()


def test_no_sampler_draws_a_forbidden_set(sampler):
    model = replace(random_model(0, 5, strength=0.3), constraints=exactly(2, 5))
    assert (sampler.draw(model, 8, rng()).sets.sum(axis=1) == 2).all()


@pytest.mark.parametrize("weights", [[1.0, 1, 1], [0.0, 0, 0]])
def test_no_allowed_set_is_a_clear_error(sampler, weights):
    impossible = Constraints(np.array([weights]), np.array([1.2]), np.array([1.8]))
    with pytest.raises(NoAllowedSet):
        sampler.draw(ChoiceModel.from_terms(np.zeros(3), constraints=impossible), 2, rng())


def test_utilities_of_a_thousand_stay_finite(sampler):
    model = ChoiceModel.from_terms([1000, -1000, 1000, 0], [(0, 2), (1, 3)], [1000, -1000])
    estimate = sampler.estimate(model, 16, rng(), normalise=True)
    assert estimate.visit_rates[:3] == pytest.approx([1, 0, 1])
    assert estimate.log_partition in (None, pytest.approx(3000 + math.log(2), abs=0.05))


@pytest.mark.parametrize("name", ["exact", "perfect", "envelope", "gibbs", "bp", "cbp"])
def test_samplers_that_cannot_see_custom_constraints_stand_aside(name):
    hidden = replace(Constraints.none(2), custom=lambda block: None)
    with pytest.raises(OutOfReach):
        resolve(name).draw(ChoiceModel.from_terms([0, 0], constraints=hidden), 1, rng())


@pytest.mark.parametrize("size", [1, 4, 12])
def test_guaranteed_estimates_match_brute_force(guaranteed, size):
    model = random_model(size, size, density=0.3, strength=0.7)
    truth, estimate = BruteForce(model), guaranteed.estimate(model, 4096, rng(), normalise=True)
    assert_moments(truth, estimate.moments, 4096)
    error = abs(estimate.log_partition - truth.log_partition)
    assert error <= 5 * estimate.log_partition_error + 1e-9


def test_a_site_in_no_term_is_visited_half_the_time(guaranteed):
    model = ChoiceModel.from_terms([2, 0, -1], [(0, 2)], [0.5])
    assert (
        frequency_p_value(BruteForce(model), guaranteed.draw(model, 2000, rng()).sets) > FALSE_ALARM
    )


def test_exactly_one_allowed_set(guaranteed):
    model = ChoiceModel.from_terms([1, 0.5, 2], constraints=exactly(3, 3))
    assert guaranteed.draw(model, 5, rng()).sets.all()
    estimate = guaranteed.estimate(model, 4096, rng(), normalise=True)
    assert abs(estimate.log_partition - 3.5) <= 5 * estimate.log_partition_error + 1e-9


@pytest.mark.parametrize("name", ["xor", "exact", "envelope"])
def test_eighteen_equally_good_sets_are_drawn_evenly(name):
    model = ChoiceModel.from_terms(np.full(18, 7.0), constraints=exactly(1, 18))
    sets = resolve(name).draw(model, 3600, rng()).sets
    assert frequency_p_value(BruteForce(model), sets) > FALSE_ALARM


def test_xor_takes_a_model_in_which_every_set_ties():
    estimate = resolve("xor").estimate(ChoiceModel.from_terms(np.zeros(28)), 2048, rng())
    # The best sets count at their exact weight over an estimated Z, so the rates are not exact.
    assert (abs(estimate.visit_rates - 0.5) <= np.minimum(2 * estimate.moment_errors, 1e-5)).all()
    assert abs(estimate.log_partition - 28 * math.log(2)) < 4 * estimate.log_partition_error


def test_paws_is_within_its_rounding_of_the_truth():
    model = ChoiceModel.from_terms([1.0, -0.5], [(0, 1)], [0.8])
    truth, count = BruteForce(model), 150
    counts = truth.counts(qrgame.PawsSampler(buckets=6).draw(model, count, rng()).sets)
    expected = count * truth.probabilities
    assert (counts < 2 * expected + 4 * np.sqrt(2 * expected)).all()
    assert (counts > expected / 2 - 4 * np.sqrt(expected / 2)).all()
    assert counts[truth.probabilities.argmax()] > 2 * counts[truth.probabilities.argmin()]


@pytest.mark.parametrize(
    ("family", "sites", "auto", "fastest"),
    [
        ("county", 30, "xor", "exact"),
        ("trips", 40, "exact", "exact"),
        ("benchmark", 64, "envelope", "envelope"),
        ("avicaching", 116, "xor", "perfect"),
    ],
)
def test_the_choice_of_sampler(family, sites, auto, fastest):
    model = qrgame.generate(family, sites).followers[0].model
    chosen = [resolve(name).choose(model, rng()).sampler.name for name in ("auto", "fastest")]
    assert chosen == [auto, fastest]


def test_where_nothing_reaches_the_error_names_a_heuristic():
    with pytest.raises(OutOfReach, match=r"(?s)xor: .*exact: .*perfect: .*--sampler tempered"):
        resolve("auto").draw(random_model(0, 300, density=1.0), 1, rng())


def test_the_clock_changes_neither_the_sampler_nor_its_answer(monkeypatch):
    model = random_model(0, 8, strength=0.5)
    prompt = resolve("auto").estimate(model, 256, rng())
    hours = iter(range(0, 10**12, 3600))
    monkeypatch.setattr(time, "monotonic", lambda: next(hours))
    late = resolve("auto").estimate(model, 256, rng())
    assert late.sampler == prompt.sampler == "xor"
    assert (late.moments == prompt.moments).all()


def test_a_sampler_that_gives_out_hands_over(monkeypatch):
    def gives_out(*_, **__):
        raise OutOfReach("it counted too many queries")

    monkeypatch.setattr(qrgame.XorSampler, "estimate", gives_out)
    estimate = resolve("auto").estimate(random_model(0, 6), 256, rng())
    assert estimate.sampler == "exact" and "too many queries" in estimate.reason
    with pytest.raises(OutOfReach, match="too many queries"):
        resolve("xor").estimate(random_model(0, 6), 256, rng())


def test_a_deleted_model_with_forced_sites_is_not_kept_alive():
    closed = Constraints(np.eye(4)[:1], np.zeros(1), np.zeros(1))
    model = ChoiceModel.from_terms([1, 2, 3, 4], [(0, 1)], [0.5], constraints=closed)
    selector = resolve("fastest")
    assert selector.estimate(model, 1, rng()).visit_rates[0] == 0
    references = weakref.ref(model.graph), weakref.ref(closed)
    del model, closed
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_samplers_multiply_on_one_thread_and_leave_the_callers_setting():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    class Watching(qrgame.ExactSampler):
        def draw(self, model, count, rng):
            seen.append(threads())
            return super().draw(model, count, rng)

    seen = []
    with threadpool_limits(2, "blas"):
        before = threads()
        resolve(Watching()).draw(random_model(0, 3), 1, rng())
        assert seen == [{1}] and threads() == before
