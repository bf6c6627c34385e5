"""How samplers with no oracle come by sets that meet the constraints."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from qrgame.arrays import Sets
from qrgame.choice import ChoiceModel, Constraints
from qrgame.deadline import check_deadline, seconds_left
from qrgame.errors import NoAllowedSet, OutOfReach
from qrgame.samplers.chains import anneal

Proposer = Callable[[int], Sets]
"""Gives so many independent draws that ignore the constraints."""

_CELLS_AT_ONCE = 1 << 22
_PILOT_DRAWS = 1024
_PILOT_HITS = 24


def refuse_custom(model: ChoiceModel, name: str) -> None:
    if model.constraints.custom is not None:
        raise OutOfReach(f"{name} cannot see custom constraints; xor can")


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
            _solve_for_set(rows)  # contradictory constraints deserve their own message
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
    if not len(found):
        found = _solve_for_set(model.constraints)
    if not len(found):
        raise OutOfReach("a short search found no set that meets the constraints; xor looks harder")
    return np.resize(found, (count, model.size))


def _solve_for_set(rows: Constraints) -> Sets:
    """One allowed set, or none if a short search is undecided. NoAllowedSet if there is none."""
    from scipy.optimize import milp

    size = rows.weights.shape[1]
    # HiGHS's presolve has called feasible problems infeasible.
    options = {"presolve": False, "node_limit": 2000, "time_limit": max(seconds_left(), 0)}
    result = milp(
        np.zeros(size),
        integrality=np.ones(size),
        bounds=(0, 1),
        constraints=(rows.weights, *rows.bounds),
        options=options,
    )
    check_deadline()
    if result.status == 2:
        raise NoAllowedSet
    sets = np.zeros((0, size), bool) if result.x is None else result.x[None] > 0.5
    return sets[rows.allow(sets)]
