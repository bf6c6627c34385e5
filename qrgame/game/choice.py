"""A follower's choice among sets of sites: P(x) is proportional to exp(u(x)), with u quadratic.

The *statistics* of a set are its n site indicators followed by one product for each pair of the
graph. *Parameters* and *moments* (expected statistics) are vectors in that same order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qrgame.game.route import Route
from qrgame.game.rows import WholeRows
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.errors import NoAllowedSet


class Neighbours(NamedTuple):
    """Site i meets sites[starts[i]:starts[i + 1]], in rising order, through these `pairs`."""

    starts: Ints
    sites: Ints
    pairs: Ints


@dataclass(frozen=True, eq=False)
class Graph:
    """The pairs of sites that interact or whose rate is wanted: sorted rows (i, j) with i < j."""

    size: int
    pairs: Ints

    @classmethod
    def joining(cls, size: int, pairs: ArrayLike) -> "Graph":
        """The graph with these pairs, given in any order and any number of times."""
        return cls(size, np.column_stack(np.divmod(np.unique(_codes(size, pairs)), size)))

    def positions(self, pairs: ArrayLike) -> Ints:
        """Where each of these pairs of the graph stands in a vector of parameters or moments."""
        return self.size + np.searchsorted(_codes(self.size, self.pairs), _codes(self.size, pairs))

    @cached_property
    def later(self) -> tuple[Ints, Ints]:
        """Where each site's pairs with later sites start, and the later site of each pair."""
        return np.searchsorted(self.pairs[:, 0], np.arange(self.size + 1)), self.pairs[:, 1].copy()

    @cached_property
    def neighbours(self) -> Neighbours:
        here, there = self.pairs.T.ravel(), self.pairs[:, ::-1].T.ravel()
        order = np.lexsort((there, here))
        starts = np.searchsorted(here[order], np.arange(self.size + 1))
        return Neighbours(starts, there[order], order % max(len(self.pairs), 1))


def _codes(size: int, pairs: ArrayLike) -> Ints:
    ends = np.asarray(pairs, dtype=np.int64).reshape(-1, 2)
    return ends.min(axis=1) * size + ends.max(axis=1)


class Cases(NamedTuple):
    """What followers are given before they choose: a trip, a size of set, or both.

    Each case has constraints of its own, and so its own Z. For a model with several, log Z and
    the moments are means over the cases, by share.
    """

    shares: Floats
    trips: Ints | None = None
    """Each case's source and sink, which stand in for the route's."""
    sizes: Ints | None = None
    among: "Constraints | None" = None
    """For a case that stands alone, the constraints that hold it with the others."""


ONE_CASE = Cases(shares=np.ones(1))


@dataclass(frozen=True, eq=False)
class Constraints:
    """lower <= weights @ x <= upper, and whatever `custom` adds to the oracle's Pyomo block.

    With a `route`, the set must also be one of its paths.
    """

    weights: Floats
    lower: Floats
    upper: Floats
    custom: Callable[[Any], None] | None = None
    route: Route | None = None
    cases: Cases = ONE_CASE

    @classmethod
    def none(cls, size: int) -> "Constraints":
        return cls(np.zeros((0, size)), np.zeros(0), np.zeros(0))

    def __bool__(self) -> bool:
        return bool(len(self.lower) or self.custom is not None or self.route or self.mixed)

    @property
    def mixed(self) -> bool:
        """Whether there are several cases. Most samplers take only one at a time."""
        return len(self.cases.shares) > 1

    def case(self, number: int) -> "Constraints":
        """One case alone. Its size, if given, is one more row."""
        _, trips, sizes, _ = self.cases
        alone = replace(self, cases=ONE_CASE._replace(among=self if self.mixed else None))
        if self.route is not None and trips is not None:
            source, sink = trips[number].tolist()
            alone = replace(alone, route=replace(self.route, source=source, sink=sink))
        if sizes is None:
            return alone
        return replace(
            alone,
            weights=np.vstack([self.weights, np.ones(self.size)]),
            lower=np.append(self.lower, sizes[number]),
            upper=np.append(self.upper, sizes[number]),
            cases=alone.cases._replace(sizes=sizes[[number]]),
        )

    @property
    def trips(self) -> Ints:
        """Each case's source and sink, if there is a route."""
        assert self.route is not None
        one = np.array([[self.route.source, self.route.sink]])
        return one if self.cases.trips is None else self.cases.trips

    def usable_links(self, closed: Sets) -> Sets:
        """The links that may lie on the way of some trip. It refuses a trip that has no way."""
        assert self.route is not None
        usable, possible = self.route.usable(self.trips, closed)
        if not possible.all():
            raise self.no_set(int(possible.argmin()))
        return usable

    def no_set(self, number: int = 0) -> NoAllowedSet:
        """The error for a case that allows no set. It names the keys that are at odds."""
        case = self.case(number) if self.mixed else self
        sized = case.cases.sizes is not None
        size = f" of size {case.lower[-1]:g}" if sized else ""
        if case.route is None:
            message = f"sizes: no set{size} meets the constraints"
            return NoAllowedSet(message) if sized else NoAllowedSet()
        ruled = len(case.lower) > sized or case.custom is not None
        return NoAllowedSet(
            f"{'sizes' if sized else 'route'}: no path{size} leads {case.route.trip_name()}"
            + " and meets the constraints" * ruled
        )

    @cached_property
    def whole(self) -> WholeRows:
        """The rows as samplers and solvers read them."""
        return WholeRows.of(self.weights, self.lower, self.upper)

    def allow(self, sets: Sets) -> Sets:
        """Which sets meet the rows and the route. Only the oracle can see `custom`."""
        if self.mixed:
            return np.any([self.case(k).allow(sets) for k in range(len(self.cases.shares))], axis=0)
        allowed = np.asarray(self.whole.met(sets).all(axis=1))
        return allowed if self.route is None else allowed & self.route.allow(sets)

    @cached_property
    def forced(self) -> tuple[Sets, Sets]:
        """The sites that the rows, one at a time, show to be always visited, and never."""
        return self.whole.forced()

    @property
    def size(self) -> int:
        return self.weights.shape[1]


