"""Sums over all sets, for many models at once that differ only in their site utilities.

Logs and counts have a row for each of these *members*. They have a column for each set size where
sizes are given, and otherwise one column.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator
from scipy import sparse
from scipy.special import expit, log_softmax, logit

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.learning.data import Data
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.numerics import every_set
from qrgame.samplers.base import Guarantee, Sampler, weaker
from qrgame.samplers.reweighting import Nearby, Reweighted

_MOST_LISTED = 1 << 17
"""Members times sets. Past this a sample is quicker than the list."""
_LARGEST_GROUP = 32
_FEWEST_DRAWS = 64
"""For each of a group's first four members."""
_WIDEST_GROUP = 3.0
"""The variance of the log-weights that carry a group's sample to one of its members.

Narrower groups are more, and each gets fewer draws, so a member's effective sample is no larger.
"""


class Parameters(NamedTuple):
    fields: Floats
    """Site utilities, a row for each member."""
    couplings: Floats


class Totals(NamedTuple):
    log_partitions: Floats
    expected: Callable[[Floats], tuple[Floats, Floats]]
    """Given each member's count of sets: its visits by site, and all members' visits by pair."""
    cells: int
    """A count of the work."""
    effective: float = 1.0
    """Falls from 1 as the point leaves the sample behind."""


class Sums(Protocol):
    """The defaults are those of exact sums."""

    variance: float = 0.0
    """One over the draws that the sums are worth."""
    sampler: str = "exact"
    guarantee: Guarantee = "exact"
    normalised: bool = True

    def __call__(self, at: Parameters) -> Totals: ...

    def draw(self, at: Parameters, members: Ints, sizes: Ints, rng: Generator) -> Sets:
        """A set of each of these members, and of these sizes where sizes are given."""
        ...

    def match(self, at: Parameters, log_partitions: Floats) -> None:
        """Make the logs absolute, given their values at a nearby point."""
        return


@dataclass
class Independent(Sums):
    """Sites that do not interact."""

    nonempty: bool

    def __call__(self, at: Parameters) -> Totals:
        odds = np.exp(at.fields.clip(-300, 300))
        logs = np.log1p(odds).sum(axis=1, keepdims=True)
        allowed = -np.expm1(-logs) if self.nonempty else np.ones_like(logs)
        return Totals(
            logs + np.log(allowed),
            lambda counts: (odds / (1 + odds) * counts / allowed, at.couplings),
            cells=2 * odds.size,
        )

    def draw(self, at: Parameters, members: Ints, sizes: Ints, rng: Generator) -> Sets:
        fields = at.fields
        rates = expit(fields)
        sets = np.empty((len(members), fields.shape[1]), dtype=bool)
        # Until a set has its first site, each chance is taken given a visit there or later.
        some = -np.expm1(-np.logaddexp(0, fields)[:, ::-1].cumsum(axis=1)[:, ::-1])
        owed = np.full(len(members), self.nonempty)
        for site in range(fields.shape[1]):
            scale = np.where(owed, some[members, site], 1)
            sets[:, site] = rng.random(len(members)) * scale < rates[members, site]
            owed &= ~sets[:, site]
        return sets


