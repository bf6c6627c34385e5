"""Variable elimination, for graphs of small width. Sums are logs, so any range is safe.

Step k sums out one site. Its *separator* is the neighbours that the site has left, and its tables
have an entry for each way to visit them: bit b of the entry stands for the b-th to be eliminated.
The first of them is the step's parent. With t the site's log-odds given its separator,

    sums = the children's sums without the site + log(1 + exp(t)),   chances = 1 / (1 + exp(-t))

A step's sums are needed only until its parent has them. Each subtree is finished before the next
begins, so they fit on two stacks, which grow from the ends of one array and alternate by depth. Its
chances are needed on the way back. Where they do not all fit, the steps are cut into segments,
which are computed again from copies of the stacks. Long strips and grids over 20 wide need that.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numba
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import softmax

from qrgame.game.choice import ChoiceModel, Graph
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.numerics import UNDERFLOW, logistic
from qrgame.samplers.exact.ordering import Order, depth_first

SECONDS_AN_ENTRY = 4e-9
_ENTRIES_A_CALL = 2**22
"""A compiled loop returns this often, for the time limit and Ctrl-C."""
_VISITS_A_CALL = 2**19
_BLOCK = 2**10
"""A table is taken in blocks of so many entries, which fit the processor's nearest cache."""
_FEW_ENTRIES = 2**16
"""So few are simply all kept, which is quicker to plan."""
_MOST_HALVINGS = 11


class Layout(NamedTuple):
    """Where the steps keep their tables."""

    starts: Ints
    members: Ints
    """Step k's separator is members[starts[k]:starts[k + 1]]."""
    tables: Ints
    """Where each step's chances begin."""
    places: Ints
    """Where its sums begin."""
    families: Ints
    children: Ints
    """Step k's children are children[families[k]:families[k + 1]]."""
    offsets: NDArray[np.uint32]
    """Scratch space for one block."""


