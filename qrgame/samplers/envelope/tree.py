"""The tree of an envelope: sites are decided one at a time, and each node has a bound.

A node's log bound is its parent's, less p (s - m)^2 / 2 + psi(p). So two children's bounds add up
to at most their parent's, and a leaf's is its weight. `grow` lists the nodes above a threshold, as
in sphere decoding. `walk` sends walkers down from the others, as in Klein's sampler with rejection.

Both take a whole level of the tree at once. A node is a few words of bits, and its m is a sum of
one look-up for every eight of them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.runtime.arrays import Floats, Ints, Sets, Words
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.numerics import logistic

STEP_SECONDS = 1.2e-8
"""To expand a node, or to move a walker down one level."""
_NEGLIGIBLE = 50.0
"""A node this far below the threshold starts no walker: a random float cannot show the chance."""
_WALKERS_AT_ONCE = 4096
"""Enough to pay for the tables, and few enough to stay in the processor's cache."""
_LIGHT_PER_WIDTH = 24
"""A tree that stays within its width has seldom more light nodes than this many widths."""
_PROBES = 512
_MOST_TILT = 16.0
"""In nats. Probes that favour the heaviest nodes more, or much less, see too small a tree."""
_WALKER_LIFE = 10
"""The steps that a walker takes, if it dies."""


class Nodes(NamedTuple):
    codes: Words
    """A column for each node. Bit k of its words is the visit decided at depth k."""
    logs: Floats
    """Their log bounds."""
    depth: int

    def take(self, which: Ints) -> "Nodes":
        return Nodes(np.array([word[which] for word in self.codes]), self.logs[which], self.depth)

    def sets(self) -> Sets:
        as_bytes = np.ascontiguousarray(self.codes.T, dtype="<u8").view(np.uint8)
        return np.unpackbits(as_bytes, axis=1, count=self.depth, bitorder="little").view(bool)


class Tree(NamedTuple):
    """But for `weights`, each array's first axis is the depth, at which one site is decided."""

    log_bound: float
    starts: Floats
    slopes: Floats
    """m = starts[k] + slopes[k] @ x, which reads only the visits before k."""
    precisions: Floats
    ceilings: Floats
    weights: Floats
    """Of the linear rows, with a column for each depth."""
    least: Floats
    most: Floats
    """What each row's sum must be, before the site at this depth, for some set to meet it."""

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def root(self) -> Nodes:
        codes = np.zeros((math.ceil(self.size / 64), 1), np.uint64)
        return Nodes(codes, np.array([self.log_bound]), depth=0)

    def of_maxima(self) -> "Tree":
        """The tree that bounds each node's best set, not the sum of them all. It has no psi."""
        peak = self.log_bound - float(self.ceilings.sum())
        return self._replace(log_bound=peak, ceilings=np.zeros(self.size))


class Growth(NamedTuple):
    heavy: Nodes
    """The last level above the threshold: the leaves, unless it ran out of room first."""
    light: Nodes
    """Children of heavy nodes that fell below the threshold, in order of depth."""
    light_ends: Ints
    """How many of them lie at each depth or less."""
    steps: int


def grow(tree: Tree, nodes: Nodes, threshold: float, *, width: int, light: bool = True) -> Growth:
    """Expand the nodes above the threshold, until a level has more than `width` of them.

    With `light`, their other children are kept too.
    """
    words, count = nodes.codes.shape
    room = 2 * width + 1
    codes = np.empty((words, room), np.uint64)
    logs = np.empty(room)
    codes[:, :count] = nodes.codes
    logs[:count] = nodes.logs
    light_room = _LIGHT_PER_WIDTH * width if light else room
    light_codes = np.empty((words, light_room), np.uint64)
    light_logs = np.empty(light_room)
    ends = np.zeros(tree.size + 1, np.int64)
    depth, count, steps = _grow(
        tree,
        (codes, logs, nodes.depth, count),
        (light_codes, light_logs, ends),
        (threshold, threshold - _NEGLIGIBLE * light),
        np.empty((3, max(room, 256))),
        np.empty((3, room), np.uint64),
    )
    return Growth(
        heavy=Nodes(codes[:, :count], logs[:count], depth),
        light=Nodes(light_codes[:, : ends[depth]], light_logs[: ends[depth]], depth),
        light_ends=ends,
        steps=steps,
    )


def walk(tree: Tree, growth: Growth, log_unit: float, rng: Generator) -> tuple[Sets, int]:
    """The leaves that walkers reach from the light nodes, and the steps that they all took.

    From each node start a Poisson number, one on average for each exp(log_unit) of its bound.
    A walker moves to a child with the ratio of the two bounds as its chance, or else dies. That is,
    it lives while the slack of its steps adds up to less than an exponential variable.
    """
    running = np.exp(growth.light.logs - log_unit).cumsum()
    total = running[-1] if len(running) else 0.0
    starts = np.searchsorted(running, np.sort(rng.random(rng.poisson(total))) * total)
    found = [np.zeros((0, tree.size), dtype=bool)]
    steps = 0
    scratch = np.empty((3, _WALKERS_AT_ONCE)), np.empty(_WALKERS_AT_ONCE, np.uint64)
    for first in range(0, len(starts), _WALKERS_AT_ONCE):
        check_deadline()
        batch = starts[first : first + _WALKERS_AT_ONCE]
        walkers = growth.light.take(batch)
        lives = rng.standard_exponential(len(batch))
        ends = np.searchsorted(batch, growth.light_ends)
        count, taken = _walk(tree, walkers.codes, lives, ends, rng, *scratch)
        found.append(walkers.take(np.arange(count)).sets())
        steps += taken
    return np.concatenate(found), steps


