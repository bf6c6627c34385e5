"""How samplers that do not hash come by sets that meet the constraints."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Sets
from qrgame.runtime.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.mcmc.chains import anneal

Proposer = Callable[[int], Sets]
"""Gives so many independent draws that ignore the constraints."""

_CELLS_AT_ONCE = 1 << 22
_PILOT_DRAWS = 1024
_PILOT_HITS = 24


def refuse_unseen(model: ChoiceModel, name: str) -> None:
    if model.constraints.custom is not None:
        raise OutOfReach(f"{name} cannot see custom constraints; xor can")
    if model.constraints.route is not None:
        raise OutOfReach(f"{name} cannot follow a route; exact and xor can")


def moves_cross(constraints: Constraints) -> bool:
    """Whether adding, dropping or swapping one site at a time surely joins all the allowed sets."""
    if constraints.custom is not None or constraints.route is not None:
        return False
    always, never = constraints.forced
    weights, lower, upper, _ = constraints.whole.given(always, ~(always | never))
    floored, capped = lower > weights.clip(max=0).sum(axis=1), upper < weights.clip(0).sum(axis=1)
    # Each bound that can be broken, as limits @ x <= room.
    limits, room = np.r_[-weights[floored], weights[capped]], np.r_[-lower[floored], upper[capped]]
    rises, falls = limits > 0, limits < 0
    # Every set leads to the one that has each site on its safe side, or else to a single visit.
    if not (rises.any(axis=0) & falls.any(axis=0)).any():
        return True
    floors = falls.any(axis=1)
    if (limits[floors] <= room[floors, None].clip(max=0)).all():
        return True
    # One row whose bounds are further apart than any weight cannot trap a chain between them.
    one_row = len(limits) == 2 and (limits[0] == -limits[1]).all() and (limits[1] >= 0).all()
    if one_row and room.sum() >= limits.max():
        return True
    # Counts of nested or disjoint groups form a generalised matroid, in which these moves lead
    # downhill to the least of any one other row.
    members, largest = rises | falls, np.abs(limits).max(axis=1, keepdims=True)
    counts = (limits == largest * members).all(axis=1) | (limits == -largest * members).all(axis=1)
    groups = members[counts].astype(np.float32)
    shared, sizes = groups @ groups.T, groups.sum(axis=1)
    nested = (shared == 0) | (shared == np.minimum.outer(sizes, sizes))
    return bool(nested.all() and (~counts).sum() <= 1)


def allowed_share(
    rows: Constraints, propose: Proposer, name: str, *, strict: bool, most: int = _PILOT_DRAWS
) -> float:
    """Roughly what share of proposals is allowed, from a pilot, or OutOfReach if it is too small.

    A `strict` pilot asks for about 2.5% and any other for a sixth of that, so that a model
    accepted beforehand is hardly ever refused later.
    """
    if not rows:
        return 1.0
    hits = tried = 0
    while hits < _PILOT_HITS and tried < most:
        batch = max(tried, 32)
        hits, tried = hits + int(rows.allow(propose(batch)).sum()), tried + batch
    if hits < _PILOT_HITS * tried / _PILOT_DRAWS / (1 if strict else 6):
        if hits == 0 and not strict:
            solve_for_set(rows)  # contradictory constraints deserve their own message
        raise OutOfReach(
            f"{name} meets constraints by rejection, and only {hits} of {tried} draws met these"
        )
    return hits / tried


def by_rejection(model: ChoiceModel, propose: Proposer, count: int, share: float) -> Sets:
    """The first `count` allowed proposals, of which about `share` are allowed."""
    sets, found = np.empty((count, model.size), bool), 0
    while found < count:
        batch = propose(min(math.ceil((count - found) / share), 1 + _CELLS_AT_ONCE // model.size))
        if model.constraints:
            batch = batch[model.constraints.allow(batch)][: count - found]
        sets[found : found + len(batch)] = batch
        found += len(batch)
    return sets


def allowed_starts(model: ChoiceModel, count: int, rng: Generator) -> Sets:
    """Scattered allowed sets for chains to start from."""
    if not model.constraints:
        return rng.integers(2, size=(count, model.size), dtype=bool)
    found = anneal(model, min(max(count, 32), 4096), 20, rng)
    found = found if len(found) else solve_for_set(model.constraints)
    return np.resize(found, (count, model.size))


def solve_for_set(rows: Constraints) -> Sets:
    """Some allowed set, from the oracle, or NoAllowedSet."""
    size = rows.weights.shape[1]
    oracle = Oracle(Solver(), ChoiceModel.from_terms(np.zeros(size), constraints=rows))
    cell = oracle.open(oracle.lowest)
    while len(found := cell.ask()):
        if len(found := found[rows.allow(found)]):
            return found
    raise NoAllowedSet
