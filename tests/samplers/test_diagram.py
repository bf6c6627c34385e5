"""Rows and routes, against brute force and published counts."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logsumexp

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.game.route import Route
from qrgame.oracle.queries import Oracle, Solver
from qrgame.paper.generation import generate
from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.exact import ExactSampler, sampler
from qrgame.samplers.xor import XorSampler
from tests.samplers.test_exact import (
    assert_estimate,
    assert_frequencies,
    estimate,
    grid,
    rng,
    visiting,
)
from tests.support.networks import as_flow_rows, on_route, simple_paths, street_grid
from tests.support.truth import BruteForce, random_model


def small_game(seed, strengths=(1.0, 1.0, 30.0, 1000.0)):
    """Random rows, long and short, and every other time a route; with its truth."""
    random = rng(seed)
    size, count = random.integers(3, 12), random.integers(4)
    model = random_model(seed, size, random.choice([0, 0.3, 1]))
    model = model.with_parameters(model.parameters * random.choice(strengths))
    weights = random.integers(-1, 4, (count, size)) / random.choice([1, 3, 10], (count, 1))
    weights = np.where(random.random((count, 1)) < 0.2, random.random((count, size)), weights)
    weights *= random.random((count, size)) < random.choice([0.2, 0.6, 1, 1], (count, 1))
    route, allowed, usual = None, None, random.random(size) < 0.35
    if seed % 2:
        nodes = random.integers(2, 6)
        ends = random.integers(nodes, size=(size, 2))
        ends = np.sort(ends) if seed % 3 == 0 else ends
        route = Route(*ends.T.copy(), 0, int(nodes) - 1, int(nodes))
        paths = set(simple_paths(route, 0))
        usual = np.isin(np.arange(size), list(max(paths, key=sorted, default=())))

        def allowed(x):
            return frozenset(np.flatnonzero(x)) in paths

    slack = random.choice([0, 0, 0.5, 1, np.inf, np.inf], (2, count))
    used = weights @ usual + 0.25 * (random.random(count) < 0.1)
    rows = Constraints(weights, used - slack[0], used + slack[1], route=route)
    model = replace(model, constraints=rows)
    unrouted = replace(model, constraints=replace(rows, route=None))
    return model, BruteForce(unrouted, allowed if len(BruteForce(unrouted).sets) else None)


def test_small_games_match_brute_force():
    for seed in range(400):
        model, truth = small_game(seed)
        if not len(truth.sets):
            with pytest.raises(NoAllowedSet):
                estimate(model)
            continue
        assert_estimate(estimate(model), truth.log_partition, truth.moments)
        if seed < 120:
            sets = ExactSampler().draw(model, 500, rng()).sets
            assert_frequencies(truth.counts(sets), 500, truth.probabilities)


@pytest.mark.parametrize(("side", "paths"), [(5, 8_512), (7, 575_780_564), (8, 789_360_053_252)])
def test_corner_to_corner_paths_are_counted(side, paths):
    """OEIS A007764."""
    found = estimate(on_route(street_grid(side, two_way=True), spread=0))
    assert round(math.exp(found.log_partition)) == paths


@pytest.mark.parametrize("stated", [lambda model: model, as_flow_rows])
def test_a_large_one_way_grid(stated):
    found = estimate(stated(on_route(street_grid(30, two_way=False), spread=0)))
    assert found.log_partition == pytest.approx(math.log(math.comb(58, 29)), rel=1e-13)
    assert found.visit_rates.sum() == pytest.approx(58)


@pytest.mark.parametrize("utility", [-3.0, 800.0])
def test_fifty_of_a_thousand(utility):
    found = estimate(visiting(ChoiceModel.from_terms(np.full(1000, utility)), 50, 50))
    assert_estimate(found, math.log(math.comb(1000, 50)) + 50 * utility, np.full(1000, 0.05))


def shuffled(model, order):
    places, rows = np.argsort(order), model.constraints
    rows = replace(rows, weights=rows.weights[:, order])
    pairs = places[model.graph.pairs]
    return ChoiceModel.from_terms(model.linear[order], pairs, model.couplings, rows)


def binary_tree(size):
    pairs = np.c_[np.arange(1, size), np.arange(size - 1) // 2]
    return ChoiceModel.from_terms(rng().normal(size=size), pairs, rng(1).normal(size=size - 1))


@pytest.mark.parametrize("model", [grid(10, 10), grid(6, 40), binary_tree(255)])
def test_the_order_of_the_sites_does_not_matter(model):
    model, order = visiting(model, 10, 10), rng().permutation(model.size)
    found, other = (estimate(m, max_bytes=30_000_000) for m in (model, shuffled(model, order)))
    assert other.log_partition == pytest.approx(found.log_partition, rel=1e-13)
    assert other.visit_rates == pytest.approx(found.visit_rates[order], abs=1e-12)


def test_a_quota_splits_the_sum_that_elimination_finds():
    model = grid(6, 9)
    parts = [estimate(visiting(model, *ends)) for ends in ((0, 19), (20, 26), (27, 54))]
    logs = np.array([each.log_partition for each in parts])
    moments = np.exp(logs - logsumexp(logs)) @ [each.moments for each in parts]
    assert_estimate(estimate(model), logsumexp(logs), moments)


def test_closed_sites_and_rival_pairs_keep_a_wide_tree_easy():
    """No two neighbours in a binary tree, whose root is closed."""
    size = 2**10 - 1
    weights = np.zeros((size, size))
    weights[np.arange(size), np.arange(size)] = 1
    weights[np.arange(1, size), np.arange(size - 1) // 2] = 1
    rows = Constraints(weights, np.full(size, -np.inf), np.r_[0, np.ones(size - 1)])
    without, with_root = 1, 1
    for _ in range(9):
        without, with_root = (without + with_root) ** 2, without**2
    found = estimate(ChoiceModel.from_terms(np.zeros(size), constraints=rows))
    assert found.log_partition == pytest.approx(math.log(without), rel=1e-13)


def test_a_chain_of_implications_holds_against_a_strong_pull():
    """Each site needs the next, and the last costs more than the first few gain."""
    size = 60
    weights = (np.eye(size) - np.eye(size, k=1))[:-1]
    rows = Constraints(weights, np.full(size - 1, -np.inf), np.zeros(size - 1))
    utility = np.r_[np.full(30, 20.0), np.full(30, -20.0)]
    sets = np.triu(np.ones((size + 1, size)))
    total = logsumexp(sets @ utility)
    found = estimate(ChoiceModel.from_terms(utility, constraints=rows))
    assert_estimate(found, total, np.exp(sets @ utility - total) @ sets)


def test_a_network_that_is_too_wide_is_refused():
    with pytest.raises(OutOfReach, match="decision diagram"):
        estimate(on_route(street_grid(20, two_way=True)), max_bytes=50_000_000)


def with_links(route, *links):
    tails, heads = np.r_[np.c_[route.tails, route.heads], links].T.copy()
    return replace(route, tails=tails, heads=heads, nodes=route.nodes + 2)


def test_links_that_no_path_can_use_cost_no_reach():
    route = street_grid(30, two_way=False)
    found = estimate(on_route(with_links(route, (7, 7), (route.sink, route.source)), spread=0))
    assert found.log_partition == pytest.approx(math.log(math.comb(58, 29)), rel=1e-13)
    town = street_grid(14, two_way=True)
    bypass = replace(with_links(town, (196, town.source), (196, 197)), source=196, sink=197)
    assert np.flatnonzero(estimate(on_route(bypass)).visit_rates).tolist() == [729]


def test_a_wide_network_whose_end_is_closed_has_no_path():
    model = on_route(route := street_grid(14, two_way=True))
    closed = Constraints(1.0 * (route.heads == route.sink)[None], *np.zeros((2, 1)), route=route)
    with pytest.raises(NoAllowedSet):
        estimate(replace(model, constraints=closed))


def test_a_one_way_grid_with_a_few_two_way_streets_is_swept_downstream():
    route = street_grid(16, two_way=False)
    model = on_route(with_links(route, *np.c_[route.heads, route.tails][:10]), spread=0)
    assert estimate(model, max_bytes=10_000_000).log_partition > math.log(math.comb(30, 15))


def test_kept_plans_stay_within_the_allowance():
    exact, free = ExactSampler(max_bytes=3_000_001), ChoiceModel.from_terms(np.zeros(1000))
    models = [visiting(free, size, size) for size in range(40, 60)]
    for model in models:
        exact.cost(model, rng())
    kept = [plan.nbytes for key, plan in sampler._plans.items() if key[0] == exact.max_bytes]
    assert 2_000_000 < sum(kept) <= exact.max_bytes


def test_an_interdiction_game_of_any_size_has_a_path():
    for size in [*range(1, 100, 3), 500]:
        game = generate("interdiction", size, seed=size)
        model = game.followers[0].model
        assert len(set(game.sites)) == size
        assert model.constraints.route.allow(ExactSampler().draw(model, 5, rng()).sets).all()


@pytest.mark.parametrize("scale", [1e-305, 1.0, 1e12])
def test_weights_of_any_size_with_rounding_noise(scale):
    weights, ends = np.array([[0.1, 0.2, 0.3, 0.1, 1e-18, 1e-17]]), np.array([[0.3], [0.3]])
    model = replace(random_model(0, 6), constraints=Constraints(weights, *ends))
    truth = BruteForce(model)
    found = estimate(replace(model, constraints=Constraints(scale * weights, *scale * ends)))
    assert_estimate(found, truth.log_partition, truth.moments)


@pytest.mark.parametrize(("density", "strength"), [(0.02, 1), (0.02, 300), (0.2, 1), (1, 1)])
def test_a_route_with_a_budget_and_couplings_matches_its_listed_paths(density, strength):
    route, minutes = street_grid(5, two_way=True), rng().integers(1, 9, (1, 80)) / 2
    rows = Constraints(minutes, np.array([20.0]), np.array([35.0]), route=route)
    model = replace(random_model(1, 80, density, strength), constraints=rows)
    sets = np.array([np.isin(np.arange(80), list(p)) for p in simple_paths(route, route.source)])
    sets = sets[np.abs(sets @ minutes[0] - 27.5) <= 7.5]
    statistics = np.c_[sets, sets[:, model.graph.pairs].all(axis=2)]
    utilities = statistics @ model.parameters
    total = logsumexp(utilities)
    assert_estimate(estimate(model), total, np.exp(utilities - total) @ statistics)


def test_many_rival_pairs_leave_so_few_sets_that_a_diagram_is_quicker():
    """At most one site from each of two groups of 25, stated pair by pair."""
    pairs = np.argwhere(np.triu(np.arange(50) % 2 == np.arange(50)[:, None] % 2, 1))
    weights, utility = np.eye(50)[pairs].sum(axis=1), rng().normal(size=50)
    rows = Constraints(weights, np.zeros(len(pairs)), np.ones(len(pairs)))
    model = ChoiceModel.from_terms(utility, constraints=rows)
    totals = 1 + np.exp(utility).reshape(25, 2).sum(axis=0)
    assert_estimate(estimate(model), np.log(totals).sum(), np.exp(utility) / np.tile(totals, 25))
    assert ExactSampler().cost(model, rng()) < 1e-3


def test_the_oracle_agrees_on_small_games():
    """The solver lists every allowed set where there are few, and else the five best."""
    for seed in range(200):
        model, truth = small_game(seed, strengths=[0.5])
        oracle, best = Oracle(Solver(), model), np.sort(truth.utilities)[::-1]
        threshold = best[4] if len(best) > 8 else oracle.lowest
        cell, listed = oracle.open(threshold), set()
        while len(points := cell.ask()):
            listed |= {x.tobytes() for x in points[model.utility(points) > threshold - 1e-9]}
        assert listed == {x.tobytes() for x in truth.sets[truth.utilities > threshold - 1e-9]}
        if len(best):
            exact = estimate(model)
            found = XorSampler().estimate(model, 4096, rng(), normalise=True)
            assert_estimate(exact, truth.log_partition, truth.moments)
            assert (
                abs(found.log_partition - exact.log_partition)
                < 6 * found.log_partition_error + 1e-9
            ), seed
            assert (abs(found.moments - exact.moments) < 6 * found.moment_errors + 1e-9).all(), seed


def test_too_many_densely_coupled_sets_are_refused_before_they_are_built():
    with pytest.raises(OutOfReach, match=r"diagram has [\d,]+ nodes after"):
        estimate(visiting(random_model(0, 50, density=1), 7, 7))
