"""An estimate from one pool: the top sets at their exact weights, and hashed members for the rest.

The hashed members are pairwise independent. Dealt at random into groups, each with the top sets,
they give uncorrelated replicates. Where sites were summed out, each replicate fills in its own.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.numerics import UNSEEN, systematic
from qrgame.samplers.base import Estimate
from qrgame.samplers.xor.core import Core
from qrgame.samplers.xor.plan import PoolPlan
from qrgame.samplers.xor.pool import Pool

_REPLICATES = 16
_LEAST_ACCEPTED = 8
"""A replicate proposes enough sets to expect this many."""
_CELLS_AT_ONCE = 1 << 20
_KEPT_BYTES = 50_000_000
_NEGLIGIBLE = 1e-9
"""Top sets that together hold less than this share would only slow every later step."""
_PEAKED = 0.9
"""With this share in the top sets, the weights are all but exact."""


class _Sums(NamedTuple):
    """For each replicate, its weighted statistics and its weight; and a sample of them all."""

    statistics: Floats
    totals: Floats
    sets: Sets
    weights: Floats


def estimate_from(
    model: ChoiceModel,
    constrained: Sets,
    core: Core,
    plan: PoolPlan,
    pool: Pool,
    effort: int,
    rng: Generator,
) -> Estimate:
    """`constrained` marks the sites that the constraints touch."""
    hashing = plan.hashing
    log_total = pool.log_total(hashing.top)
    top_share = math.exp(hashing.top.log_weight - log_total)
    top = hashing.top.head(int(np.sum(hashing.top.shares_from > _NEGLIGIBLE)))
    sets = np.r_[top.sets, pool.sets]
    weights = np.exp(np.r_[top.utilities, pool.log_weights] - log_total)
    groups = np.r_[np.full(len(top), -1), rng.integers(_REPLICATES, size=len(pool.sets))]
    groups[len(top) :][hashing.levels(core.model.utility(pool.sets)) == 0] = -1  # in every pool
    statistics = _RaoBlackwell(model, constrained)
    # The rule of three: unseen sets weigh less than three members, or than all that is hashed.
    member = math.exp(min(hashing.tau - log_total, 0))
    resolution = max(min(member, plan.most_hashed / 2), _NEGLIGIBLE)
    unseen_error = UNSEEN * resolution / 2
    if core.rejecting:
        shares = [
            weights * ((groups < 0) + _REPLICATES * (groups == k)) for k in range(_REPLICATES)
        ]
        sums = _filled(core, sets, shares, statistics, effort, rng)
    else:
        sums = _bare(sets, weights, groups, statistics)
    totals = sums.totals / sums.totals.mean()
    ratios = sums.statistics / sums.totals.mean()
    estimate = Estimate(
        model=model,
        guarantee="bounded",
        # These have the mean and the variance of the ratio of the two sums.
        replicates=ratios - np.outer(totals - 1, ratios.mean(axis=0)),
        log_partition=log_total + math.log(sums.totals.mean()),
        log_partition_error=math.hypot(totals.std(ddof=1) / math.sqrt(_REPLICATES), unseen_error),
        sets=sums.sets,
        weights=sums.weights / sums.weights.sum(),
        resolution=1 / effort if core.rejecting else resolution,
        peaked=not core.rejecting and top_share > _PEAKED,
    )
    if core.marginal is None:
        return estimate
    # Proposals resolve the other sites finely, but a rare core shows only if it is a member.
    in_core = np.isin(np.arange(model.size), core.marginal.core)
    hashed = np.r_[in_core, in_core[model.graph.pairs].any(axis=1)]
    return replace(estimate, errors=np.hypot(estimate.moment_errors, hashed * unseen_error))


class _RaoBlackwell:
    """Sums of statistics, with each free site's visit replaced by its chance given the others."""

    def __init__(self, model: ChoiceModel, constrained: Sets) -> None:
        self.model = model
        self._couplings = model.coupling_matrix()
        self._constrained = constrained

    def __call__(self, sets: Sets, weights: Floats) -> Floats:
        visits = sets.astype(float)
        chances = expit(visits @ self._couplings + self.model.linear)
        chances[:, self._constrained] = visits[:, self._constrained]
        chances *= weights[:, None]
        both = chances.T @ visits
        first, second = self.model.graph.pairs.T
        return np.r_[chances.sum(axis=0), (both[first, second] + both[second, first]) / 2]


def _bare(sets: Sets, weights: Floats, groups: Ints, statistics: _RaoBlackwell) -> _Sums:
    listed = groups < 0
    own = [groups == k for k in range(_REPLICATES)]
    sums = _REPLICATES * np.array([statistics(sets[each], weights[each]) for each in own])
    totals = _REPLICATES * np.array([weights[each].sum() for each in own])
    sums += statistics(sets[listed], weights[listed])
    return _Sums(sums, totals + weights[listed].sum(), sets, weights)


def _filled(
    core: Core,
    cores: Sets,
    shares: list[Floats],
    statistics: _RaoBlackwell,
    effort: int,
    rng: Generator,
) -> _Sums:
    """Each replicate draws cores by its `shares`, fills them in, and keeps what is accepted."""
    size = statistics.model.size
    each = math.ceil(max(effort / _REPLICATES, _LEAST_ACCEPTED) / core.acceptance)
    batches = math.ceil(_REPLICATES * each * size / _CELLS_AT_ONCE)
    count = math.ceil(each / batches)
    unit_weights = np.sum(shares, axis=1) / (count * batches)
    sums = np.zeros((_REPLICATES, len(statistics.model.parameters)))
    totals = np.zeros(_REPLICATES)
    kept = []
    weights = []
    for batch in range(batches):
        picks = np.concatenate([systematic(share, count, rng) for share in shares])
        proposed, chances = core.propose(cores[picks], rng)
        accepted = (rng.random(len(picks)) < chances).reshape(_REPLICATES, count)
        for k, sets in enumerate(np.split(proposed, _REPLICATES)):
            sets = sets[accepted[k]]
            weight = np.full(len(sets), unit_weights[k])
            sums[k] += statistics(sets, weight)
            totals[k] += weight.sum()
            if batch * _CELLS_AT_ONCE * core.acceptance < _KEPT_BYTES:
                kept.append(sets)
                weights.append(weight)
    return _Sums(sums, totals, np.concatenate(kept), np.concatenate(weights))
