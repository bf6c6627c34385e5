"""Finding good sets without the solver, so that it mostly has to prove that none is left."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qrgame.game.choice import ChoiceModel
from qrgame.oracle.presolve import UNDECIDED
from qrgame.oracle.queries import Oracle
from qrgame.runtime.arrays import Floats, Ints, Sets, Words
from qrgame.runtime.deadline import check_deadline
from qrgame.samplers.xor.parities import words

MOST_LISTED = 4000
"""Each allowed set costs a row in the query that proves the list complete."""
SITES_TESTED_IN_FULL = 18
_MOST_FOUND = 1 << 15
_MOVES_AT_ONCE = 1 << 21


def keys(sets: Sets) -> NDArray[Any]:
    """One value for each set, to sort and compare them by."""
    packed = words(sets)
    return (packed if packed.shape[1] == 1 else packed.view(f"V{8 * packed.shape[1]}"))[:, 0]


@dataclass(frozen=True, eq=False)
class Known:
    """Distinct allowed sets, best first. The order does not depend on how they were found."""

    sets: Sets
    utilities: Floats

    @classmethod
    def among(cls, model: ChoiceModel, *groups: Sets) -> "Known":
        sets = np.concatenate([np.zeros((0, model.size), dtype=bool), *groups])
        sets = sets[np.unique(keys(sets), return_index=True)[1]]
        sets = sets[model.constraints.allow(sets)]
        utilities = model.utility(sets)
        order = np.argsort(-utilities, kind="stable")
        return cls(sets[order], utilities[order])

    def __len__(self) -> int:
        return len(self.sets)

    def above(self, threshold: float) -> "Known":
        count = np.count_nonzero(self.utilities >= threshold)
        return Known(self.sets[:count], self.utilities[:count])

    @cached_property
    def words(self) -> Words:
        return words(self.sets)

    @cached_property
    def log_weight(self) -> float:
        return float(np.logaddexp.reduce(self.utilities))

    @property
    def worse_half(self) -> float:
        """Its share of the weight. If that is large, much more lies beyond what was found."""
        return float(np.exp(self.utilities[(len(self) + 1) // 2 :] - self.log_weight).sum())


def search_width(size: int) -> int:
    """Larger models have dearer queries, so each set that the search misses costs more."""
    return min(1 << min(max(size // 4 + 4, 8), 15), (1 << 22) // size)


def best_first(model: ChoiceModel, starts: Sets, width: int) -> Known:
    """The best `width` sets that best-first moves reach from the allowed `starts`.

    A move flips one site, or under constraints swaps two. Every neighbour of a set that is
    returned is returned too, unless it is no better than the last.
    """
    known = Known.among(model, starts)
    if model.constraints.custom or model.constraints.route or not len(known):
        return known  # the moves see only the linear rows
    couplings = np.pad(model.coupling_matrix(), (0, 1))  # the last row stands for "no site"
    codes = np.random.default_rng(0).integers(1 << 63, size=model.size + 1, dtype=np.uint64)
    codes[-1] = 0
    sets, utilities = known.sets, known.utilities
    hashes = np.bitwise_xor.reduce(sets * codes[:-1], axis=1)
    expanded = np.zeros(len(sets), dtype=bool)
    moves_each = model.size * (1 + (int(sets[0].sum()) if model.constraints else 0))
    while not expanded.all():
        check_deadline()
        batch = np.flatnonzero(~expanded)[: 1 + min(width // 4, _MOVES_AT_ONCE // moves_each)]
        expanded[batch] = True
        # Ties with the worst set kept are left out, or a flat model would be walked for ever.
        cut = utilities[-1] + 1e-9 if len(sets) >= width else -np.inf
        at, dropped, flipped, gains = _moves(model, couplings, sets[batch], cut - utilities[batch])
        parents = batch[at]
        hashes = np.r_[hashes, hashes[parents] ^ codes[dropped] ^ codes[flipped]]
        utilities = np.r_[utilities, utilities[parents] + gains]
        best = _best_distinct(hashes, utilities, width)
        new = best >= len(sets)
        move = best[new] - len(sets)
        source = np.r_[np.arange(len(sets)), parents][best]
        sets = np.pad(sets[source], [(0, 0), (0, 1)])
        sets[new, dropped[move]] = False
        sets[new, flipped[move]] ^= True
        sets, hashes, utilities = sets[:, :-1], hashes[best], utilities[best]
        expanded = expanded[source] & ~new
    return Known.among(model, sets)


def _best_distinct(hashes: Words, utilities: Floats, width: int) -> Ints:
    first = np.unique(hashes, return_index=True)[1]
    return first[np.argsort(-utilities[first], kind="stable")[:width]]


def _moves(
    model: ChoiceModel, couplings: Floats, sets: Sets, needed: Floats
) -> tuple[Ints, Ints, Ints, Floats]:
    """The allowed moves that gain more than `needed`: (set, site dropped, site flipped, gain)."""
    size, constraints = model.size, model.constraints
    fields = model.linear + sets @ couplings[:size, :size]
    signs = np.where(sets, -1.0, 1.0)
    at, dropped, gains = np.arange(len(sets)), np.full(len(sets), size), signs * fields
    if constraints:
        where, site = np.nonzero(sets)
        swaps = fields[where] - couplings[site, :size] - fields[where, site, None]
        at, dropped = np.r_[at, where], np.r_[dropped, site]
        gains = np.r_[gains, np.where(sets[where], -np.inf, swaps)]
    row, flipped = np.nonzero(gains > needed[at, None])
    at, dropped, gains = at[row], dropped[row], gains[row, flipped]
    for weights, lower, upper, _ in zip(*constraints.whole, strict=True):
        used = (sets @ weights)[at] - np.r_[weights, 0][dropped]
        used += signs[at, flipped] * weights[flipped]
        fits = (used >= lower) & (used <= upper)
        at, dropped, flipped, gains = at[fits], dropped[fits], flipped[fits], gains[fits]
    return at, dropped, flipped, gains


def feasible_sets(oracle: Oracle) -> tuple[Sets, bool]:
    """Sets that custom constraints allow, and whether these are all. No solver changes the latter.

    Testing a given set is far quicker than finding one, so the neighbours of allowed sets are
    tested, and queries are left for the rest.
    """
    size, bare = oracle.model.size, oracle.without_utility()
    one, finder, tried = np.eye(size, dtype=bool), bare.open(bare.lowest), set[bytes]()

    def test(sets: Sets) -> Sets:
        fresh = {x.tobytes(): k for k, x in enumerate(sets) if x.tobytes() not in tried}
        tried.update(fresh)
        sets = sets[list(fresh.values())]
        return sets[oracle.allow(sets)]

    known, flipped, solves, complete = one[:0], 0, oracle.solves, False
    if size <= SITES_TESTED_IN_FULL:
        every = (np.arange(1 << size)[:, None] >> np.arange(size) & 1).astype(bool)
        if np.count_nonzero(oracle.presolve(every[::17]) == UNDECIDED) < MOST_LISTED / 17:
            known = test(every)
            if len(known) > MOST_LISTED // 16:  # a shorter list is quick for the solver to confirm
                return known, True
    # Past MOST_LISTED the sets only save queries, so none is spent on them.
    while len(known) <= (_MOST_FOUND if oracle.solves == solves else MOST_LISTED):
        centres = known[flipped : flipped + 256]
        found, flipped = test((centres[:, None] ^ one).reshape(-1, size)), flipped + len(centres)
        if flipped == len(known) and not len(found):
            swaps = [(x ^ one[x, None] ^ one[~x]).reshape(-1, size) for x in known[-8:]]
            found = test(np.concatenate([found, *swaps]))
        if flipped == len(known) and not len(found):
            if len(known) > MOST_LISTED:
                break
            finder.exclude(known, radius=1)
            if complete := not len(found := finder.ask()):
                break
            found = test(found)
        known = np.r_[known, found]
    oracle.solves += bare.solves
    return known, complete


def mean_field_bound(model: ChoiceModel, start: Sets) -> float:
    """E[u] + entropy under independent sites. It is at most log Z if there are no constraints."""
    couplings, rates = model.coupling_matrix(), start.astype(float)
    for _ in range(30):
        rates = rates / 2 + (1 + np.tanh((model.linear + couplings @ rates) / 2)) / 4
    both = np.r_[rates, 1 - rates]
    entropy = -both[both > 0] @ np.log(both[both > 0])
    return float(model.offset + (model.linear + couplings @ rates / 2) @ rates + entropy)
