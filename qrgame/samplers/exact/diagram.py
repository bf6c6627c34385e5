"""Sums over a layered decision diagram: a pass back for each node's chance, and a pass forward.

    Z(node) = Z(skip) + exp(gain) Z(visit),    chance(node) = exp(gain) Z(visit) / Z(node)

The pass back gives Z at every root, and so for every case. The pass forward starts each root with
its case's share, and so gives the mean moments.

The gain of a visit depends on which earlier neighbours were visited. A layer keeps the
possibilities as a tree of *terms*, in which each adds one parameter to its parent, and each node
names its term.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.game.route import Route
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.numerics import logistic
from qrgame.samplers.exact.frontier import Frontier
from qrgame.samplers.exact.rows import Rows
from qrgame.samplers.exact.states import (
    BYTES_A_NODE,
    Allowance,
    AllowedSets,
    allowed_sets,
    hash_table,
    intern,
    joined,
    pair_up,
    with_count,
)

_SMALLEST = 1e-280
"""A node's sum is raised to this share of the layer's largest, and its chance marked _RAISED."""
_RAISED = -1.0
_NEGLIGIBLE = 1e-18
"""If more probability than this reaches such nodes, the sums are done again in logs."""
_BYTES_A_TERM = 12
_SCRATCH_BYTES = 130
"""What splitting a layer by its pasts needs for each node, while it lasts."""
_SECONDS_A_CALL, _SECONDS_A_NODE, _SECONDS_A_TERM = 1e-5, 4e-9, 1.5e-8
_CELLS_AT_ONCE = 2**19
"""Random numbers for one batch of draws. They stay in the cache."""


class Layers(NamedTuple):
    starts: Ints
    children: np.ndarray
    labels: np.ndarray
    """Each node's term."""
    term_starts: Ints
    terms: np.ndarray
    """Each term's parent and parameter. A layer's first is the site's own."""


