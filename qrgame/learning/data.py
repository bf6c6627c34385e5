"""Records as the fit sees them: sets grouped by scheme, with rewards on a standard scale.

A *scheme* is what a set met: the rewards, the closures and its period's *level*, which says how
busy that period was everywhere.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy import sparse

from qrgame.game.records import Records
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import InputError

MAX_SITES = 5_000
MAX_FEATURES = 500
MAX_SCHEMES = 20_000
MAX_REWARDS = 5_000_000
"""Schemes times sites."""
FEWEST_VISITORS = 5
FEWEST_SETS_TO_SPLIT = 20
_FEWEST_PERIODS_TO_SPLIT = 6
_HELD_OUT = 0.2
_LUCK = 2.0
"""In log-likelihood: what the best of several similar models gains by chance."""
_CLOSED = -30.0
"""What a closure adds to a site's utility."""
_FEWEST_SETS_FOR_A_LEVEL = 5
_SETS_FOR_A_SHARED_LEVEL = 100
_SHARED_LEVELS = 12
_CENTRING_SWEEPS = 50
"""One sweep is exact if the weights are a product, and closures make them nearly so."""


@dataclass(frozen=True, eq=False)
class Frame:
    """What is fixed by the records as a whole, whichever of their sets are fitted."""

    visits: Ints
    """At each site."""
    open_to: Ints
    """How many sets could have held each site."""
    rates: Floats
    """Visit rates, kept off 0 and 1."""
    mean_rewards: Floats
    reward_unit: float | None
    """None when no site's reward ever changes against the others'."""
    nonempty: bool
    largest: int
    """The most sites in a set."""
    levels: Ints
    """For each period. Where periods are too small for a level each, neighbours share one."""
    weekly: bool
    """Whether each period has its own level. A scheme is then a period, and they are in order."""

    @classmethod
    def of(cls, records: Records) -> "Frame":
        size = len(records.sites)
        _refuse_past(size, MAX_SITES, "sites; keep the most visited with --top")
        _refuse_past(len(records.feature_names), MAX_FEATURES, "features")
        visits = records.sets.sum(axis=0)
        if not visits.any():
            raise InputError("visits: nobody visited any site, so there is nothing to learn from")
        counts = np.bincount(records.periods, minlength=len(records.period_names))
        levels = np.maximum(np.cumsum(counts > 0) - 1, 0)
        weekly = bool(np.median(counts[counts > 0]) >= _FEWEST_SETS_FOR_A_LEVEL)
        if not weekly:
            shared = np.clip(len(records.sets) // _SETS_FOR_A_SHARED_LEVEL, 1, _SHARED_LEVELS)
            levels = levels * min(shared, levels[-1] + 1) // (levels[-1] + 1)
        open_to = np.broadcast_to(counts[:, None], (len(counts), size))
        if records.closed is not None:
            open_to = open_to * ~records.closed
        means = np.zeros(size)
        unit = None
        if records.rewards is not None:
            means = column_means(records.rewards, open_to)
            unit = _reward_unit(records.rewards, means, open_to, levels)
        sizes = records.sets.sum(axis=1)
        return cls(
            visits=visits,
            open_to=open_to.sum(axis=0),
            rates=(visits + 0.5) / (len(records.sets) + 1),
            mean_rewards=means,
            reward_unit=unit,
            nonempty=bool(sizes.all()),
            largest=int(sizes.max()),
            levels=levels,
            weekly=weekly,
        )

    @property
    def size(self) -> int:
        return len(self.visits)

    @property
    def follows_time(self) -> bool:
        """Whether recent periods count for more. With no rewards, a game describes them all."""
        return self.weekly and self.reward_unit is not None

    def view(self, records: Records, levelled: bool = True) -> "Data":
        """Other records than the frame's own are not `levelled`: they all stand at level 0."""
        size = self.size
        visits = sparse.csr_array(records.sets).astype(float)
        rows = np.flatnonzero(np.diff(visits.indptr) >= self.nonempty)
        periods, period = np.unique(records.periods[rows], return_inverse=True)
        met = np.zeros((len(periods), 1 + 2 * size))
        if levelled:
            met[:, 0] = self.levels[periods]
        if self.reward_unit and records.rewards is not None:
            met[:, 1 : size + 1] = records.rewards[periods] / self.reward_unit
        if records.closed is not None:
            met[:, size + 1 :] = _CLOSED * records.closed[periods]
        met, scheme = np.unique(met, axis=0, return_inverse=True)
        most = min(MAX_SCHEMES, MAX_REWARDS // size)
        _refuse_past(len(met), most, f"different periods or reward schemes on {size} sites")
        schemes = scheme.ravel()[period]
        return Data(
            frame=self,
            visits=visits[rows],
            visitors=records.visitors[rows],
            periods=records.periods[rows],
            schemes=schemes,
            levels=met[:, 0].astype(np.int64),
            posted=met[:, 1 : size + 1],
            closures=met[:, size + 1 :],
            shares=np.bincount(schemes) / len(schemes),
            multipliers=np.ones(size),
        )


def _reward_unit(rewards: Floats, means: Floats, weights: Ints, levels: Ints) -> float | None:
    """The spread of the changes in rewards, if they can show an effect.

    They can if something is left once each site's mean and each level's are taken out: neither
    points on unpopular sites nor points in busy periods then pass for an effect.
    """
    changes = (rewards - means) * (weights > 0)
    varies = np.abs(changes).max(axis=0) > 1e-9 * (1 + np.abs(means))
    left = doubly_centred(changes, weights, levels)[weights > 0]
    if len(means) == 1 or not varies.any() or np.abs(left).max() < 1e-4 * np.abs(changes).max():
        return None
    return float(np.sqrt(np.average(changes[:, varies] ** 2, weights=weights[:, varies])))


@dataclass(frozen=True, eq=False)
class Data:
    frame: Frame
    visits: sparse.csr_array
    """A row for each set. The next three have an entry for each."""
    visitors: Ints
    periods: Ints
    schemes: Ints
    levels: Ints
    """For each scheme, as are the next three."""
    posted: Floats
    """Rewards, in the frame's unit; zero if it has none."""
    closures: Floats
    shares: Floats
    """Of all the records' sets."""
    multipliers: Floats
    """Each site's reward weight, as a multiple of their mean by visits."""

    def __len__(self) -> int:
        return len(self.schemes)

    def take(self, rows: Sets) -> "Data":
        """Some of the sets, under the same list of schemes."""
        keys = ("visits", "visitors", "periods", "schemes")
        return replace(self, **{key: getattr(self, key)[rows] for key in keys})

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.visits.indptr).astype(np.int64)

    @cached_property
    def set_levels(self) -> Ints:
        return self.levels[self.schemes]

    @cached_property
    def counts(self) -> Ints:
        """Of the sets in each scheme."""
        return np.bincount(self.schemes, minlength=len(self.levels))

    @cached_property
    def seen(self) -> Floats:
        """Visits, by scheme and site."""
        return (summing(self.schemes, len(self.levels)) @ self.visits).toarray()

    @cached_property
    def felt(self) -> Floats:
        """The rewards as the common weight meets them."""
        return self.posted * self.multipliers

    def earned(self, rewards: Floats) -> Floats:
        """By each set, of rewards by scheme and site."""
        rows = np.arange(len(self)).repeat(self.sizes)
        each = rewards[self.schemes[rows], self.visits.indices]
        return np.bincount(rows, each, len(self)).astype(float)

    @cached_property
    def sheets(self) -> Ints:
        """A label for each scheme, shared by those that differ only in their level."""
        return np.unique(np.c_[self.posted, self.closures], axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def by_visitor(self) -> bool:
        return len(np.unique(self.visitors)) >= FEWEST_VISITORS

    @cached_property
    def clusters(self) -> Ints:
        """The units taken as independent: visitors or, when there are too few, sets."""
        labels = self.visitors if self.by_visitor else np.arange(len(self))
        return np.unique(labels, return_inverse=True)[1]

    @cached_property
    def dependence(self) -> float:
        """The design effect: how many sets are worth one independent set, given habits."""
        members = summing(self.clusters)
        rates = self.frame.rates
        totals = members @ self.visits
        sets = members.sum(axis=1)
        squares = totals.power(2).sum() - 2 * sets @ totals @ rates + sets @ sets * (rates @ rates)
        return max(1.0, float(squares / (len(self) * rates @ (1 - rates))))

    @cached_property
    def panel(self) -> bool:
        """Whether most sets are by visitors who met several sheets of rewards.

        Only then can a visitor's response to rewards be told from their habits.
        """
        sheet = np.unique(self.posted, axis=0, return_inverse=True)[1].ravel()[self.schemes]
        sheets_met = np.diff((summing(self.clusters) @ summing(sheet).T).indptr)
        return bool(np.mean(sheets_met[self.clusters] > 1) > 0.5)

    def pair_rates(self, sites: Ints) -> Floats:
        """Of every pair of these sites."""
        visits = self.visits[:, sites]
        return (visits.T @ visits).toarray()[np.triu_indices(len(sites), 1)] / len(self)

    def held_out(self, rng: Generator) -> tuple[Sets, bool]:
        """About a fifth of the sets, and whether they are the latest periods or else visitors."""
        periods = len(self.levels)
        if self.frame.follows_time and periods >= _FEWEST_PERIODS_TO_SPLIT:
            # The earlier periods must keep half of the changes in rewards.
            changes = 1 + np.flatnonzero(np.diff(self.posted, axis=0).any(axis=1))
            first = max(round(periods * (1 - _HELD_OUT)), changes[(len(changes) - 1) // 2] + 1)
            if first < periods:
                return self.schemes >= first, True
        sizes = np.bincount(self.clusters)
        small = rng.permutation(np.flatnonzero(sizes <= 1.5 * _HELD_OUT * len(self)))
        taken = small[sizes[small].cumsum() - sizes[small] < _HELD_OUT * len(self)]
        return np.isin(self.clusters, taken) & (len(self) >= FEWEST_SETS_TO_SPLIT), False


def summing(labels: Ints, count: int | None = None) -> sparse.csr_array:
    """The matrix that adds up rows with the same label."""
    shape = (labels.max() + 1 if count is None else count, len(labels))
    return sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))), shape=shape)


