"""Trust-region projected SGD. A round samples once, and takes many steps on that sample.

1. Sample where the last round's steps ended, and judge them by what they really gained. If they
   lost, go back and halve the trust region.
2. Step on the sample, within the trust region. Far over a cap, step only to get under it.
3. Stop where the round began, if that point is under any cap, the steps gained no more than the
   tolerance, the sample is large enough to tell, and it came from the most trusted source.
   Otherwise ask for what is lacking: a sample at the steps' end, a larger one, or a check.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from qrgame.optimise.problem import FeasibleSet, Local, Problem, Request, Surrogate
from qrgame.optimise.steps import CAP_SLACK, Descended, Iterate, descend
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError

Status = Literal[
    "unfinished", "converged", "completed", "noise limit", "out of rounds", "infeasible"
]
""""infeasible" is a cap that no step brings nearer."""

_FIRST_RADIUS = 2.0
"""In the problem's units. A sample reweights well to odds e^2 times its own."""
_WIDENING = 3
_GOOD_STEP = 0.6
"""The region widens after a step to its edge that gained this share of its prediction."""
_ERRORS = 3
"""A difference of fewer standard errors, or multiples of the noise's cost, may be chance."""
_SAMPLED_STEPS = 60
_SAMPLED_PRECISION = 0.02
"""Steps on a sample stop once this share of their gain remains: the sample is no better."""
_LEAST_SAMPLED_LOSS = 200
"""As a multiple of `least_loss`."""
_LARGEST_GAP = 2.0
"""A convex gap counts for at most this much, so that a distant start does not loosen the end."""
_STALLED = 1e-12
"""Exact steps that gain this share of the value have met rounding."""
_HOPELESS = 1e-3
"""A cap cannot be met if steps on it alone take off only this share of the excess."""
_NEAR_CAP = 0.1
_CAP_ERROR = 0.003
"""Within the first of a sampled cap, its standard error is brought down to the second."""
_NOISE_AHEAD = 200
_NOISE_NOW = 4
"""The effort rises once steps promise this many times their noise: the first if they were free,
since they then leave little, and the second if they were cut short."""
_MOST_RISE = 16
_CHECK_WITHIN = 20
"""A step that promises at most this many times the tolerance should end within the tolerance."""


class Prediction(NamedTuple):
    """What a round expects of its steps, in the Lagrangian at `multiplier`."""

    gain: float
    noise: float
    """What the error in the gradient costs at the point that it chooses."""
    multiplier: float
    on_edge: bool
    start: float
    start_error: float
    """Of the value at the start."""
    slope: float
    """Along the whole move, at its end."""
    excess: float
    """The cap's value at the start."""


@dataclass(frozen=True, eq=False, kw_only=True)
class State:
    request: Request
    """Where and how the next round samples."""
    answer: Floats
    """What to report if the run stops now."""
    status: Status = "unfinished"
    gain: float = 0.0
    """How far the objective has fallen at the point accepted, by the run's own estimate."""
    bound: float | None = None
    """The most that exact steps have shown the answer to lose."""
    radius: float = _FIRST_RADIUS
    accepted: Request | None = None
    """Where the last steps began."""
    prediction: Prediction | None = None
    progress: Iterate | None = None
    """How far the next round's exact steps had got, when a time limit or Ctrl-C ended them."""


Keep = Callable[[State, Surrogate], None]
"""It is told, after each exact step or round, the state from which the run could go on."""


