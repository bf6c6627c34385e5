"""The envelope against brute force, and against exact inference at sizes where it must split."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from scipy import stats

import qrgame
from qrgame import ChoiceModel, Constraints, NoAllowedSet, OutOfReach
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import OutOfTime
from qrgame.samplers.envelope import bound, pool, sampler, subtrees, top
from qrgame.samplers.envelope.marginal import sum_out
from qrgame.samplers.envelope.sampler import EnvelopeSampler
from qrgame.samplers.envelope.top import likeliest
from tests.support.frequencies import FALSE_ALARM, assert_moments, frequency_p_value
from tests.support.truth import BruteForce, random_model


def rng(seed=0):
    return np.random.default_rng(seed)


def visiting(model, least, most):
    rows = Constraints(np.ones((1, model.size)), np.array([least]), np.array([most]))
    return replace(model, constraints=rows)


@pytest.fixture
def split(monkeypatch):
    """Narrow trees and short jobs make a small model take the path of a hard one."""
    monkeypatch.setattr(subtrees.FittedSubtree, "width", 32)
    monkeypatch.setattr(pool, "_MOST_SPARE", 0)
    monkeypatch.setattr(pool, "_JOB_SECONDS", 1e-3)


@pytest.fixture(params=["whole", "split"])
def splitting(request):
    if request.param == "split":
        request.getfixturevalue("split")


MODELS = {
    "weak": lambda: random_model(1, 10, strength=0.2),
    "strong": lambda: random_model(2, 12, density=1.0, strength=2.0),
    "two rows": lambda: random_model(3, 12, strength=1.0, constrained=True),
    "exactly four": lambda: visiting(random_model(4, 12, density=1.0), 4, 4),
    "at most three": lambda: visiting(random_model(5, 12, mean=3.0), -np.inf, 3),
    "at least one": lambda: visiting(random_model(6, 11, mean=-40.0), 1, np.inf),
    "rivals": lambda: qrgame.generate("rival-tours", 12).target,
}


@pytest.mark.parametrize("name", MODELS)
def test_draws_and_moments_follow_the_model(name, splitting):
    model = MODELS[name]()
    truth = BruteForce(model)
    # Small pools rest on walkers, and large ones on listed sets.
    small = [EnvelopeSampler().draw(model, 400, rng(seed)).sets for seed in range(8)]
    for sets in (np.concatenate(small), EnvelopeSampler().draw(model, 30_000, rng()).sets):
        assert frequency_p_value(truth, sets) > FALSE_ALARM
    estimate = EnvelopeSampler().estimate(model, 4096, rng())
    assert_moments(truth, estimate.moments, 2048)
    assert abs(estimate.log_partition - truth.log_partition) < 5 * estimate.log_partition_error


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_huge_terms_that_cancel_leave_the_small_ones_whole(size, splitting):
    """Sites 0 to 3 go all together or not at all, site 4 always goes, and site 5 never."""
    model = random_model(0, 11, density=1.0)
    bonds = np.zeros((11, 11))
    bonds[:4, :4] = size * (1 - np.eye(4))
    linear = -bonds.sum(axis=1) / 2 + size * (np.eye(11)[4] - np.eye(11)[5])
    model = model.with_parameters(
        model.parameters + np.r_[linear, bonds[tuple(model.graph.pairs.T)]]
    )
    sets = EnvelopeSampler().draw(model, 5000, rng()).sets
    assert frequency_p_value(BruteForce(model), sets) > FALSE_ALARM


@pytest.mark.parametrize("error", [-40, -3, 3, 12])
def test_a_wrong_guess_at_log_z_costs_only_time(error, splitting, monkeypatch):
    model = random_model(0, 13, strength=0.5)
    truth, pilot = BruteForce(model), sampler._pilot(model)
    monkeypatch.setattr(sampler, "_pilot", lambda _: pilot._replace(guess=pilot.guess + error))
    estimate = EnvelopeSampler().estimate(model, 2000, rng())
    assert 500 < 1 / estimate.resolution < 5000
    assert abs(estimate.log_partition - truth.log_partition) < 5 * estimate.log_partition_error
    assert frequency_p_value(truth, EnvelopeSampler().draw(model, 2000, rng()).sets) > FALSE_ALARM


def test_two_errors_hold_log_z_and_the_rates():
    """Blocks that do not interact give a model of over 64 sites whose truth can be listed."""
    held_z, held_rates, runs = 0, [], 60
    for seed in range(runs):
        blocks = [random_model(6 * seed + k, 11, strength=0.7) for k in range(6)]
        truths = [BruteForce(block) for block in blocks]
        model = ChoiceModel.from_terms(
            np.concatenate([block.linear for block in blocks]),
            np.concatenate([block.graph.pairs + 11 * k for k, block in enumerate(blocks)]),
            np.concatenate([block.couplings for block in blocks]),
        )
        estimate = EnvelopeSampler().estimate(model, 1000, rng(seed))
        miss = estimate.log_partition - sum(truth.log_partition for truth in truths)
        held_z += abs(miss) <= 2 * estimate.log_partition_error
        misses = estimate.visit_rates - np.concatenate([truth.visit_rates for truth in truths])
        held_rates.append(np.abs(misses) <= 2 * estimate.moment_errors[: model.size])
    assert held_z >= stats.binom.ppf(1e-4, runs, 0.95)
    assert 0.93 < np.mean(held_rates) < 0.985


def test_psi_is_the_most_that_a_site_can_add():
    precisions = np.r_[0.01, 0.5, 1, 1 + np.geomspace(1e-9, 1e3, 200)][:, None]
    means = np.linspace(0, 1.2, 12_001)
    sums = np.logaddexp(-precisions * (1 - means) ** 2 / 2, -precisions * (1 + means) ** 2 / 2)
    slack = bound._ceilings(precisions[:, 0])[0] - sums.max(axis=1)
    assert slack.min() >= 0 and slack.max() < 1e-7


def test_workers_change_nothing(split):
    model, jobs = random_model(0, 30, density=1.0, strength=0.5), count()

    class Counting(ThreadPoolExecutor):
        def submit(self, *job):
            next(jobs)
            return super().submit(*job)

    alone = EnvelopeSampler().estimate(model, 4000, rng())
    with Counting(3) as executor:
        shared = EnvelopeSampler(executor=executor).estimate(model, 4000, rng())
    assert next(jobs) > 3
    assert (shared.sets == alone.sets).all() and (shared.replicates == alone.replicates).all()


def test_a_model_changed_in_place_is_fitted_again():
    model = random_model(0, 5)
    EnvelopeSampler().cost(model, rng())
    model.parameters[0] = 100
    assert EnvelopeSampler().draw(model, 50, rng()).sets[:, 0].all()


def test_rival_tours_are_told_apart_at_any_length():
    game = qrgame.generate("rival-tours", 90)
    estimate = EnvelopeSampler().estimate(game.target, 1000, rng())
    assert estimate.log_partition == pytest.approx(32 + np.log(3), abs=0.01)
    assert estimate.visit_rates == pytest.approx(1 / 3, abs=0.01)
    assert likeliest(game.target, 3).sum(axis=1).tolist() == [30, 30, 30]


def test_rows_that_only_together_forbid_everything():
    weights = np.array([[1.0, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 0]])
    model = replace(random_model(0, 4), constraints=Constraints(weights, np.ones(3), np.ones(3)))
    assert len(likeliest(model, 3)) == 0
    with pytest.raises(NoAllowedSet):
        EnvelopeSampler().draw(model, 1, rng())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (random_model(0, 300, density=1.0), "too strong"),
        (ChoiceModel.from_terms(np.zeros(601)), "600 sites"),
        (ChoiceModel.from_terms([1e12, 0]), "utilities"),
    ],
)
def test_refusals_name_their_cause(model, cause):
    with pytest.raises(OutOfReach, match=cause):
        EnvelopeSampler().cost(model, rng())


def test_a_run_gives_up_by_counted_work_and_heeds_the_deadline(split, monkeypatch):
    model = random_model(0, 90, density=1.0, strength=1.0)
    with pytest.raises(OutOfTime), time_limit(0):
        EnvelopeSampler().estimate(model, 1000, rng())
    monkeypatch.setattr(pool, "_MOST_SECONDS", 0.02)
    monkeypatch.setattr(pool, "predicted_seconds", lambda *_: 0.0)
    with pytest.raises(OutOfReach, match="too strong"):
        EnvelopeSampler().estimate(model, 1000, rng())


@pytest.mark.parametrize("strength", [0.01, 1, 30])
def test_the_likeliest_sets_are_those_of_brute_force(strength, splitting, monkeypatch):
    monkeypatch.setattr(top, "_LEAST_BEAM", 2)  # so that the proof must better the first floor
    for seed in range(14):
        model = random_model(seed, 1 + seed, strength=strength, constrained=seed % 2)
        k = (1, 7, 300)[seed % 3]
        best = np.sort(BruteForce(model).utilities)[::-1][:k]
        np.testing.assert_allclose(model.utility(likeliest(model, k)), best, atol=1e-9)


def test_a_few_ties_are_ranked_and_countless_ones_refused():
    assert likeliest(ChoiceModel.from_terms(np.full(50, -2.0)), 4).sum(axis=1).tolist() == [
        0,
        1,
        1,
        1,
    ]
    with pytest.raises(OutOfReach, match="nearly the best"):
        likeliest(ChoiceModel.from_terms(np.zeros(30)), 4)


@pytest.mark.parametrize("core", [[], [3, 1, 6], [6, 5, 4, 3, 2, 1, 0]])
def test_cores_that_are_filled_in_and_accepted_follow_the_model(core):
    model, random = random_model(1, 7), rng()
    marginal = sum_out(model, np.array(core, dtype=int), np.ones((1, len(core)), dtype=bool))
    cores = np.zeros((20_000, 0), dtype=bool)
    if core:
        law = BruteForce(marginal.model)
        cores = random.choice(law.sets, 20_000, p=law.probabilities)
    sets, logs = marginal.fill(cores, random)
    assert logs.max() <= 0
    accepted = sets[random.random(len(sets)) < np.exp(logs)]
    assert frequency_p_value(BruteForce(model), accepted) > FALSE_ALARM