def beam(tree: Tree, width: int, rng: Generator | None = None) -> Nodes:
    """The leaves of a search that cuts a level down to its `width` best nodes, once it has double.

    With `rng` they are kept by priority sampling (Duffield, Lund and Thorup), and the leaves'
    weights add up to an unbiased estimate of Z.
    """
    nodes = tree.root
    while (
        nodes := grow(tree, nodes, -np.inf, width=2 * width, light=False).heavy
    ).depth < tree.size:
        check_deadline()
        priorities = nodes.logs + (rng.standard_exponential(len(nodes.logs)) if rng else 0)
        ranked = np.argpartition(priorities, -width - 1)
        nodes = nodes.take(ranked[-width:])
        if rng:
            np.maximum(nodes.logs, priorities[ranked[-width - 1]], out=nodes.logs)
    return nodes


def predicted_steps(tree: Tree, threshold: float) -> float:
    """Of `grow` with no limit and then `walk`, by Knuth's estimate with a population of probes.

    A node is kept with a chance that grows as a power of its bound, as its subtree roughly does.
    How many it stands for rides down the tree in one more word of its code.
    """
    rng = np.random.default_rng(0)
    nodes = tree.root._replace(codes=np.r_[tree.root.codes, np.ones((1, 1)).view(np.uint64)])
    steps = 0.0
    while nodes.depth < tree.size:
        check_deadline()
        counts = nodes.codes[-1].view(float)
        if len(counts) > _PROBES:
            heights = nodes.logs - threshold
            shares = counts * np.exp(heights * min(0.5, _MOST_TILT / heights.max()))
            chances = np.minimum(_PROBES * shares / shares.sum(), 1)
            counts /= chances
            nodes = nodes.take(np.flatnonzero(rng.random(len(chances)) < chances))
        growth = grow(tree, nodes, threshold, width=2 * _PROBES)
        walkers = growth.light.codes[-1].view(float) @ np.exp(growth.light.logs - threshold)
        steps += growth.steps * nodes.codes[-1].view(float).mean() + _WALKER_LIFE * walkers
        nodes = growth.heavy
    return steps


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
            half = np.uint64(1 << bit)
            weight = weights[first + bit]
            for entry in range(half):
                table[half + entry] = table[entry] + weight
        word = codes[first // 64]
        shift = np.uint64(first % 64)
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
    heavy_nodes: tuple[Words, Floats, int, int],
    light_nodes: tuple[Words, Floats, Ints],
    limits: tuple[float, float],
    numbers: Floats,
    places: Words,
) -> tuple[int, int, int]:
    """Each level overwrites the last. It gives the last depth and count, and its steps."""
    codes, logs, depth, count = heavy_nodes
    light_codes, light_logs, light_ends = light_nodes
    threshold, negligible = limits
    table = numbers[0]
    means = numbers[1]
    parents = numbers[2]
    # A child's place is twice its parent's, plus its visit.
    heavy_places = places[0]
    light_places = places[1]
    old_word = places[2]
    one = np.uint64(1)
    steps = 0
    while depth < len(tree.starts):
        if 2 * count >= min(len(logs), len(light_logs) - light_ends[depth]):
            break
        _level(tree, depth, codes, logs, count, table, means)
        for node in range(count):
            parents[node] = logs[node] - tree.ceilings[depth]
        half_precision = tree.precisions[depth] / 2
        first = np.uint64(light_ends[depth])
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
            word = codes[index]
            light_word = light_codes[index]
            mask = np.uint64(index == depth // 64)
            shift = np.uint64(depth % 64)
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
        count = int(np.int64(heavy))
        light_ends[depth] = first + light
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
    table = numbers[0]
    means = numbers[1]
    chances = numbers[2]
    one = np.uint64(1)
    count = ends[0]
    steps = 0
    for depth in range(len(tree.starts)):
        if count:
            _level(tree, depth, codes, lives, count, table, means)
        precision = tree.precisions[depth]
        ceiling = tree.ceilings[depth]
        for node in range(count):
            chances[node], gain = logistic(2 * precision * means[node])
            lives[node] -= ceiling + precision * (1 + means[node]) ** 2 / 2 - gain
        living = np.uint64(0)
        for node in range(count):
            life = lives[living] = lives[node]
            places[living] = 2 * node + (rng.random() < chances[node])
            living += np.uint64(life > 0)
        for node in range(ends[depth], ends[depth + 1]):
            lives[living] = lives[node]
            places[living] = 2 * node
            living += one
        for index in range(len(codes)):
            word = codes[index]
            mask = np.uint64(index == depth // 64)
            shift = np.uint64(depth % 64)
            for new in range(living):
                word[new] = word[places[new] >> one] | (places[new] & mask) << shift
        steps += count
        count = np.int64(living)
    return count, steps
