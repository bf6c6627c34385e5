"""XOR-CD with the settings of the paper's appendix B.2.1."""

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.learning.data import Data
from qrgame.learning.likelihood import Point
from qrgame.learning.sums import Family
from qrgame.runtime.arrays import Floats
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.base import Sampler

ITERATIONS = 250
LEARNING_RATE = 0.01
SAMPLES = 80
_MOST_SECONDS = 3600


def contrastive_divergence(
    data: Data, family: Family, features: Floats, sampler: Sampler, rng: Generator
) -> tuple[Point, Floats]:
    """The point and the feature weights, after SGD on one sheet of rewards at a time.

    Features and rewards keep their own units, W is a full symmetric matrix, nothing is shrunk, and
    periods have no levels.
    """
    size, unit = family.graph.size, data.frame.reward_unit or 0.0
    weight = rng.uniform(0, 1) if unit else 0.0
    feature_weights = rng.uniform(0.1, 1, len(features))
    # A coupling is two entries of W.
    entries = np.r_[np.ones(size), np.full(len(family.graph.pairs), 2)]
    parameters = entries * rng.uniform(0.1, 1, len(entries))
    _refuse_if_slow(family.model(parameters[:size], parameters[size:]), sampler, rng.spawn(1)[0])
    sheets = data.sheets[data.schemes]
    for sheet in np.resize(rng.permutation(np.unique(sheets)), ITERATIONS):
        check_deadline()
        batch = sheets == sheet
        scheme = data.schemes[batch.argmax()]
        rewards = unit * data.posted[scheme]
        linear = parameters[:size] + feature_weights @ features + weight * rewards
        model = family.model(linear + data.closures[scheme], parameters[size:])
        observed = model.moments(data.sets, batch / batch.sum())
        step = LEARNING_RATE * (observed - sampler.estimate(model, SAMPLES, rng).moments)
        parameters += entries * step
        feature_weights += features @ step[:size]
        weight += rewards @ step[:size]
    utilities, levels = (
        parameters[:size] + feature_weights @ features,
        np.zeros(data.levels.max() + 1),
    )
    point = Point(
        utilities[None], np.array([weight * unit]), levels, parameters[size:], np.zeros((2, 1))
    )
    return point, feature_weights


def _refuse_if_slow(start: ChoiceModel, sampler: Sampler, rng: Generator) -> None:
    """`learn` makes two runs, one for the held-out score."""
    try:
        if (seconds := 2 * ITERATIONS * sampler.cost(start, rng)) > _MOST_SECONDS:
            raise OutOfReach(f"they would take about {seconds / 3600:.1f} hours")
    except OutOfReach as reason:
        raise OutOfReach(
            f"the paper's settings couple all {len(start.couplings):,} pairs of sites and sample "
            f"{2 * ITERATIONS} times, which is beyond {sampler.name}: {reason}. Keep fewer sites "
            "(--top), name --sampler gibbs, which has no guarantee, or leave out --paper"
        ) from None
