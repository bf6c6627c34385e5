import json
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logsumexp
from scipy.stats import binom

from qrgame.formats.game_file import load_game
from qrgame.formats.uai import read_uai
from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.runtime.deadline import time_limit
from qrgame.runtime.errors import NoAllowedSet, OutOfReach, OutOfTime
from qrgame.runtime.numerics import logistic
from qrgame.samplers.exact import ExactSampler, dense, elimination, sampler, wide
from qrgame.samplers.exact.dense import Brancher
from qrgame.samplers.exact.diagram import plan_diagram
from qrgame.samplers.exact.ordering import best_order, sweeps
from tests.support.truth import BruteForce, random_model, reference

seeded = settings(max_examples=60)
seeds = st.integers(0, 10**6)
models = st.builds(
    random_model,
    seeds,
    size=st.integers(1, 12),
    density=st.sampled_from([0.0, 0.2, 0.5, 1.0]),
    strength=st.sampled_from([0.0, 1.0, 10.0, 100.0, 1000.0]),
    mean=st.sampled_from([0.0, -3.0, -40.0, -1000.0, 1000.0]),
)


def rng(seed=0):
    return np.random.default_rng(seed)


def estimate(model, **options):
    return ExactSampler(**options).estimate(model, 1, rng())


def visiting(model, least, most=np.inf):
    rows = Constraints(np.ones((1, model.size)), np.array([least], float), np.array([most], float))
    return replace(model, constraints=rows)


def grid(rows, columns):
    sites = np.arange(rows * columns).reshape(rows, columns)
    pairs = np.r_[
        np.c_[sites[:-1].ravel(), sites[1:].ravel()],
        np.c_[sites[:, :-1].ravel(), sites[:, 1:].ravel()],
    ]
    values = rng().normal(size=sites.size + len(pairs))
    return ChoiceModel.from_terms(values[: sites.size], pairs, values[sites.size :])


def bipartite(side):
    pairs = np.argwhere(np.ones((side, side))) + np.array([0, side])
    return ChoiceModel.from_terms(rng().normal(size=2 * side), pairs, rng(1).normal(size=side**2))


def alike(size, utility, coupling, counts):
    """A model of interchangeable sites, with log Z and moments from binomial coefficients."""
    pairs = np.transpose(np.triu_indices(size, 1))
    model = ChoiceModel.from_terms(np.full(size, utility), pairs, np.full(len(pairs), coupling))
    k = np.array(counts)
    logs = np.log([float(math.comb(size, each)) for each in counts])
    logs += utility * k + coupling * k * (k - 1) / 2
    chances = np.exp(logs - logsumexp(logs))
    site, pair = chances @ k / size, chances @ (k * (k - 1)) / (size * (size - 1))
    return model, logsumexp(logs), np.r_[np.full(size, site), np.full(len(pairs), pair)]


def by_elimination(model, nonempty):
    layout = elimination.EliminationTree(model.graph, best_order(model.graph, 10**6), 10**8)
    return elimination.Elimination(layout, nonempty)


def by_recomputing(model, nonempty):
    with patch.object(elimination, "_FEW_ENTRIES", 0):
        method = by_elimination(model, nonempty)
    method.tree.segments = [*range(0, model.size, 2), model.size]
    return method


def by_conditioning(model, nonempty):
    order = best_order(model.graph, 10**6)
    room = 8 * (3 * model.size + 2**order.width)
    return wide.plan_elimination(model.graph, order, nonempty, room, 10**6)


def by_one_product(model, nonempty):
    return dense.Dense(model.size, nonempty, 10**8)


def by_small_products(model, nonempty):
    method = dense.Dense(model.size, nonempty, 10**8)
    method.largest, method.most_branches = max(model.size - 4, 0), 8
    return method


def by_diagram(model, nonempty):
    return plan_diagram(model.graph, visiting(model, nonempty).constraints, 10**8)


each_method = pytest.mark.parametrize(
    "method",
    [
        by_elimination,
        by_recomputing,
        by_conditioning,
        by_one_product,
        by_small_products,
        by_diagram,
    ],
)