def column_means(values: Floats, weights: Floats | Ints) -> Floats:
    """Weighted; zero for a column of no weight."""
    return (values * weights).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)


def doubly_centred(values: Floats, weights: Floats | Ints, groups: Ints) -> Floats:
    """What weighted least squares leaves, with an effect for each column and each group of rows."""
    totals = np.maximum(np.bincount(groups, weights.sum(axis=1)), 1e-300)
    for _ in range(_CENTRING_SWEEPS):
        values = values - column_means(values, weights)
        means = np.bincount(groups, (values * weights).sum(axis=1)) / totals
        values = values - means[groups, None]
        if np.abs(means).max() < 1e-12:
            break
    return values


def variance_of_sum(values: Floats, labels: Ints) -> float:
    """Of the sum of `values`, when those with the same label are dependent."""
    sums = np.bincount(np.unique(labels, return_inverse=True)[1], values - values.mean())
    return float(sums @ sums * len(sums) / max(len(sums) - 1, 1))


def beats(gains: Floats, labels: Ints, price: float) -> bool:
    """The one rule by which a richer model replaces a simpler one.

    Its `gains` in log-likelihood, on records that neither had seen, must add up to its `price`,
    a standard error and an allowance for luck. Gains with the same label are dependent.
    """
    if not len(gains):
        return False
    return bool(gains.sum() > price + _LUCK + np.sqrt(variance_of_sum(gains, labels)))


def _refuse_past(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"the records have {count:,}, and learn takes at most {most:,} {what}")