class EliminationTree:
    """The layout for one graph and order. It holds no parameters."""

    def __init__(self, graph: Graph, order: Order, max_bytes: int) -> None:
        size = graph.size
        keep_all = order.entries <= min(_FEW_ENTRIES, max_bytes // 24)
        if not keep_all:
            order, depths = depth_first(order)
        self.sites = np.array(order.sites)
        self.steps = np.argsort(self.sites)
        widths = np.array([len(each) for each in order.separators])
        self.sizes = 1 << widths
        self.starts = np.append(0, widths.cumsum())
        self.tables = np.append(0, self.sizes.cumsum())
        others = self.steps[np.fromiter(chain.from_iterable(order.separators), np.int64)]
        codes = np.sort(np.repeat(np.arange(size) * size, widths) + others)
        self.members = codes % size
        ends = np.sort(self.steps[graph.pairs], axis=1)
        self.slots = np.searchsorted(codes, ends[:, 0] * size + ends[:, 1])
        """Where each pair of the graph stands among the members."""
        parents = np.where(widths > 0, np.append(self.members, size)[self.starts[:-1]], size)
        self._children = np.argsort(parents, kind="stable")
        self._families = np.searchsorted(parents[self._children], np.arange(size + 1))
        # Until `_stack` says otherwise, every table has a place of its own.
        self._places = self.tables
        self._pauses: list[int] = []
        self.room = self.longest = order.entries
        """The entries of all the sums that are held at once, and of a segment's chances."""
        self.segments = [0, size]
        """Where each starts, and the last ends. None are listed if no cutting makes it fit."""
        if not keep_all:
            self._stack(parents, np.array(depths) % 2 == 1, max_bytes // 8)

    def _stack(self, parents: Ints, odd: Sets, most_entries: int) -> None:
        sizes = self.sizes
        taken = np.bincount(parents, sizes, len(sizes) + 1)[:-1].astype(np.int64)
        changes = np.where([~odd, odd], sizes, -taken)
        self.heights = low, high = changes.cumsum(axis=1) - changes
        """Of the two stacks, before each step."""
        self.room = int((low + high + sizes).max())
        self._places = np.where(odd, self.room - high - sizes, low)
        self.segments = self._cut(most_entries - self.room)
        self.longest = int(np.diff(self.tables[self.segments]).max(initial=0))
        self._pauses = (np.flatnonzero(np.diff(self.tables[1:] // _ENTRIES_A_CALL)) + 1).tolist()

    def _cut(self, spare: int) -> list[int]:
        """Halving a run of segments again and again holds one copy of the stacks at each level."""
        if self.tables[-1] <= spare:
            return [0, len(self.sites)]
        copy = int(self.heights.sum(axis=0).max())
        for halvings in range(1, _MOST_HALVINGS + 1):
            longest = spare - self.room - (halvings - 1) * copy
            if longest < self.sizes.max():
                break
            cuts = [len(self.sites)]
            while cuts[-1] and len(cuts) <= 2**halvings:
                cuts.append(int(np.searchsorted(self.tables, self.tables[cuts[-1]] - longest)))
            if not cuts[-1]:
                return cuts[::-1]
        return []

    def stages(self, begin: int, end: int) -> list[tuple[int, int]]:
        """These steps in runs that are short enough for one call."""
        return list(pairwise([begin, *(k for k in self._pauses if begin < k < end), end]))

    def layout(self) -> Layout:
        """With scratch space of the caller's own, so that threads can share a tree."""
        return Layout(
            starts=self.starts,
            members=self.members,
            tables=self.tables,
            places=self._places,
            families=self._families,
            children=self._children,
            offsets=np.empty(_BLOCK, np.uint32),
        )


@dataclass(frozen=True)
class Elimination:
    tree: EliminationTree
    nonempty: bool
    """Whether the empty set is left out."""

    @property
    def nbytes(self) -> int:
        return 88 * len(self.tree.sites) + 16 * len(self.tree.members)

    def seconds(self, model: ChoiceModel) -> float:
        passes = 1 + (len(self.tree.segments) - 2).bit_length() / 4
        return 2e-5 + 1e-7 * model.size + SECONDS_AN_ENTRY * passes * int(self.tree.tables[-1])

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        tree = self.tree
        forward = _Forward(tree, model)
        gains = np.logaddexp(0, forward.odds)
        log_partition = float(gains.sum())
        boosts = np.zeros(model.size)
        if self.nonempty:
            # Leaving out the empty set raises P(site, empty separator) by this much beyond the
            # separator's own change. Written so, nothing cancels however rare a visit is.
            log_partition = float(np.logaddexp.reduce(_first_visits(forward.odds)))
            boosts = np.exp(np.maximum(forward.odds - gains - log_partition, UNDERFLOW))
        rates = np.zeros(model.size)
        joint = np.zeros(len(tree.members))
        flows = np.empty(tree.room) if len(tree.segments) > 2 else forward.sums
        for first, last in forward.segments():
            for begin, end in reversed(tree.stages(first, last)):
                check_deadline()
                chances = forward.chances[tree.tables[begin] - tree.tables[first] :]
                _spread(begin, end, forward.layout, boosts, flows, chances, rates, joint)
        return log_partition, np.concatenate([rates[tree.steps], joint[tree.slots]])

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets:
        tree = self.tree
        forward = _Forward(tree, model)
        firsts = np.full(count, model.size)
        if self.nonempty:
            firsts = rng.choice(model.size, count, p=softmax(_first_visits(forward.odds)))
        sets = np.zeros((count, model.size), bool)
        batch = max(1, _VISITS_A_CALL // model.size)
        for begin, end in forward.segments():
            for start in range(0, count, batch):
                check_deadline()
                some = slice(start, start + batch)
                drawn = sets[some].T[tree.sites]
                luck = rng.random((end - begin, drawn.shape[1]))
                _draw(begin, end, forward.layout, forward.chances, luck, firsts[some], drawn)
                sets[some] = drawn[tree.steps].T
        return sets


class _Forward:
    """The pass forward. It finds each site's log-odds, given that no later step is visited."""

    def __init__(self, tree: EliminationTree, model: ChoiceModel) -> None:
        self._tree = tree
        self._linear = model.linear[tree.sites]
        self._couplings = np.zeros(len(tree.members))
        self._couplings[tree.slots] = model.couplings
        self.layout = tree.layout()
        self.sums = np.empty(tree.room)
        self.chances = np.empty(tree.longest)
        self.odds = np.empty(model.size)
        self._waiting: list[tuple[list[int], Floats, Floats]] = []
        """Runs of segments, each with the two stacks as they were before it."""
        self._last = self._reach_last(tree.segments)

    def segments(self) -> Iterator[list[int]]:
        """From the last one back. Meanwhile, `chances` holds that segment's."""
        yield self._last
        while self._waiting:
            yield self._reach_last(self._restore())

    def _restore(self) -> list[int]:
        cuts, low, high = self._waiting.pop()
        self.sums[: len(low)] = low
        self.sums[len(self.sums) - len(high) :] = high
        return cuts

    def _reach_last(self, cuts: list[int]) -> list[int]:
        while len(cuts) > 2:
            half = len(cuts) // 2
            low, high = self._tree.heights[:, cuts[0]]
            stacks = self.sums[:low].copy(), self.sums[len(self.sums) - high :].copy()
            self._waiting.append((cuts[: half + 1], *stacks))
            for first, last in pairwise(cuts[: half + 1]):
                self._compute(first, last)
            cuts = cuts[half:]
        self._compute(*cuts)
        return cuts

    def _compute(self, first: int, last: int) -> None:
        tables = self._tree.tables
        terms = (self._linear, self._couplings)
        for begin, end in self._tree.stages(first, last):
            check_deadline()
            chances = self.chances[tables[begin] - tables[first] :]
            _gather(begin, end, self.layout, *terms, self.sums, chances, self.odds)


def _first_visits(odds: Floats) -> Floats:
    """The log weight of the sets whose first visit, on the way back, is at each step."""
    weights = odds.copy()
    weights[1:] += np.logaddexp(0, odds[:-1]).cumsum()
    return weights


# The inner loops run over slices from 0, which lets the compiler use vector instructions.


@kernel
def _match(step: int, child: int, block: int, layout: Layout) -> int:
    """The child's entry for each of the block's is the result plus `offsets`; a visit adds 1."""
    starts, members, _, places, _, _, offsets = layout
    base = places[child]
    shared = starts[child] + 1  # the child's next member, after the step itself
    offsets[0] = 0
    size = 1
    for member in range(starts[step], starts[step + 1]):
        stride = 0
        if shared < starts[child + 1] and members[shared] == members[member]:
            stride = 1 << (shared - starts[child])
            shared += 1
        if size < len(offsets):
            upper = offsets[size:]
            for entry in range(size):
                upper[entry] = offsets[entry] + stride
        elif block & size:
            base += stride
        size *= 2
    return int(base)


@kernel
def _gather(
    begin: int,
    end: int,
    layout: Layout,
    linear: Floats,
    couplings: Floats,
    sums: Floats,
    chances: Floats,
    odds: Floats,
) -> None:
    """Add up the children's sums and the site's own terms, and sum the site out."""
    starts, _, tables, places, families, children, offsets = layout
    for step in range(begin, end):
        length = min(tables[step + 1] - tables[step], len(offsets))
        level = 0.0
        for block in range(0, tables[step + 1] - tables[step], length):
            # Until the last loop, these hold the log sum without the site, and its log-odds.
            total = sums[places[step] + block :]
            chance = chances[tables[step] - tables[begin] + block :]
            chance[0] = 0.0
            field = linear[step]
            size = 1
            for member in range(starts[step], starts[step + 1]):
                if size < length:
                    upper = chance[size:]
                    coupling = couplings[member]
                    for entry in range(size):
                        upper[entry] = chance[entry] + coupling
                elif block & size:
                    field += couplings[member]
                size *= 2
            for entry in range(length):
                total[entry] = 0.0
            for place in range(families[step], families[step + 1]):
                without = sums[_match(step, children[place], block, layout) :]
                for entry in range(length):
                    at = np.int64(offsets[entry])
                    total[entry] += without[at]
                    chance[entry] += without[at + 1] - without[at]
            if block == 0:  # The first entry is kept near 0, or rounding would grow with log Z.
                odds[step] = chance[0] + field
                level = total[0] + max(odds[step], 0.0)
            for entry in range(length):
                chance[entry], gain = logistic(chance[entry] + field)
                total[entry] += gain - level


@numba.njit(fastmath={"reassoc"}, forceinline=True)
def _fold(values: Floats, half: int) -> float:
    """Add the upper half to the lower, and return what was added."""
    upper = values[half:]
    total = 0.0
    for entry in range(half):
        total += upper[entry]
        values[entry] += upper[entry]
    return total


@kernel
def _spread(
    begin: int,
    end: int,
    layout: Layout,
    boosts: Floats,
    flows: Floats,
    chances: Floats,
    rates: Floats,
    joint: Floats,
) -> None:
    """Pass each separator's probabilities down to the children, and read off the rates."""
    starts, _, tables, places, families, children, offsets = layout
    for step in range(end - 1, begin - 1, -1):
        length = min(tables[step + 1] - tables[step], len(offsets))
        if starts[step + 1] == starts[step]:
            flows[places[step]] = 1.0
        for place in range(families[step], families[step + 1]):
            theirs = flows[places[children[place]] :]
            for entry in range(tables[children[place] + 1] - tables[children[place]]):
                theirs[entry] = 0.0
        for block in range(0, tables[step + 1] - tables[step], length):
            either = flows[places[step] + block :]
            visited = chances[tables[step] - tables[begin] + block :]
            for entry in range(length):
                visited[entry] *= either[entry]
            if block == 0:  # It could pass `either` by rounding alone.
                visited[0] = min(visited[0] + boosts[step], either[0])
            for place in range(families[step], families[step + 1]):
                skips = flows[_match(step, children[place], block, layout) :]
                for entry in range(length):
                    at = np.int64(offsets[entry])
                    skips[at] += either[entry] - visited[entry]
                    skips[at + 1] += visited[entry]
            for bit in range(starts[step + 1] - starts[step] - 1, -1, -1):
                if 1 << bit < length:
                    joint[starts[step] + bit] += _fold(visited, 1 << bit)
            for bit in range(starts[step + 1] - starts[step]):
                joint[starts[step] + bit] += visited[0] * (block >> bit & 1)
            rates[step] += visited[0]


@kernel
def _draw(
    begin: int, end: int, layout: Layout, chances: Floats, luck: Floats, firsts: Ints, drawn: Sets
) -> None:
    """A row for each step. A draw visits its step in `firsts`, if any, and none after that."""
    starts, members, tables = layout[:3]
    entries = np.empty(len(firsts), np.int64)
    for step in range(end - 1, begin - 1, -1):
        for draw in range(len(firsts)):
            entries[draw] = 0
        for member in range(starts[step + 1] - 1, starts[step] - 1, -1):
            known = drawn[members[member]]
            for draw in range(len(firsts)):
                entries[draw] = 2 * entries[draw] + known[draw]
        chance = chances[tables[step] - tables[begin] :]
        for draw in range(len(firsts)):
            lucky = luck[step - begin, draw] < chance[entries[draw]]
            drawn[step, draw] = (lucky & (step < firsts[draw])) | (step == firsts[draw])
