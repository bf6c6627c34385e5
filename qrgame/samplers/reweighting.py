"""One estimate, reweighted to nearby models, so that it serves many gradient steps."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrgame.arrays import Floats, Ints, Sets
from qrgame.choice import Graph
from qrgame.samplers.base import Estimate

_CELLS_AT_ONCE = 1 << 22


class Nearby(NamedTuple):
    log_partition_change: float
    moments: Floats
    effective: float
    """The effective sample size, as a multiple of what it was before the change.

    It cannot see sets that the sample lacks, so callers must bound the move as well.
    """


class Reweighted:
    """A convex stand-in for log Z around an estimate, in the parameters at `columns`.

    Its gradient at no change is the estimate's own moments, which are often better than the
    sample's; the sample supplies only the curvature.
    """

    def __init__(self, estimate: Estimate, columns: Ints) -> None:
        assert estimate.sets is not None and estimate.weights is not None
        kept = estimate.weights > 0
        self.weights = estimate.weights[kept]
        self.statistics = statistics(estimate.model.graph, estimate.sets[kept], columns)
        self._transposed = self.statistics.T
        self._log_weights = np.log(self.weights)
        self._concentration = self.weights @ self.weights
        self._correction = estimate.moments[columns] - self._transposed @ self.weights

    def __call__(self, change: Floats) -> Nearby:
        logs = self._log_weights + self.statistics @ change
        top = logs.max()
        weights = np.exp(logs - top)
        total = weights.sum()
        weights /= total
        return Nearby(
            float(top + np.log(total) + self._correction @ change),
            self._transposed @ weights + self._correction,
            float(self._concentration / (weights @ weights)),
        )


def statistics(graph: Graph, sets: Sets, columns: Ints) -> sparse.csr_array:
    """The sets' statistics at `columns`, a row for each set."""
    first, second = np.r_[np.arange(graph.size)[:, None].repeat(2, axis=1), graph.pairs][columns].T
    step = max(1, _CELLS_AT_ONCE // max(len(columns), 1))
    indices, counts = [], []
    for start in range(0, len(sets), step):
        block = sets[start : start + step]
        present = np.take(block, first, axis=1) & np.take(block, second, axis=1)
        indices.append((np.flatnonzero(present) % max(len(columns), 1)).astype(np.int32))
        counts.append(np.count_nonzero(present, axis=1))
    index = np.concatenate(indices)
    starts = np.r_[0, np.concatenate(counts).cumsum()].astype(np.int32)
    return sparse.csr_array((np.ones(len(index)), index, starts), shape=(len(sets), len(columns)))
