"""XOR-CD with the settings of the paper's appendix B.2.1.

It is stochastic gradient ascent on the log-likelihood. Each step takes one sheet of rewards, and
moves by the statistics of the sets seen under it, less those of a sample from the model. Features
and rewards keep their own units, W is a full symmetric matrix, and nothing is shrunk.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.base import Sampler

ITERATIONS = 250
LEARNING_RATE = 0.01
SAMPLES = 80
_LARGEST_PLAIN_START = 24
"""On more sites the first couplings are divided by their number. The paper's would make a magnet
with two phases, all sites on or few, which no hashed core can sample and 250 steps do not leave."""
_MOST_SECONDS = 3600


class Batch(NamedTuple):
    """The sets that were chosen under one sheet of rewards."""

    sets: Sets
    rewards: Floats
    offsets: Floats
    """Known parts of the sites' utilities, such as a closure's."""


class Learned(NamedTuple):
    model: ChoiceModel
    """With no rewards. Its utilities include the features' part."""
    reward_weight: float
    feature_weights: Floats


def contrastive_divergence(
    blank: ChoiceModel, batches: Sequence[Batch], features: Floats, sampler: Sampler, rng: Generator
) -> Learned:
    """`blank` gives the pairs and the constraints. `features` has a row for each."""
    size = blank.size
    reward_weight = rng.uniform(0, 1)
    feature_weights = rng.uniform(0.1, 1, len(features))
    # A coupling is two entries of W.
    entries = np.r_[np.ones(size), np.full(len(blank.couplings), 2)]
    parameters = entries * rng.uniform(0.1, 1, len(entries))
    if size > _LARGEST_PLAIN_START:
        parameters[size:] /= size

    def model_under(rewards: Floats, offsets: Floats) -> ChoiceModel:
        linear = parameters[:size] + feature_weights @ features + reward_weight * rewards + offsets
        return blank.with_parameters(np.r_[linear, parameters[size:]])

    _refuse_if_slow(blank.with_parameters(parameters.copy()), sampler, rng.spawn(1)[0])
    observed = [blank.moments(b.sets, np.full(len(b.sets), 1 / len(b.sets))) for b in batches]
    for number in np.resize(rng.permutation(len(batches)), ITERATIONS).tolist():
        check_deadline()
        batch = batches[number]
        sampled = sampler.estimate(model_under(batch.rewards, batch.offsets), SAMPLES, rng).moments
        step = LEARNING_RATE * (observed[number] - sampled)
        parameters += entries * step
        feature_weights += features @ step[:size]
        reward_weight += float(batch.rewards @ step[:size])
    return Learned(model_under(np.zeros(size), np.zeros(size)), reward_weight, feature_weights)


def _refuse_if_slow(start: ChoiceModel, sampler: Sampler, rng: Generator) -> None:
    try:
        if (seconds := ITERATIONS * sampler.cost(start, rng)) > _MOST_SECONDS:
            raise OutOfReach(f"they would take about {seconds / 3600:.1f} hours")
    except OutOfReach as reason:
        raise OutOfReach(
            f"the paper's settings couple all {len(start.couplings):,} pairs of sites and sample "
            f"{ITERATIONS} times, which is beyond {sampler.name}: {reason}. Keep fewer sites "
            "(--top), name --sampler gibbs, which has no guarantee, or leave out --paper"
        ) from None
