"""Importance reweighting: one estimate, carried to nearby models so that it serves many steps.

    log Z(theta + change) - log Z(theta) = log E[exp(change . statistics(x))]

The sample's mean stands in for E. Where the model has several trips or sizes, each is a stratum of
the sample with a fixed share, and the formula holds within it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrgame.game.choice import ChoiceModel, Graph
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.numerics import UNDERFLOW
from qrgame.samplers.base import Estimate

_CELLS_AT_ONCE = 1 << 22
_CELLS_IN_CACHE = 1 << 18
_MOST_ENTRIES = 1 << 21
"""A larger sample is thinned: it gives only curvature, and every step reads all of it."""
_LEAST_SEEN = 16
"""A statistic that fewer sets show, or fewer lack, is taken as independent of the rest."""
_SETS_A_STATISTIC = 4
"""With fewer, some directions would seem to have no curvature."""
_DENSE = 0.05
"""With this share of the pairs coupled, a dense product is the quicker."""


class Nearby(NamedTuple):
    """With a change for each of several models, each field has a row for each."""

    log_partition_change: Floats
    moments: Floats
    effective: Floats
    """The effective sample size, as a multiple of what it was before the change.

    It cannot see sets that the sample lacks, so callers must bound the move as well.
    """
    weights: Floats
    """Of the reweighter's `sets`."""
    covariance: Callable[[Floats], Floats]
    """The statistics' covariance matrix times a vector: the derivative of `moments`."""


class _Strata:
    """Runs of sets of the same case. Each keeps its share of the weight."""

    def __init__(self, cases: Ints, weights: Floats) -> None:
        _, self.starts, self.counts = np.unique(cases, return_index=True, return_counts=True)
        self.shares = self._sums(weights) / weights.sum()

    def normalise(self, logs: Floats) -> tuple[Floats, Floats]:
        """The mean log of the strata's total weights, and the weights scaled to their shares."""
        tops = np.maximum.reduceat(logs, self.starts, axis=-1)
        weights = np.exp(np.maximum(logs - self.spread(tops), UNDERFLOW))
        totals = self._sums(weights)
        weights *= self.spread(self.shares / totals)
        return (tops + np.log(totals)) @ self.shares, weights

    def centred(self, values: Floats, weights: Floats) -> Floats:
        return values - self.spread(self._sums(weights * values) / self.shares)

    def spread(self, values: Floats) -> Floats:
        """A value for each stratum, as one for each set. A lone one is left to broadcast."""
        return values if len(self.starts) == 1 else values.repeat(self.counts, axis=-1)

    def _sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts, axis=-1)


def _sample(estimate: Estimate) -> tuple[Sets, Floats, Ints]:
    """The sets, their weights and their cases."""
    assert estimate.sets is not None and estimate.weights is not None
    cases = np.zeros(len(estimate.sets), np.int64) if estimate.strata is None else estimate.strata
    return estimate.sets, estimate.weights, cases