@dataclass
class GivenSize(Sums):
    """Sites that do not interact, in sets of each size up to `largest`.

    Z for size k is the kth elementary symmetric polynomial of the odds, built a site at a time.
    """

    largest: int

    def _count(self, fields: Floats) -> tuple[Floats, Floats, Floats]:
        """Scaled odds by site, the log of their scale, and Z by number of sites and set size."""
        top = fields.max(axis=1, keepdims=True)
        odds = np.exp(fields - top)
        scale = odds.sum(axis=1, keepdims=True) / (1 + self.largest / 2)
        odds = np.ascontiguousarray((odds / scale).T)
        table = np.zeros((len(odds) + 1, self.largest + 1, len(fields)))
        table[:, 0] = 1
        for before, after, own in zip(table, table[1:], odds, strict=False):
            np.add(before[1:], own * before[:-1], out=after[1:])
        return odds, top + np.log(scale), table

    def __call__(self, at: Parameters) -> Totals:
        odds, scale, table = self._count(at.fields)
        totals = np.maximum(table[-1], 1e-280)

        def expected(counts: Floats) -> tuple[Floats, Floats]:
            """The recursion, differentiated in reverse."""
            visits = np.empty_like(odds)
            slopes = np.ascontiguousarray(counts.T / totals)
            for site in reversed(range(len(odds))):
                taken = odds[site] * slopes[1:]
                visits[site] = (taken * table[site, :-1]).sum(axis=0)
                slopes[:-1] += taken
            return visits.T, at.couplings

        logs = np.log(totals.T) + scale * np.arange(self.largest + 1)
        return Totals(logs, expected, cells=table.size // 2)

    def draw(self, at: Parameters, members: Ints, sizes: Ints, rng: Generator) -> Sets:
        table = self._count(at.fields)[2]
        owed = sizes.copy()
        sets = np.empty((len(members), at.fields.shape[1]), dtype=bool)
        for site in reversed(range(sets.shape[1])):
            without = table[site, owed, members]
            either = table[site + 1, owed, members]
            sets[:, site] = rng.random(len(members)) * either >= without
            owed -= sets[:, site]
        return sets


@dataclass(frozen=True, eq=False)
class Family:
    """Coupled models on one graph."""

    graph: Graph
    nonempty: bool
    """Whether the empty set is ruled out."""

    def model(self, fields: Floats, couplings: Floats) -> ChoiceModel:
        return ChoiceModel(self.graph, np.r_[fields, couplings], self._constraints)

    def upper_triangle(self, couplings: Floats) -> sparse.csr_array:
        return sparse.csr_array((couplings, tuple(self.graph.pairs.T)), (self.graph.size,) * 2)

    @cached_property
    def _constraints(self) -> Constraints:
        """Made once, so that samplers can reuse their plans."""
        rows = int(self.nonempty)
        return Constraints(np.ones((rows, self.graph.size)), np.ones(rows), np.full(rows, np.inf))


class Listed(Sums):
    """Exact sums over every set of a small family."""

    @staticmethod
    def takes(data: Data) -> bool:
        return len(data.levels) << data.frame.size <= _MOST_LISTED

    def __init__(self, family: Family) -> None:
        self._sets = every_set(family.graph.size)[int(family.nonempty) :].astype(float)
        self._pairs = self._sets[:, family.graph.pairs].prod(axis=2)

    def _utilities(self, at: Parameters) -> Floats:
        return at.fields @ self._sets.T + self._pairs @ at.couplings

    def __call__(self, at: Parameters) -> Totals:
        utilities = self._utilities(at)
        logs = log_softmax(utilities, axis=1)

        def expected(counts: Floats) -> tuple[Floats, Floats]:
            chosen = counts * np.exp(logs)
            return chosen @ self._sets, chosen.sum(axis=0) @ self._pairs

        return Totals(utilities[:, :1] - logs[:, :1], expected, cells=2 * logs.size)

    def draw(self, at: Parameters, members: Ints, sizes: Ints, rng: Generator) -> Sets:
        chances = np.exp(log_softmax(self._utilities(at), axis=1))
        return _resampled(self._sets > 0, chances, members, rng)


def _resampled(sets: Sets, chances: Floats, members: Ints, rng: Generator) -> Sets:
    """One of the sets for each of `members`, by that row of `chances`."""
    chosen = np.empty(len(members), dtype=np.int64)
    for member, row in enumerate(chances):
        own = members == member
        chosen[own] = rng.choice(len(sets), own.sum(), p=row)
    return sets[chosen]


class _Part(NamedTuple):
    """One sample, the members that it serves, and the parameters at which it was drawn."""

    members: Ints
    anchor: Floats
    sample: Reweighted


class Sampled(Sums):
    """Sums near one point, by importance sampling from one estimate for each group of members.

    The draws are shared out by `shares`. The logs are relative to each group's own log Z unless
    `normalised`. With `far` members, the sample is reweighted as a list of sets is: the curvature
    that the reweighter adds to a small sample would shrink the reward weight.
    """

    def __init__(
        self,
        family: Family,
        at: Parameters,
        groups: list[Ints],
        *,
        shares: Floats,
        sampler: Sampler,
        effort: int,
        rng: Generator,
        normalise: bool = False,
        far: bool = False,
    ) -> None:
        self.sampler = sampler.name
        # Reweighting a sample to another member is never exact.
        self.guarantee = "exact" if len(groups) == len(at.fields) else "bounded"
        self._shares = shares
        self._far = far
        self._order = np.concatenate(groups)
        self._logs = np.zeros((len(at.fields), 1))
        self._parts: list[_Part] = []
        for group in groups:
            check_deadline()
            share = shares[group].sum()
            model = family.model(at.fields[group].mean(axis=0), at.couplings)
            count = max(int(effort * share), min(effort, _FEWEST_DRAWS * min(len(group), 4)))
            found = sampler.estimate(model, count, rng, normalise=normalise)
            if found.sets is None or found.weights is None:
                drawn = sampler.draw(model, count, rng).sets
                found = replace(found, sets=drawn, weights=np.full(count, 1 / count))
            assert found.weights is not None
            self.guarantee = weaker(self.guarantee, found.guarantee)
            self.normalised &= found.log_partition is not None
            self.variance += share**2 * max(1 / count, found.weights @ found.weights)
            self._logs[group] = found.log_partition or 0.0
            if far:
                found = replace(found, peaked=True)
            sample = Reweighted(found, np.arange(len(model.parameters)))
            self._parts.append(_Part(group, model.parameters, sample))
        self._effective = self._effective_size(self._reweighted(at))

    def _reweighted(self, at: Parameters) -> list[Nearby]:
        parameters = np.hstack([at.fields, np.tile(at.couplings, (len(at.fields), 1))])
        return [part.sample(parameters[part.members] - part.anchor) for part in self._parts]

    def _effective_size(self, near: list[Nearby]) -> float:
        sizes = [1 / np.vecdot(x.weights, x.weights) if self._far else x.effective for x in near]
        return float(self._shares[self._order] @ np.concatenate(sizes))

    def __call__(self, at: Parameters) -> Totals:
        near = self._reweighted(at)
        size = at.fields.shape[1]
        back = np.argsort(self._order)
        changes = np.concatenate([each.log_partition_change for each in near])[back]

        def expected(counts: Floats) -> tuple[Floats, Floats]:
            rates = np.concatenate([each.moments[:, :size] for each in near])[back]
            pairs = [
                counts[part.members, 0] @ each.moments[:, size:]
                for part, each in zip(self._parts, near, strict=True)
            ]
            return rates * counts, np.sum(pairs, axis=0)

        return Totals(
            self._logs + changes[:, None],
            expected,
            cells=sum(2 * (each.weights.size + each.moments.size) for each in near),
            effective=self._effective_size(near) / self._effective,
        )

    def match(self, at: Parameters, log_partitions: Floats) -> None:
        if not (self.normalised and self.guarantee == "exact"):
            self._logs += log_partitions - self(at).log_partitions

    def draw(self, at: Parameters, members: Ints, sizes: Ints, rng: Generator) -> Sets:
        sets = np.empty((len(members), at.fields.shape[1]), dtype=bool)
        for part, near in zip(self._parts, self._reweighted(at), strict=True):
            own = np.isin(members, part.members)
            places = np.searchsorted(part.members, members[own])
            sets[own] = _resampled(part.sample.sets, near.weights, places, rng)
        return sets


def sample_groups(data: Data, fields: Floats) -> tuple[list[Ints], bool]:
    """The schemes that each sample is to serve, in order, and whether their rewards differ."""
    sheets = data.sheets.max() + 1
    if sheets > _LARGEST_GROUP:
        return similar(fields, data.frame.rates), True
    return [np.flatnonzero(data.sheets == sheet) for sheet in range(sheets)], False


def similar(fields: Floats, rates: Floats) -> list[Ints]:
    """Groups of members that one sample can serve. `rates` are rough, and at the mean fields."""
    log_odds = logit(rates) + fields - np.median(fields, axis=0)
    # On this scale a squared distance is the variance of the log-weights, for independent sites.
    places = 2 * np.arcsin(np.sqrt(expit(log_odds)))
    groups = []
    waiting = [np.arange(len(fields))]
    while waiting:
        group = waiting.pop()
        centred = places[group] - places[group].mean(axis=0)
        distances = (centred**2).sum(axis=1)
        if len(group) <= _LARGEST_GROUP and distances.max() <= _WIDEST_GROUP:
            groups.append(np.sort(group))
        else:
            order = np.argsort(centred @ centred[distances.argmax()])
            waiting += np.array_split(group[order], 2)
    return groups
