"""The figures of an answer: its objective, its visit rates, and a bound on what is left to gain.

For a convex objective, L(r) - L* <= the most, over allowed s, of gradient(r) . (r - s). That is
Frank and Wolfe's gap. For a divergence, which is never below zero, L(r) - L* <= L(r) too.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from qrgame.followers.crowd import EFFORT, Crowd
from qrgame.game.game import Game
from qrgame.leader.objectives import Kind
from qrgame.leader.solution import Solution
from qrgame.leader.surrogate import LeaderProblem, SampledObjective
from qrgame.optimise.descent import State
from qrgame.optimise.problem import Request
from qrgame.optimise.steps import project
from qrgame.runtime.arrays import Floats
from qrgame.runtime.numerics import UNSEEN
from qrgame.samplers.base import Sampler

_CONFIDENCE = 0.95
_LOOSE = 0.1
_MOST_CELLS = 1 << 23
"""A bound above that share of the gain takes more draws, until draws times sites reach this."""
_TILTS = np.geomspace(0.01, 10, 16)
"""The exponents at which Chernoff's bound is tried, over the largest amplitude."""


def certify(problem: LeaderProblem, state: State, first_effort: int) -> dict[str, Any]:
    """A Solution's figures at the state's answer, from the run's own checks where it made them."""
    last = state.accepted
    if last is None or not np.array_equal(last.point, state.answer):
        last = Request(state.answer, EFFORT, state.request.turn + 1)
    last = last._replace(check=True)
    present = Request(problem.game.rewards.present, first_effort, check=True)
    while True:
        after = problem.measure(last)
        before = problem.measure(present, target_effort=last.effort)
        found = figures(before, after)
        bound = found["gap_bound"]
        if bound is None or not problem.provable:
            return found
        if after.exact:
            return found | {"gap_bound": bound if state.bound is None else min(bound, state.bound)}
        loose = bound > _LOOSE * (before.centre.value - after.centre.value)
        cheap = after.provenance.total.delta == 1
        affordable = last.effort * len(problem.game.sites) < _MOST_CELLS
        if not (loose and cheap and affordable and state.status == "converged"):
            return found
        last = last._replace(effort=4 * last.effort)


def rescore(
    game: Game, kind: Kind, solution: Solution, rewards: Floats, sampler: str | Sampler, seed: int
) -> Solution:
    """The solution with other rewards in its place, such as rounded ones, and their figures."""
    problem = LeaderProblem(Crowd(game, None, sampler, seed), kind)
    request = Request(rewards.ravel(), EFFORT)
    found = certify(problem, State(request=request, answer=request.point), EFFORT)
    rewards = rewards.reshape(game.rewards.shape)
    return replace(solution, game=game, kind=kind, rewards=rewards, **found)


def figures(before: SampledObjective | None, after: SampledObjective) -> dict[str, Any]:
    problem = after.problem
    size = len(problem.game.sites)
    objective, error = reported_objective(before, after)
    bounds = [_gap_bound(after)] if problem.provable else []
    if objective is not None and after.bounds_its_loss:
        bounds.append(objective + 2 * error + _unseen_target(after))
    bound = min(bounds, default=np.inf)
    return {
        "objective": objective,
        "objective_error": error,
        "initial_objective": before and reported_objective(before, before)[0],
        "gap_bound": bound if np.isfinite(bound) else None,
        "gap_sampler": "+".join(after.provenance.reasons),
        "stationarity": None if problem.provable else stationarity(after),
        "rates_before": before and before.moments[:size],
        "rates_after": after.moments[:size],
        "moments_before": before and before.moments,
        "moments_after": after.moments,
        "rates_wanted": _wanted_rates(after) if problem.objective.has_target else None,
    }


