"""The envelope sampler: draws, moments and log Z from one pool.

With H the listed sets' weight in units of exp(tau), and N the number of sets drawn,

    Z = exp(tau) (H + the mean of N),

and N is Poisson. So H + N is unbiased, and Garwood's interval for that mean is a true one for Z.
"""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.envelope.pool import PoissonPool, gather, predicted_seconds
from qrgame.samplers.envelope.relaxation import relax
from qrgame.samplers.envelope.subtrees import FittedSubtree, Subtree
from qrgame.samplers.envelope.tree import beam
from qrgame.samplers.mcmc.allowed import refuse_unseen
from qrgame.samplers.mcmc.chains import REPLICATES

MAX_SITES = 600
"""Newton's method takes time cubic in the sites, and `cost` should answer within a second."""
_LEAST_DRAWS = 512
"""A smaller pool would have too few scouts to steer by."""
_MOST_CELLS = 1 << 26
"""Draws times sites, in one pool."""
_BEAM_PER_SITE = 8
"""This many nodes for each site guess log Z to about 0.3."""
_PEAKED_SHARE = 0.9
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class EnvelopeSampler:
    """Exact, independent draws from dense and strongly coupled models, under linear constraints."""

    executor: Executor | None = None
    """Shares out the subtrees of a hard model. The answer is the same with any, or none."""
    name = "envelope"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle does not hold the executor."""
        return type(self), ()

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        root, guess = _pilot(model)
        return predicted_seconds(root, guess - math.log(10_000), 10_000)

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        batches = [np.zeros((0, model.size), dtype=bool)]
        missing = count
        while missing > 0:
            pool = self._pool(model, 1.25 * missing, rng)
            copies = rng.poisson(np.exp(pool.utilities - pool.threshold))
            sets = np.concatenate([pool.listed.repeat(copies, axis=0), pool.drawn])
            batches.append(sets[rng.permutation(len(sets))[:missing]])
            missing -= len(sets)
        return Draws(guarantee="bounded", delta=1.0, sets=np.concatenate(batches))

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        """log Z always comes too. Two of its errors, either way, cover the exact 95% interval."""
        pool = self._pool(model, effort, rng)
        listed = np.exp(pool.utilities - pool.threshold)
        worth = listed.sum() + len(pool.drawn)
        low, high = listed.sum() + poisson_interval(len(pool.drawn))
        return Estimate(
            guarantee="bounded",
            delta=1.0,
            model=model,
            replicates=_replicates(model, pool, rng),
            log_partition=pool.threshold + math.log(worth),
            log_partition_error=math.log(max(high / worth, worth / low)) / 2,
            sets=np.concatenate([pool.listed, pool.drawn]),
            weights=np.append(listed, np.ones(len(pool.drawn))) / worth,
            resolution=1 / worth,
            peaked=listed.sum() > _PEAKED_SHARE * worth,
        )

    def _pool(self, model: ChoiceModel, draws: float, rng: Generator) -> PoissonPool:
        """One that is worth half as many draws, at least. The scouts alone judge that."""
        root, guess = _pilot(model)
        draws = min(max(draws, _LEAST_DRAWS), _MOST_CELLS / model.size)
        threshold = guess - math.log(draws)
        while True:
            pool = gather(root, threshold, draws, rng, self.executor)
            if pool.log_worth > math.log(draws / 2):
                return pool
            if pool.threshold < _least_utility(model) and not len(pool.listed):
                raise NoAllowedSet
            threshold = pool.threshold + max(pool.log_worth, 0) - math.log(draws)


def poisson_interval(count: int, risk: float = 0.05) -> Floats:
    """Garwood's: it holds the mean with a chance of at least 1 - risk, whatever the mean."""
    from scipy.special import gammaincinv

    low = gammaincinv(count, risk / 2) if count else 0.0
    return np.array([low, gammaincinv(count + 1, 1 - risk / 2)])


class _Pilot(NamedTuple):
    root: FittedSubtree
    guess: float
    """At log Z. It sets the first threshold, and no guarantee rests on it."""


_pilots: WeakKeyDictionary[ChoiceModel, tuple[Floats, _Pilot]] = WeakKeyDictionary()
"""So that `cost` and the call that follows it fit once. Each has a copy of its parameters."""


def _pilot(model: ChoiceModel) -> _Pilot:
    """It follows from the model alone."""
    refuse_unseen(model, EnvelopeSampler.name)
    if model.size > MAX_SITES:
        raise OutOfReach(f"envelope takes at most {MAX_SITES} sites")
    parameters, pilot = _pilots.get(model, (model.parameters, None))
    if pilot is None or not np.array_equal(parameters, model.parameters):
        relaxation = relax(model)
        root = Subtree.whole(relaxation).fitted(relaxation)
        leaves = beam(root.tree, _BEAM_PER_SITE * model.size, np.random.default_rng(0))
        _, logs = root.allowed(leaves.sets(), leaves.logs)
        pilot = _Pilot(root, float(np.logaddexp.reduce(logs, initial=_least_utility(model))))
        _pilots.clear()
        _pilots[model] = model.parameters.copy(), pilot
    return pilot


def _least_utility(model: ChoiceModel) -> float:
    return float(model.offset + model.parameters.clip(max=0).sum())


def _replicates(model: ChoiceModel, pool: PoissonPool, rng: Generator) -> Floats:
    """Rows with the mean and the variance of the pool's moments, which are a ratio of two sums.

    Dealt at random, the drawn sets make independent Poisson processes.
    """
    listed = np.exp(pool.utilities - pool.threshold)
    worth = listed.sum() + len(pool.drawn)
    hands = rng.integers(REPLICATES, size=len(pool.drawn))
    sums = np.array([_sums(model, pool.drawn[hands == k]) for k in range(REPLICATES)])
    moments = (model.moments(pool.listed, listed) + sums.sum(axis=0)) / worth
    deviations = sums - np.outer(np.bincount(hands, minlength=REPLICATES), moments)
    return np.asarray(moments + (deviations - deviations.mean(axis=0)) * (REPLICATES / worth))


def _sums(model: ChoiceModel, sets: Sets) -> Floats:
    """Of the statistics, by a matrix product. Single precision holds such counts exactly."""
    check_deadline()
    visits = sets.astype(np.float32)
    together = visits.T @ visits
    return np.append(together.diagonal(), together[tuple(model.graph.pairs.T)]).astype(float)
