"""Listing sets under constraints that only the oracle can see. No solver changes a list."""

import math
from typing import NamedTuple

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.oracle.presolve import ALLOWED, UNDECIDED
from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Sets
from qrgame.runtime.errors import NoAllowedSet
from qrgame.runtime.numerics import every_set
from qrgame.samplers.xor.top import TopSets

SITES_TESTED_IN_FULL = 20
"""A million sets take about a second to test against a custom block."""
MOST_PROVED = 4000
"""Each allowed set costs a row in the query that proves the list complete."""
_MOST_PATHS = 128
"""No search leads from one path to another, so each costs a query."""
_MOST_REACHED = 1 << 15
_CELLS_AT_ONCE = 1 << 20
_SWAPPED_SETS = 8
"""A set has n^2 / 4 swaps, so only the latest few have theirs tested."""


class Allowed(NamedTuple):
    sets: Sets
    complete: bool


def allowed_sets(oracle: Oracle) -> Allowed:
    """All the allowed sets if they are few; otherwise some, or none."""
    size = oracle.model.size
    if size <= SITES_TESTED_IN_FULL and (sets := _tested_in_full(oracle)) is not None:
        return Allowed(sets, complete=True)
    if not oracle.hidden:
        return Allowed(np.zeros((0, size), dtype=bool), complete=False)
    search = _NeighbourSearch(oracle)
    search.spread(np.eye(size + 1, size, dtype=bool), _MOST_REACHED)
    reached = search.found  # from the empty set and the single sites, so by no solver's choice
    finder = oracle.without_utility().open()
    most = MOST_PROVED if oracle.model.constraints.route is None else _MOST_PATHS
    while len(search.found) <= most:
        finder.exclude(search.found, radius=1)
        if not len(starts := finder.ask()):
            return Allowed(np.unique(search.found, axis=0), complete=True)
        search.spread(starts, most)
    return Allowed(reached, complete=False)


def _tested_in_full(oracle: Oracle) -> Sets | None:
    sets = every_set(oracle.model.size)
    verdicts = np.zeros(0, dtype=np.int64)
    for some in np.array_split(sets, 1 + sets.size // _CELLS_AT_ONCE):
        verdicts = np.r_[verdicts, oracle.presolve(some)]
        if np.count_nonzero(verdicts == UNDECIDED) > MOST_PROVED:
            return None
    allowed = verdicts == ALLOWED
    allowed[verdicts == UNDECIDED] = oracle.allow(sets[verdicts == UNDECIDED])
    return sets[allowed]


class _NeighbourSearch:
    """Breadth-first search among the allowed sets. Testing a set is far quicker than a query."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self._flips = np.eye(oracle.model.size, dtype=bool)
        self._tested: set[bytes] = set()
        self._expanded = 0
        self.found: Sets = self._flips[:0]

    def spread(self, starts: Sets, most: int) -> None:
        """Add the allowed starts and their neighbours, until none is left or `most` is passed."""
        flips = self._flips
        self._test(starts)
        while self._expanded < len(self.found) <= most:
            centres = self.found[self._expanded :][: 1 + _CELLS_AT_ONCE // flips.size]
            self._expanded += len(centres)
            self._test((centres[:, None] ^ flips).reshape(-1, len(flips)))
            if self._expanded == len(self.found):
                for x in self.found[-_SWAPPED_SETS:]:
                    self._test((x ^ flips[x, None] ^ flips[~x]).reshape(-1, len(flips)))

    def _test(self, sets: Sets) -> None:
        fresh = {x.tobytes(): k for k, x in enumerate(sets) if x.tobytes() not in self._tested}
        self._tested.update(fresh)
        sets = sets[list(fresh.values())]
        self.found = np.r_[self.found, sets[self._oracle.allow(sets)]]


def likeliest(model: ChoiceModel, k: int, solver: Solver) -> tuple[Sets, int]:
    """The k likeliest sets, best first, or all if fewer are allowed; and the MILP solves it took.

    The solver is asked for a set that beats the k-th until there is none. One that wins by no more
    than its rounding may be missed.
    """
    oracle = Oracle(solver, model)
    cell = oracle.open()
    top = TopSets.among(model, np.zeros((0, model.size), dtype=bool), math.inf)
    while len(found := cell.ask()):
        top = TopSets.among(model, np.r_[top.sets, found], math.inf).head(k)
        if len(top) == k:
            cell.raise_threshold(top.utilities[-1] + 2 * oracle.tolerance)
    if not len(top):
        raise NoAllowedSet
    return top.sets, oracle.solves
