"""Plain Gibbs sampling, annealed search, and the rows that a chain's moves can cross.

The sampler is a baseline: its chains run for a fixed time, with no proof that it was long enough.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Draws, Estimate
from qrgame.samplers.mcmc.allowed import refuse_unseen, solve_for_set
from qrgame.samplers.mcmc.chains import REPLICATES, Chains, per_chain, pooled

ROWS_SLOWDOWN = 10
"""A typical sweep under rows takes as long as this many without."""
_MOST_CHAINS = 32
"""For each replicate. A larger effort lengthens them rather than pay for more burn-in."""
_SWEEPS_A_DRAW = 2
_LEAST_SEARCHES, _MOST_SEARCHES = 32, 4096
_SEARCH_SWEEPS = 20
"""The search for allowed starts. If it finds none, the solver does."""
_FIRST_PENALTY, _LAST_PENALTY = 0.1, 1000
"""In annealing. The last is times the largest field, so that no utility pays for a violation."""
TRAPPED = (
    "adds, drops or swaps one site at a time, which may not lead from one allowed set to another "
    "under these constraints"
)


@dataclass(frozen=True)
class GibbsSampler:
    """A baseline with no log Z. Its errors cannot show a mode that its chains never enter."""

    sweeps: int = 300
    """The burn-in before any sample. A sweep updates every site once."""

    name = "gibbs"

    def __post_init__(self) -> None:
        if self.sweeps < 1:
            raise InputError(f"sweeps: needs to be at least 1, not {self.sweeps}")

    def cost(self, model: ChoiceModel, rng: Generator) -> float:
        refuse_unseen(model, self.name)
        burning = REPLICATES * _MOST_CHAINS * self.sweeps
        measuring = 10_000 * _SWEEPS_A_DRAW * 2  # a look costs as much as its sweep
        slowdown = ROWS_SLOWDOWN if model.constraints else 1
        return (burning + measuring) * Chains(model).sweep_seconds * slowdown

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Draws:
        """Each draw is the end of a chain of its own."""
        refuse_unseen(model, self.name)
        sets = Chains(model).run(_allowed_starts(model, count, rng), self.sweeps, rng).sets
        doubt = f"gibbs {TRAPPED}, so its answer can be far off."
        doubts = () if moves_cross(model.constraints) else (doubt,)
        return Draws(guarantee="heuristic", sets=sets, doubts=doubts)

    def estimate(
        self, model: ChoiceModel, effort: int, rng: Generator, *, normalise: bool = False
    ) -> Estimate:
        count = REPLICATES * min(max(-(-effort // REPLICATES), 1), _MOST_CHAINS)
        burnt = self.draw(model, count, rng)
        draws, keep = per_chain(model, effort, count)
        sets, moments = Chains(model).run(
            burnt.sets, draws * _SWEEPS_A_DRAW, rng, keep=keep, replicates=REPLICATES
        )
        errors = np.full(len(model.parameters), np.nan) if burnt.doubts else None
        estimate = pooled(model, sets, moments, draws=count * draws)
        return replace(estimate, doubts=burnt.doubts, errors=errors)


def _allowed_starts(model: ChoiceModel, count: int, rng: Generator) -> Sets:
    if not model.constraints:
        return rng.integers(2, size=(count, model.size), dtype=bool)
    found = anneal(model, min(max(count, _LEAST_SEARCHES), _MOST_SEARCHES), _SEARCH_SWEEPS, rng)
    found = found if len(found) else solve_for_set(model.constraints)
    return np.resize(found, (count, model.size))


def anneal(model: ChoiceModel, count: int, sweeps: int, rng: Generator) -> Sets:
    """The allowed ends, possibly none, of chains cooled from random sets to temperature 1."""
    ends = model.graph.pairs.ravel()
    couplings = model.couplings.repeat(2)
    spread = np.sqrt(np.bincount(ends, couplings**2, model.size).max())
    largest_field = (np.abs(model.linear) + np.bincount(ends, abs(couplings), model.size)).max()
    # Both schedules are built from their cold end, so that even one sweep finishes there.
    coldness = np.geomspace(1, 1 / max(spread, 1), sweeps)[::-1]
    penalty = np.geomspace(_LAST_PENALTY * (1 + largest_field), _FIRST_PENALTY, sweeps)[::-1]
    # Starts of every size fall into more basins than starts that all visit half the sites.
    starts = rng.random((count, model.size), np.float32) < rng.random((count, 1))
    sets = Chains(model).run(starts, sweeps, rng, penalty=penalty, coldness=coldness).sets
    return sets[model.constraints.allow(sets)]


def moves_cross(constraints: Constraints) -> bool:
    """Whether adding, dropping or swapping one site at a time surely joins all the allowed sets."""
    if constraints.custom is not None or constraints.route is not None:
        return False
    always, never = constraints.forced
    weights, lower, upper, _ = constraints.whole.given(always, ~(always | never))
    floored = lower > weights.clip(max=0).sum(axis=1)
    capped = upper < weights.clip(min=0).sum(axis=1)
    # Each bound that can be broken, as sides @ x <= room.
    sides = np.r_[-weights[floored], weights[capped]]
    room = np.r_[-lower[floored], upper[capped]]
    return (
        _each_site_has_a_safe_side(sides)
        or _any_visit_meets_the_floors(sides, room)
        or _one_wide_range(sides, room)
        or _nested_counts(sides)
    )


def _each_site_has_a_safe_side(sides: Floats) -> bool:
    """Every set then leads to the one that has each site on its safe side."""
    return not ((sides > 0).any(axis=0) & (sides < 0).any(axis=0)).any()


def _any_visit_meets_the_floors(sides: Floats, room: Floats) -> bool:
    """Every set then leads to a single visit, and swaps join those."""
    floors = (sides < 0).any(axis=1)
    return bool((sides[floors] <= room[floors, None].clip(max=0)).all())


def _one_wide_range(sides: Floats, room: Floats) -> bool:
    """One row whose bounds are further apart than any weight cannot trap a chain between them."""
    one_row = len(sides) == 2 and (sides[0] == -sides[1]).all() and (sides[1] >= 0).all()
    return bool(one_row and room.sum() >= sides.max())


def _nested_counts(sides: Floats) -> bool:
    """Counts of nested or disjoint groups form a generalised matroid, in which the moves lead
    downhill to the least of any one other row.
    """
    members = sides != 0
    alike = np.abs(sides).max(axis=1, keepdims=True) * members
    counts = (sides == alike).all(axis=1) | (sides == -alike).all(axis=1)
    groups = members[counts].astype(np.float32)
    shared = groups @ groups.T
    sizes = groups.sum(axis=1)
    nested = (shared == 0) | (shared == np.minimum.outer(sizes, sizes))
    return bool(nested.all() and (~counts).sum() <= 1)
