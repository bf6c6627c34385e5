"""A pool: every set above a threshold tau, and a Poisson process of the rest.

Nodes whose bound B is above exp(tau) are expanded. From each other node Poisson(B / exp(tau))
walkers start, and so each set with u <= tau turns up an independent Poisson(exp(u - tau)) number
of times. That holds for any tau and any splitting into subtrees, if neither looks at those
counts. Splitting uses no random number, and tau is steered by *scouts*: a share of the walkers that
is set apart, and so independent of the rest.
"""

import math
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.workers import run_all
from qrgame.samplers.envelope.relaxation import Relaxation
from qrgame.samplers.envelope.subtrees import FittedSubtree, Subtree
from qrgame.samplers.envelope.tree import STEP_SECONDS, Growth, grow, walk

_MOST_SECONDS = 600.0
"""For one pool, by operation counts."""
_SCOUTS = 1 / 16
"""For each walker that counts."""
_OVERSHOOT = 1.5
"""tau rises once a pool is worth this many times the draws that are wanted."""
_MOST_SPARE = 16384
"""Splitting cannot spare a tree the nodes that hold the draws, so it gets room for so many."""
_JOBS = 32
_JOB_SECONDS = 0.25
"""Subtrees are dealt to so many jobs, and again after so much work, whatever workers there are."""


class PoissonPool(NamedTuple):
    threshold: float
    listed: Sets
    """Every allowed set above the threshold, once."""
    utilities: Floats
    """Of the listed sets."""
    drawn: Sets
    """Each other allowed set, a Poisson(exp(u - threshold)) number of times."""
    scouts: int

    @classmethod
    def empty(cls, threshold: float, size: int) -> "PoissonPool":
        no_sets = np.zeros((0, size), dtype=bool)
        return cls(threshold, no_sets, np.zeros(0), no_sets, 0)

    @property
    def log_worth(self) -> float:
        """An estimate of log Z - threshold that is independent of `drawn`."""
        light = math.log(self.scouts / _SCOUTS) if self.scouts else -math.inf
        return float(np.logaddexp.reduce(self.utilities - self.threshold, initial=light))

    def raised(self, threshold: float, rng: Generator) -> "PoissonPool":
        """The pool that a threshold as high or higher would have given, by thinning."""
        share = math.exp(self.threshold - threshold)
        stays = self.utilities > threshold
        rates = np.exp(self.utilities[~stays] - threshold)
        fallen = self.listed[~stays].repeat(rng.poisson(rates), axis=0)
        return PoissonPool(
            threshold=threshold,
            listed=self.listed[stays],
            utilities=self.utilities[stays],
            drawn=np.concatenate([self.drawn[rng.random(len(self.drawn)) < share], fallen]),
            scouts=rng.binomial(self.scouts, share) + rng.poisson(_SCOUTS * rates.sum()),
        )

    def joined(self, other: "PoissonPool", draws: float, rng: Generator) -> "PoissonPool":
        """With the pool of other subtrees, and thinned if that is worth far more than `draws`."""
        if other.threshold > self.threshold:
            return other.joined(self, draws, rng)
        other = other.raised(self.threshold, rng)
        both = PoissonPool(
            threshold=self.threshold,
            listed=np.concatenate([self.listed, other.listed]),
            utilities=np.concatenate([self.utilities, other.utilities]),
            drawn=np.concatenate([self.drawn, other.drawn]),
            scouts=self.scouts + other.scouts,
        )
        surplus = both.log_worth - math.log(draws)
        return (
            both.raised(self.threshold + surplus, rng) if surplus > math.log(_OVERSHOOT) else both
        )


def gather(
    root: FittedSubtree, threshold: float, draws: float, rng: Generator, executor: Executor | None
) -> PoissonPool:
    """The model's pool at this threshold, or at a higher one if that is worth `draws` draws."""
    pool, subtrees, spent = _explore(root.relaxation, [root], threshold, draws, rng)
    if subtrees:
        predicted_seconds(root, pool.threshold, draws)  # it refuses what is hopeless
    while subtrees:
        if spent > _MOST_SECONDS:
            raise _too_loose()
        count = min(len(subtrees), _JOBS)
        jobs = [
            (root.relaxation, subtrees[k::count], pool.threshold, draws, own)
            for k, own in enumerate(rng.spawn(count))
        ]
        subtrees = []
        for part, left, seconds in run_all(executor, _explore, jobs, count * _JOB_SECONDS):
            pool = pool.joined(part, draws, rng)
            subtrees += left
            spent += seconds
    return pool


def predicted_seconds(root: FittedSubtree, threshold: float, draws: float) -> float:
    """Of `gather`, or OutOfReach."""
    seconds = root.predicted_seconds(threshold) + draws * root.size * STEP_SECONDS
    if seconds > _MOST_SECONDS:
        raise _too_loose()
    return seconds


def _too_loose() -> OutOfReach:
    return OutOfReach("couplings too strong for envelope: it would take over ten minutes")


def _explore(
    relaxation: Relaxation,
    subtrees: list[Subtree | FittedSubtree],
    threshold: float,
    draws: float,
    rng: Generator,
) -> tuple[PoissonPool, list[Subtree | FittedSubtree], float]:
    """One job, depth first: the pool of the finished subtrees, those left, and its work."""
    pool = PoissonPool.empty(threshold, len(relaxation.diagonal))
    seconds = 0.0
    spare = int(min(draws / 2, _MOST_SPARE))
    while subtrees and seconds < _JOB_SECONDS:
        check_deadline()
        subtree = subtrees.pop()
        fitted = (
            subtree
            if isinstance(subtree, FittedSubtree)
            else subtree.fitted(relaxation, pool.threshold)
        )
        growth = grow(fitted.tree, fitted.tree.root, pool.threshold, width=fitted.width + spare)
        seconds += fitted.seconds + growth.steps * STEP_SECONDS
        if growth.heavy.depth < fitted.size:
            subtrees += fitted.split()
            continue
        part, steps = _pool_of(fitted, growth, pool.threshold, rng)
        seconds += steps * STEP_SECONDS
        if len(part.listed) or len(part.drawn) or part.scouts:
            pool = pool.joined(part, draws, rng)
    return pool, subtrees, seconds


def _pool_of(
    fitted: FittedSubtree, growth: Growth, threshold: float, rng: Generator
) -> tuple[PoissonPool, int]:
    """One subtree's, and the steps that its walkers took. Some listed sets may yet have to fall."""
    leaves, steps = walk(fitted.tree, growth, threshold - math.log1p(_SCOUTS), rng)
    reached, log_chances = fitted.allowed(leaves, np.zeros(len(leaves)))
    lots = rng.random(len(reached)) * (1 + _SCOUTS)
    chances = np.exp(log_chances)
    scouts = int(np.sum((lots >= chances) & (lots < chances * (1 + _SCOUTS))))
    listed, utilities = fitted.allowed(growth.heavy.sets(), growth.heavy.logs)
    return PoissonPool(threshold, listed, utilities, reached[lots < chances], scouts), steps
