"""The tree of an envelope: sites are decided one at a time, and each node has a bound.

A node's log bound is its parent's, less p (s - m)^2 / 2 + psi(p). So two children's bounds add up
to at most their parent's, and a leaf's is its weight. `grow` lists the nodes above a threshold, as
in sphere decoding. `walk` sends walkers down from the others, as in Klein's sampler with rejection.

Both take a whole level of the tree at once. A node is a few words of bits, and its m is a sum of
one look-up for every eight of them.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.runtime.arrays import Floats, Ints, Sets, Words
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.exact.method import logistic

STEP_SECONDS = 1.2e-8
"""To expand a node, or to move a walker down one level."""
_WALKERS_AT_ONCE = 4096
"""Enough to pay for the tables, and few enough to stay in the processor's cache."""
_LIGHT_PER_WIDTH = 24
"""A tree that stays within its width has seldom more light nodes than this many widths."""


class Tree(NamedTuple):
    """Each array's first axis is the depth, at which one site is decided."""

    starts: Floats
    slopes: Floats
    """m = starts[k] + slopes[k] @ x, which reads only the visits before k."""
    precisions: Floats
    ceilings: Floats
    weights: Floats
    """The linear rows, one on each row of this array."""
    least: Floats
    most: Floats
    """What each row's sum must be, before the site at this depth, for some set to meet it."""