@dataclass(frozen=True, eq=False)
class ChoiceModel:
    """u(x) = offset + parameters . statistics(x), over the sets that the constraints allow."""

    graph: Graph
    parameters: Floats
    constraints: Constraints
    offset: float = 0.0

    @classmethod
    def from_terms(
        cls,
        linear: ArrayLike,
        pairs: ArrayLike = (),
        couplings: ArrayLike = (),
        constraints: Constraints | None = None,
    ) -> "ChoiceModel":
        """Add each coupling when both sites of its pair are visited. Repeated pairs add up."""
        size = np.size(linear)
        graph = Graph.joining(size, pairs)
        parameters = np.zeros(size + len(graph.pairs))
        parameters[:size] = linear
        np.add.at(parameters, graph.positions(pairs), couplings)
        return cls(graph, parameters, constraints or Constraints.none(size))

    @property
    def size(self) -> int:
        return self.graph.size

    @property
    def linear(self) -> Floats:
        return self.parameters[: self.size]

    @property
    def couplings(self) -> Floats:
        return self.parameters[self.size :]

    def with_parameters(self, parameters: Floats) -> "ChoiceModel":
        return replace(self, parameters=parameters)

    def on_graph(self, graph: Graph) -> "ChoiceModel":
        """The same distribution on a larger graph, so that more pair rates are estimated."""
        parameters = np.zeros(graph.size + len(graph.pairs))
        parameters[: self.size] = self.linear
        parameters[graph.positions(self.graph.pairs)] = self.couplings
        return replace(self, graph=graph, parameters=parameters)

    def coupling_matrix(self) -> Floats:
        """The symmetric J with u = linear.x + x'Jx / 2. It is n by n: for small or dense models."""
        matrix = np.zeros((self.size, self.size))
        matrix[tuple(self.graph.pairs.T)] = self.couplings
        return matrix + matrix.T

    def utility(self, sets: Sets) -> Floats:
        """u of each set, summed in one fixed order so that it never depends on the batch."""
        out = np.full(len(sets), self.offset, dtype=np.float64)
        _add_utility(np.ascontiguousarray(sets), self.parameters, *self.graph.later, out)
        return out

    def moments(self, sets: Sets, weights: Floats) -> Floats:
        """The weighted sum of the sets' statistics."""
        out = np.zeros(len(self.parameters))
        _add_statistics(np.ascontiguousarray(sets), weights, *self.graph.later, out)
        return out


@kernel
def _add_utility(sets: Sets, parameters: Floats, starts: Ints, second: Ints, out: Floats) -> None:
    count, size = sets.shape
    for row in range(count):
        total = 0.0
        for site in range(size):
            if sets[row, site]:
                total += parameters[site]
                for pair in range(starts[site], starts[site + 1]):
                    total += parameters[size + pair] * sets[row, second[pair]]
        out[row] += total


@kernel
def _add_statistics(sets: Sets, weights: Floats, starts: Ints, second: Ints, out: Floats) -> None:
    count, size = sets.shape
    for row in range(count):
        for site in range(size):
            if sets[row, site]:
                out[site] += weights[row]
                for pair in range(starts[site], starts[site + 1]):
                    out[size + pair] += weights[row] * sets[row, second[pair]]