def assert_totals(found, log_partition, moments):
    assert found[0] == pytest.approx(log_partition, rel=1e-13, abs=1e-10)
    np.testing.assert_allclose(found[1], moments, rtol=0, atol=1e-10)


def assert_estimate(found, log_partition, moments):
    assert_totals((found.log_partition, found.moments), log_partition, moments)


def assert_frequencies(counts, draws, chances):
    """A correct sampler fails one time in a million."""
    least, most = binom.interval(1 - 1e-6 / len(counts), draws, np.minimum(chances, 1))
    assert np.all((least <= counts) & (counts <= most))


@each_method
@seeded
@given(models, st.booleans())
def test_each_method_matches_brute_force(method, model, nonempty):
    truth = BruteForce(visiting(model, nonempty))
    assert_totals(method(model, nonempty).totals(model), truth.log_partition, truth.moments)


@each_method
@pytest.mark.parametrize(
    ("mean", "nonempty"), [(0, False), (-1.5, True), (-4, True), (-1000, True)]
)
def test_each_method_draws_each_set_as_often_as_it_should(method, mean, nonempty):
    model = random_model(5, 7, mean=mean)
    truth = BruteForce(visiting(model, nonempty))
    sets = method(model, nonempty).draw(model, 20_000, rng())
    assert_frequencies(truth.counts(sets), 20_000, truth.probabilities)
    assert_frequencies(truth.counts(sets[:2_000]), 2_000, truth.probabilities)


@seeded
@given(seeds, st.integers(1, 11), st.integers(1, 4))
def test_any_linear_constraints_match_brute_force(seed, size, rows):
    random = rng(seed)
    weights = random.integers(-2, 4, (rows, size)) / 10
    lower = random.choice([-np.inf, -0.2, 0, 0.1, 0.3], rows)
    upper = np.maximum(lower, 0) + random.choice([0, 0.3, 0.6, np.inf], rows)
    model = replace(
        random_model(seed, size), constraints=Constraints(weights, lower, upper), offset=2.5
    )
    truth = BruteForce(model)
    if len(truth.sets):
        assert_estimate(estimate(model), truth.log_partition, truth.moments)
    else:
        with pytest.raises(NoAllowedSet):
            estimate(model)


@seeded
@given(models)
def test_a_branch_never_outweighs_its_bound(model):
    brancher = Brancher(model.linear, model.coupling_matrix(), nonempty=False)
    truth = BruteForce(model)
    codes = truth.sets[:, brancher.order] @ 2 ** np.arange(model.size)
    assert brancher.floor <= truth.log_partition + 1e-9
    branches = brancher.root()
    for fixed in range(min(model.size, 4)):
        for code, bound in zip(branches.codes, brancher.bounds(branches), strict=True):
            assert logsumexp(truth.utilities[codes % 2**fixed == code]) <= bound + 1e-9
        branches = brancher.split(branches)


@pytest.mark.parametrize("strength", [0.3, 10, 60, 1000])
def test_dense_and_sparse_methods_agree_past_brute_force(strength):
    model = random_model(3, 27, density=0.3, strength=strength)
    balanced = np.r_[-model.coupling_matrix().sum(axis=0) / 2, model.couplings]
    for each in model, model.with_parameters(balanced):
        found = by_one_product(each, False).totals(each)
        assert_totals(found, *by_elimination(each, False).totals(each))


@pytest.mark.parametrize(
    ("size", "utility", "coupling", "least", "most"),
    [
        (27, -1.0, 0.05, 0, 27),
        (36, -175.0, 10.0, 0, 36),  # everything or nothing, evenly
        (24, -800.0, 0.5, 1, 24),  # the empty set holds all the weight that a float can show
        (40, 0.3, -0.2, 4, 4),
        (50, 1000.0, 0.1, 3, 3),
        (18, 0.1, -0.03, 2, 16),
        (60, 0.1, 0.1, 58, 60),
    ],
)
def test_interchangeable_sites(size, utility, coupling, least, most):
    model, log_partition, moments = alike(size, utility, coupling, range(least, most + 1))
    assert_estimate(estimate(visiting(model, least, most)), log_partition, moments)