def reported_objective(
    before: SampledObjective | None, after: SampledObjective
) -> tuple[float | None, float]:
    """The objective as users see it, and its standard error."""
    objective = after.problem.objective
    value = after.centre.value
    error = after.noise.value
    if objective.relative:
        if before is None:
            return None, 0.0
        if np.array_equal(before.rewards, after.rewards):
            return 0.0, 0.0
        value -= before.centre.value
        error = float(np.hypot(error, before.noise.value))
    target = after.target.estimate
    normalised = after.followers.normalised and not (target and target.log_partition is None)
    if objective.log_weights.any() and not normalised:
        return None, 0.0
    if objective.is_divergence:
        value = max(value, 0.0)
    error = max(error, after.response.resolution, after.target.unseen_error)
    return 0.0 + objective.sign * value, float(error)


def stationarity(at: SampledObjective) -> float:
    """The most that allowed rewards could gain if the objective and the payout were linear."""
    feasible = at.problem.feasible
    here = at.centre
    if here.cap is None:
        return feasible.gap(at.rewards, here.gradient)
    scale = 1 / here.curvature
    multiplier = project(at.rewards - scale * here.gradient, scale, feasible, at.rewards, here)[1]
    unspent = multiplier * max(-here.excess, 0)
    return feasible.gap(at.rewards, here.lagrangian(multiplier).gradient) + unspent


def _wanted_rates(at: SampledObjective) -> Floats:
    """Of a range, the floor; or the ceiling, where there is no floor or the rate is above it."""
    rates = at.moments[: len(at.problem.game.sites)]
    floors = at.target.moments[: len(rates)].clip(0, 1)
    if at.target.ceilings is None:
        return floors
    ceilings = at.target.ceilings[: len(rates)].clip(0, 1)
    return np.where((ceilings < 1) & ((floors == 0) | (rates > ceilings)), ceilings, floors)


def _gap_bound(at: SampledObjective) -> float:
    """Frank and Wolfe's gap, or infinity where nothing can be said.

    A sampled gradient adds a 95% margin: how far the spread of its replicates could raise the
    gap, and all that sets too rare to have been seen could hide.
    """
    problem = at.problem
    gradient = at.centre.gradient

    def gap(shift: Floats | float) -> float:
        return problem.game.rewards.limits.gap(at.rewards, gradient + shift)

    bound = gap(0.0)
    if at.exact or not np.isfinite(bound):
        return bound
    if at.provenance.guarantee == "heuristic" or min(map(len, at.deviations)) < 2:
        return np.inf
    variance = 0.0
    for rows in at.deviations:
        freedom = len(rows) - 1
        shifts = rows[:, : len(gradient)] * stdtrit(freedom, _CONFIDENCE) / np.sqrt(freedom)
        variance += float(np.mean([(max(gap(each), gap(-each)) - bound) ** 2 for each in shifts]))
    # A follower's unseen sets can take no more from its log Z than their probability.
    hidden = UNSEEN * problem.objective.log_weights @ at.followers.resolutions
    return float(bound + np.sqrt(variance) + hidden + _unseen_target(at))


def _unseen_target(at: SampledObjective) -> float:
    """The most that the target's unseen sets could gain from a change within the limits."""
    target = at.target.estimate
    if target is None or not target.resolution:
        return 0.0
    problem = at.problem
    rewards = at.rewards
    limits = problem.game.rewards.limits
    units = problem.units
    model = target.model
    amplitudes = units * np.maximum(rewards - limits.lower, limits.upper - rewards)
    within_rows = 2 * units @ (rewards - limits.lower) + limits.gap(rewards, -units)
    most = min(amplitudes.sum(), within_rows)
    unseen = min(UNSEEN * target.resolution, 1.0)
    if not model.constraints and problem.game.rewards.on == "sites":
        # Whatever the others do, a site's odds are at most those with all its friends visited.
        # Chernoff's bound for independent sites at those odds limits what any rare event earns.
        friends = np.maximum(model.couplings, 0).repeat(2)
        odds = model.linear + np.bincount(model.graph.pairs.ravel(), friends, model.size)
        tilts = _TILTS / (amplitudes.max() + 1e-30)
        raised = np.logaddexp(0, odds + tilts[:, None] * amplitudes) - np.logaddexp(0, odds)
        chernoff = ((raised.sum(axis=1) - np.log(unseen)) / tilts).min()
        most = min(most, chernoff + amplitudes @ target.visit_rates)
    return float(unseen * most)