class Reweighted:
    """A convex stand-in for log Z around an estimate, in the parameters at `columns`: every site,
    and then any pairs.

    Its gradient at no change is the estimate's own moments, which are often better than the
    sample's; the sample supplies only the curvature. Statistics that it has seen too seldom for
    that are taken as independent of the rest, and the others are *joint*.

    A change to hundreds of sites at once would leave one set with all the weight. With a `stretch`
    of k the sample is taken only 1/k of the way, and log Z's curvature there is carried on.
    With an infinite one, all the sites are taken as independent.
    """

    def __init__(self, estimate: Estimate, columns: Ints, stretch: float = 1.0) -> None:
        graph = estimate.model.graph
        sets, weights, cases = _sample(estimate)
        self._peaked = estimate.peaked
        self._rates = rates = estimate.moments[columns].clip(0, 1)
        paired = columns >= graph.size
        joint = np.ones(len(columns), dtype=bool)
        self._independence = np.zeros(len(columns))
        """How much of each statistic's curvature is that of an independent one."""
        if not estimate.peaked:
            draws = 1 / _light(estimate)
            joint = _well_seen(rates, paired, draws) & (stretch < np.inf)
            every = int(len(sets) * (rates @ joint) / _MOST_ENTRIES) + 1
            weights = _thinned(weights, every if joint.any() else len(sets), draws)
            crowding = min(_SETS_A_STATISTIC * joint.sum() * every / draws, 1)
            self._independence = np.where(joint, crowding**2, 1)
        self._joint = joint
        self._stretch = stretch if stretch < np.inf else 1.0

        kept = weights > 0
        self.sets: Sets = sets if kept.all() else sets[kept]
        weights = weights[kept] / weights.sum()
        self._strata = _Strata(cases[kept], weights)
        self._logs = np.log(weights / self._strata.spread(self._strata.shares))
        self._concentration = weights @ weights
        self._statistics = statistics(graph, self.sets, columns[joint])
        self._transposed = self._statistics.T
        with np.errstate(divide="ignore"):
            self._log_present = np.log(rates)
            self._log_absent = np.log1p(-rates)
        self._correction = rates * (1 - self._independence)
        """It makes the gradient at no change the estimate's own."""
        self._correction[joint] -= self._stretch * (self._transposed @ weights)
        self._pulls = _pulls(estimate, columns, np.flatnonzero(paired & ~joint))

    def __call__(self, change: Floats) -> Nearby:
        joint = self._joint
        stretch = self._stretch
        pulled = self._onto_sites(change)
        change = change + pulled
        gains = (self._statistics @ change.T[joint]).T
        together, weights = self._strata.normalise(self._logs + gains / stretch)
        raised = self._log_present + change
        alone = np.logaddexp(raised, self._log_absent)
        rates = np.exp(raised - alone)

        value = stretch**2 * together + alone @ self._independence + change @ self._correction
        value -= np.sum(pulled * self._rates, axis=-1)
        moments = self._independence * rates + self._correction
        moments[..., joint] += stretch * (self._transposed @ weights.T).T
        moments += self._onto_pairs(moments - self._rates)

        def covariance(vector: Floats) -> Floats:
            vector = vector + self._onto_sites(vector)
            values = self._strata.centred(self._statistics @ vector[joint], weights)
            product = self._independence * rates * (1 - rates) * vector
            product[joint] += self._transposed @ (weights * values)
            return product + self._onto_pairs(product)

        # The weights of listed sets are exact however uneven they become.
        effective = np.maximum(self._concentration / np.vecdot(weights, weights), self._peaked)
        return Nearby(value, moments, effective, weights, covariance)

    def _onto_sites(self, values: Floats) -> Floats | float:
        return 0.0 if self._pulls is None else (self._pulls @ values.T).T

    def _onto_pairs(self, values: Floats) -> Floats | float:
        return 0.0 if self._pulls is None else values @ self._pulls


def _well_seen(rates: Floats, paired: Sets, draws: float) -> Sets:
    """The statistics whose curvature the sample can give. Pairs count only if they are few."""
    seen = np.minimum(rates, 1 - rates) * draws >= _LEAST_SEEN
    affordable = min(draws, _MOST_ENTRIES / (rates @ seen + 1))
    return seen if _SETS_A_STATISTIC * seen.sum() < affordable else seen & ~paired


def _thinned(weights: Floats, every: int, draws: float) -> Floats:
    """Heavy sets all stay, and one light set in `every` stands for those around it."""
    light = weights <= every / draws
    stands = (light & (weights > 0)).cumsum() % every == 1 % every
    return np.where(light, every * weights * stands, weights)


def _pulls(estimate: Estimate, columns: Ints, lone: Ints) -> sparse.csr_array | None:
    """A pair that is taken as independent still pulls each of its sites, by the other's rate."""
    if not len(lone):
        return None
    graph = estimate.model.graph
    ends = graph.pairs[columns[lone] - graph.size]
    others = estimate.visit_rates[ends[:, ::-1]]
    return sparse.csr_array((others.ravel(), (ends.ravel(), lone.repeat(2))), (len(columns),) * 2)


