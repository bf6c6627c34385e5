"""The pool depends only on the model, tau and the parities: every plan must list the same one."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qrgame import ChoiceModel, Constraints, Solver, XorSampler
from qrgame.oracle.queries import Oracle
from qrgame.samplers.xor.bounds import delta_of, gamma_of, least_mu
from qrgame.samplers.xor.full_scan import full_scan
from qrgame.samplers.xor.parities import Parities
from qrgame.samplers.xor.plan import Plan
from qrgame.samplers.xor.pool import PoolBuilder
from qrgame.samplers.xor.pruned_scan import budgets, pruned_scan
from qrgame.samplers.xor.search import Known
from qrgame.samplers.xor.survey import Survey, guess_survey, prove_survey
from tests.support.truth import BruteForce, every_set, random_model

quick = settings(derandomize=True, deadline=None, max_examples=60)


def parities_met(sets, rows):
    holds = (sets.astype(int) @ rows[:, :-1].T.astype(int)) % 2 == rows[:, -1]
    return np.cumprod(holds, axis=1).sum(axis=1)


def as_keys(sets):
    return sorted(x.tobytes() for x in sets)


def pool_by_brute_force(truth, tau, parities):
    levels = np.maximum(np.floor((tau - truth.utilities) / math.log(2)), 0)
    member = parities_met(truth.sets, parities.rows) >= levels
    weights = truth.utilities + levels * math.log(2)
    return {x.tobytes(): w for x, w in zip(truth.sets[member], weights[member], strict=True)}


def check_pool(model, seed, solver, *, every_cell=True, blind=False, allowed=None, mu=4):
    """With `blind`, the search finds nothing and nothing is proved: the solver does it all."""
    rng = np.random.default_rng(seed)
    truth = BruteForce(model, allowed)
    oracle = Oracle(solver, model)
    if blind:
        nothing_above = truth.utilities.max() + 1
        survey = Survey(
            model,
            Known.among(model, truth.sets[:1]),
            nothing_above,
            truth.sets[:0],
            -math.inf,
            scannable=allowed is None,
        )
    else:
        survey = prove_survey(oracle, guess_survey(oracle, rng))
        assert survey.log_lower <= truth.log_partition + 1e-9
        assert as_keys(survey.known.above(survey.floor).sets) == as_keys(
            truth.sets[truth.utilities >= survey.floor]
        )
    tau, parities = truth.log_partition - math.log(mu) - 0.01, Parities(model.size, rng)
    pool = PoolBuilder(oracle, Plan(survey, tau, every_cell), parities).run()
    listed = {x.tobytes(): w for x, w in zip(pool.sets, pool.log_weights, strict=True)}
    assert listed == pytest.approx(pool_by_brute_force(truth, tau, parities))
    assert len(listed) == len(pool.sets)
    assert oracle.solves > 0


@pytest.mark.parametrize("batch", range(10))
def test_the_milp_path_lists_the_pool_that_brute_force_does(batch):
    for seed in range(30 * batch, 30 * batch + 30):
        size, strength = 1 + seed % 11, (0.3, 1.0, 5.0)[seed % 3]
        model = random_model(seed, size, 0.3 + seed % 7 / 8, strength, constrained=seed % 2)
        check_pool(model, seed, Solver(), blind=seed % 4 < 2)


@pytest.mark.parametrize("seed", range(4))
def test_bundled_products_are_exact(seed):
    model = random_model(seed, 12, density=1.0, strength=0.1, mean=-1)
    model.parameters[-3:] = 4, -5, 6
    check_pool(model, seed, Solver(), blind=True)


@pytest.mark.parametrize("seed", range(20))
def test_scans_list_the_same_pool(seed):
    model = random_model(seed, 10 + seed % 7, strength=0.8, constrained=seed % 2)
    check_pool(replace(model, offset=seed), seed, Solver(), every_cell=False, mu=40)


@quick
@given(st.integers(0, 10**6), st.integers(1, 16), st.booleans())
def test_a_full_scan_finds_what_passes_each_level(seed, size, constrained):
    model = random_model(seed, size, constrained=constrained)
    truth, parities = BruteForce(model), Parities(size, np.random.default_rng(seed))
    level = min(seed % 3, parities.nest.end - 1)
    thresholds = truth.utilities.max() - 1.5 - np.arange(parities.nest.end)
    met = parities_met(truth.sets, parities.rows)
    expected = truth.sets[(met >= level) & (truth.utilities >= thresholds[met])]
    found = np.concatenate(list(full_scan(model, parities, level, thresholds)))
    assert as_keys(found) == as_keys(expected)


@quick
@given(st.integers(0, 10**6), st.integers(2, 14), st.integers(1, 5), st.booleans())
def test_a_pruned_scan_misses_nothing(seed, size, groups, constrained):
    model = random_model(seed, size, seed % 10 / 9, 0.3, mean=-2, constrained=constrained)
    truth, parities = BruteForce(model), Parities(size, np.random.default_rng(seed))
    level, threshold = seed % parities.nest.end, truth.utilities.max() - seed % 13 - 0.1
    met = parities_met(truth.sets, parities.rows)
    expected = set(as_keys(truth.sets[(met >= level) & (truth.utilities >= threshold)]))
    for budget in budgets(model, truth.sets[truth.utilities.argmax()]):
        batches = pruned_scan(budget, groups, parities, level, threshold)
        found = np.concatenate([truth.sets[:0], *batches])
        assert expected <= set(as_keys(found))
        assert (parities_met(found, parities.rows) >= level).all()


@quick
@given(st.integers(0, 10**6), st.integers(1, 9))
def test_row_reduction_keeps_the_solutions(seed, size):
    rng, sets = np.random.default_rng(seed), every_set(size)
    parities = Parities(size, rng)
    met = parities_met(sets, parities.rows)
    assert parities.nest.end == met.max() + 1
    assert (parities.met(sets) == met).all()
    count = seed % parities.nest.end
    rows, pivots = parities.reduced(count, rng.permutation(size))
    assert ((parities_met(sets, rows) == len(rows)) == (met >= count)).all()
    assert (rows[:, pivots] == np.eye(len(rows))).all()


@pytest.mark.parametrize(("size", "mean", "constrained"), [(26, -3, False), (30, -1, True)])
def test_scans_and_solver_agree_past_brute_force(size, mean, constrained):
    model = random_model(size, size, 0.08, 0.6, mean)
    if constrained:
        model = replace(model, constraints=Constraints(np.ones((1, size)), *np.full((2, 1), 3.0)))
    results = [
        XorSampler(delta=3, gamma=0.5, every_cell=every_cell).draw(
            model, 8, np.random.default_rng(0)
        )
        for every_cell in (False, True)
    ]
    assert (results[0].sets == results[1].sets).all()
    assert results[0].milp_solves < results[1].milp_solves


@pytest.mark.parametrize(("seed", "constrained"), [(0, False), (1, True)])
def test_frequencies_over_independent_pools_are_within_delta(seed, constrained):
    model, count = random_model(seed, 6, constrained=constrained), 6000
    truth, sampler = BruteForce(model), XorSampler(delta=1.31, gamma=0.2, pool_per_draw=True)
    draws = sampler.draw(model, count, np.random.default_rng(seed))
    expected = count * truth.probabilities
    noise = 4.5 * np.sqrt(expected * draws.delta) + 2
    assert draws.delta <= 1.31
    assert (truth.counts(draws.sets) <= expected * draws.delta + noise).all()
    assert (truth.counts(draws.sets) >= expected / draws.delta - noise).all()


def test_delta_matches_its_worked_values():
    assert [delta_of(mu) for mu in (32, 128, 1024)] == pytest.approx(
        [1.305, 1.072, 1.009], abs=5e-4
    )


@quick
@given(st.floats(1.001, 3), st.floats(0.001, 0.5))
def test_the_pool_size_is_the_least_that_achieves_delta_and_gamma(delta, gamma):
    mu = least_mu(delta, gamma)
    assert delta_of(mu) <= delta and gamma_of(mu) <= gamma + 1e-9
    assert mu == 4 or delta_of(mu - 1) > delta or gamma_of(mu - 1) > gamma


def test_hashing_finds_the_scale_of_a_flat_constrained_model():
    half = Constraints(np.ones((1, 26)), np.array([13.0]), np.array([13.0]))
    model = ChoiceModel.from_terms(np.zeros(26), constraints=half)
    estimate = XorSampler().estimate(model, 1024, np.random.default_rng(0))
    assert estimate.risk == 0.05
    error = abs(estimate.log_partition - math.log(math.comb(26, 13)))
    assert error < 4 * estimate.log_partition_error < 0.6
