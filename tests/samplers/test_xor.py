"""XOR-sampling as a whole, against brute force: delta, errors, cores, constraints and routes."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest

import qrgame
from qrgame import ChoiceModel, Constraints, NoAllowedSet, OutOfReach, Solver, XorSampler
from qrgame.game.route import Route
from qrgame.models.solvers import Session
from qrgame.oracle.queries import Oracle
from qrgame.samplers.baselines.paws import PawsSampler
from qrgame.samplers.exact import ExactSampler
from qrgame.samplers.xor import core, likeliest
from qrgame.samplers.xor.bounds import delta_of
from qrgame.samplers.xor.plan import PoolPlan
from qrgame.samplers.xor.pool import Hashing
from tests.support.frequencies import assert_moments
from tests.support.networks import on_route, street_grid
from tests.support.pools import as_keys, check_pool, listed
from tests.support.truth import BruteForce, every_set, random_model

rng = np.random.default_rng


def exactly(count, size):
    return Constraints(np.ones((1, size)), np.array([count]), np.array([count]))


def assert_near_exact(estimate, model):
    truth = ExactSampler().estimate(model, 1, rng(0), normalise=True)
    assert (np.abs(estimate.moments - truth.moments) <= 6 * estimate.moment_errors).all()
    assert abs(estimate.log_partition - truth.log_partition) <= 6 * estimate.log_partition_error


def assert_within_delta(truth, draws):
    expected = len(draws.sets) * truth.probabilities
    noise = 5 * np.sqrt(expected * draws.delta) + 3
    assert (truth.counts(draws.sets) <= expected * draws.delta + noise).all()
    assert (truth.counts(draws.sets) >= expected / draws.delta - noise).all()


@pytest.fixture
def core_of_three(monkeypatch):
    """So that brute force can check a model from which sites are summed out."""
    monkeypatch.setattr(core, "SMALL_CORE", 3)
    monkeypatch.setattr(core, "_GROWTH", [0])
    monkeypatch.setattr(core, "_FEW_LEFT", 0)


@pytest.mark.parametrize("constrained", [False, True])
def test_draws_through_a_core_are_within_delta(core_of_three, constrained):
    model = random_model(0, 6, density=1.0, strength=1.5)
    if constrained:
        two_of_three = Constraints(np.array([[0.0, 1, 0, 1, 1, 0]]), np.zeros(1), np.full(1, 2.0))
        model = replace(model, constraints=two_of_three)
    draws = XorSampler(pool_per_draw=True).draw(model, 3000, rng(0))
    assert draws.delta <= 1.15 and draws.hashed_sites in (0, 3)
    assert_within_delta(BruteForce(model), draws)


@pytest.mark.parametrize("rejecting", [False, True])
def test_delta_holds_for_the_smallest_pools_with_nothing_listed(request, monkeypatch, rejecting):
    """Only the lightest set is unhashed, so pools fail and the bias is as large as it gets."""
    mu = 8

    def hash_all(core, *_, **__):
        top = replace(core.top, sets=core.top.sets[-1:], utilities=core.top.utilities[-1:])
        tau = core.top.log_weight - math.log(mu)
        hashing = Hashing(core.model, replace(top, floor=math.inf), tau, by_scan=True)
        return PoolPlan(hashing, mu, core.top.log_weight, by_pilot=True)

    if rejecting:
        request.getfixturevalue("core_of_three")
    monkeypatch.setattr("qrgame.samplers.xor.sampler.plan_pools", hash_all)
    model = random_model(1, 5, density=1.0)
    draws = XorSampler(pool_per_draw=True).draw(model, 3000, rng(0))
    assert draws.delta == delta_of(mu, rejecting=rejecting)
    assert_within_delta(BruteForce(model), draws)
    assert_moments(BruteForce(model), draws.as_estimate(model).moments, 1000)


@pytest.mark.parametrize("constrained", [False, True])
def test_rates_lie_within_two_errors(constrained):
    rates_inside, totals_inside = [], []
    for seed in range(36):
        strength = (0.2, 1, 3)[seed % 3]
        mean = (0, -1, -3, -6)[seed % 4]
        model = random_model(seed, 10 + seed % 5, 0.4, strength, mean, constrained)
        truth = BruteForce(model)
        estimate = XorSampler().estimate(model, 1024, rng(seed))
        assert (estimate.moment_errors > 0).all()
        rates_inside += list(abs(estimate.moments - truth.moments) <= 2 * estimate.moment_errors)
        off = abs(estimate.log_partition - truth.log_partition)
        totals_inside.append(off <= 2 * estimate.log_partition_error)
    assert np.mean(rates_inside) > 0.92
    assert np.mean(totals_inside) > 0.8


def test_the_main_job_rests_on_hashed_queries(monkeypatch):
    model = qrgame.generate("avicaching", 40).target
    sampler = XorSampler(every_cell=True)
    estimates = [sampler.estimate(model, 256, rng(seed)) for seed in range(12)]
    for each in estimates:
        assert each.hashed_queries == each.milp_solves > 0
        assert (each.scanned_cells, each.hashed_sites) == (0, 10)
    monkeypatch.setattr(Session, "ask", lambda *_: [])
    unaided = [sampler.estimate(model, 256, rng(seed)) for seed in range(12)]
    assert [e.log_partition for e in unaided] != [e.log_partition for e in estimates]


def test_many_pools_are_scanned_and_give_the_solver_s_draws():
    model = qrgame.generate("county", 60).followers[0].model
    scanned, solved = (
        XorSampler(every_cell=every_cell, pool_per_draw=True).draw(model, 60, rng(0))
        for every_cell in (False, True)
    )
    assert (scanned.sets == solved.sets).all()
    assert scanned.scanned_cells >= 60 and scanned.milp_solves == 0
    assert solved.hashed_queries >= 60 and solved.scanned_cells == 0


@pytest.mark.parametrize(("family", "sites"), [("county", 150), ("benchmark", 28), ("trips", 24)])
def test_estimates_past_brute_force(family, sites):
    model = qrgame.generate(family, sites).followers[0].model
    assert_near_exact(XorSampler().estimate(model, 2048, rng(0)), model)


def test_loose_rows_on_many_sites_are_left_to_rejection():
    model = replace(qrgame.generate("county", 80).target, constraints=exactly(4, 80))
    estimate = XorSampler().estimate(model, 2048, rng(0))
    assert estimate.hashed_sites <= 14
    assert (estimate.sets.sum(axis=1) == 4).all()
    assert_near_exact(estimate, model)


def test_a_block_on_a_few_sites_of_many():
    chosen = range(3, 48, 3)

    def two_at_most(block):
        block.rule = pyo.Constraint(expr=sum(block.x[k] for k in chosen) <= 2)

    model = qrgame.generate("county", 48).followers[0].model
    model.parameters[chosen] = 1
    row = Constraints(np.isin(np.arange(48), chosen)[None] * 1.0, np.zeros(1), np.full(1, 2.0))
    custom = replace(Constraints.none(48), custom=two_at_most)
    estimate = XorSampler().estimate(replace(model, constraints=custom), 2048, rng(0))
    assert_near_exact(estimate, replace(model, constraints=row))


def test_hashing_finds_the_scale_of_a_flat_constrained_model():
    model = ChoiceModel.from_terms(np.full(22, -3.0), constraints=exactly(11, 22))
    estimate = XorSampler().estimate(model, 1024, rng(0))
    assert estimate.risk == 0.05
    error = abs(estimate.log_partition - math.log(math.comb(22, 11)) + 33)
    assert error < 5 * estimate.log_partition_error < 0.6


def test_tiny_rates_are_seen():
    utility = np.array([-1, -2, -11, -12, -13])
    estimate = XorSampler().estimate(ChoiceModel.from_terms(utility), 1024, rng(0))
    assert estimate.visit_rates == pytest.approx(1 / (1 + np.exp(-utility)), rel=1e-6)


@pytest.mark.parametrize("free", [0, 8])
def test_a_rare_mode_holds_its_true_weight(free):
    """Twenty sites go all together or not at all."""
    pairs = np.column_stack(np.triu_indices(20, 1))
    linear = np.r_[np.full(20, -28.5 - 6 / 20), np.full(free, -2.5)]
    model = ChoiceModel.from_terms(linear, pairs, np.full(len(pairs), 3.0))
    assert_near_exact(estimate := XorSampler().estimate(model, 16384, rng(0)), model)
    assert estimate.moment_errors[0] < 0.002


def test_a_strongly_coupled_model_of_hundreds_is_refused_by_count():
    with pytest.raises(OutOfReach, match="sites to hash"):
        XorSampler().estimate(random_model(0, 150, density=1.0, strength=0.5), 100, rng(0))


def test_a_pickle_keeps_the_settings_alone():
    sampler = XorSampler(delta=1.2)
    sampler.draw(random_model(0, 3), 1, rng(0))
    assert pickle.loads(pickle.dumps(sampler)) == XorSampler(delta=1.2)


def random_route(seed):
    """With cycles, parallel links, loops and dead ends."""
    random = rng(seed)
    nodes = int(random.integers(2, 6))
    size = random.integers(4, 10)
    route = Route(*random.integers(nodes, size=(2, size)), 0, nodes - 1, nodes)
    model = random_model(seed, size, 0.3)
    return replace(model, constraints=replace(model.constraints, route=route))


def test_the_route_rows_admit_just_the_simple_paths():
    for seed in range(30):
        model = random_route(seed)
        route = model.constraints.route
        oracle = Oracle(Solver(), model)
        sets = every_set(model.size)
        paths = sets[route.allow(sets)]
        assert as_keys(listed(oracle)) == as_keys(paths)
        assert oracle.solves == len(paths) + 1  # none was offered and thrown out
        if len(paths):
            check_pool(model, seed, Solver(), allowed=lambda x, on=route: on.allow(x[None])[0])
        else:
            with pytest.raises(NoAllowedSet):
                XorSampler().draw(model, 1, rng(0))


@pytest.mark.parametrize(("side", "two_way"), [(3, True), (4, False)])
def test_rates_on_a_street_grid(side, two_way):
    model = on_route(street_grid(side, two_way))
    estimate = XorSampler().estimate(model, 512, rng(0))
    assert_near_exact(estimate, model)
    assert estimate.log_partition_error < 0.1
    assert model.constraints.allow(estimate.sets).all()


def test_paws_draws_paths():
    model = on_route(street_grid(3, False))
    assert model.constraints.allow(PawsSampler(buckets=4).draw(model, 3, rng(0)).sets).all()


@pytest.mark.parametrize("seed", range(6))
def test_the_solver_finds_the_likeliest_sets(seed):
    model = random_model(seed, 3 + seed, strength=seed % 4, constrained=seed % 2)
    truth = BruteForce(model)
    k = (1, 5, 12)[seed % 3]
    sets, _ = likeliest(model, k, Solver())
    assert model.utility(sets) == pytest.approx(np.sort(truth.utilities)[::-1][:k], abs=3e-4)
    assert truth.counts(sets).max() == 1


def test_the_likeliest_sets_among_ties_and_past_the_reach_of_sampling():
    assert len(likeliest(ChoiceModel.from_terms(np.zeros(40)), 3, Solver())[0]) == 3
    utility = rng(0).permutation(300) / 100
    model = ChoiceModel.from_terms(utility, constraints=exactly(5, 300))
    best = np.argsort(-utility)
    sets, _ = likeliest(model, 2, Solver())
    assert [set(np.flatnonzero(x)) for x in sets] == [set(best[:5]), set(best[[0, 1, 2, 3, 5]])]
