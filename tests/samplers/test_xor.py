"""XOR estimates, their errors, routes and the likeliest sets, against brute force."""

import pickle
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from qrgame import ChoiceModel, Constraints, NoAllowedSet, Solver, XorSampler
from qrgame.game.route import Route
from qrgame.oracle.queries import Oracle
from qrgame.samplers.baselines.paws import PawsSampler
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.xor import likeliest
from qrgame.samplers.xor.search import best_first
from qrgame.samplers.xor.survey import guess_survey, prove_survey
from tests.oracle.test_solvers import listed
from tests.samplers.test_pools import as_keys, check_pool
from tests.support.networks import on_route, street_grid
from tests.support.truth import BruteForce, every_set, random_model

rng = np.random.default_rng


def random_route(seed):
    """With cycles, parallel links, loops and dead ends."""
    random = rng(seed)
    nodes, size = random.integers(2, 6), random.integers(4, 12)
    route = Route(*random.integers(nodes, size=(2, size)), 0, int(nodes) - 1, int(nodes))
    model = random_model(seed, size, 0.3)
    return replace(model, constraints=replace(model.constraints, route=route))


def test_the_route_rows_admit_just_the_simple_paths():
    for seed in range(60):
        model = random_route(seed)
        oracle, sets = Oracle(Solver(), model), every_set(model.size)
        paths = sets[model.constraints.route.allow(sets)]
        assert as_keys(listed(oracle)) == as_keys(paths)
        assert oracle.solves == len(paths) + 1  # none was offered and thrown out
        if not len(paths):
            with pytest.raises(NoAllowedSet):
                XorSampler().draw(model, 1, rng(0))
            continue
        allowed = lambda x, route=model.constraints.route: route.allow(x[None])[0]  # noqa: E731
        check_pool(model, seed, Solver(), every_cell=seed % 2, allowed=allowed)


@pytest.mark.parametrize(("side", "two_way"), [(3, True), (4, False), (5, False)])
def test_rates_on_a_street_grid(side, two_way):
    model = on_route(street_grid(side, two_way))
    ours, truth = (each.estimate(model, 512, rng(0)) for each in (XorSampler(), ExactSampler()))
    assert (np.abs(ours.moments - truth.moments) <= 4 * ours.moment_errors).all()
    assert abs(ours.log_partition - truth.log_partition) < 4 * ours.log_partition_error < 0.4
    assert model.constraints.allow(ours.sets).all()


def test_paws_draws_paths():
    model = on_route(street_grid(3, False))
    assert model.constraints.allow(PawsSampler(buckets=4).draw(model, 5, rng(0)).sets).all()


@pytest.mark.parametrize("constrained", [False, True])
def test_rates_lie_within_two_errors(constrained):
    inside, totals = [], []
    for seed in range(60):
        strength, mean = (0.2, 1, 3)[seed % 3], (0, -1, -3, -6)[seed % 4]
        model = random_model(seed, 11 + seed % 5, 0.4, strength, mean, constrained)
        truth, estimate = BruteForce(model), XorSampler().estimate(model, 1024, rng(seed))
        assert (estimate.moment_errors > 0).all()
        inside += list(np.abs(estimate.moments - truth.moments) <= 2 * estimate.moment_errors)
        off = abs(estimate.log_partition - truth.log_partition)
        totals.append(off <= 2 * estimate.log_partition_error)
    assert np.mean(inside) > 0.93
    assert np.mean(totals) > 0.87


def test_tiny_rates_are_seen():
    utility = np.array([-1, -2, -11, -12, -13])
    estimate = XorSampler().estimate(ChoiceModel.from_terms(utility), 1024, rng(0))
    assert estimate.visit_rates == pytest.approx(1 / (1 + np.exp(-utility)), rel=1e-6)


@pytest.mark.parametrize("free", [0, 8])
def test_a_rare_mode_holds_its_true_weight(free):
    """Twenty sites go all together or not at all. With free sites beside them, sweeps are run."""
    pairs = np.column_stack(np.triu_indices(20, 1))
    linear = np.r_[np.full(20, -28.5 - (1.5 if free else 6) / 20), np.full(free, -2.5)]
    model = ChoiceModel.from_terms(linear, pairs, np.full(len(pairs), 3.0))
    truth = ExactSampler().estimate(model, 1, rng(0), normalise=True)
    mode = np.arange(model.size) < 20
    for seed in range(4):
        estimate = XorSampler().estimate(model, 1024, rng(seed))
        chance = np.exp(model.utility(mode[None])[0] - truth.log_partition)
        assert estimate.weights[(estimate.sets == mode).all(axis=1)] == pytest.approx(chance, 0.05)
        assert estimate.visit_rates[0] == pytest.approx(truth.visit_rates[0], rel=0.1)


def test_the_solver_finds_the_hills_that_the_search_missed():
    for seed in range(20):
        model = random_model(seed, 12, 0.6, 6.0)
        model.parameters[:12] -= model.coupling_matrix().sum(axis=1) / 2
        truth, oracle = BruteForce(model), Oracle(Solver(), model)
        one_hill = best_first(model, truth.sets[[truth.utilities.argmin()]], 40)
        survey = prove_survey(oracle, replace(guess_survey(oracle, rng(0)), known=one_hill))
        expected = truth.sets[truth.utilities >= survey.floor]
        assert as_keys(survey.known.above(survey.floor).sets) == as_keys(expected)