def covariance_product(estimate: Estimate, columns: Ints, vector: Floats) -> tuple[Floats, Floats]:
    """The covariance matrix of the statistics at `columns` times a vector; and its variance."""
    model = estimate.model
    sets, weights, cases = _sample(estimate)
    paired = len(columns) > model.size
    direction = np.zeros(len(model.parameters))
    direction[columns] = vector
    along = ChoiceModel(model.graph, direction, model.constraints)
    strata = _Strata(cases, weights)
    values = (along if paired else ChoiceModel.from_terms(vector)).utility(sets)
    values = strata.centred(values, weights)
    if estimate.strata is not None:  # Bessel's correction, as a stratum may have only two sets
        values *= strata.spread(strata.counts / (strata.counts - 1))
    terms = weights * values
    squares = weights * np.minimum(weights, _light(estimate)) * values**2
    if not (model.constraints or estimate.peaked or paired):
        return _rao_blackwellised(estimate, vector, terms, squares)
    rates = estimate.moments[columns]
    variance = model.moments(sets, squares)[columns] * (1 - 2 * rates) + rates**2 * squares.sum()
    return model.moments(sets, terms)[columns], np.abs(variance)


def _rao_blackwellised(
    estimate: Estimate, vector: Floats, terms: Floats, squares: Floats
) -> tuple[Floats, Floats]:
    """With each visit replaced by its chance given the other sites, most of the noise is gone."""
    model = estimate.model
    size = model.size
    sets, weights, _ = _sample(estimate)
    rates = estimate.visit_rates
    upper = sparse.csr_array(
        (model.couplings, tuple(model.graph.pairs.T)), (size, size), np.float32
    )
    couplings = upper + upper.T
    if couplings.nnz > _DENSE * size**2:
        couplings = couplings.toarray()
    explained, product, variance = np.zeros((3, size))
    step = 1 + _CELLS_IN_CACHE // size
    for start in range(0, len(sets), step):
        some = slice(start, start + step)
        fields = sets[some].astype(np.float32) @ couplings + model.linear.astype(np.float32)
        chances = (1 + np.tanh(fields / 2)) / 2  # six times as quick as expit
        deviations = chances - rates.astype(np.float32)
        product += terms[some].astype(np.float32) @ deviations
        deviations **= 2
        explained += weights[some].astype(np.float32) @ deviations
        variance += squares[some].astype(np.float32) @ deviations
    return product + (rates * (1 - rates) - explained) * vector, variance


def _light(estimate: Estimate) -> float:
    """The weight of a set that was drawn by lot. Far heavier ones were counted exactly."""
    assert estimate.weights is not None
    typical = 0.0 if estimate.peaked else float(np.median(estimate.weights))
    return max(estimate.resolution, typical)


def statistics(graph: Graph, sets: Sets, columns: Ints) -> sparse.csr_array:
    """The sets' statistics at `columns`, a row for each set."""
    sites = np.arange(graph.size)
    first, second = np.r_[np.c_[sites, sites], graph.pairs][columns].T
    paired = (first != second).any()
    width = max(len(columns), 1)
    step = max(1, _CELLS_AT_ONCE // width)
    indices = []
    counts = []
    for start in range(0, len(sets), step):
        block = sets[start : start + step]
        present = np.take(block, first, axis=1)
        if paired:
            present &= np.take(block, second, axis=1)
        indices.append((np.flatnonzero(present) % width).astype(np.int32))
        counts.append(np.count_nonzero(present, axis=1))
    index = np.concatenate(indices)
    starts = np.r_[0, np.concatenate(counts).cumsum()].astype(np.int32)
    return sparse.csr_array((np.ones(len(index)), index, starts), shape=(len(sets), len(columns)))
