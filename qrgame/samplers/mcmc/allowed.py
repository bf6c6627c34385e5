"""Meeting constraints by rejection, and refusing those that a sampler cannot see."""

import math
from collections.abc import Callable

import numpy as np

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Sets
from qrgame.runtime.errors import NoAllowedSet, OutOfReach

Proposer = Callable[[int], Sets]
"""Gives so many independent draws that ignore the constraints."""

_CELLS_AT_ONCE = 1 << 22
_FIRST_DRAWS = 32
_PILOT_DRAWS, _PILOT_HITS = 1024, 24
"""A strict pilot wants this many of its draws allowed: about one in forty."""
_LENIENCE = 6
"""Any other wants so many times fewer, so that a model once accepted is hardly ever refused."""


def refuse_unseen(model: ChoiceModel, name: str) -> None:
    if model.constraints.custom is not None:
        raise OutOfReach(f"{name} cannot see custom constraints; xor can")
    if model.constraints.route is not None:
        raise OutOfReach(f"{name} cannot follow a route; exact, perfect and xor can")


def allowed_share(
    rows: Constraints, propose: Proposer, name: str, *, strict: bool, most: int = _PILOT_DRAWS
) -> float:
    """Roughly what share of proposals is allowed, from a pilot, or OutOfReach if too few."""
    if not rows:
        return 1.0
    hits = tried = 0
    while hits < _PILOT_HITS and tried < most:
        batch = max(tried, _FIRST_DRAWS)
        hits += int(rows.allow(propose(batch)).sum())
        tried += batch
    least_share = _PILOT_HITS / _PILOT_DRAWS / (1 if strict else _LENIENCE)
    if hits < least_share * tried:
        if hits == 0 and not strict:
            solve_for_set(rows)  # contradictory constraints deserve their own message
        raise OutOfReach(
            f"{name} meets constraints by rejection, and only {hits} of {tried} draws met these"
        )
    return hits / tried


def by_rejection(model: ChoiceModel, propose: Proposer, count: int, share: float) -> Sets:
    """The first `count` allowed proposals, of which about `share` are allowed."""
    sets = np.empty((count, model.size), bool)
    found = 0
    while found < count:
        batch = propose(min(math.ceil((count - found) / share), 1 + _CELLS_AT_ONCE // model.size))
        if model.constraints:
            batch = batch[model.constraints.allow(batch)][: count - found]
        sets[found : found + len(batch)] = batch
        found += len(batch)
    return sets


def solve_for_set(rows: Constraints) -> Sets:
    """Some allowed set, from the oracle, or NoAllowedSet."""
    oracle = Oracle(Solver(), ChoiceModel.from_terms(np.zeros(rows.size), constraints=rows))
    found = oracle.open(oracle.lowest).ask()
    if not len(found):
        raise NoAllowedSet
    return found
