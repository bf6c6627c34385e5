"""A pool follows from the top sets, tau and the parities, whoever lists it; and its arithmetic."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qrgame import Solver
from qrgame.samplers.xor import scan
from qrgame.samplers.xor.bounds import BOUND_RISK, delta_of, gamma_of, hashed_bound, least_mu
from qrgame.samplers.xor.parities import Parities
from tests.support.pools import as_keys, check_pool, parities_met
from tests.support.truth import BruteForce, every_set, random_model

quick = settings(max_examples=40)


def test_the_solver_lists_the_pool_that_brute_force_does():
    for seed in range(36):
        strength = (0.3, 1.0, 5.0)[seed // 3 % 3]
        model = random_model(seed, 1 + seed % 10, 0.3 + seed % 7 / 8, strength, 0, seed // 10 % 2)
        check_pool(model, seed, Solver())


@pytest.mark.parametrize("seed", range(3))
def test_bundled_products_are_exact(seed):
    model = random_model(seed, 10, density=1.0, strength=0.1, mean=-1)
    model.parameters[-3:] = 4, -5, 6
    check_pool(model, seed, Solver())


def test_the_scan_lists_the_same_pool():
    for seed in range(39):
        model = random_model(seed, 1 + seed % 13, strength=0.8, constrained=seed % 2)
        check_pool(replace(model, offset=seed), seed, Solver(), by_scan=True, mu=40)


@quick
@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([3, 7, 15]))
def test_a_scan_finds_what_passes_each_level(seed, size, block_bits):
    model = random_model(seed, size)
    truth = BruteForce(model)
    parities = Parities(size, np.random.default_rng(seed))
    level = min(seed % 3, len(parities))
    thresholds = truth.utilities.max() - 1.5 - np.arange(len(parities) + 1)
    met = parities_met(truth.sets, parities.rows)
    expected = truth.sets[(met >= level) & (truth.utilities >= thresholds[met])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "_BLOCK_BITS", block_bits)
        batches = list(scan.scan(model, parities.cell(level), thresholds))
    assert as_keys(np.concatenate([expected[:0], *batches])) == as_keys(expected)


@quick
@given(st.integers(0, 10**6), st.integers(1, 9))
def test_row_reduction_keeps_every_cell(seed, size):
    rng = np.random.default_rng(seed)
    sets = every_set(size)
    parities = Parities(size, rng)
    met = parities_met(sets, parities.rows)
    assert len(parities) == met.max()
    assert (parities.met(sets) == met).all()
    count = seed % (len(parities) + 1)
    required, optional = parities.reduced(count, rng.permutation(size))
    inside = met >= count
    assert ((parities_met(sets, required) == len(required)) == inside).all()
    assert (parities_met(sets[inside], optional) == met[inside] - count).all()
    assert np.count_nonzero(required[:, :-1].sum(axis=0) == 1) >= len(required)


def test_a_set_meets_k_parities_with_probability_one_in_two_to_the_k():
    rng = np.random.default_rng(0)
    count = 4000
    met = np.array([Parities(2, rng).met(every_set(2)[:2]) for _ in range(count)])
    for first, second in [(1, 0), (0, 3), (1, 1), (2, 3)]:
        chance = 0.5 ** (first + second)
        seen = np.mean((met >= [first, second]).all(axis=1))
        assert abs(seen - chance) < 5 * math.sqrt(chance / count)


def test_delta_matches_its_worked_values():
    bare = [delta_of(mu, rejecting=False) for mu in (32, 128, 1024)]
    assert bare == pytest.approx([1.305, 1.072, 1.009], abs=5e-4)
    assert least_mu(1.15, 0.1, rejecting=True) == 106


@quick
@given(st.floats(1.001, 3), st.floats(0.001, 0.5), st.booleans())
def test_the_pool_size_is_the_least_that_achieves_delta_and_gamma(delta, gamma, rejecting):
    def achieves(mu, rounding):
        return delta_of(mu, rejecting=rejecting) <= delta and gamma_of(mu) <= gamma + rounding

    mu = least_mu(delta, gamma, rejecting=rejecting)
    assert achieves(mu, 1e-15)
    assert mu == 4 or not achieves(mu - 1, -1e-15)


def test_the_hashed_bound_is_seldom_too_high_and_never_far_too_low():
    rng = np.random.default_rng(0)

    def weigh(tau, cap):
        return min(rng.poisson(math.exp(min(7 - tau, 30))), cap)

    bounds = np.array([hashed_bound(weigh, low=-100, high=300) for _ in range(500)])
    assert np.mean(bounds > 7) <= BOUND_RISK
    assert bounds.min() > 7 - 4
