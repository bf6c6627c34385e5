"""The decision diagram of the allowed sets, built a layer at a time by merging equal states.

A state has a slot for each open group. A row's slot holds its partial sum. A node's slot says how
the links so far meet it, as in Knuth's Simpath: with an imagined link from the sink to the source,
the pieces of path must close into one cycle. Slot 0 marks the state that can make no more visits.

A layer has a row for each node: where it leads in the next layer without the site, and with it.
Node 0 of every layer is the dead end. Node k + 1 of the first is the root of case k. Cases differ
only in their first state, so they share every node below the point where that is forgotten.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrgame.game.choice import Constraints
from qrgame.game.route import Route
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.compiled import kernel
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.exact.frontier import Frontier, spans
from qrgame.samplers.exact.rows import Rows

BYTES_A_NODE = 20
"""Its two children, its term and its chance."""
_SLOTS_A_CALL = 2**18
"""The compiled loop returns after about this many, so that memory and time can be checked."""
_NEVER = 2**62
_PASSED = 2**61
"""A node's slot is this once no link may meet it, 0 while none has, k + 1 at the end of a piece
that starts in slot k, and -k - 1 at the start of one that ends there."""

_SLOT, _WEIGHT, _LOWER, _UPPER, _LEAST, _MOST, _FULL = range(7)
"""The columns of a row's entry for one site. The later sites can add from _LEAST to _MOST, and
with a sum above _FULL none of them can be visited."""
_LEAVES, _ENTERS = 1, 2
"""The columns after _SLOT of a link's end: whether later links leave that node, and enter it."""
_DEAD, _OPEN, _COMPLETE = range(3)


