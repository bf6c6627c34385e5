"""Followers on a network: each site is a one-way link, and each allowed set a simple path."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel


@dataclass(frozen=True, eq=False)
class Route:
    """Site i leads from node tails[i] to node heads[i]. Nodes are numbered from 0."""

    tails: Ints
    heads: Ints
    source: int
    sink: int
    nodes: int
    names: Sequence[str] = ()
    """The nodes' names, for messages."""

    def allow(self, sets: Sets) -> Sets:
        """Which sets are one path from the source to the sink that meets no node twice."""
        sets = np.ascontiguousarray(sets)
        return _are_paths(sets, self.tails, self.heads, self.source, self.sink, self.nodes)

    def trip_name(self) -> str:
        names = self.names or range(self.nodes)
        return f"from {names[self.source]!r} to {names[self.sink]!r}"

    def usable(self, trips: Ints, closed: Sets) -> tuple[Sets, Sets]:
        """Which links may lie on the way of some trip, and which trips have a way."""
        sources, origins = np.unique(trips[:, 0], return_inverse=True)
        sinks = np.unique(trips[:, 1])
        usable = ~closed & (self.tails != self.heads)
        if len(sources) == 1:
            usable &= self.heads != sources[0]
        if len(sinks) == 1:
            usable &= self.tails != sinks[0]
        lengths = np.where(usable, 1.0, np.inf)
        reached = np.isfinite(self.distances(lengths, sources))
        reaching = np.isfinite(self.distances(lengths, sinks, backwards=True))
        usable &= reached.max(axis=0)[self.tails] & reaching.max(axis=0)[self.heads]
        return usable, reached[origins, trips[:, 1]]

    def distances(self, lengths: Floats, ends: Ints, *, backwards: bool = False) -> Floats:
        """The shortest way from each of `ends` to every node, or else from every node to each.

        No length may be negative. A link of infinite length is closed.
        """
        from scipy.sparse.csgraph import dijkstra

        # A sparse matrix would add up parallel links, so only the shortest of them goes in.
        order = np.argsort(lengths)
        _, first = np.unique((self.tails * self.nodes + self.heads)[order], return_index=True)
        links = order[first]
        places = self.tails[links].astype(np.int32), self.heads[links].astype(np.int32)
        network = sparse.csr_array((lengths[links], places), shape=(self.nodes, self.nodes))
        return dijkstra(network.T if backwards else network, indices=ends)


@kernel
def _are_paths(sets: Sets, tails: Ints, heads: Ints, source: int, sink: int, nodes: int) -> Sets:
    paths = np.zeros(len(sets), dtype=np.bool_)
    onward = np.empty(nodes, dtype=np.int64)
    for row in range(len(sets)):
        onward[:] = -1
        unwalked = 0
        for link in range(len(tails)):
            if sets[row, link]:
                onward[tails[link]] = heads[link]
                unwalked += 1
        # Each node is left at most once, so a walk that uses up every link is a simple path.
        node = source
        while node != sink and onward[node] >= 0:
            following = onward[node]
            onward[node] = -1
            node = following
            unwalked -= 1
        paths[row] = node == sink and unwalked == 0
    return paths
