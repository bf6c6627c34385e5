"""Orders of a graph's sites that keep elimination's tables, or a diagram's layers, small.

The heuristics are least degree, least fill-in, and sweeps such as reverse Cuthill-McKee.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qrgame.game.choice import Graph
from qrgame.runtime.arrays import Ints
from qrgame.runtime.deadline import check_deadline

Links = list[set[int]]
Turns = Iterable[int] | Callable[[Links], Iterable[int]]
"""The sites in turn, or a rule that picks each from the links that are left."""

MOST_ENTRIES = 2**33
"""Elimination takes about a minute over these."""
FILL_PAYS_FROM = 2_000
"""Table entries a site past which counting fill-in takes less time than it tends to save."""
FILL_MOST_SITES = 2_000
SWEEP_PAYS_FROM = 2**24
"""Table entries past which another try is worth an import of SciPy's graph routines."""
MAP_MOST_SITES = 1_000
DIRECTIONS = 24
"""A map is laid out by a dense eigendecomposition, and swept in so many directions."""
HOPELESS_WIDTH = 40
"""Far too wide to eliminate, and slow to count the fill-in of."""
FAR_BEHIND = 4
"""Counting fill-in seldom makes up for a greedy order with so many times the sweep's entries."""


class Order(NamedTuple):
    sites: list[int]
    """It stops short where the tables outgrow the limit."""
    separators: Links
    """The neighbours that each of those sites has left at its turn."""
    entries: int
    width: int


def best_order(graph: Graph, most_entries: int) -> Order:
    """The best of up to three heuristics. If its `entries` pass the limit, none was found.

    The slower ones are tried where they may save time.
    """
    degrees = np.bincount(graph.pairs.ravel(), minlength=graph.size)
    least_width = max(int(degrees.min()), len(graph.pairs) // graph.size)
    if 2**least_width > most_entries:
        return Order(sites=[], separators=[], entries=2**least_width, width=least_width)

    def better(known: Order, turns: Turns, pays_from: int) -> Order:
        if known.entries <= pays_from:
            return known
        other = follow(graph, turns, min(most_entries, known.entries))
        return other if other.entries < known.entries else known

    greedy = follow(graph, _greedy, most_entries)
    order = better(greedy, lambda _: next(sweeps(graph)).tolist(), SWEEP_PAYS_FROM)
    if graph.size <= FILL_MOST_SITES and greedy.entries < FAR_BEHIND * order.entries:
        order = better(order, _least_fill, FILL_PAYS_FROM * graph.size)
    return order


def follow(graph: Graph, turns: Turns, most_entries: int) -> Order:
    """Take the sites out in turn, each time linking all the neighbours that it leaves."""
    links: Links = [set() for _ in range(graph.size)]
    for first, second in zip(*graph.pairs.T.tolist(), strict=True):
        links[first].add(second)
        links[second].add(first)
    check_deadline()
    sites = []
    entries = width = 0
    for site in turns(links) if callable(turns) else turns:
        separator = links[site]
        entries += 1 << len(separator)
        width = max(width, len(separator))
        if entries > most_entries:
            break
        sites.append(site)
        for other in separator:
            theirs = links[other]
            theirs |= separator
            theirs.remove(other)
            theirs.remove(site)
    return Order(sites, [links[site] for site in sites], entries, width)


def _greedy(links: Links, score: Callable[[set[int]], int] = len) -> Iterator[int]:
    """The site with the lowest score, again and again, while the caller updates `links`."""
    scores = [score(each) for each in links]
    heap = list(zip(scores, range(len(links)), strict=True))
    heapq.heapify(heap)
    while heap:
        value, site = heapq.heappop(heap)
        if value != scores[site]:
            continue
        scores[site] = -1
        yield site
        for other in links[site]:
            value = score(links[other])
            if value != scores[other]:
                scores[other] = value
                heapq.heappush(heap, (value, other))


def _least_fill(links: Links) -> Iterator[int]:
    def missing_links(around: set[int]) -> int:
        most = len(around) * (len(around) - 1)
        if len(around) > HOPELESS_WIDTH:
            return most
        return most - sum([len(around & links[other]) for other in around])

    return _greedy(links, missing_links)


def sweeps(graph: Graph, start: int = 0) -> Iterator[Ints]:
    """Orders that move one front across the graph, the quickest to find first.

    They suit long grids, on which greedy orders open many fronts; then flows from `start`; then
    trees; then maps, which the Laplacian's two smoothest eigenvectors lay out flat.
    """
    from scipy.sparse import csgraph, csr_array

    starts, sites, _ = graph.neighbours
    matrix = csr_array((np.ones(len(sites)), sites, starts), shape=(graph.size, graph.size))
    banded = csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True).astype(np.int64)
    yield from (banded, banded[::-1])
    yield banded[np.argsort(csgraph.dijkstra(matrix, indices=start)[banded], kind="stable")]
    if len((greedy := follow(graph, _greedy, MOST_ENTRIES)).sites) == graph.size:
        yield np.array(depth_first(greedy)[0].sites[::-1])
    parts = csgraph.connected_components(matrix)[1][banded]
    largest = parts == np.bincount(parts).argmax()
    if 3 <= len(inside := banded[largest]) <= MAP_MOST_SITES:
        laplacian = csgraph.laplacian(matrix[inside][:, inside]).toarray()
        places = np.linalg.eigh(laplacian)[1][:, 1:3]
        for angle in np.linspace(0, 2 * np.pi, DIRECTIONS, endpoint=False):
            along = places @ [np.cos(angle), np.sin(angle)]
            yield np.r_[banded[~largest], inside[np.argsort(along)]]


def depth_first(order: Order) -> tuple[Order, list[int]]:
    """The same tables a subtree at a time, the heaviest first, and the depth of each."""
    steps = {site: step for step, site in enumerate(order.sites)}
    families: list[list[tuple[int, int]]] = [[] for _ in range(len(steps) + 1)]
    for step, separator in enumerate(order.separators):
        weight = sum([child[0] for child in families[step]], 1 << len(separator))
        families[min([steps[site] for site in separator], default=-1)].append((weight, step))
    found = []
    waiting = [(step, 0) for _, step in families[-1]]
    while waiting:
        step, depth = waiting.pop()
        found.append((order.sites[step], order.separators[step], depth))
        waiting += [(child, depth + 1) for _, child in sorted(families[step], reverse=True)]
    sites, separators, depths = map(list, zip(*found[::-1], strict=True))
    return Order(sites, separators, order.entries, order.width), depths
