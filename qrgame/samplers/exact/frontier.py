"""Orders of the sites that keep a decision diagram narrow.

A *group* is the sites of one row, or the links at one node. It is open from its first site to its
last, and a site is open until its last neighbour. A layer of the diagram must remember something
of all that is open, its *frontier*, so orders are compared by an estimate of those bits.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np

from qrgame.game.choice import Graph
from qrgame.game.route import Route
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.exact.ordering import sweeps
from qrgame.samplers.exact.rows import Rows

_SEARCH_PAYS_FROM = 64
"""With fewer estimated states a site, the diagram is built sooner than a better order is found."""
_MOST_SEARCHED = 100_000
"""Edges of the graph to sweep. More would take seconds."""
_DENSE = 16
"""With this many pairs a site, every order leaves most sites open, so only the groups count."""
_LOCAL = 12
"""A group this small is worth keeping together, even if it holds most of the sites."""
_HALFWAY_STATES = 4
"""Between a trip's two ends, a state must also say which piece of path leads to the first."""


def spans(group: Ints, place: Ints, count: int = 0) -> tuple[Ints, Ints]:
    """The first and last place of each group, of which there are at least `count`."""
    count = max(count, group.max(initial=-1) + 1)
    first = np.full(count, place.max(initial=0))
    last = np.zeros(count, np.int64)
    np.minimum.at(first, group, place)
    np.maximum.at(last, group, place)
    return first, last


def _open(first: Ints, last: Ints, size: int, weights: Floats | None = None) -> np.ndarray:
    """How many of these spans, or what weight of them, reach past each place."""
    begun = np.bincount(np.minimum(first, last), weights, size)
    return np.cumsum(begun - np.bincount(last, weights, size))


@dataclass(frozen=True, eq=False)
class Frontier:
    graph: Graph
    rows: Rows
    route: Route | None
    trips: Ints
    """The sources and sinks on the route."""

    @cached_property
    def members(self) -> tuple[Ints, Ints]:
        """Pairs of a group and one of its sites. The rows are numbered before the nodes."""
        rows = self.rows
        if self.route is None:
            return rows.row, rows.site
        nodes = len(rows.lower) + np.r_[self.route.tails, self.route.heads]
        links = np.tile(np.arange(self.graph.size), 2)
        return np.r_[rows.row, nodes], np.r_[rows.site, links]

    def order(self) -> Ints:
        """The given order, or the best sweep of a graph with a hub for each local group."""
        if (order := self._downstream()) is not None:
            return order
        size = self.graph.size
        pairs = self.graph.pairs
        if len(pairs) >= _DENSE * size:
            return replace(self, graph=Graph(size, pairs[:0])).order()
        group, site = self.members
        lengths = np.bincount(group)
        local = (lengths > 1) & (lengths <= max(size // 2, _LOCAL))
        spokes = np.c_[site, size + group][local[group]]
        given = np.arange(size)
        if not 0 < 2 * len(pairs) + len(spokes) < _MOST_SEARCHED:
            return given
        if self._cost(given) < np.log2(_SEARCH_PAYS_FROM * size):
            return given
        orders = [given]
        start = size + len(self.rows.lower) + self.route.source if self.route else 0
        site, hub = np.r_[spokes, np.c_[given, given]].T
        for sweep in sweeps(Graph.joining(size + len(local), np.r_[pairs, spokes]), start):
            check_deadline()
            # A site goes with its first hub. Ties go by the last, which joins a road's two ways.
            first, last = spans(site, np.argsort(sweep)[hub])
            orders.append(np.lexsort((last, first)))
        return min(orders, key=self._cost)

    def _cost(self, order: Ints) -> float:
        return float(np.logaddexp2.reduce(self.group_bits(order) + self.open_sites(order)))

    def group_bits(self, order: Ints) -> Floats:
        """Roughly what must be remembered of the groups after each site."""
        places = np.argsort(order)
        first, last = spans(self.rows.row, places[self.rows.site])
        bits = 1.0 * _open(first, last, len(order), np.log2(self.rows.lengths).round(1))
        if self.route is not None:
            bits += self._route_bits(self.route, places)
        return bits.round(1)

    def _route_bits(self, route: Route, places: Ints) -> Floats:
        size = len(places)
        first_in, last_in = spans(route.heads, places, route.nodes)
        first_out, last_out = spans(route.tails, places, route.nodes)
        # A piece of path can end at a node that has been entered and may yet be left, or start at
        # one the other way round. There are about as many ends as starts.
        ends = _open(first_in, last_out, size)
        starts = _open(first_out, last_in, size)
        log_factorial = np.r_[0, np.log2(np.arange(1, 2 * route.nodes + 1)).cumsum()]
        pieces = log_factorial[ends + starts] - log_factorial[ends] - log_factorial[starts]
        # Trips differ only in those of their ends that still lie ahead.
        met = np.sort([first_out[self.trips[:, 0]], first_in[self.trips[:, 1]]], axis=0)
        halfway = _open(met[0], met[1], size)
        ahead = len(self.trips) - np.bincount(met[0], minlength=size).cumsum()
        kinds = ahead + _HALFWAY_STATES * np.minimum(halfway, route.nodes)
        return pieces + np.log2(np.maximum(kinds, 1) * (1 + ends + starts))

    def open_sites(self, order: Ints) -> Ints:
        places = np.argsort(order)
        return _open(places, self.last_neighbours(places), len(order))

    def last_neighbours(self, places: Ints) -> Ints:
        last = places.copy()
        np.maximum.at(last, self.graph.pairs, places[self.graph.pairs[:, ::-1]])
        return last

    def _downstream(self) -> Ints | None:
        """The links of a network with no cycle, by their tails. Only one is ever under way."""
        links = (self.route.tails, self.route.heads) if self.route else self._flow_network()
        if links is None:
            return None
        tails, heads = (ends.tolist() for ends in links)
        nodes: TopologicalSorter[int] = TopologicalSorter()
        for tail, head in zip(tails, heads, strict=True):
            nodes.add(head, *{tail} - {head})
        try:
            ranks = {node: rank for rank, node in enumerate(nodes.static_order())}
        except CycleError:
            return None
        return np.lexsort([[ranks[node] for node in ends] for ends in (heads, tails)])

    def _flow_network(self) -> tuple[Ints, Ints] | None:
        """Tails and heads, if rows that balance what goes out against what comes in are nodes."""
        rows = self.rows
        size = self.graph.size
        out = np.bincount(rows.row, rows.weight > 0, len(rows.lower)) > 0
        into = np.bincount(rows.row, rows.weight < 0, len(rows.lower)) > 0
        tight = rows.upper - rows.lower < np.abs(rows.weight).min(initial=np.iinfo(np.int64).max)
        balances = (out & into & tight)[rows.row]
        inner = np.bincount(rows.site[balances]) == 2
        signs = np.bincount(rows.site[balances], np.sign(rows.weight[balances]))
        if inner.sum() <= size // 4 or signs[inner].any():
            return None
        # A link with an end in no such row comes from outside, or leads there.
        tails = np.full(size, -1)
        heads = np.full(size, -2)
        for ends, side in (tails, rows.weight > 0), (heads, rows.weight < 0):
            ends[rows.site[balances & side]] = rows.row[balances & side]
        return tails, heads
