"""The subproblem: projected gradient steps on one surrogate, sped up by L-BFGS.

A plain step is x <- project(x - scale * gradient), where scale is Barzilai and Borwein's length
over the diagonal curvature, and the projection is in that metric. A cap enters as one more row,
its tangent, and Armijo's line search is on the Lagrangian at that row's multiplier.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qrgame.optimise.problem import FeasibleSet, Local
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline

Function = Callable[[Floats], Local]

CAP_SLACK = 5e-5
"""How far from 0 a cap that binds may end."""
_LEAST_EFFECTIVE = 0.15
"""A sample is not followed to where less than this share of it counts."""
_MEMORY = 8
"""The pairs that L-BFGS keeps."""
_COUPLING = 4
"""Coupled coordinates can hide this many times what one scaled step promises."""
_LEAST_DESCENT = 1e-3
"""An L-BFGS step is dropped if its slope is less than this share of the plain step's."""
_ARMIJO = 1e-4
_ROUNDING = 1e-13
"""A value may rise by this share of itself and count as level."""
_TRIALS = 30
_LEAST_CUT = 0.6
_MOST_CUT = 0.1
"""A trial step that fails shrinks to between these shares of itself."""
_MOST_GROWTH = 30
_LONGEST = 1e8
"""Limits on the step length, which is infinite where the function curves down."""
_CAP_CURVATURE = 100
"""A cap adds at most this many times the objective's curvature, or its multiplier runs away."""
_WAY_BACK = 0.9
"""Over the cap, a step asks for this share of the fall that the feasible set allows."""


class Iterate(NamedTuple):
    """All that the next step depends on, so that the steps can stop and go on."""

    point: Floats
    steps: int = 0
    length: float = 1.0
    multiplier: float = 0.0
    gained: float = 0.0
    """By the last step."""
    last: tuple[Floats, Floats] | None = None
    """The point before this one, and its reduced gradient."""
    memory: tuple[tuple[Floats, Floats], ...] = ()
    """Recent changes in the point and in the reduced gradient."""


class Descended(NamedTuple):
    point: Floats
    local: Local
    multiplier: float
    remaining: float
    """What further steps could gain: a bound with `prove`, and else an estimate."""
    cut_short: bool
    """Whether the steps ran out, or the effective sample size did."""


def descend(
    surrogate: Function,
    at: Iterate,
    feasible: FeasibleSet,
    *,
    enough: Callable[[Local], float],
    most: int,
    prove: bool = False,
    keep: Callable[[Iterate, Local], None] = lambda at, here: None,
) -> Descended:
    """Step until at most `enough` remains, or for `most` steps. `keep` sees each one."""
    here = surrogate(at.point)
    thin = False
    while True:
        point = at.point
        scale = at.length / _metric(here, at.multiplier).curvature
        plain, multiplier = project(point - scale * here.gradient, scale, feasible, point, here)
        gradient = here.lagrangian(multiplier).gradient
        if prove:
            remaining = feasible.gap(point, gradient)
        else:
            promised = float(gradient @ (point - plain)) / min(at.length, 1)
            remaining = max(_COUPLING * promised, at.gained)
        slack = multiplier * abs(here.excess) if multiplier else 0.0
        done = max(remaining, slack) <= enough(here) and here.excess <= CAP_SLACK
        if done or thin or at.steps >= most:
            return Descended(point, here, multiplier, remaining, cut_short=not done)

        check_deadline()
        # On a face of the feasible set this is the reduced gradient, which L-BFGS can learn.
        reduced = (point - plain) / scale
        aim = plain
        memory = at.memory
        if at.last is not None:
            memory = (*memory[1 - _MEMORY :], (point - at.last[0], reduced - at.last[1]))
            free = (plain > feasible.lower) & (plain < feasible.upper)
            aim = np.where(free, point - _quasi_newton(reduced, scale, free, memory), plain)
            aim = project(aim, scale, feasible, point, here)[0]
            if not gradient @ (aim - point) < _LEAST_DESCENT * gradient @ (plain - point):
                aim = plain
                memory = ()

        end, there, thin = _line_search(surrogate, point, here, aim, multiplier)
        if there is None:
            return Descended(point, here, multiplier, remaining, cut_short=thin)
        length = _fitted_length(end - point, _metric(here, multiplier), _metric(there, multiplier))
        at = Iterate(
            point=end,
            steps=at.steps + 1,
            length=min(length, _MOST_GROWTH * at.length, _LONGEST),
            multiplier=multiplier,
            gained=here.lagrangian(multiplier).value - there.lagrangian(multiplier).value,
            last=(point, reduced),
            memory=memory,
        )
        here = there
        keep(at, here)


def project(
    aim: Floats, scale: Floats, feasible: FeasibleSet, point: Floats, here: Local
) -> tuple[Floats, float]:
    """Onto the feasible set and under the cap's tangent at `point`; and the cap's multiplier."""
    if here.cap is None:
        return feasible.project(aim, scale), 0.0
    slope = here.cap.gradient
    fall = here.cap.value
    if fall > 0:
        fall = min(fall, _WAY_BACK * feasible.gap(point, slope))
    return feasible.project_under(aim, scale, slope, float(slope @ point) - fall)


def _line_search(
    surrogate: Function, point: Floats, here: Local, aim: Floats, multiplier: float
) -> tuple[Floats, Local | None, bool]:
    """A lower point on the way to `aim`, if any; and whether the sample ran thin on the way."""
    start = here.lagrangian(multiplier)
    thin = False
    for _ in range(_TRIALS):
        there = surrogate(aim)
        slope = float(start.gradient @ (aim - point))
        rise = there.lagrangian(multiplier).value - start.value
        if there.effective < _LEAST_EFFECTIVE:
            share = _LEAST_CUT
            thin = True
        elif rise <= _ARMIJO * slope + _ROUNDING * abs(start.value):
            return aim, there, thin
        else:  # the minimum of the parabola through what is known of this line
            share = slope / (slope - rise) / 2 if rise > slope else _MOST_CUT
        aim = point + (aim - point) * min(max(share, _MOST_CUT), _LEAST_CUT)
    return point, None, thin


def _fitted_length(move: Floats, before: Local, after: Local) -> float:
    """The diagonal's curvature along the move, over the curvature that the move met."""
    met = float(move @ (after.gradient - before.gradient))
    return float(move @ (move * after.curvature)) / met if met > 0 else np.inf


def _metric(here: Local, multiplier: float) -> Local:
    """The Lagrangian that scales the steps."""
    if here.cap is None:
        return here
    ratio = here.curvature.sum() / (here.cap.curvature.sum() + 1e-100)
    return here.lagrangian(min(multiplier, _CAP_CURVATURE * ratio))


def _quasi_newton(
    gradient: Floats, scale: Floats, free: Sets, memory: Sequence[tuple[Floats, Floats]]
) -> Floats:
    """The inverse Hessian times the gradient among the `free` coordinates, by two loops."""
    masked = np.array(memory) * free
    pairs = [(s, y, sy) for s, y in masked if (sy := s @ y) > 1e-100]
    step = gradient * free
    weights = []
    for s, y, sy in reversed(pairs):
        weights.append(s @ step / sy)
        step -= weights[-1] * y
    step *= scale
    for _, y, sy in pairs[-1:]:
        step *= sy / (y**2 @ scale)
    for (s, y, sy), weight in zip(pairs, reversed(weights), strict=True):
        step += (weight - y @ step / sy) * s
    return step
