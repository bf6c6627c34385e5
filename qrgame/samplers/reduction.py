"""A model without the sites that its constraints force, and the way back from its answers."""

from dataclasses import replace
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.runtime.arrays import Floats, Sets
from qrgame.samplers.base import Draws, Estimate

Answer = TypeVar("Answer", Draws, Estimate)


class Reduction:
    """Each statistic of the whole model is one of the reduced model's, or always 0, or always 1.

    The two constants are numbered after the reduced model's statistics.
    """

    def __init__(self, graph: Graph, rows: Constraints, free: Sets) -> None:
        self._always = rows.forced[0]
        self._free = free
        size = int(free.sum())
        places = free.cumsum() - 1
        both_free = free[graph.pairs].all(axis=1)
        self._graph = Graph(size, places[graph.pairs[both_free]])
        self._zero = zero = size + int(both_free.sum())
        sites = np.where(free, places, zero + self._always)
        # A pair with one end always visited is its other end; with one never visited, it is 0.
        ends = sites[graph.pairs]
        pairs = np.where((ends == zero).any(axis=1), zero, ends.min(axis=1, initial=zero + 1))
        pairs[both_free] = np.arange(size, zero)
        self._sources = np.r_[sites, pairs]
        left = rows.whole.given(self._always, free)
        self._constraints = Constraints(left.weights, left.lower, left.upper)

    def reduce(self, model: ChoiceModel) -> ChoiceModel:
        sums = np.bincount(self._sources, model.parameters, self._zero + 2).astype(float)
        return ChoiceModel(self._graph, sums[:-2], self._constraints, model.offset + sums[-1])

    def restore(self, model: ChoiceModel, answer: Answer) -> Answer:
        if answer.sets is not None:
            sets = np.tile(self._always, (len(answer.sets), 1))
            sets[:, self._free] = answer.sets
            answer = replace(answer, sets=sets)
        if isinstance(answer, Draws):
            return answer
        errors = self._spread(answer.moment_errors, 0) if answer.guarantee != "exact" else None
        replicates = self._spread(answer.replicates, 1)
        return replace(answer, model=model, replicates=replicates, errors=errors)

    def _spread(self, values: Floats, always: float) -> Floats:
        padded = np.zeros((*values.shape[:-1], self._zero + 2))
        padded[..., :-2] = values
        padded[..., -1] = always
        return padded[..., self._sources]


_REDUCTIONS: WeakKeyDictionary[Constraints, WeakKeyDictionary[Graph, Reduction]] = (
    WeakKeyDictionary()
)
"""Samplers keep their plans for as long as they meet the same objects. Each goes with its game."""


def reduction(graph: Graph, rows: Constraints) -> Reduction | None:
    """None if no site is forced, or if a route, cases or custom constraints need every site."""
    if rows.custom is not None or rows.route is not None or rows.mixed or not rows:
        return None
    free = ~np.logical_or(*rows.forced)
    free[0] |= not free.any()  # a model needs a site
    if free.all():
        return None
    by_graph = _REDUCTIONS.setdefault(rows, WeakKeyDictionary())
    if graph not in by_graph:
        by_graph[graph] = Reduction(graph, rows, free)
    return by_graph[graph]


def reduced(model: ChoiceModel) -> ChoiceModel:
    smaller = reduction(model.graph, model.constraints)
    return smaller.reduce(model) if smaller else model


def restored(model: ChoiceModel, answer: Answer) -> Answer:
    """An answer about reduced(model), as one about the model itself."""
    smaller = reduction(model.graph, model.constraints)
    return smaller.restore(model, answer) if smaller else answer