def test_one_site_from_each_region():
    regions = np.arange(60) % 4 == np.arange(4)[:, None]
    utility = rng().normal(size=60)
    rows = Constraints(regions * 1.0, np.ones(4), np.ones(4))
    totals = regions @ np.exp(utility)
    found = estimate(ChoiceModel.from_terms(utility, constraints=rows))
    assert_estimate(found, np.log(totals).sum(), np.exp(utility) / (totals @ regions))


def test_a_long_chain_matches_transfer_matrices():
    model = grid(1, 1200)
    state = np.array([0, model.linear[0]])
    for utility, coupling in zip(model.linear[1:], model.couplings, strict=True):
        state = np.logaddexp(state[0], state[1] + np.array([0, coupling])) + np.array([0, utility])
    assert estimate(model).log_partition == pytest.approx(logsumexp(state), rel=1e-13)


def test_moments_of_a_long_grid_are_the_slope_of_log_z_and_the_mean_of_draws():
    model, exact = grid(8, 150), ExactSampler()
    step = 1e-5 * rng(1).normal(size=len(model.parameters))
    below, at, above = (
        exact.estimate(model.with_parameters(model.parameters + k * step), 1, rng())
        for k in (-1, 0, 1)
    )
    assert above.log_partition - below.log_partition == pytest.approx(
        2 * step @ at.moments, abs=1e-10
    )
    sets = exact.draw(model, 2_000, rng()).sets
    assert_frequencies(model.moments(sets, np.ones(2_000)), 2_000, at.moments)


def test_a_sweep_reaches_a_grid_that_greedy_orders_do_not():
    assert best_order(grid(14, 200).graph, 2**26).width <= 15


@pytest.mark.parametrize("strength", [0.1, 10, 40, 70, 1000])
@pytest.mark.parametrize("shape", [(1, 9), (3, 3), (9, 10), (7, 23)])
def test_transfer_matrices_match_elimination_or_hand_over(shape, strength):
    model = grid(*shape)
    model = model.with_parameters(strength * model.parameters)
    general, order = by_elimination(model, False), next(sweeps(model.graph)).tolist()
    method = wide.Band(general.tree, False, wide.plan_transfers(model.graph, order, 10**8))
    assert_totals(method.totals(model), *general.totals(model))
    assert strength > 10 or method._multiply(model) is not None


def test_transfer_matrices_notice_a_weight_that_underflows_and_later_matters():
    """Every site of the first eight costs 140, and gives 149 back with one of the second."""
    pairs = np.c_[np.arange(8), np.arange(8, 16)]
    model = ChoiceModel.from_terms(np.repeat([-140.0, 0], 8), pairs, np.full(8, 149.0))
    transfers = wide.plan_transfers(model.graph, list(range(16)), 10**8)
    method = wide.Band(by_elimination(model, False).tree, False, transfers)
    truth = BruteForce(model)
    assert_totals(method.totals(model), truth.log_partition, truth.moments)


def test_work_cut_into_many_calls_gives_the_same_answer(monkeypatch):
    monkeypatch.setattr(elimination, "_ENTRIES_A_CALL", 8)
    monkeypatch.setattr(elimination, "_BLOCK", 2)
    monkeypatch.setattr(elimination, "_FEW_ENTRIES", 0)
    model = random_model(2, 12, density=0.4)
    method, truth = by_elimination(model, False), BruteForce(model)
    assert len(method.tree.stages(0, 12)) > 3
    assert_totals(method.totals(model), truth.log_partition, truth.moments)


def test_the_answer_is_marked_exact_and_depends_on_the_seed_alone():
    model, exact = grid(5, 6), ExactSampler()
    found = exact.estimate(model, 1, rng())
    assert (found.guarantee, found.delta, found.sets) == ("exact", 1.0, None)
    assert found.replicates.shape == (1, len(model.parameters))
    copy = pickle.loads(pickle.dumps(exact))
    assert np.array_equal(copy.draw(model, 50, rng()).sets, exact.draw(model, 50, rng()).sets)
    assert exact.draw(model, 0, rng()).sets.shape == (0, 30)