@dataclass(frozen=True, kw_only=True)
class Descent:
    """The default optimiser: projected SGD in a trust region, with many steps on each sample."""

    tolerance: float = 5e-4
    """The share of the starting gap that may be left open."""
    small_loss: float | None = None
    """However large a convex gap, steps go on until the loss is this small, or lost in noise.
    By default, twice the tolerance."""
    least_loss: float = 1e-7
    """However small the gap, a loss this small is none."""
    rounds: int = 100
    exact_steps: int = 25
    """The steps in one round of exact inference."""
    first_effort: int = 2048
    most_effort: int = 131072
    """A round's sample is worth between these many independent draws."""
    starts: int | None = None
    """As `solve` takes it."""

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < 1:
            raise InputError(f"tolerance: must be between 0 and 1, not {self.tolerance}")
        for name in ("rounds", "exact_steps", "starts"):
            if (count := getattr(self, name)) is not None and not (count >= 1 and count % 1 == 0):
                raise InputError(f"{name}: must be a whole number, 1 or more, not {count!r}")
        if not 2 <= self.first_effort <= self.most_effort:
            raise InputError("efforts must rise from 2 or more")

    def begin(self, point: Floats, gain: float = 0.0) -> State:
        return State(request=Request(point, self.first_effort), answer=point, gain=gain)

    def minimise(
        self, problem: Problem, state: State, keep: Keep | None = None
    ) -> tuple[Surrogate, State]:
        """Every round that is left. The surrogate is the last one drawn."""
        while True:
            surrogate, state = self.advance(problem, state, keep)
            if state.status != "unfinished":
                return surrogate, state
            if keep:
                keep(state, surrogate)

    def advance(
        self, problem: Problem, state: State, keep: Keep | None = None
    ) -> tuple[Surrogate, State]:
        """One round. The surrogate is that of the state's request."""
        drawn = surrogate = problem.surrogate(state.request, state.accepted)
        judged, accepted = _judge(problem, state, drawn)
        if accepted is not state.request:
            surrogate = problem.surrogate(accepted, accepted)
        here = surrogate(accepted.point)
        region = problem.feasible
        if not (surrogate.exact and problem.provable):
            region = region.around(accepted.point, judged.radius / problem.units)

        def enough(there: Local) -> float:
            gained = here.value - there.value
            goal = self._goal(problem, judged.gain + gained, surrogate.exact)
            return goal / 2 if surrogate.exact else max(goal / 2, _SAMPLED_PRECISION * gained)

        def keep_step(at: Iterate, there: Local) -> None:
            if keep and surrogate.exact:
                answer = at.point if there.excess <= CAP_SLACK else state.answer
                keep(replace(state, answer=answer, progress=at), surrogate)

        if _far_over_cap(surrogate, accepted.point, region):
            after = _towards_cap(problem, judged, accepted.point, surrogate, region)
        else:
            end = descend(
                surrogate,
                state.progress or Iterate(accepted.point),
                region,
                enough=enough,
                most=self.exact_steps if surrogate.exact else _SAMPLED_STEPS,
                prove=surrogate.exact and problem.provable,
                keep=keep_step,
            )
            after = self._decide(problem, judged, accepted, surrogate, here, end)
        if after.status == "unfinished" and after.request.turn >= self.rounds:
            after = replace(after, status="out of rounds")
        return drawn, after

    def _decide(
        self,
        problem: Problem,
        state: State,
        accepted: Request,
        surrogate: Surrogate,
        here: Local,
        end: Descended,
    ) -> State:
        """The stopping rule, and the next request."""
        exact = surrogate.exact
        prove = exact and problem.provable
        expected = _predict(problem, state.radius, accepted.point, surrogate, here, end)
        gained = here.value - end.local.value
        allowed = self.allowed_loss(state.gain + gained, exact)
        loss = expected.gain + _unspent(surrogate, here, end) + (end.remaining if exact else 0)

        under_cap = not _over_cap(surrogate, here)
        free = not (end.cut_short or expected.on_edge)
        small = loss <= self._goal(problem, state.gain + gained, exact) + _ERRORS * expected.noise
        stalled = exact and abs(gained) <= _STALLED * max(abs(here.value), 1)
        shortfall = _shortfall(surrogate, expected.noise / allowed, here, end)
        precise = shortfall <= 1 or state.request.effort == self.most_effort

        if under_cap:
            state = replace(state, answer=accepted.point, bound=loss if prove else None)
        if under_cap and ((free and small) or stalled) and precise:
            if not (exact or accepted.check):
                return replace(state, request=accepted._replace(check=True), prediction=None)
            short = expected.noise > allowed or (prove and loss > allowed)
            return replace(state, status="noise limit" if short else "converged")

        effort = state.request.effort
        noisy = small or expected.gain < expected.noise * (_NOISE_AHEAD if free else _NOISE_NOW)
        if noisy and not precise:
            doublings = math.ceil(math.log2(min(2 * shortfall, _MOST_RISE)))
            effort = min(effort << doublings, self.most_effort)
        last = free and precise and expected.gain <= _CHECK_WITHIN * allowed
        check = bool(state.request.check or exact or last)
        request = Request(end.point, effort, state.request.turn + 1, check)
        return replace(state, request=request, prediction=expected)

    def allowed_loss(self, gain: float, exact: bool) -> float:
        """The tolerance, in the objective's units."""
        least = self.least_loss * (1 if exact else _LEAST_SAMPLED_LOSS)
        return max(self.tolerance * abs(gain), least)

    def _goal(self, problem: Problem, gain: float, exact: bool) -> float:
        """The loss that steps aim for. On a sample, half of it is left for the noise."""
        if problem.provable:
            small = self.small_loss
            gain = min(abs(gain), _LARGEST_GAP if small is None else small / self.tolerance)
        return self.allowed_loss(gain, exact) / (1 if exact else 2)


