"""Where a solve starts, and the further starts of a problem that is not convex."""

from dataclasses import replace

import numpy as np

from qrgame.game.keys import RewardsLike
from qrgame.leader.problem import SATURATED, Problem
from qrgame.leader.solution import Solution
from qrgame.optimise.descent import Descent
from qrgame.optimise.trust_region import State
from qrgame.results import Ledger
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.seeds import stream

_ROUGH = 10
"""A further start is followed to this many times the tolerance, and on only if it is the best."""


def first_start(problem: Problem, start: RewardsLike | None) -> tuple[Floats, float]:
    """Allowed rewards, and what they are known to have gained already."""
    limits, rewards, weights = problem.feasible, problem.game.rewards, problem.incentives.weights
    if start is not None:
        ends = (start.initial_objective, start.objective) if isinstance(start, Solution) else ()
        known = [end for end in ends if end is not None]
        return limits.project(rewards.flat(start, "start")), float(np.ptp(known or [0]))
    free = not (len(limits.all_rows[0]) or problem.capped) and rewards.theta.data.min() >= 0
    if not (problem.kind == "zero-sum" and problem.polish and free):
        return rewards.initial, 0.0
    # With no budget to share, a reward that can only help the follower is best at its least.
    point = np.where((weights > 0).all(axis=0), limits.lower, rewards.initial)
    return np.where((weights < 0).all(axis=0), limits.upper, point), 0.0


def scattered(problem: Problem, number: int) -> Floats:
    """The highest rewards first, for optima that need several to be high; then random ones."""
    initial = problem.game.rewards.initial
    box = problem.feasible.around(initial, SATURATED / 2 / problem.units)
    shares = stream(problem.seed, number).random(len(initial)) if number > 1 else 1.0
    return problem.feasible.project(box.lower + shares * (box.upper - box.lower))


def try_start(problem: Problem, descent: Descent, state: State, number: int) -> State:
    """The finished `state`; or, if this start does better, one that goes on from there."""
    margin = max(descent.tolerance * abs(state.gain), descent.least_loss)
    rough = replace(
        descent, tolerance=min(_ROUGH * descent.tolerance, 0.1), small_loss=_ROUGH * margin
    )
    selector = problem.selector.fastest() if problem.polish else problem.selector
    rival = replace(problem, selector=selector, branch=number, ledger=Ledger())
    rival.normalise = not problem.polish  # with no check to give log Z, starts could not be ranked
    start, initial = scattered(problem, number), problem.game.rewards.initial
    if problem.capped:  # a start far over the cap would spend its rounds on getting back
        found, far = (problem.units @ np.abs(each - initial) for each in (state.answer, start))
        start = initial + (start - initial) * (1.5 * found / far if 0 < 1.5 * found < far else 1)
    try:
        theirs, end = rough.minimise(rival, rough.begin(start))
    except OutOfReach:
        return state
    finally:
        problem.ledger.milp_solves += rival.ledger.milp_solves
    ours = problem.measure(state.sampled[0])
    better = ours.centre.value - theirs(end.answer).value
    doubt = margin + 2 * np.hypot(ours.noise.value, theirs.noise.value)
    if end.status not in ("converged", "noise limit") or (
        better <= doubt and state.status != "over"
    ):
        return state
    rival.credit(end.sampled[0], problem.ledger, "found a better start")
    request = end.sampled[0]._replace(turn=state.request.turn + 1)
    return State(request=request, answer=end.answer, gain=state.gain + better)
