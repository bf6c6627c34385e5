"""One estimate, reweighted to nearby models, so that it serves many gradient steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrgame.game.choice import ChoiceModel, Graph
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.samplers.base import Estimate

_CELLS_AT_ONCE = 1 << 22
_MOST_ENTRIES = 1 << 21
"""A larger sample is thinned: it gives only curvature, and every step reads all of it."""
_LEAST_SEEN = 16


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


class Reweighted:
    """A convex stand-in for log Z around an estimate, in the parameters at `columns`: every site,
    and then any pairs.

    Its gradient at no change is the estimate's own moments, which are often better than the
    sample's; the sample supplies only the curvature. Statistics that it has seen too seldom for
    that are taken as independent of the rest.

    A change to hundreds of sites at once would leave one set with all the weight. With a `stretch`
    of k the sample is taken only 1/k of the way, and log Z's curvature there is carried on.
    With an infinite one, all the sites are taken as independent.
    """

    def __init__(self, estimate: Estimate, columns: Ints, stretch: float = 1.0) -> None:
        assert estimate.sets is not None and estimate.weights is not None
        graph = estimate.model.graph
        weighted = estimate.weights > 0
        sets = estimate.sets if weighted.all() else estimate.sets[weighted]
        logs = np.log(estimate.weights[weighted])
        rates, paired = estimate.moments[columns].clip(0, 1), columns >= graph.size
        joint, apart = np.ones(len(columns), dtype=bool), np.zeros(len(columns))
        if not estimate.peaked:
            count = 1 / _light(estimate)
            joint = np.minimum(rates, 1 - rates) * count >= _LEAST_SEEN
            if stretch == np.inf:
                sets, logs, joint, stretch = sets[:1], logs[:1], joint & False, 1.0
            joint &= ~paired | (4 * joint.sum() < min(count, _MOST_ENTRIES / (rates @ joint + 1)))
            every = int(len(sets) * (rates @ joint) / _MOST_ENTRIES) + 1
            if every > 1:  # heavy sets all stay, and one light set stands for those dropped
                heavy = _normalised(logs)[1] > every / count
                kept = heavy | (np.arange(len(sets)) % every == 0)
                sets, logs = sets[kept], (logs + ~heavy * np.log(every))[kept]
            # With few sets for each statistic, some directions would seem to have no curvature.
            apart = np.where(joint, min(4 * joint.sum() * every / count, 1) ** 2, 1)
        self.sets: Sets = sets
        self._rates, self._joint, self._apart = rates, joint, apart
        self._stretch, self._peaked = stretch, estimate.peaked
        self._logs = logs - _normalised(logs)[0]
        self._statistics = statistics(graph, sets, columns[joint])
        self._transposed, weights = self._statistics.T, np.exp(self._logs)
        self._concentration = weights @ weights
        with np.errstate(divide="ignore"):
            self._log_rates = np.log(rates), np.log1p(-rates)
        self._correction = rates * (1 - apart)
        self._correction[joint] -= stretch * (self._transposed @ weights)
        # A pair that is left apart still pulls each of its sites, by the other's rate.
        lone = np.flatnonzero(paired & ~joint)
        ends = graph.pairs[columns[lone] - graph.size]
        pulls = estimate.visit_rates[ends[:, ::-1]].ravel(), (ends.ravel(), lone.repeat(2))
        self._pulls = sparse.csr_array(pulls, (len(columns),) * 2) if len(lone) else None

    def __call__(self, change: Floats) -> Nearby:
        joint, stretch, pulled = self._joint, self._stretch, self._onto_sites(change)
        change = change + pulled
        total, weights = _normalised(self._logs + (self._statistics @ change.T[joint]).T / stretch)
        raised = self._log_rates[0] + change
        alone = np.logaddexp(raised, self._log_rates[1])
        rates, means = np.exp(raised - alone), (self._transposed @ weights.T).T
        moments = self._apart * rates + self._correction
        moments[..., joint] += stretch * means
        moments += self._onto_pairs(moments - self._rates)

        def covariance(vector: Floats) -> Floats:
            vector = vector + self._onto_sites(vector)
            values = self._statistics @ vector[joint]
            product = self._apart * rates * (1 - rates) * vector
            product[joint] += self._transposed @ (weights * values) - means * (weights @ values)
            return product + self._onto_pairs(product)

        # The weights of listed sets are exact however uneven they become.
        effective = np.maximum(self._concentration / np.vecdot(weights, weights), self._peaked)
        value = stretch**2 * total + change @ self._correction + alone @ self._apart
        value -= np.sum(pulled * self._rates, axis=-1)
        return Nearby(value, moments, effective, weights, covariance)

    def _onto_sites(self, values: Floats) -> Floats | float:
        return 0.0 if self._pulls is None else (self._pulls @ values.T).T

    def _onto_pairs(self, values: Floats) -> Floats | float:
        return 0.0 if self._pulls is None else values @ self._pulls


def covariance_product(estimate: Estimate, columns: Ints, vector: Floats) -> tuple[Floats, Floats]:
    """The covariance matrix of the statistics at `columns` times a vector; and its variance."""
    model, sets, weights = estimate.model, estimate.sets, estimate.weights
    assert sets is not None and weights is not None
    size, rates, parameters = model.size, estimate.moments[columns], 0 * model.parameters
    parameters[columns] = vector
    plain = ChoiceModel(model.graph, parameters, model.constraints)
    values = (plain if len(columns) > size else ChoiceModel.from_terms(vector)).utility(sets)
    values -= weights @ values
    shares, doubts = weights * values, weights * np.minimum(weights, _light(estimate)) * values**2
    if model.constraints or estimate.peaked or len(columns) > model.size:
        product, seen = (model.moments(sets, each)[columns] for each in (shares, doubts))
        return product, np.abs(seen * (1 - 2 * rates) + rates**2 * doubts.sum())
    # With each visit replaced by its chance given the other sites, most of the noise is gone.
    couplings = sparse.csr_array(
        (model.couplings, tuple(model.graph.pairs.T)), (size, size), np.float32
    )
    couplings = couplings + couplings.T
    couplings = couplings.toarray() if couplings.nnz > size**2 / 20 else couplings
    sums, step = np.zeros((2, 3, size)), 1 + _CELLS_AT_ONCE // 16 // size
    factors = np.array([weights, shares, doubts], dtype=np.float32)
    for k in range(0, len(sets), step):
        fields = sets[k : k + step].astype(np.float32) @ couplings + model.linear.astype(np.float32)
        off = (1 + np.tanh(fields / 2)) / 2 - rates.astype(np.float32)
        sums += factors[:, k : k + step] @ np.array([off, off**2])
    return (rates * (1 - rates) - sums[1, 0]) * vector + sums[0, 1], sums[1, 2]


def _light(estimate: Estimate) -> float:
    """The weight of a set that was drawn by lot. Far heavier ones were counted exactly."""
    assert estimate.weights is not None
    typical = 0.0 if estimate.peaked else float(np.median(estimate.weights))
    return max(estimate.resolution, typical)


def _normalised(logs: Floats) -> tuple[Floats, Floats]:
    top = logs.max(axis=-1, keepdims=True)
    weights = np.exp(np.maximum(logs - top, -600))  # denormal numbers are slow
    total = weights.sum(axis=-1, keepdims=True)
    return (top + np.log(total))[..., 0], weights / total


def statistics(graph: Graph, sets: Sets, columns: Ints) -> sparse.csr_array:
    """The sets' statistics at `columns`, a row for each set."""
    first, second = np.r_[np.arange(graph.size)[:, None].repeat(2, axis=1), graph.pairs][columns].T
    step, paired = max(1, _CELLS_AT_ONCE // max(len(columns), 1)), (first != second).any()
    indices, counts = [], []
    for start in range(0, len(sets), step):
        block = sets[start : start + step]
        present = np.take(block, first, axis=1)
        present = present & np.take(block, second, axis=1) if paired else present
        indices.append((np.flatnonzero(present) % max(len(columns), 1)).astype(np.int32))
        counts.append(np.count_nonzero(present, axis=1))
    index = np.concatenate(indices)
    starts = np.r_[0, np.concatenate(counts).cumsum()].astype(np.int32)
    return sparse.csr_array((np.ones(len(index)), index, starts), shape=(len(sets), len(columns)))
