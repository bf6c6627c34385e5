"""Where a solve starts, and the further starts of a problem that is not convex.

Further starts take turns: the best of a few random points, and then the best answer so far with
some rewards redrawn. Where followers are so sharp that the objective is flat between cliffs, a
start is annealed: it is solved for noisier followers first, and followed as they sharpen.

After n starts have found k optima, p = k (k - 1) / (n (n - 1)) is about the chance that the next
would find another. Starts go on until p is small, or the work done outweighs that chance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.followers.crowd import Crowd
from qrgame.game.limits import Limits
from qrgame.leader.objectives import Thrifty
from qrgame.leader.surrogate import LeaderProblem, SampledObjective
from qrgame.optimise.descent import Descent, State
from qrgame.optimise.problem import Request
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import OutOfReach
from qrgame.runtime.numerics import SATURATED
from qrgame.runtime.seeds import stream

_FEWEST = 4
_SOFT_MOVES = ("mirror", "scatter", "screen"), ("redraw", "scatter", "screen")
_SHARP_MOVES = ("anneal", "screen", "redraw"), ("anneal", "redraw", "screen", "redraw")
"""The moves that make up the fewest starts, and those that then take turns."""
_UNLIKELY = 0.02
_DESCENTS = 7
"""Starts end once another optimum is that unlikely, after this many descents in all."""
_WORTH = 40.0
_MOST_WORK = 8.0
"""What a new optimum is worth, and the most work: in seconds, as counts of operations predict
them. The clock plays no part."""
_EVALUATION_WORK = 2.5e-4
"""What Python adds to each evaluation of the objective."""
_ROUGH = 10
"""A further start is followed to this many times the tolerance, and on only if it is the best."""
_REJOINED = 0.3
"""A descent that comes this near to the best answer, in every utility, would end there."""
_SAME = 4
"""Optima that differ by less than this many times the tolerance count as one."""
_SCREENED = 16
"""The random points that a start picks from. Their values cost about half as much as it does."""
_REDRAWN = 0.3
_REHEATED = 0.25, 0.5, 1.0
"""A start near the best answer redraws that share of its rewards, and anneals from one of these:
the first travels furthest, but may forget what was redrawn."""
_COOLING = 2
"""Rationality rises by this factor from one stage to the next."""
_SOFT = 4.0
"""Annealing begins where no reward can move a utility by more than this."""
_BEYOND = 1.5
"""Under a cap, a start lies at most this many times as far out as the best answer: one far over
the cap would spend its rounds on getting back."""
_OVER = 0.01
"""An answer that is further over the cap than this did not meet it."""
_THRIFTS = 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6
"""The last leaves a wanted rate short by about a millionth."""


class _Start(NamedTuple):
    point: Floats
    rationality: float = 1.0
    """From which it is annealed."""
    screened: int = 0
    """How many points' values it took to find."""


@dataclass(frozen=True)
class StartsTried:
    gains: tuple[float, ...] = ()
    """What each start gained; minus infinity if it reached no optimum."""
    work: float = 0.0
    descents: int = 1
    """An annealed start takes several."""

    def at_best(self, descent: Descent) -> int:
        return sum(gain >= max(self.gains) - self._margin(descent) for gain in self.gains)

    def is_enough(self, descent: Descent) -> bool:
        count = len(self.gains)
        if descent.starts is not None or count < _FEWEST:
            return count >= (descent.starts or _FEWEST)
        reached = np.sort([gain for gain in self.gains if gain > -np.inf])
        optima = 1 + np.count_nonzero(np.diff(reached) > self._margin(descent))
        chance = optima * (optima - 1) / (count * (count - 1))
        if chance <= _UNLIKELY and self.descents >= _DESCENTS:
            return True
        return self.work >= min(_WORTH * max(chance, _UNLIKELY), _MOST_WORK)

    def including(self, gain: float) -> "StartsTried":
        return replace(self, gains=(*self.gains, gain))

    def _margin(self, descent: Descent) -> float:
        return _SAME * descent.allowed_loss(max(self.gains), exact=True)


def first_start(problem: LeaderProblem) -> Floats:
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


def head_start(problem: LeaderProblem, request: Request) -> float:
    """What a warm start has gained already in this game. The tolerance is a share of all gains."""
    initial = problem.game.rewards.initial
    if np.array_equal(request.point, initial) or not problem.polish:
        return 0.0
    before = problem.measure(request._replace(point=initial, check=True))
    after = problem.measure(request._replace(check=True))
    doubt = 2 * np.hypot(before.noise.value, after.noise.value)
    return max(before.centre.value - after.centre.value - float(doubt), 0.0)