def test_a_carried_proof_saves_queries_and_changes_nothing():
    model, kept, solves = random_model(1, 26, 0.2, 4.0), XorSampler(), []
    for step in range(8):
        model = model.with_parameters(model.parameters + rng(step).normal(0, 0.02, 1))
        ours, fresh = (each.estimate(model, 1024, rng(step)) for each in (kept, XorSampler()))
        assert (ours.sets == fresh.sets).all() and (ours.replicates == fresh.replicates).all()
        assert ours.resolution == fresh.resolution
        solves.append((ours.milp_solves, fresh.milp_solves))
    assert np.less(*np.sum(solves, axis=0))
    assert pickle.loads(pickle.dumps(kept)) == XorSampler()


def test_proofs_carried_along_a_path_miss_no_set():
    model, proofs, solves = random_model(2, 13, 0.6, 4.0), deque(maxlen=4), []
    direction = rng(0).normal(0, 0.02, len(model.parameters))
    for step in range(30):
        noise = rng(step).normal(0, 0.002, len(direction))
        model = model.with_parameters(model.parameters + direction + noise)
        truth, oracle = BruteForce(model), Oracle(Solver(), model)
        guess = guess_survey(oracle, rng(0))
        guess = replace(guess, known=best_first(model, guess.known.sets[:1], 33))
        survey = prove_survey(oracle, guess, proofs, pools=100)
        expected = truth.sets[truth.utilities >= survey.floor]
        assert as_keys(survey.known.above(survey.floor).sets) == as_keys(expected)
        solves.append(oracle.solves)
    assert 0 in solves


def test_a_proof_does_not_follow_parameters_that_change_in_place():
    model, proofs = random_model(3, 12, 0.6, 6.0), deque()
    for _ in range(2):
        truth, oracle = BruteForce(model), Oracle(Solver(), model)
        one_hill = best_first(model, truth.sets[[truth.utilities.argmin()]], 40)
        survey = prove_survey(oracle, replace(guess_survey(oracle, rng(0)), known=one_hill), proofs)
        expected = truth.sets[truth.utilities >= survey.floor]
        assert as_keys(survey.known.above(survey.floor).sets) == as_keys(expected)
        assert oracle.solves
        model.parameters[:12] += 0.5


@pytest.mark.parametrize("seed", range(8))
def test_proofs_hold_among_ties_and_plateaus(seed, monkeypatch):
    monkeypatch.setattr("qrgame.samplers.xor.survey.SMALL_CELL_BITS", 0)  # for the deepest floors
    model, proofs = random_model(seed, 11, 0.3, 3.0), deque(maxlen=4)
    whole = model.parameters.round() * (rng(seed).random(len(model.parameters)) < 0.7)
    for step in range(3):
        nudges = rng(step).choice([0, 1e-10, -1e-4, 2e-4], len(whole)) * step
        model = replace(model, parameters=whole + nudges, offset=step / 3)
        truth, oracle = BruteForce(model), Oracle(Solver(), model)
        one_hill = best_first(model, truth.sets[[truth.utilities.argmin()]], 100)
        survey = prove_survey(oracle, replace(guess_survey(oracle, rng(0)), known=one_hill), proofs)
        expected = truth.sets[truth.utilities >= survey.floor]
        assert as_keys(survey.known.above(survey.floor).sets) == as_keys(expected)


@pytest.mark.parametrize("seed", range(16))
def test_the_likeliest_sets(seed):
    model = random_model(seed, 3 + seed % 10, strength=seed % 4, constrained=seed % 2)
    truth, k = BruteForce(model), (1, 5, 40)[seed % 3]
    sets, _ = likeliest(model, k, Solver(), rng(seed))
    assert model.utility(sets) == pytest.approx(np.sort(truth.utilities)[::-1][:k])
    assert truth.counts(sets).max() == 1


def test_the_likeliest_sets_among_ties_and_past_the_reach_of_sampling():
    assert len(likeliest(ChoiceModel.from_terms(np.zeros(40)), 3, Solver(), rng(0))[0]) == 3
    utility, five = rng(0).normal(size=300), np.full(1, 5.0)
    model = ChoiceModel.from_terms(utility, constraints=Constraints(np.ones((1, 300)), five, five))
    best = np.argsort(-utility)
    sets, _ = likeliest(model, 2, Solver(), rng(0))
    assert [set(np.flatnonzero(x)) for x in sets] == [set(best[:5]), set(best[[0, 1, 2, 3, 5]])]


def test_pools_that_often_fail_leave_z_unbiased(monkeypatch):
    model, sampler = random_model(4, 12, 0.3, 0.2), XorSampler()
    truth, (oracle, survey, _) = BruteForce(model).log_partition, sampler._survey(model, rng(0))
    survey = replace(survey, log_lower=truth, counted=survey.counted[:20])
    monkeypatch.setattr(XorSampler, "_survey", lambda *_: (oracle, survey, 0.0))
    monkeypatch.setattr(XorSampler, "_recipe", lambda *_: (1.5, 2, 0))
    logs = [sampler.estimate(model, 1, rng(seed)).log_partition for seed in range(1000)]
    ratios = np.exp(np.array(logs) - truth)
    assert abs(ratios.mean() - 1) < 3 * ratios.std() / 1000**0.5