def test_a_graph_is_planned_once_and_its_plan_goes_with_it(monkeypatch):
    planned = []

    def counted(graph, *limits, **options):
        planned.append(graph)
        return best_order(graph, *limits, **options)

    monkeypatch.setattr(sampler, "best_order", counted)
    model, exact = grid(5, 10), ExactSampler()
    for scale in 1, 2, 3:
        exact.estimate(model.with_parameters(scale * model.parameters), 1, rng())
    assert planned == [model.graph]
    others = [grid(5, 10) for _ in range(20)]
    for each in [*others, model]:
        ExactSampler().cost(each, rng())
    assert planned.count(model.graph) == 1
    kept = len(sampler._plans)
    planned.clear()
    others.clear()
    assert len(sampler._plans) <= kept - 20


@pytest.mark.parametrize("model", [grid(7, 30), visiting(grid(4, 5), 3, 6)])
def test_threads_can_share_a_sampler(model):
    exact = ExactSampler()
    scaled = [model.with_parameters(k * model.parameters) for k in range(12)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda each: exact.estimate(each, 1, rng()).moments, scaled))
    assert np.array_equal(found, [estimate(each).moments for each in scaled])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (random_model(0, 116, density=1), "width of 115"),
        (grid(40, 40), "20 MB"),
        (visiting(grid(20, 20), 0, 30), "decision diagram .* 20 MB"),
        (replace(grid(1, 2), constraints=replace(Constraints.none(2), custom=print)), "custom"),
    ],
)
def test_what_is_out_of_reach_is_refused_with_the_reason(model, reason):
    exact = ExactSampler(max_bytes=20_000_000)
    for _ in range(2):
        with pytest.raises(OutOfReach, match=reason):
            exact.cost(model, rng())


def test_more_draws_than_fit_are_refused():
    with pytest.raises(OutOfReach, match="fewer"):
        ExactSampler().draw(grid(1, 1000), 10**7, rng())


@pytest.mark.parametrize(
    "model",
    [
        random_model(0, 27, 1, 0.2),
        grid(9, 25),
        grid(14, 30),
        bipartite(21),
        visiting(grid(4, 5), 0, 7),
    ],
)
def test_memory_stays_within_the_allowance(model):
    exact = ExactSampler(max_bytes=4_000_000)
    moments = exact.estimate(model, 1, rng()).moments  # compiles what it needs
    tracemalloc.start()
    try:
        estimate(model, max_bytes=4_000_000)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(moments, estimate(model).moments, rtol=0, atol=1e-10)


@pytest.mark.parametrize("model", [random_model(0, 36, 1), grid(5, 50), visiting(grid(5, 8), 4, 4)])
def test_a_time_limit_stops_it(model):
    with time_limit(0), pytest.raises(OutOfTime):
        estimate(model)


@pytest.mark.parametrize("name", ["Grids_15", "Grids_18", "DBN_12"])
def test_wide_models_match_their_published_answers(name):
    path = reference(f"real/uai/{name}.uai")
    found = estimate(read_uai(path))
    log10, marginals = (Path(f"{path}.{kind}").read_text().split() for kind in ("PR", "MAR"))
    assert found.log_partition / math.log(10) == pytest.approx(float(log10[-1]), rel=1e-5)
    assert found.visit_rates == pytest.approx(np.array(marginals[4::3], float), abs=1e-5)


def test_the_series_match_exp_and_log():
    odds = np.r_[np.linspace(-599, 599, 4001), rng().normal(0, 2, 4000)]
    chances, gains = np.transpose([logistic(each) for each in odds])
    np.testing.assert_allclose(chances, expit(odds), rtol=1e-13)
    np.testing.assert_allclose(gains, np.logaddexp(0, odds), rtol=1e-13)


def test_the_reference_games():
    expected = json.loads(reference("cases/expected.json").read_text())
    for name, answer in expected.items():
        game = load_game(reference(f"cases/{name}"))
        model = game.response(game.followers[0], game.rewards.initial)
        if model.size > 40:
            with pytest.raises(OutOfReach):
                estimate(model)
            continue
        found = estimate(model)
        assert found.log_partition == pytest.approx(answer["log_partition"], abs=1e-8), name
        assert found.visit_rates == pytest.approx(answer["visit_rates"], abs=1e-8), name