class Nodes(NamedTuple):
    codes: Words
    """A column for each node. Bit k of its words is the visit decided at depth k."""
    logs: Floats
    """Their log bounds."""

    @classmethod
    def root(cls, size: int, log_bound: float) -> "Nodes":
        return cls(np.zeros((-(-size // 64), 1), np.uint64), np.array([log_bound]))

    def take(self, which: Ints) -> "Nodes":
        return Nodes(np.array([word[which] for word in self.codes]), self.logs[which])

    def sets(self, size: int) -> Sets:
        as_bytes = np.ascontiguousarray(self.codes.T, dtype="<u8").view(np.uint8)
        return np.unpackbits(as_bytes, axis=1, count=size, bitorder="little").view(bool)


class Growth(NamedTuple):
    depth: int
    """How far it got before it ran out of room."""
    heavy: Nodes
    """Those above the threshold at that depth: leaves, if it got to the end."""
    light: Nodes
    """Children of heavy nodes that fell below the threshold, in order of depth."""
    light_ends: Ints
    """How many of them lie at each depth or less."""
    steps: int


def grow(
    tree: Tree, nodes: Nodes, depth: int, threshold: float, width: int, keep: float = 0.0
) -> Growth:
    """Expand `nodes`, which are at `depth`, until over `width` of one level pass the threshold.

    Light nodes are kept if they are within `keep` of it.
    """
    words, count = nodes.codes.shape
    heavy = Nodes(np.empty((words, 2 * width + 1), np.uint64), np.empty(2 * width + 1))
    heavy.codes[:, :count], heavy.logs[:count] = nodes
    room = (_LIGHT_PER_WIDTH if keep else 2) * width + 1
    light = Nodes(np.empty((words, room), np.uint64), np.empty(room))
    ends = np.zeros(len(tree.starts) + 1, np.int64)
    scratch = np.empty((3, max(2 * width + 1, 256))), np.empty((3, 2 * width + 1), np.uint64)
    limits = threshold, threshold - keep
    depth, count, steps = _grow(tree, *heavy, depth, count, *limits, *light, ends, *scratch)
    return Growth(
        depth=depth,
        heavy=Nodes(heavy.codes[:, :count], heavy.logs[:count]),
        light=Nodes(light.codes[:, : ends[depth]], light.logs[: ends[depth]]),
        light_ends=ends,
        steps=steps,
    )


def beam(tree: Tree, nodes: Nodes, width: int, rng: Generator | None = None) -> Nodes:
    """The leaves of a search that keeps to the `width` best nodes of each level.

    With `rng`, they are kept by priority sampling (Duffield, Lund and Thorup), and the leaves'
    weights add up to an unbiased estimate of Z.
    """
    depth = 0
    while True:
        check_deadline()
        depth, nodes, *_ = grow(tree, nodes, depth, -np.inf, 2 * width)
        if depth == len(tree.starts):
            return nodes
        priorities = nodes.logs + (rng.standard_exponential(len(nodes.logs)) if rng else 0)
        ranked = np.argpartition(priorities, -width - 1)
        nodes = nodes.take(ranked[-width:])
        if rng:
            np.maximum(nodes.logs, priorities[ranked[-width - 1]], out=nodes.logs)


def walk(tree: Tree, growth: Growth, log_unit: float, rng: Generator) -> tuple[Sets, int]:
    """The leaves that walkers reach from the light nodes, and the steps that they all took.

    From each node start a Poisson number, one on average for each exp(log_unit) of its bound.
    A walker moves to a child with the ratio of the two bounds as its chance, or else dies. That is,
    it lives while the slack of its steps adds up to less than an exponential variable.
    """
    running = np.exp(growth.light.logs - log_unit).cumsum()
    total = running[-1] if len(running) else 0.0
    starts = np.searchsorted(running, np.sort(rng.random(rng.poisson(total))) * total)
    size, steps = len(tree.starts), 0
    found = [np.zeros((0, size), dtype=bool)]
    scratch = np.empty((3, _WALKERS_AT_ONCE)), np.empty(_WALKERS_AT_ONCE, np.uint64)
    for first in range(0, len(starts), _WALKERS_AT_ONCE):
        check_deadline()
        batch = starts[first : first + _WALKERS_AT_ONCE]
        walkers = growth.light.take(batch)._replace(logs=rng.standard_exponential(len(batch)))
        ends = np.searchsorted(batch, growth.light_ends)
        count, taken = _walk(tree, *walkers, ends, rng, *scratch)
        found.append(walkers.take(np.arange(count)).sets(size))
        steps += taken
    return np.concatenate(found), steps


@kernel
def _add_up(
    weights: Floats, start: float, codes: Words, count: int, table: Floats, out: Floats
) -> None:
    """out[node] = start + weights @ the node's visits."""
    for node in range(count):
        out[node] = start
    for first in range(0, len(weights), 8):
        table[0] = 0.0
        for bit in range(min(8, len(weights) - first)):
            half, weight = np.uint64(1 << bit), weights[first + bit]
            for entry in range(half):
                table[half + entry] = table[entry] + weight
        word, shift = codes[first // 64], np.uint64(first % 64)
        for node in range(count):
            out[node] += table[word[node] >> shift & np.uint64(255)]


@kernel
def _level(
    tree: Tree, depth: int, codes: Words, logs: Floats, count: int, table: Floats, means: Floats
) -> None:
    """Rule out the nodes that can no longer meet a row, and work out every node's m."""
    for row in range(len(tree.weights)):
        least, most = tree.least[depth, row], tree.most[depth, row]
        if least > -np.inf or most < np.inf:
            _add_up(tree.weights[row, :depth], 0.0, codes, count, table, means)
            for node in range(count):
                logs[node] = logs[node] if least <= means[node] <= most else -np.inf
    _add_up(tree.slopes[depth, :depth], tree.starts[depth], codes, count, table, means)


@kernel
def _grow(
    tree: Tree,
    codes: Words,
    logs: Floats,
    depth: int,
    count: int,
    threshold: float,
    negligible: float,
    light_codes: Words,
    light_logs: Floats,
    light_ends: Ints,
    numbers: Floats,
    places: Words,
) -> tuple[int, int, int]:
    table, means, parents = numbers[0], numbers[1], numbers[2]
    # A child's place is twice its parent's, plus its visit.
    heavy_places, light_places, old_word = places[0], places[1], places[2]
    one, steps = np.uint64(1), 0
    while depth < len(tree.starts):
        if 2 * count >= min(len(logs), len(light_logs) - light_ends[depth]):
            break
        _level(tree, depth, codes, logs, count, table, means)
        for node in range(count):
            parents[node] = logs[node] - tree.ceilings[depth]
        half_precision, first = tree.precisions[depth] / 2, np.uint64(light_ends[depth])
        heavy = light = np.uint64(0)
        for node in range(count):
            for visit in range(2):
                # Both lists are written and one count moves on, as a branch would be mispredicted.
                child = parents[node] - half_precision * (2 * visit - 1 - means[node]) ** 2
                logs[heavy] = light_logs[first + light] = child
                heavy_places[heavy] = light_places[light] = 2 * node + visit
                heavy += np.uint64(child > threshold)
                light += np.uint64((child <= threshold) & (child > negligible))
        for index in range(len(codes)):
            word, light_word = codes[index], light_codes[index]
            mask, shift = np.uint64(index == depth // 64), np.uint64(depth % 64)
            for node in range(count):
                old_word[node] = word[node]
            for new in range(heavy):
                place = heavy_places[new]
                word[new] = old_word[place >> one] | (place & mask) << shift
            for new in range(light):
                place = light_places[new]
                light_word[first + new] = old_word[place >> one] | (place & mask) << shift
        steps += count
        depth += 1
        count, light_ends[depth] = np.int64(heavy), first + light
    return depth, count, steps


@kernel
def _walk(
    tree: Tree,
    codes: Words,
    lives: Floats,
    ends: Ints,
    rng: Generator,
    numbers: Floats,
    places: Words,
) -> tuple[int, int]:
    """The living stand first, and those who have yet to start stand from ends[depth] on."""
    table, means, chances = numbers[0], numbers[1], numbers[2]
    one, count, steps = np.uint64(1), ends[0], 0
    for depth in range(len(tree.starts)):
        if count:
            _level(tree, depth, codes, lives, count, table, means)
        precision, ceiling = tree.precisions[depth], tree.ceilings[depth]
        for node in range(count):
            chances[node], gain = logistic(2 * precision * means[node])
            lives[node] -= ceiling + precision * (1 + means[node]) ** 2 / 2 - gain
        living = np.uint64(0)
        for node in range(count):
            life = lives[living] = lives[node]
            places[living] = 2 * node + (rng.random() < chances[node])
            living += np.uint64(life > 0)
        for node in range(ends[depth], ends[depth + 1]):
            lives[living], places[living] = lives[node], 2 * node
            living += one
        for index in range(len(codes)):
            word = codes[index]
            mask, shift = np.uint64(index == depth // 64), np.uint64(depth % 64)
            for new in range(living):
                word[new] = word[places[new] >> one] | (places[new] & mask) << shift
        steps += count
        count = np.int64(living)
    return count, steps
