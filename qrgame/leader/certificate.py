"""Scoring rewards: their objective, their visit rates and the bound on what is left to gain."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrgame.game.game import Game
from qrgame.leader.measurement import Measurement
from qrgame.leader.objectives import Kind
from qrgame.leader.problem import Problem
from qrgame.leader.solution import Solution
from qrgame.optimise.problem import Request
from qrgame.optimise.steps import descend
from qrgame.optimise.trust_region import State
from qrgame.results import Ledger
from qrgame.runtime.arrays import Floats
from qrgame.samplers.base import Estimate, Sampler
from qrgame.samplers.selection import Selector, resolve

_EFFORT = 16384
_MOST_CELLS = 1 << 23
"""A loose bound is measured again with more draws, until draws times sites reach this."""


def certify(problem: Problem, first: Request, state: State) -> dict[str, Any]:
    """A Solution's figures at the state's answer, from the run's own checks where it made them.

    `first` is the run's first request.
    """
    fresh = Request(state.answer, _EFFORT, state.request.turn + 1)
    last = next((each for each in state.sampled if np.array_equal(each.point, state.answer)), fresh)
    after = problem.measure(last := last._replace(check=True))
    before = first._replace(point=problem.game.rewards.present, check=True)
    while True:
        found = figures(problem, start := problem.measure(before, after.target), after)
        bound = found["gap_bound"]
        if bound is not None and after.exact and state.bound is not None:
            return found | {"gap_bound": min(bound, state.bound)}
        loose = bound is not None and bound > (start.centre.value - after.centre.value) / 10
        cheap = all(each.delta == 1 for each in after.sources) and not after.exact
        if not (loose and cheap and state.status == "converged"):
            return found
        if last.effort * len(problem.game.sites) >= _MOST_CELLS:
            return found
        after = problem.measure(last := last._replace(effort=4 * last.effort))


def figures(problem: Problem, before: Measurement | None, after: Measurement) -> dict[str, Any]:
    objective, error = _objective(problem, before, after)
    bound = _gap_bound(problem, after) if problem.provable else None
    if problem.is_kl and bound is not None and objective is not None:
        bound = min(bound, objective + 2 * error)  # no KL is below zero
    wanted = after.target.moments.mean(axis=0)[: len(problem.game.sites)].clip(0, 1)
    return {
        "objective": objective,
        "objective_error": error,
        "initial_objective": before and _objective(problem, before, before)[0],
        "gap_bound": bound,
        "gap_sampler": "+".join(dict.fromkeys(each.sampler for each in after.sources)),
        "stationarity": None if problem.provable else stationarity(problem, after),
        "rates_before": before and before.visit_rates,
        "rates_after": after.visit_rates,
        "moments_before": before and before.moments,
        "moments_after": after.moments,
        "rates_wanted": wanted if problem.kind == "dm" else None,
    }


def _objective(
    problem: Problem, before: Measurement | None, after: Measurement
) -> tuple[float | None, float]:
    """The objective as users see it, and its standard error."""
    value, error = after.centre.value, after.noise.value
    if problem.relative:
        if before is None:
            return None, 0.0
        if np.array_equal(before.rewards, after.rewards):
            return 0.0, 0.0
        value, error = value - before.centre.value, float(np.hypot(error, before.noise.value))
    if problem.objective.log_weights.any() and any(e.log_partition is None for e in after.sources):
        return None, 0.0
    value = max(value, 0.0) if problem.is_kl else value
    return 0.0 + problem.sign * value, max(error, after.resolution)


def stationarity(problem: Problem, at: Measurement) -> float:
    """The most that allowed rewards could gain if the objective and the payout were linear."""
    price = (
        descend(at, at.rewards, problem.feasible, lambda _: 0, 0, False).price if at.payout else 0
    )
    slack = price * max(-at.centre.excess, 0) if price else 0.0
    return problem.feasible.gap(at.rewards, at.centre.lagrangian(price).gradient) + slack


def _gap_bound(problem: Problem, at: Measurement) -> float | None:
    """By convexity, loss <= gradient . (r - r*), whatever the allowed r* may be.

    A sampled gradient adds a 95% margin: how far the spread of its replicates could raise the
    bound, and all that sets too rare to have been seen could hide.
    """
    limits, rewards, gradient = problem.game.rewards.limits, at.rewards, at.centre.gradient
    bound, variance = limits.gap(rewards, gradient), 0.0
    if at.exact or not np.isfinite(bound):
        return bound if np.isfinite(bound) else None
    for estimate, rows in at.deviations:
        if estimate.guarantee == "heuristic" or len(rows) < 2:
            return None
        shifts = rows[:, : len(rewards)] * _student(len(rows) - 1) / np.sqrt(len(rows) - 1)
        worst = [max(limits.gap(rewards, gradient + side * s) for side in (1, -1)) for s in shifts]
        variance += float(np.mean(np.square(np.array(worst) - bound)))
    # A follower's unseen sets can take no more from its log Z than their probability.
    hidden = problem.objective.log_weights @ [3 * each.resolution for each in at.estimates]
    if at.target.estimate is not None:
        hidden += _unseen_target(problem, rewards, at.target.estimate)
    return float(bound + np.sqrt(variance) + hidden)


def _unseen_target(problem: Problem, rewards: Floats, target: Estimate) -> float:
    """The most that the target's unseen sets could gain from a change within the limits."""
    limits, units, model = problem.game.rewards.limits, problem.units, target.model
    swings = units * np.maximum(rewards - limits.lower, limits.upper - rewards)
    most = min(swings.sum(), 2 * units @ (rewards - limits.lower) + limits.gap(rewards, -units))
    unseen = min(3 * target.resolution, 1.0)
    if unseen and not model.constraints and problem.game.rewards.on == "sites":
        # Whatever the others do, a site's odds are at most those with all its friends visited.
        # Chernoff's bound for independent sites at those odds limits what any rare event earns.
        friends = np.maximum(model.couplings, 0).repeat(2)
        odds = model.linear + np.bincount(model.graph.pairs.ravel(), friends, model.size)
        tilts = np.geomspace(0.01, 10, 16) / (swings.max() + 1e-30)
        logs = (np.logaddexp(0, odds + tilts[:, None] * swings) - np.logaddexp(0, odds)).sum(axis=1)
        most = min(most, ((logs - np.log(unseen)) / tilts).min() + swings @ target.visit_rates)
    return float(unseen * most)


def _student(freedom: int) -> float:
    """The 95% point of Student's t."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.95))


def rescore(
    game: Game, kind: Kind, solution: Solution, rewards: Floats, sampler: str | Sampler, seed: int
) -> Solution:
    """The solution with other rewards in its place, such as rounded ones, and their figures."""
    problem = Problem(game, kind, resolve(sampler), seed)
    request = Request(rewards.ravel(), _EFFORT)
    found = certify(problem, request, State(request=request, answer=request.point))
    return replace(solution, rewards=rewards.reshape(game.rewards.shape), **found)


def objective_at(
    game: Game,
    kind: Kind,
    rewards: Floats,
    selector: Selector,
    seed: int,
    effort: int,
    ledger: Ledger,
) -> tuple[float | None, float, list[Estimate]]:
    """The objective, its standard error, and the followers' estimates that it came from."""
    problem = Problem(game, kind, selector, seed, ledger, normalise=True)
    after = problem.measure(Request(rewards, effort))
    before = problem.measure(Request(game.rewards.present, effort)) if problem.relative else None
    return *_objective(problem, before, after), list(after.estimates)
