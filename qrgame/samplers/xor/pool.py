"""A pool: the top sets, and every other allowed set that meets as many parities as its level.

    level(x) = max(0, floor((tau - u(x)) / ln 2))        weight(x) = exp(u(x)) 2^level(x)

A set is a member with probability 2^-level, so the pool's weight is an unbiased estimate of Z. The
pool follows from the top sets, tau and the parities alone, whoever lists it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.oracle.queries import Oracle
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.xor.parities import Parities
from qrgame.samplers.xor.scan import scan
from qrgame.samplers.xor.top import TopSets

LN2 = math.log(2)
_MOST_SCANNED_MEMBERS = 1 << 20
_MOST_QUERIED_MEMBERS = 1 << 12
"""Each costs a query, and a row in every later one."""
_HOPELESS_BITS = 200
_RATED_SETS = 1024
"""The best so many sets are enough to show which sites vary."""


class Overflow(OutOfReach):
    def __init__(self, message: str = "a pool has too many members to list") -> None:
        super().__init__(message)


@dataclass(frozen=True, eq=False)
class Hashing:
    """What all the pools of one call share."""

    model: ChoiceModel
    top: TopSets
    tau: float
    by_scan: bool = False

    def levels(self, utilities: Floats) -> Ints:
        return np.floor(np.maximum(self.tau - utilities, 0) / LN2).astype(np.int64)

    @property
    def first_level(self) -> int:
        """Every hashed member meets at least this many parities."""
        return self.model.size if self.top.complete else int(self.levels(np.array(self.top.floor)))

    @property
    def cell_bits(self) -> int:
        """The hashed members lie among about 2 to the power of this many points."""
        return min(max(self.model.size - self.first_level, 0), _HOPELESS_BITS)

    def thresholds(self, levels: Ints) -> Floats:
        """A utility that every set of each level has, despite rounding."""
        rounding = 1e-9 + 1e-12 * (np.abs(self.model.parameters).sum() + abs(self.model.offset))
        return self.tau - (levels + 1) * LN2 - rounding

    @cached_property
    def pivot_order(self) -> Ints:
        """Pivots go to the sites that vary most among good sets. Branching soon fixes the rest."""
        sets = self.top.sets[:_RATED_SETS]
        return np.argsort(np.abs(2 * sets.sum(axis=0) - len(sets)), kind="stable")


@dataclass(frozen=True, eq=False)
class Pool:
    """The hashed members, in a fixed order. The top sets are the same in every pool."""

    sets: Sets
    log_weights: Floats

    def log_total(self, top: TopSets) -> float:
        return float(np.logaddexp.reduce(self.log_weights, initial=top.log_weight))

    def draw(self, top: TopSets, count: int, rng: Generator) -> Sets:
        """Members in proportion to their weights."""
        weights = np.exp(np.r_[top.log_weight, self.log_weights] - self.log_total(top))
        picks = rng.choice(len(weights), count, p=weights)
        hashed = picks > 0
        sets = np.empty((count, self.sets.shape[1]), dtype=bool)
        sets[hashed] = self.sets[picks[hashed] - 1]
        sets[~hashed] = top.pick(rng.random(count - hashed.sum()))
        return sets


def list_pool(oracle: Oracle, hashing: Hashing, rng: Generator, most: float = math.inf) -> Pool:
    """The pool of fresh parities. It raises Overflow past `most` hashed members."""
    model = hashing.model
    members = np.zeros((0, model.size), dtype=bool)
    if not hashing.top.complete:
        parities = Parities(model.size, rng)
        find = _scanned if hashing.by_scan else _queried
        most = min(most, _MOST_SCANNED_MEMBERS if hashing.by_scan else _MOST_QUERIED_MEMBERS)
        for sets in find(oracle, hashing, parities):
            # However a set turns up, this test alone decides whether it belongs.
            sets = sets[parities.met(sets) >= hashing.levels(model.utility(sets))]
            members = np.r_[members, sets[~hashing.top.holds(sets)]]
            if len(members) > most:
                raise Overflow
    members = members[np.lexsort(members.T)]
    utilities = model.utility(members)
    return Pool(members, utilities + hashing.levels(utilities) * LN2)


def _scanned(oracle: Oracle, hashing: Hashing, parities: Parities) -> Iterator[Sets]:
    oracle.tally.scanned_cells += 1
    cell = parities.cell(min(hashing.first_level, len(parities)))
    for sets in scan(hashing.model, cell, hashing.thresholds(np.arange(len(parities) + 1))):
        yield sets[oracle.allow(sets)]


def _queried(oracle: Oracle, hashing: Hashing, parities: Parities) -> Iterator[Sets]:
    """One MILP holds all the levels. The solver finds each member, and proves that none is left."""
    top = hashing.top
    first = min(hashing.first_level, len(parities))
    required, optional = parities.reduced(first, hashing.pivot_order)
    cell = oracle.open(float(hashing.thresholds(np.array(first))), required, optional=optional)
    cell.exclude(top.sets[parities.met(top.sets) >= hashing.levels(top.utilities).clip(min=first)])
    while len(found := cell.ask()):
        yield found
