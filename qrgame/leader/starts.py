"""Where a solve starts, and the further starts of a problem that is not convex."""

from dataclasses import replace

import numpy as np

from qrgame.leader.surrogate import SATURATED, Problem
from qrgame.optimise.descent import Descent, State
from qrgame.optimise.problem import Request
from qrgame.results import Provenance
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.seeds import stream

_ROUGH = 10
"""A further start is followed to this many times the tolerance, and on only if it is the best."""


def first_start(problem: Problem) -> Floats:
    """With no budget to share, a reward that can only help a zero-sum follower is best least."""
    limits = problem.feasible
    rewards = problem.game.rewards
    monotone = problem.provable and not problem.objective.has_target
    free = not len(limits.all_rows[0]) and rewards.theta.data.min() >= 0
    if not (monotone and free and problem.polish):
        return rewards.initial
    weights = problem.crowd.incentives.weights
    point = np.where((weights > 0).all(axis=0), limits.lower, rewards.initial)
    return np.where((weights < 0).all(axis=0), limits.upper, point)


def head_start(problem: Problem, request: Request) -> float:
    """What a warm start has gained already in this game. The tolerance is a share of all gains."""
    initial = problem.game.rewards.initial
    if np.array_equal(request.point, initial) or not problem.polish:
        return 0.0
    before = problem.measure(request._replace(point=initial, check=True))
    after = problem.measure(request._replace(check=True))
    doubt = 2 * np.hypot(before.noise.value, after.noise.value)
    return max(before.centre.value - after.centre.value - float(doubt), 0.0)


def scattered(problem: Problem, number: int) -> Floats:
    """The highest rewards first, for optima that need several to be high; then random ones."""
    initial = problem.game.rewards.initial
    box = problem.feasible.around(initial, SATURATED / 2 / problem.units)
    shares = stream(problem.crowd.seed, number).random(len(initial)) if number > 1 else 1.0
    return problem.feasible.project(box.lower + shares * (box.upper - box.lower))


def try_start(problem: Problem, descent: Descent, state: State, number: int) -> tuple[State, float]:
    """The finished `state`, or one that goes on from a better start; and what that start gained."""
    assert state.accepted is not None
    margin = descent.allowed_loss(state.gain, exact=True)
    rough = replace(descent, tolerance=min(_ROUGH * descent.tolerance, 0.1))
    crowd = problem.crowd
    crowd = crowd.using(crowd.selector.fastest()) if problem.polish else crowd
    # With no check to give log Z, starts could not be ranked.
    rival = Problem(crowd, problem.kind, Provenance(), number, problem.polish, not problem.polish)
    start, initial = scattered(problem, number), problem.game.rewards.initial
    if problem.capped:  # a start far over the cap would spend its rounds on getting back
        found, far = (problem.units @ np.abs(each - initial) for each in (state.answer, start))
        start = initial + (start - initial) * (1.5 * found / far if 0 < 1.5 * found < far else 1)
    try:
        end = rough.minimise(rival, rough.begin(start))[1]
    except OutOfReach:
        return state, -np.inf
    finally:
        work = rival.provenance.total
        problem.provenance.add(work.milp_solves, work.hashed_queries, work.scanned_cells)
    if end.status not in ("converged", "noise limit") or end.accepted is None:
        return state, -np.inf
    ours = problem.surrogate(state.accepted, state.accepted)
    theirs = rival.surrogate(end.accepted, end.accepted)
    better = ours.centre.value - theirs.centre.value
    doubt = margin + 2 * np.hypot(ours.noise.value, theirs.noise.value)
    if better <= doubt and state.status != "infeasible":
        return state, state.gain + better
    problem.provenance.credit(theirs.provenance, "found a better start")
    request = end.accepted._replace(turn=state.request.turn + 1)
    return State(request=request, answer=end.answer, gain=state.gain + better), state.gain + better
