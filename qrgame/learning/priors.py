"""What steadies the fit: sites lean on their features, and only some pairs may interact."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrgame.game.choice import Graph
from qrgame.learning.data import Data, Frame
from qrgame.runtime.arrays import Floats
from qrgame.runtime.deadline import check_deadline

VAGUE = 10.0
"""The prior standard deviation of a weight that should not be shrunk, on a standard scale."""
_OWN_VARIANCES = 2.0 ** np.arange(-4, 5)
_FEATURE_DEVIATIONS = 2.0 ** np.arange(-7, 2)
_UNVISITED_VARIANCE = 4.0
"""More, for a site that was open and drew nobody: people may not know of it, whatever its looks."""
_ALL_PAIRS_UP_TO = 140
_ONLY_ALL_PAIRS_UP_TO = 20
_MOST_PAIR_MOMENTS = 4_000_000
"""Sites squared, times sheets of rewards."""
_PAIRS_FOR_EACH_SITE = 10


class Standardised(NamedTuple):
    """Features with mean 0 and variance 1, a column for each; a constant one becomes 0."""

    columns: Floats
    scales: Floats

    @classmethod
    def of(cls, features: Floats) -> "Standardised":
        means = features.mean(axis=1)
        spreads = features.std(axis=1)
        varies = spreads > 1e-9 * (1 + np.abs(means))
        scales = varies / np.maximum(spreads, 1e-9)
        return cls((features.T - means) * scales, scales)


class SitePrior:
    """utility = `free` columns and `features`, each times a normal weight, plus a site's own part.

    The two variances are those that best predict each site's rough utility from the other sites':
    leave-one-out cross-validation of a Gaussian process.
    """

    def __init__(self, frame: Frame, free: Floats, features: Floats) -> None:
        went = frame.visits + 0.5
        stayed = frame.open_to - frame.visits + 0.5
        rough = np.log(went / stayed)
        noise = np.where(frame.open_to, 1 / went + 1 / stayed, VAGUE**4)
        unvisited = _UNVISITED_VARIANCE * (frame.visits == 0) * (frame.open_to > 0)
        columns = np.c_[free, features]

        def deviations(of_features: float) -> Floats:
            return np.r_[np.full(free.shape[1], VAGUE), np.full(features.shape[1], of_features)]

        def left_out_loss(setting: tuple[float, float]) -> float:
            check_deadline()
            own, of_features = setting
            times, diagonal = _inverse(own + unvisited + noise, columns * deviations(of_features))
            return float(np.sum(times(rough) ** 2 / diagonal - np.log(diagonal)))

        settings = product(_OWN_VARIANCES, _FEATURE_DEVIATIONS if features.size else [1.0])
        own, of_features = min(settings, key=left_out_loss)
        design = columns * deviations(of_features)
        self.precision_times, self.precisions = _inverse(own + unvisited, design)
        self._features = features * of_features**2

    def feature_weights(self, utilities: Floats) -> Floats:
        """The likeliest, given the sites' utilities."""
        return self.precision_times(utilities) @ self._features


def _inverse(variances: Floats, design: Floats) -> tuple[Callable[[Floats], Floats], Floats]:
    """The inverse of diag(variances) + design design', by Woodbury: its product and diagonal."""
    scaled = design / variances[:, None]
    solved = np.linalg.solve(np.eye(design.shape[1]) + design.T @ scaled, scaled.T)
    diagonal = 1 / variances - np.einsum("ij,ji->i", scaled, solved)
    return lambda vector: vector / variances - scaled @ (solved @ vector), diagonal


def coupling_graphs(data: Data) -> list[Graph]:
    """Those worth fitting. A few strong links and many weak ones need different graphs."""
    size = data.frame.size
    visited = np.flatnonzero(data.frame.visits)
    graphs = []
    if len(visited) > _ONLY_ALL_PAIRS_UP_TO:
        graphs.append(pairs_with_evidence(data.visits))
    affordable = len(visited) ** 2 * data.sheets.max() <= _MOST_PAIR_MOMENTS
    if not graphs or (len(visited) <= _ALL_PAIRS_UP_TO and affordable):
        graphs.append(Graph.joining(size, visited[all_pairs(len(visited)).pairs]))
    return [graph for graph in graphs if len(graph.pairs)]


def all_pairs(size: int) -> Graph:
    return Graph.joining(size, np.transpose(np.triu_indices(size, 1)))


def pairs_with_evidence(visits: sparse.csr_array) -> Graph:
    """The pairs that are seen together far more, or far less, often than chance would have it."""
    size = visits.shape[1]
    counts = visits.sum(axis=0)
    together = sparse.triu(visits.T @ visits, 1, format="csr")
    # Only between busy sites can never meeting be evidence.
    busy = np.argsort(-counts, kind="stable")[:_ALL_PAIRS_UP_TO]
    among_busy = busy[all_pairs(len(busy)).pairs]
    pairs = Graph.joining(size, np.r_[np.transpose(together.nonzero()), among_busy]).pairs
    seen = together[tuple(pairs.T)]
    chance = 2 * (together.sum() + 1) / (counts.sum() ** 2 - counts @ counts + 1)
    expected = chance * counts[pairs].prod(axis=1) + 1e-9
    deviance = 2 * (seen * np.log(np.maximum(seen, 1) / expected) - seen + expected)
    best = np.argsort(-deviance, kind="stable")[: _PAIRS_FOR_EACH_SITE * size]
    return Graph.joining(size, pairs[best[deviance[best] > 2 * np.log(size)]])