@dataclass
class Allowance:
    """Memory is counted before each layer is made."""

    spare: int
    bits: Floats
    """An estimate of each layer's width."""

    def check(self, layer: int, width: int, scratch: int) -> None:
        """Give up early if even a third of the layers that should be this wide are too many."""
        alike = int((self.bits[layer:] >= self.bits[max(layer - 1, 0)]).sum())
        if width * max(BYTES_A_NODE + scratch, BYTES_A_NODE * alike // 3) > self.spare:
            raise OutOfReach(
                f"the decision diagram is {width:,} nodes wide after {layer:,} of "
                f"{len(self.bits):,} sites"
            )
        check_deadline()


class AllowedSets(NamedTuple):
    order: Ints
    starts: Ints
    """Where each layer begins in `children`."""
    children: np.ndarray

    def layer(self, number: int) -> np.ndarray:
        return self.children[self.starts[number] : self.starts[number + 1]]


def with_count(rows: Rows, size: int, most: int) -> Rows:
    """One more row, of exactly `most` visits. A smaller case starts with the rest counted."""
    return Rows(
        row=np.r_[rows.row, np.full(size, len(rows.lower))],
        site=np.r_[rows.site, :size],
        weight=np.r_[rows.weight, np.ones(size, np.int64)],
        lower=np.r_[rows.lower, most],
        upper=np.r_[rows.upper, most],
    )


def allowed_sets(
    frontier: Frontier, constraints: Constraints, order: Ints, max_bytes: int
) -> AllowedSets:
    """The smallest diagram for this order."""
    rows = frontier.rows
    route = frontier.route
    places = np.argsort(order)
    group, site = frontier.members
    first, last = spans(group, places[site])
    first[len(rows.lower) + frontier.trips] = 0
    slots = _slots(np.minimum(first, last), last)
    node_slots = slots[len(rows.lower) :]
    slot_count = slots.max(initial=0) + 1
    scratch = 24 * slot_count + 32  # a state, its two children, and their places in a hash table

    cases = len(constraints.cases.shares)
    allowance = Allowance(max_bytes, frontier.group_bits(order))
    allowance.check(0, cases, scratch)
    states = np.zeros((1 + cases, slot_count), np.int64)
    links = np.zeros((0, 2, 3), np.int64)
    if route is not None:
        sources, sinks = node_slots[frontier.trips.T]
        roots = np.arange(1, 1 + cases)
        states[roots, sources] = sinks + 1
        states[roots, sinks] = -sources - 1
        links = _link_ends(route, order, node_slots)
    if constraints.mixed and (sizes := constraints.cases.sizes) is not None:
        states[1:, slots[len(rows.lower) - 1]] = sizes.max() - sizes

    entry_starts, entries = _entries(rows, places, slots)
    # No set is complete before the last row that needs a visit has opened.
    earliest = first[np.flatnonzero((rows.lower > 0) | (rows.upper < 0))].max(initial=0)
    bounds = np.zeros((2, slot_count), np.int64)
    widths = np.zeros(len(order) + 1, np.int64)
    layer = 0
    parts = []
    while layer < len(order):
        allowance.check(layer, len(states), scratch)
        layer, states, part = _grow(
            layer, states, entry_starts, entries, links, earliest, bounds, widths
        )
        allowance.spare -= BYTES_A_NODE * len(part)
        parts.append(part)
    starts = widths.cumsum()
    accepted = states[:, 0] | (route is None)
    children, roots = _reduce(joined(parts), starts, accepted.astype(np.uint32))
    if not roots[1:].all():
        raise constraints.no_set(int(roots[1:].argmin()))
    return AllowedSets(order, starts, children)


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """One array. The parts are dropped, to free their memory."""
    whole = np.concatenate(parts)
    parts.clear()
    return whole


def _slots(first: Ints, last: Ints) -> Ints:
    """Groups that are never open together share a slot."""
    slots = np.zeros(len(first), np.int64)
    free = []
    used = 0
    for event in np.argsort(np.r_[first, last], kind="stable").tolist():
        if event >= len(first):
            free.append(slots[event - len(first)])
        elif free:
            slots[event] = free.pop()
        else:
            used += 1
            slots[event] = used
    return slots


def _entries(rows: Rows, places: Ints, slots: Ints) -> tuple[Ints, Ints]:
    """Where each layer's entries start, and an entry for each weight, layer by layer."""
    order = np.lexsort((places[rows.site], rows.row))
    row = rows.row[order]
    layer = places[rows.site[order]]
    weight = rows.weight[order]
    end = rows.lengths.cumsum()[row] - 1

    def later(values: np.ndarray) -> Ints:
        running = values.cumsum()
        return running[end] - running

    full = np.full(len(row), _NEVER)
    rising = later(weight > 0)
    covers = (rising == len(places) - 1 - layer) & (rising > 0)
    for each in np.unique(row[covers]):
        at = np.flatnonzero(covers & (row == each))
        lightest = np.minimum.accumulate(weight[at + 1][::-1])[::-1]
        full[at] = rows.upper[each] - lightest
    least = later(np.minimum(weight, 0))
    most = later(np.maximum(weight, 0))
    entries = np.c_[slots[row], weight, rows.lower[row], rows.upper[row], least, most, full]
    starts = np.r_[0, np.bincount(layer, minlength=len(places)).cumsum()]
    return starts, entries[np.argsort(layer)]


def _link_ends(route: Route, order: Ints, slots: Ints) -> Ints:
    """For each layer, a row for its link's tail and one for its head."""
    layers = np.arange(len(order))
    ends = np.c_[route.tails, route.heads][order]
    last = np.zeros((route.nodes, 2), np.int64)
    np.maximum.at(last, (ends, [0, 1]), layers[:, None])
    return np.dstack([slots[ends], last[ends] > layers[:, None, None]])


@kernel
def hash_table(most: int) -> np.ndarray:
    """An empty one, which `most` keys leave at most two thirds full."""
    size = 4
    while 2 * size < 3 * most:
        size *= 2
    return np.zeros(size, np.uint32)


@kernel
def intern(table: np.ndarray, keys: Ints, new: int) -> int:
    """The first row of `keys` that equals row `new`, of those given so far. Row 0 is left out."""
    code = 0
    for slot in range(keys.shape[1]):
        code = (code ^ (code >> 29) ^ keys[new, slot]) * 0x2545F4914F6CDD1D
    place = ((code ^ (code >> 32)) * 0x2545F4914F6CDD1D) >> 32
    while True:
        place &= len(table) - 1
        if table[place] == 0:
            table[place] = new
            return new
        known = np.int64(table[place])
        differences = 0
        for slot in range(keys.shape[1]):
            differences |= keys[known, slot] ^ keys[new, slot]
        if differences == 0:
            return int(known)
        place += 1


@kernel
def pair_up(first: np.ndarray, second: np.ndarray) -> Ints:
    """The distinct pairs, with the dead end (0, 0) first. It puts each one's number in `first`."""
    pairs = np.zeros((len(first) + 1, 2), np.int64)
    table = hash_table(len(first))
    count = 1
    for k in range(len(first)):
        if first[k] or second[k]:
            pairs[count, 0] = first[k]
            pairs[count, 1] = second[k]
            first[k] = intern(table, pairs, count)
            count += first[k] == count
    return pairs[:count]


@kernel
def _add(state: Ints, visit: int, entries: Ints) -> int:
    """Bring the rows' sums past one site."""
    outcome = _OPEN
    for k in range(len(entries)):
        slot = entries[k, _SLOT]
        lower, upper = entries[k, _LOWER], entries[k, _UPPER]
        least, most = entries[k, _LEAST], entries[k, _MOST]
        used = state[slot] + visit * entries[k, _WEIGHT]
        if used + least > upper or used + most < lower:
            return _DEAD
        if used > entries[k, _FULL]:
            outcome = _COMPLETE
        if used + least >= lower and used + most <= upper:  # met whatever follows: one sum will do
            used = 0 if least == most else lower - least
        state[slot] = used
    return outcome


@kernel
def _join(state: Ints, visit: int, link: Ints) -> int:
    """Bring the pieces of path past one link."""
    if visit:
        tail, head = link[0, _SLOT], link[1, _SLOT]
        if tail == head or not 0 <= state[tail] < _PASSED or state[head] > 0:
            return _DEAD
        start = state[tail] - 1 if state[tail] else tail
        end = -state[head] - 1 if state[head] else head
        state[tail] = state[head] = _PASSED
        if start == head:
            return _COMPLETE
        state[start] = -end - 1
        state[end] = start + 1
    for side in range(2):
        slot = link[side, _SLOT]
        leaves = link[side, _LEAVES]
        enters = link[side, _ENTERS]
        if (state[slot] < 0 and not enters) or (0 < state[slot] < _PASSED and not leaves):
            return _DEAD
        if not (leaves or enters):
            state[slot] = 0
        elif state[slot] == 0 and not (leaves and enters):
            state[slot] = _PASSED
    return _OPEN


@kernel
def _grow(
    layer: int,
    states: Ints,
    entry_starts: Ints,
    entries: Ints,
    links: Ints,
    earliest: int,
    bounds: Ints,
    widths: Ints,
) -> tuple[int, Ints, np.ndarray]:
    """Add some layers. `bounds` follows what each slot must hold for a set to end here."""
    slots = states.shape[1]
    room = max(_SLOTS_A_CALL // slots, len(states))
    children = np.zeros((room, 2), np.uint32)
    done = 0
    while layer + 1 < len(entry_starts) and done + len(states) <= room:
        own = entries[entry_starts[layer] : entry_starts[layer + 1]]
        for k in range(len(own)):
            closes = own[k, _LEAST] == own[k, _MOST]
            bounds[0, own[k, _SLOT]] = 0 if closes else own[k, _LOWER]
            bounds[1, own[k, _SLOT]] = 0 if closes else own[k, _UPPER]
        following = np.empty((2 * len(states), slots), np.int64)
        table = hash_table(len(following))
        count = 1
        for node in range(1, len(states)):
            finished = states[node, 0]
            for visit in range(2 - finished):
                state = following[count]
                for slot in range(slots):
                    state[slot] = states[node, slot]
                outcome = _OPEN if finished else _add(state, visit, own)
                if outcome != _DEAD and len(links) and not finished:
                    on_route = _join(state, visit, links[layer])
                    outcome = outcome if on_route == _OPEN else on_route
                if outcome == _COMPLETE:
                    for slot in range(1, slots):
                        held = 0 if state[slot] == _PASSED else state[slot]
                        if layer < earliest or not bounds[0, slot] <= held <= bounds[1, slot]:
                            outcome = _DEAD
                        state[slot] = 0
                    state[0] = 1
                if outcome != _DEAD:
                    children[done + node, visit] = found = intern(table, following, count)
                    count += found == count
        layer += 1
        done += len(states)
        widths[layer] = len(states)
        states = following[:count]
    return layer, states, children[:done].copy()


@kernel
def _reduce(children: np.ndarray, starts: Ints, names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the last layer back, merge the nodes with the same children. It rewrites `starts`.

    `names` has the new number of each node of the layer below. The first layer's are returned too.
    """
    names[0] = 0
    end = free = len(children)
    for layer in range(len(starts) - 2, -1, -1):
        own = children[starts[layer] : end]
        skips = np.empty(len(own), np.uint32)
        visits = np.empty(len(own), np.int64)
        for node in range(len(own)):
            skips[node] = names[own[node, 0]]
            visits[node] = names[own[node, 1]]
        merged = pair_up(skips, visits)
        names = skips
        end = starts[layer]
        free -= len(merged)
        starts[layer] = free
        for node in range(len(merged)):
            children[free + node, 0] = merged[node, 0]
            children[free + node, 1] = merged[node, 1]
    for layer in range(len(starts)):
        starts[layer] -= free
    return children[free:].copy(), names