def _judge(problem: Problem, state: State, surrogate: Surrogate) -> tuple[State, Request]:
    """Accept the last steps or reject them, and resize the region. It gives where to step from."""
    request = state.request
    expected = state.prediction
    state = replace(state, progress=None)
    if expected is None or state.accepted is None:
        return replace(state, accepted=request), request
    move = request.point - state.accepted.point
    there = surrogate(request.point)
    finish = there.lagrangian(expected.multiplier)
    # Slopes are sharper than values, but only values see a mode gain mass in the middle of a move.
    by_slope = expected.gain - (float(finish.gradient @ move) - expected.slope) / 2
    by_value = expected.start - finish.value
    error = math.hypot(expected.start_error, surrogate.noise.value)
    achieved = by_slope if abs(by_slope - by_value) <= _ERRORS * error else by_value

    if achieved < -2 * _ERRORS * expected.noise and not surrogate.exact:
        distance = float(np.max(np.abs(move) * problem.units))
        return replace(state, radius=min(state.radius, distance) / 2), state.accepted
    radius = state.radius
    if expected.on_edge and achieved > _GOOD_STEP * expected.gain:
        radius *= _WIDENING
    if expected.multiplier:  # from the Lagrangian back to the objective
        achieved += expected.multiplier * (there.excess - expected.excess)
    return replace(state, radius=radius, gain=state.gain + achieved, accepted=request), request


def _predict(
    problem: Problem,
    radius: float,
    centre: Floats,
    surrogate: Surrogate,
    here: Local,
    end: Descended,
) -> Prediction:
    noise = surrogate.noise
    start = here.lagrangian(end.multiplier)
    finish = end.local.lagrangian(end.multiplier)
    inside = (end.point > problem.feasible.lower) & (end.point < problem.feasible.upper)
    at_radius = np.abs(end.point - centre) * problem.units >= 0.999 * radius
    variances = noise.variances + end.multiplier**2 * noise.cap_variances
    return Prediction(
        gain=start.value - finish.value,
        noise=float((variances / finish.curvature) @ inside / 2),  # a bound absorbs its error
        multiplier=end.multiplier,
        on_edge=bool((at_radius & inside).any()) and not (surrogate.exact and problem.provable),
        start=start.value,
        start_error=noise.value,
        slope=float(finish.gradient @ (end.point - centre)),
        excess=here.cap.value if here.cap else 0.0,
    )


def _over_cap(surrogate: Surrogate, here: Local) -> bool:
    return here.excess > CAP_SLACK + 2 * surrogate.noise.cap


def _far_over_cap(surrogate: Surrogate, point: Floats, region: FeasibleSet) -> bool:
    """Whether the cap's tangent says that it cannot be met in the region."""
    here = surrogate(point)
    if here.cap is None or not _over_cap(surrogate, here):
        return False
    return region.gap(point, here.cap.gradient) < here.cap.value


def _towards_cap(
    problem: Problem, state: State, point: Floats, surrogate: Surrogate, region: FeasibleSet
) -> State:
    """A round that lowers the capped function alone. If it cannot, the cap cannot be met."""

    def capped(point: Floats) -> Local:
        local = surrogate(point)
        assert local.cap is not None
        return local.cap._replace(curvature=curvature, effective=local.effective)

    here = surrogate(point)
    assert here.cap is not None
    curvature = here.cap.curvature + _HOPELESS * here.excess * problem.units**2
    end = descend(
        capped,
        Iterate(point),
        problem.feasible if surrogate.exact else region,
        enough=lambda there: _HOPELESS * there.value if there.value > 0 else np.inf,
        most=_SAMPLED_STEPS,
    )
    if here.excess - end.local.value <= max(_HOPELESS * here.excess, surrogate.noise.cap):
        return replace(state, status="infeasible")
    gain = state.gain + here.value - surrogate(end.point).value
    request = state.request._replace(point=end.point, turn=state.request.turn + 1)
    return replace(state, request=request, gain=gain, prediction=None)


def _unspent(surrogate: Surrogate, here: Local, end: Descended) -> float:
    """What the room that is surely left under the cap would buy."""
    room = -here.excess - _ERRORS * surrogate.noise.cap
    return end.multiplier * max(room, 0) if end.multiplier else 0.0


def _shortfall(surrogate: Surrogate, noise: float, here: Local, end: Descended) -> float:
    """How many times larger the sample must be. `noise` is a share of the tolerance."""
    near_cap = max(here.excess, end.local.excess) > -_NEAR_CAP
    return max(2 * noise, (surrogate.noise.cap / _CAP_ERROR) ** 2 if near_cap else 0)
