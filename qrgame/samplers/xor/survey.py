"""What is learned of a model before any parity is drawn: its best sets and a lower bound on Z.

Results must not depend on the solver, nor on earlier calls. `known` and `floor` may, so they only
steer the work. The rest of a survey follows from the model and the seed.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel
from qrgame.oracle.presolve import ALLOWED, UNDECIDED
from qrgame.oracle.queries import Oracle, Solver
from qrgame.runtime.arrays import Sets
from qrgame.runtime.errors import InputError, NoAllowedSet, OutOfReach
from qrgame.samplers.mcmc.chains import advance, anneal
from qrgame.samplers.xor.search import Known, best_first, mean_field_bound, search_width

LN2 = math.log(2)
OFF_TIES = 0.0123456789
"""Shifts every threshold, so that round utilities do not sit on one."""
MAX_SITES = 2000
SMALL_CELL_BITS = 22
_TOP_LEVELS = 32
_MOST_EXCLUDED = 160
_RUNNERS_UP = 512
_MANY_POOLS = 16
_FLAT_WIDTH = 2048


@dataclass(frozen=True, eq=False)
class Survey:
    model: ChoiceModel
    known: Known
    floor: float
    """Every allowed set with this utility or more is known."""
    counted: Sets
    """Sets for estimates to count at their exact weights: the best found, and other modes."""
    log_lower: float
    """Certainly at most log Z."""
    loose: bool = False
    """Whether Z may be far larger, so that hashing for a better bound is worth its cost."""
    scannable: bool = True
    """Whether enough of the sets that meet the linear rows also meet the other constraints."""

    @property
    def complete(self) -> bool:
        return self.floor == -math.inf

    @property
    def top_floor(self) -> float:
        return self.floor if self.complete else _floor(self.known, _top_size(self.model))

    @property
    def top(self) -> Known:
        """The top k sets."""
        return self.known.above(self.top_floor)


def guess_survey(oracle: Oracle, rng: Generator, *, quick: bool = False) -> Survey:
    """A survey by seeded search alone. Its floor is not proved."""
    model, rules = oracle.model, oracle.model.constraints
    if model.size > MAX_SITES:
        raise OutOfReach(f"the oracle takes at most {MAX_SITES} sites")
    relaxed = model
    if rules.custom or rules.route:
        relaxed = replace(model, constraints=replace(rules, custom=None, route=None))
    starts = anneal(relaxed, 4 * min(model.size, 64), 32, rng)
    known = best_first(relaxed, starts, min(search_width(model.size), _FLAT_WIDTH))
    # The annealed sets are roughly draws, so they show what share the search holds.
    held = np.count_nonzero(model.utility(starts) > known.utilities.min(initial=np.inf))
    misses_most = bool(rules and held < len(starts) / 4) or not len(known)
    if len(known) == _FLAT_WIDTH and misses_most and not quick:  # it may save hashing for a bound
        known = best_first(relaxed, known.sets, search_width(model.size))
    scannable = True
    if relaxed is not model:
        verdicts = oracle.presolve(starts)
        scannable = (verdicts == ALLOWED).sum() > len(starts) / 16 + 8 * sum(verdicts == UNDECIDED)
        scannable |= not rules.custom and model.size <= SMALL_CELL_BITS
        known = Known.among(model, known.sets[oracle.presolve(known.sets) == ALLOWED])
        starts, misses_most = starts[verdicts == ALLOWED], True
    survey = _appraise(model, known, starts)
    return replace(survey, loose=survey.loose and misses_most, scannable=bool(scannable))


def deepen(guess: Survey, pools: int) -> Survey:
    """Search further before the solver is asked. It changes what is known, and no result."""
    model, starts, rng = guess.model, guess.known.sets, np.random.default_rng(0)
    width = len(starts)
    # On a peaked model a wider search reaches many more levels, which every pool then skips.
    if width == _FLAT_WIDTH and guess.known.worse_half < 0.02:
        width = search_width(model.size) * (
            8 if pools > _MANY_POOLS and not model.constraints else 1
        )
    if not model.constraints and model.size > SMALL_CELL_BITS:
        # Each local maximum that the search misses would cost a query.
        cold, hills = model.with_parameters(8 * model.parameters), starts[:1]
        for share in (0.4, 0.25, 0.15):
            shaken = rng.choice(hills, max(width // 4, 512))
            ends = advance(cold, shaken ^ (rng.random(shaken.shape) < share), 5, rng)
            hills = Known.among(model, hills, ends).sets[: width // 32]
        starts = np.r_[starts, hills]
    elif width == len(starts):
        return guess
    known = best_first(model, starts, width)
    return replace(guess, known=known, floor=_deepest_floor(model, known))


def prove_survey(
    oracle: Oracle, guess: Survey, proofs: deque[Survey] | None = None, pools: int = 2
) -> Survey:
    """Have the solver complete the guess, unless earlier `proofs` carry over; add new ones."""
    model, proofs = oracle.model, deque() if proofs is None else proofs

    def prove(oracle: Oracle, guess: Survey) -> Survey:
        floor_of = partial(_deepest_floor, oracle.model)
        known, floor = _prove(oracle, deepen(guess, pools).known, floor_of)
        # A caller may take its next step by changing the parameters in place.
        kept = guess.model.with_parameters(guess.model.parameters.copy())
        proofs.appendleft(proved := replace(guess, model=kept, known=known, floor=floor))
        return replace(proved, model=guess.model)

    def related() -> list[Survey]:
        return [each for each in tuple(proofs) if _same_sets(each.model, model)]

    proved = _carry(related(), guess, pools)
    steps = [model.parameters - each.model.parameters for each in related()]
    if not proved and pools > _MANY_POOLS and len(steps) > 1 and not model.constraints:
        # Small steps keep their direction, so a proof further along covers the next few too.
        stride = max(steps[:2], key=lambda step: step @ step)
        if min(np.array(steps) @ stride) > 0:  # none lies ahead yet
            ahead = Oracle(oracle.solver, model.with_parameters(model.parameters + stride))
            prove(ahead, guess_survey(ahead, np.random.default_rng(0)))
            proved, oracle.solves = _carry(related(), guess, pools), oracle.solves + ahead.solves
    proved = proved or prove(oracle, guess)
    top, counted = proved.top, Known.among(model, guess.counted)
    if len(top) > len(counted.above(proved.top_floor)):  # the search had missed a mode
        starts = np.r_[counted.sets, top.sets]
        wider = _appraise(model, best_first(model, starts, search_width(model.size)), starts)
        proved = replace(
            proved,
            known=Known.among(model, proved.known.sets, wider.known.sets),
            counted=wider.counted,
            log_lower=max(guess.log_lower, wider.log_lower),
            loose=wider.loose,
        )
    # There are no top sets only when too many tie just below them.
    tied = -math.inf if len(top) else proved.top_floor + math.log(_top_size(model) / 2)
    return replace(proved, log_lower=max(proved.log_lower, tied))


def likeliest(model: ChoiceModel, k: int, solver: Solver, rng: Generator) -> tuple[Sets, int]:
    """The k likeliest sets, best first, or all if fewer are allowed; and the MILP solves it took.

    Among hundreds of ties for the last place, one that wins by a solver's rounding may be missed.
    """
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k: must be a whole number, 1 or more, not {k!r}")
    oracle, width = Oracle(solver, model), 2 * k + _MOST_EXCLUDED + 1

    def floor(known: Known) -> float:
        last = known.utilities[k - 1] if len(known) >= k else -math.inf
        crowded = len(known.above(last - 2 * oracle.tolerance)) >= k + _MOST_EXCLUDED
        return float(last + 2 * oracle.tolerance * crowded)

    cold = Oracle(solver, model.with_parameters(4 * model.parameters))
    starts = guess_survey(cold, rng, quick=True).known.sets
    known, _ = _prove(oracle, best_first(model, starts, width), floor)
    return known.sets[:k], oracle.solves


def _prove(oracle: Oracle, known: Known, floor_of: Callable[[Known], float]) -> tuple[Known, float]:
    """Add to the result of a search until the solver has no other set above the floor.

    With no constraints, every set climbs by flips to a local maximum, and the search holds all
    that lie on the way down. So the solver is asked only for another local maximum.
    """
    model, floor, width = oracle.model, floor_of(known), len(known)
    cell = oracle.open(floor, local_maxima=not model.constraints)
    while True:
        above = known.above(floor).sets
        above = above[_needs_a_row(model, above, 2 * oracle.tolerance)]
        cell.exclude(above, radius=0 if model.constraints else 1)
        if not len(found := cell.ask()):
            break
        if model.constraints:
            nearby = best_first(model, found, search_width(model.size) // 4)
            known = Known.among(model, known.sets, found, nearby.sets)
        else:
            known = best_first(model, np.r_[known.sets, found], width)
        cell.raise_threshold(floor := max(floor, floor_of(known)))
    if not len(known):
        raise NoAllowedSet
    return known, floor


def _needs_a_row(model: ChoiceModel, sets: Sets, tolerance: float) -> Sets:
    if model.constraints:
        return np.ones(len(sets), dtype=bool)
    fields = model.linear + sets @ model.coupling_matrix()
    return np.asarray(np.where(sets, -fields, fields).max(axis=1) <= tolerance)


def _same_sets(one: ChoiceModel, other: ChoiceModel) -> bool:
    rules = one.constraints is other.constraints or not (one.constraints or other.constraints)
    return rules and one.size == other.size and np.array_equal(one.graph.pairs, other.graph.pairs)


def _carry(proofs: list[Survey], guess: Survey, pools: int) -> Survey | None:
    """What the best pair of proofs shows of this model, if that is enough.

    A set below both floors is below any mixture of them, under the same mixture of the models.
    From there it gains at most the sum of the rises in the parameters.
    """
    model = guess.model

    def floor_from(pair: tuple[Survey, Survey]) -> float:
        start, end = (each.model.parameters for each in pair)
        off, line = model.parameters - start, end - start
        share = np.clip(off @ line / (line @ line or 1), 0, 1)
        mixed = np.dot([1 - share, share], [each.floor - each.model.offset for each in pair])
        return float(mixed + model.offset + (off - share * line).clip(min=0).sum())

    if not proofs:
        return None
    floor = floor_from(pair := min(combinations_with_replacement(proofs, 2), key=floor_from))
    # Each level lost doubles the cost of the scans, which is too much once they outlast a query.
    fresh = max(each.log_lower - each.floor for each in pair) / LN2
    if (guess.log_lower - floor) / LN2 < min(fresh - 2, model.size + math.log2(pools) - 28):
        return None
    sets = [each.known.above(each.floor).sets for each in set(pair)]
    survey = replace(guess, known=Known.among(model, guess.known.sets, *sets), floor=floor)
    return survey if survey.floor <= survey.top_floor else None


def _top_size(model: ChoiceModel) -> int:
    """Each set may cost a row in one query, but more of them leave every pool less to do."""
    return _MOST_EXCLUDED if model.size > 44 and model.constraints else 32


def _floor(known: Known, most: int, levels: int = _TOP_LEVELS) -> float:
    """The lowest line of a fixed grid that has few enough sets above it, and is not too low."""
    if not len(known):
        return -math.inf
    lines = np.floor((known.utilities[: most + 1] - OFF_TIES) / LN2)
    line = max(lines[0] - levels, lines[-1] + 1 if len(known) > most else -math.inf)
    return float(line * LN2 + OFF_TIES)


def _deepest_floor(model: ChoiceModel, known: Known) -> float:
    """As far down as one query can prove the search complete, and as scans would gain by it."""
    floor = _floor(known, _top_size(model))
    if model.constraints or model.size <= SMALL_CELL_BITS:
        return floor
    maxima = np.r_[np.flatnonzero(_needs_a_row(model, known.sets, 1e-3)), len(known) - 1]
    rows = _MOST_EXCLUDED * max(len(known) // search_width(model.size), 1)
    return min(floor, _floor(known, maxima[: rows + 1][-1], min(model.size, 32 + model.size // 3)))


def _appraise(model: ChoiceModel, known: Known, modes: Sets) -> Survey:
    floor, counted = _deepest_floor(model, known), np.r_[known.sets[:_RUNNERS_UP], modes]
    if model.constraints:
        loose = not len(known) or known.worse_half > 0.2
        return Survey(model, known, floor, counted, known.log_weight, loose)
    log_lower = max(known.log_weight, mean_field_bound(model, known.sets[0]))
    return Survey(model, known, floor, counted, log_lower)