class Diagram:
    def __init__(self, layers: Layers, shares: Floats) -> None:
        self.layers = layers
        self.shares = shares
        self.nbytes = sum(each.nbytes for each in layers)
        self.widest = int(max(np.diff(layers.starts).max(), np.diff(layers.term_starts).max()))

    def seconds(self, model: ChoiceModel) -> float:
        nodes = _SECONDS_A_NODE * len(self.layers.labels)
        return _SECONDS_A_CALL + nodes + _SECONDS_A_TERM * len(self.layers.terms)

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        log_partition, moments, _ = self._passes(model)
        return log_partition, moments

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets:
        _, _, chances = self._passes(model)
        layers = self.layers
        sites = layers.terms[layers.term_starts[:-1], 1]
        sets = np.empty((count, model.size), bool)
        batch = max(1, _CELLS_AT_ONCE // model.size)
        for some in np.split(sets, range(batch, count, batch)):
            check_deadline()
            luck = rng.random(some.shape[::-1])
            roots = 1 + rng.choice(len(self.shares), size=len(some), p=self.shares)
            _descend(layers.starts, layers.children, sites, chances, roots, luck, some)
        return sets

    def _passes(self, model: ChoiceModel) -> tuple[float, Floats, Floats]:
        """The mean log Z and moments, and the chance of a visit at each node."""
        chances = np.empty(len(self.layers.labels))
        parameters = np.ascontiguousarray(model.parameters, float)
        for in_logs in False, True:
            check_deadline()
            scratch = np.empty((3, self.widest))
            log_partition = _weigh(*self.layers, self.shares, parameters, in_logs, scratch, chances)
            moments = np.zeros(len(parameters))
            lost = _flow(*self.layers, self.shares, chances, np.zeros_like(scratch), moments)
            if lost < _NEGLIGIBLE:
                break
        return log_partition, moments, chances


def plan_diagram(graph: Graph, constraints: Constraints, max_bytes: int) -> Diagram:
    """One diagram for all the cases, or OutOfReach."""
    rows = Rows.of(constraints)
    if constraints.mixed and constraints.cases.sizes is not None:
        rows = with_count(rows, graph.size, constraints.cases.sizes.max())
    frontier = Frontier(graph, rows, route=None, trips=np.zeros((0, 2), np.int64))
    if constraints.route is not None:
        route = _set_aside(constraints.route, ~constraints.usable_links(constraints.forced[1]))
        frontier = replace(frontier, route=route, trips=constraints.trips)
    order = frontier.order()
    allowed = allowed_sets(frontier, constraints, order, max_bytes)
    return Diagram(_with_terms(frontier, allowed, max_bytes), constraints.cases.shares)


def _set_aside(route: Route, idle: Sets) -> Route:
    """Idle links become loops at a spare node, out of the way."""
    tails, heads = np.where(idle, route.nodes, [route.tails, route.heads])
    return replace(route, tails=tails, heads=heads, nodes=route.nodes + 1)


def _with_terms(frontier: Frontier, allowed: AllowedSets, max_bytes: int) -> Layers:
    """Split each node by its *past*: the visited sites that still have a neighbour ahead.

    Pasts form a tree, in which each adds one site to its parent.
    """
    order = allowed.order
    size = len(order)
    if not len(frontier.graph.pairs):
        return Layers(
            starts=allowed.starts,
            children=allowed.children,
            labels=np.zeros(len(allowed.children), np.uint32),
            term_starts=np.arange(size + 1),
            terms=np.c_[np.zeros_like(order), order].astype(np.uint32),
        )
    open_sites = frontier.open_sites(order)
    spare = max_bytes - BYTES_A_NODE * len(allowed.children)
    allowance = Allowance(spare, frontier.group_bits(order) + open_sites)
    can_visit = _can_visit(allowed)
    _refuse_many_pasts(allowed, can_visit, open_sites, spare)

    neighbours = frontier.graph.neighbours
    last = frontier.last_neighbours(np.argsort(order))
    roots = np.arange(len(allowed.layer(0)))
    nodes = np.c_[roots, np.zeros_like(roots)]  # each is a node of `allowed`, and a past
    pasts = np.zeros((1, 2), np.int64)
    children = []
    labels = []
    terms = []
    for layer, site in enumerate(order.tolist()):
        allowance.check(layer, max(len(nodes), len(pasts)), _SCRATCH_BYTES)
        around = slice(neighbours.starts[site], neighbours.starts[site + 1])
        parameters = np.zeros(size, np.int64)
        parameters[neighbours.sites[around]] = size + neighbours.pairs[around]
        onward = allowed.layer(layer)[nodes[:, 0]]
        label = nodes[:, 1] * (onward[:, 1] > 0)
        tree = _prune(pasts, parameters > 0, label).astype(np.uint32)
        tree[:, 1] = parameters[tree[:, 1]]
        tree[0, 1] = site
        labels.append(label.astype(np.uint32))
        terms.append(tree)
        # Where no visit can follow, the past is forgotten.
        past = ((nodes[:, 1:] + [0, len(pasts)]) * can_visit[layer + 1][onward]).ravel()
        longer = np.column_stack([np.arange(len(pasts)), np.full(len(pasts), site)])
        pasts = _prune(np.concatenate([pasts, longer]), last > layer, past)
        nodes = pair_up(onward.ravel(), past * (onward.ravel() > 0))
        children.append(onward)
        allowance.spare -= BYTES_A_NODE * len(onward) + _BYTES_A_TERM * len(tree)
    starts = np.cumsum([0, *map(len, labels)])
    term_starts = np.cumsum([0, *map(len, terms)])
    return Layers(starts, joined(children), joined(labels), term_starts, joined(terms))


def _can_visit(allowed: AllowedSets) -> list[Sets]:
    """Whether some visit can follow each node, layer by layer, and then at the two ends."""
    layers = [np.zeros(2, bool)]
    for layer in reversed(range(len(allowed.order))):
        skip, visit = allowed.layer(layer).T
        layers.append((visit > 0) | layers[-1][skip])
    return layers[::-1]


def _refuse_many_pasts(
    allowed: AllowedSets, can_visit: list[Sets], open_sites: Ints, spare: int
) -> None:
    """Until some site closes, no two ways down the diagram merge. So count them before building."""
    ways: np.ndarray = np.ones(len(allowed.layer(0)))
    nodes = 0.0
    for layer, count in enumerate(open_sites.tolist()):
        if count <= layer:
            return
        below = can_visit[layer + 1]
        ways = np.bincount(allowed.layer(layer).ravel(), ways.repeat(2), len(below)) * below
        nodes += ways.sum()
        if nodes * (BYTES_A_NODE + _BYTES_A_TERM) > spare:
            raise OutOfReach(
                f"the decision diagram has {nodes:,.0f} nodes after {layer + 1:,} of "
                f"{len(open_sites):,} sites"
            )


@kernel
def _prune(tree: Ints, kept: Sets, used: Ints) -> Ints:
    """The tree of the `used` pasts with only the `kept` sites. It renumbers `used` to match."""
    names = np.zeros(len(tree), np.uint32)
    for past in used:
        names[past] = 1
    size = 1
    merging = False
    for past in range(len(tree) - 1, 0, -1):
        if names[past]:
            names[tree[past, 0]] = 1
            size += 1
            merging |= not kept[tree[past, 1]]
    pruned = np.zeros((size, 2), np.int64)
    table = hash_table(size * merging)
    names[0] = 0
    count = 1
    for past in range(1, len(tree)):
        parent = tree[past, 0]
        site = tree[past, 1]
        if names[past] and kept[site]:
            pruned[count, 0] = names[parent]
            pruned[count, 1] = site
            names[past] = intern(table, pruned, count) if merging else count
            count += names[past] == count
        elif names[past]:
            names[past] = names[parent]
    for k in range(len(used)):
        used[k] = names[used[k]]
    return pruned[:count]


@kernel
def _weigh(
    starts: Ints,
    children: np.ndarray,
    labels: np.ndarray,
    term_starts: Ints,
    terms: np.ndarray,
    shares: Floats,
    parameters: Floats,
    in_logs: bool,
    scratch: Floats,
    chances: Floats,
) -> float:
    """The mean log Z. Each layer's sums are relative to the largest of the layer below."""
    below = scratch[0]
    here = scratch[1]
    gains = scratch[2]
    below[0] = here[0] = -np.inf if in_logs else 0.0
    below[1] = largest = 0.0 if in_logs else 1.0
    scale = 0.0
    for layer in range(len(starts) - 2, -1, -1):
        own = terms[term_starts[layer] : term_starts[layer + 1]]
        top = gains[0] = 0.0
        for term in range(len(own)):
            gains[term] = gains[own[term, 0]] + parameters[own[term, 1]]
            top = max(top, gains[term])
        begin, end = starts[layer], starts[layer + 1]
        onward = children[begin:end]
        label = labels[begin:end]
        chance = chances[begin:end]
        chance[0] = 0.0
        if in_logs:
            level = largest
            scale += level
            largest = -np.inf
            for node in range(1, end - begin):
                skip = below[onward[node, 0]]
                visit = below[onward[node, 1]] + gains[label[node]]
                lesser, gain = logistic(-abs(visit - skip))
                here[node] = max(skip, visit) - level + gain
                chance[node] = 1 - lesser if visit > skip else lesser
                largest = max(largest, here[node])
        else:
            scale += top + np.log(largest)
            for term in range(len(own)):
                gains[term] = (np.exp(gains[term] - top) if gains[term] < top else 1.0) / largest
            plain = (np.exp(-top) if top else 1.0) / largest
            largest = 0.0
            for node in range(1, end - begin):
                visit = below[onward[node, 1]] * gains[label[node]]
                total = below[onward[node, 0]] * plain + visit
                here[node] = max(total, _SMALLEST)
                chance[node] = visit / total if total > _SMALLEST else _RAISED
                largest = max(largest, here[node])
        below, here = here, below
    mean = 0.0
    for case in range(len(shares)):
        mean += shares[case] * (below[1 + case] if in_logs else np.log(below[1 + case]))
    return scale + mean


@kernel
def _flow(
    starts: Ints,
    children: np.ndarray,
    labels: np.ndarray,
    term_starts: Ints,
    terms: np.ndarray,
    shares: Floats,
    chances: Floats,
    zeros: Floats,
    moments: Floats,
) -> float:
    """Send the roots' shares down, crediting each visit to its terms. It gives what was lost."""
    here = zeros[0]
    below = zeros[1]
    visits = zeros[2]
    lost = 0.0
    for case in range(len(shares)):
        here[1 + case] = shares[case]
    for layer in range(len(starts) - 1):
        begin, end = starts[layer], starts[layer + 1]
        onward = children[begin:end]
        label = labels[begin:end]
        chance = chances[begin:end]
        alone = 0.0
        for node in range(1, end - begin):
            either = here[node]
            here[node] = 0.0
            if chance[node] == _RAISED:
                lost += either
                continue
            visit = either * chance[node]
            below[onward[node, 0]] += either - visit
            below[onward[node, 1]] += visit
            if label[node]:
                visits[label[node]] += visit
            else:
                alone += visit
        own = terms[term_starts[layer] : term_starts[layer + 1]]
        for term in range(len(own) - 1, 0, -1):
            moments[own[term, 1]] += visits[term]
            visits[own[term, 0]] += visits[term]
            visits[term] = 0.0
        moments[own[0, 1]] = alone + visits[0]
        visits[0] = 0.0
        here, below = below, here
    return lost


@kernel
def _descend(
    starts: Ints,
    children: np.ndarray,
    sites: np.ndarray,
    chances: Floats,
    nodes: Ints,
    luck: Floats,
    sets: Sets,
) -> None:
    """Follow each draw down from its node of the first layer."""
    for layer in range(len(sites)):
        for draw in range(len(sets)):
            node = starts[layer] + nodes[draw]
            sets[draw, sites[layer]] = visit = luck[layer, draw] < chances[node]
            nodes[draw] = children[node, int(visit)]