def least_rewards(problem: LeaderProblem, descent: Descent) -> Floats:
    """Wanted ranges are met from the near side, under a shrinking charge on the rewards.

    The objective is flat once they are met, so a step or warm start that went too far stands.
    """
    stages = list(_thrifty(problem, _THRIFTS, branch=0))
    return _follow(problem, descent, stages, problem.game.rewards.initial)[0]


def meets_the_target(problem: LeaderProblem, descent: Descent, state: State) -> bool:
    """A divergence within the tolerance of zero is at its global optimum."""
    if state.status != "converged" or state.accepted is None:
        return False
    at = problem.surrogate(state.accepted, state.accepted)
    return at.bounds_its_loss and at.centre.value <= descent.allowed_loss(state.gain, at.exact)


def try_start(
    problem: LeaderProblem, descent: Descent, state: State, tally: StartsTried
) -> tuple[State, StartsTried]:
    """The finished `state`; or, if the next start does better, one that goes on from there."""
    assert state.accepted is not None
    number = len(tally.gains)
    ours = problem.surrogate(state.accepted, state.accepted)
    start = _next_start(ours, state.answer, number)
    stages = [
        *_annealed(problem, start.rationality, number),
        *_thrifty(problem, _THRIFTS[len(_THRIFTS) // 2 :], number),
        _rival(problem, problem.crowd, number),
    ]
    known = None if state.status == "infeasible" else state.answer
    point, end = _follow(problem, descent, stages, start.point, known)
    work = _work(stages, ours.exact, start.screened)
    tally = replace(tally, work=tally.work + work, descents=tally.descents + len(stages))
    if point is known:
        return state, tally.including(state.gain)
    if end is None or end.accepted is None or end.status not in ("converged", "noise limit"):
        return state, tally.including(-np.inf)

    theirs = stages[-1].surrogate(end.accepted, end.accepted)
    better = ours.centre.value - theirs.centre.value
    allowed = descent.allowed_loss(state.gain, exact=True)
    noise = 2 * np.hypot(ours.noise.value, theirs.noise.value)
    if state.status == "infeasible":
        tally = replace(tally, gains=(-np.inf,) * number)
    elif better <= allowed + noise:
        same = not ours.exact and -better <= _ROUGH * allowed + noise
        return state, tally.including(state.gain if same else state.gain + better)
    problem.provenance.credit(theirs.provenance, "found a better start")
    request = end.accepted._replace(turn=state.request.turn + 1)
    state = State(request=request, answer=point, gain=state.gain + better)
    return state, tally.including(state.gain)


def scattered(problem: LeaderProblem, rng: Generator) -> Floats:
    """A point of the box, short of saturation.

    Optima often lie on bounds, and often need many rewards to be high or low together. So half
    the draws fall past a bound, and all share one shift.
    """
    box = _unsaturated(problem)
    shares = rng.uniform(-0.5, 1.5, len(box.lower)) + rng.normal(0, 0.5)
    return box.lower + shares.clip(0, 1) * (box.upper - box.lower)


def _next_start(ours: SampledObjective, best: Floats, number: int) -> _Start:
    problem = ours.problem
    limits = problem.feasible
    rng = stream(problem.crowd.seed, number)
    amplitude = float((problem.units * (limits.upper - limits.lower)).max())
    sharp = amplitude > SATURATED / 2 and not problem.objective.has_target
    opening, turns = _SHARP_MOVES if sharp else _SOFT_MOVES
    move = opening[number - 1] if number < _FEWEST else turns[number % len(turns)]
    if move == "anneal":
        soft = _SOFT / _COOLING ** rng.random()  # other stages lead to other optima
        return _Start(problem.game.rewards.initial, rationality=soft / amplitude)
    if move == "redraw":
        movable = np.flatnonzero(limits.upper > limits.lower)
        redrawn = rng.permutation(movable)[: 1 + int(_REDRAWN * len(movable))]
        point = best.copy()
        point[redrawn] = scattered(problem, rng)[redrawn]
        return _Start(limits.project(point), rationality=rng.choice(_REHEATED) if sharp else 1.0)
    if move == "screen" and ours.exact and not problem.capped:
        return _screened(ours, best, rng)
    point = limits.project(
        _mirrored(problem, best) if move == "mirror" else scattered(problem, rng)
    )
    under_cap = problem.capped and ours.centre.excess < _OVER
    return _Start(_near_the_cap(problem, point, best) if under_cap else point)


def _screened(ours: SampledObjective, best: Floats, rng: Generator) -> _Start:
    """A plain rival that beats the best answer, or else the best of some random points.

    The plain rivals are that answer with one reward mirrored, and the least and greatest rewards.
    """
    problem = ours.problem
    project = problem.feasible.project
    box = _unsaturated(problem)
    mirror = _mirrored(problem, best)
    chosen = rng.permutation(len(best))[:_SCREENED]
    rivals = [np.where(np.arange(len(best)) == k, mirror, best) for k in chosen]
    rivals += [box.lower, box.upper]
    point = min(map(project, rivals), key=ours.value)
    if np.allclose(point, best) or ours.value(point) >= ours.centre.value:
        point = min((project(scattered(problem, rng)) for _ in range(_SCREENED)), key=ours.value)
    return _Start(point, screened=len(rivals) + _SCREENED)


def _mirrored(problem: LeaderProblem, point: Floats) -> Floats:
    box = _unsaturated(problem)
    return box.lower + box.upper - point


def _unsaturated(problem: LeaderProblem) -> Limits:
    return problem.feasible.around(problem.game.rewards.initial, SATURATED / 2 / problem.units)


def _near_the_cap(problem: LeaderProblem, point: Floats, best: Floats) -> Floats:
    initial = problem.game.rewards.initial
    reach = _BEYOND * problem.units @ np.abs(best - initial)
    distance = problem.units @ np.abs(point - initial)
    share = reach / distance if 0 < reach < distance else 1
    return initial + share * (point - initial)


def _rival(problem: LeaderProblem, crowd: Crowd, branch: int) -> LeaderProblem:
    """With no check to give log Z, starts could not be ranked, so the run's sampler gives it."""
    if problem.polish:
        return LeaderProblem(crowd.using(crowd.selector.fastest()), problem.kind, branch=branch)
    return LeaderProblem(crowd, problem.kind, branch=branch, polish=False, normalise=True)


def _annealed(problem: LeaderProblem, rationality: float, branch: int) -> Iterator[LeaderProblem]:
    while rationality < 1:
        yield _rival(problem, problem.crowd.with_rationality(rationality), branch)
        rationality *= _COOLING


def _thrifty(
    problem: LeaderProblem, charges: Sequence[float], branch: int
) -> Iterator[LeaderProblem]:
    for charge in charges if problem.objective.has_plateau else ():
        stage = _rival(problem, problem.crowd, branch)
        stage.objective = Thrifty(stage.objective, charge)
        yield stage


class _Rejoined(Exception):
    pass


def _follow(
    problem: LeaderProblem,
    descent: Descent,
    stages: list[LeaderProblem],
    point: Floats,
    known: Floats | None = None,
) -> tuple[Floats, State | None]:
    """Solve each stage roughly from the last one's answer. One out of reach is passed over.

    It gives the `known` optimum itself as soon as the last stage comes near it.
    """
    incentives = problem.crowd.incentives

    def watch(state: State, _: object) -> None:
        if known is not None and stage is stages[-1]:
            changes = incentives.spread(incentives.weights * (state.answer - known))
            if np.abs(changes).max() < _REJOINED:
                raise _Rejoined

    rough = replace(descent, tolerance=min(_ROUGH * descent.tolerance, 0.1))
    end = None
    for stage in stages:
        if problem.provenance.guarantee == "exact" and stage is stages[-1]:
            rough = descent
        try:
            end = rough.minimise(stage, rough.begin(point), watch)[1]
            point = end.answer
        except _Rejoined:
            assert known is not None
            return known, None
        except OutOfReach:
            end = None
        finally:
            work = stage.provenance.total
            problem.provenance.add(work.milp_solves, work.hashed_queries, work.scanned_cells)
    return point, end


def _work(stages: list[LeaderProblem], exact: bool, screened: int) -> float:
    """An exact evaluation takes two passes. A sample serves many evaluations."""
    evaluations = sum(stage.evaluations for stage in stages) + screened / 2
    passes = 2 * evaluations if exact else sum(stage.samples for stage in stages)
    try:
        return evaluations * _EVALUATION_WORK + passes * stages[-1].crowd.cost()
    except OutOfReach:
        return _MOST_WORK
