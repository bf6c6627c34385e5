"""The envelope against brute force."""

import numpy as np
import pytest

from qrgame.samplers.envelope.marginal import sum_out
from qrgame.samplers.envelope.top import likeliest
from tests.support.frequencies import FALSE_ALARM, frequency_p_value
from tests.support.truth import BruteForce, random_model


@pytest.mark.parametrize("strength", [0.01, 1, 30])
def test_the_likeliest_sets_are_those_of_brute_force(strength):
    for seed in range(14):
        model = random_model(seed, 1 + seed, strength=strength, constrained=seed % 2)
        k = (1, 7, 300)[seed % 3]
        best = np.sort(BruteForce(model).utilities)[::-1][:k]
        np.testing.assert_allclose(model.utility(likeliest(model, k)), best, atol=1e-9)


@pytest.mark.parametrize("core", [[], [3, 1, 6], [6, 5, 4, 3, 2, 1, 0]])
def test_cores_that_are_filled_in_and_accepted_follow_the_model(core):
    model, rng = random_model(1, 7), np.random.default_rng(0)
    marginal = sum_out(model, np.array(core, dtype=int), np.ones((1, len(core)), dtype=bool))
    cores = np.zeros((20_000, 0), dtype=bool)
    if core:
        law = BruteForce(marginal.model)
        cores = rng.choice(law.sets, 20_000, p=law.probabilities)
    sets, logs = marginal.fill(cores, rng)
    assert logs.max() <= 0
    accepted = sets[rng.random(len(sets)) < np.exp(logs)]
    assert frequency_p_value(BruteForce(model), accepted) > FALSE_ALARM
