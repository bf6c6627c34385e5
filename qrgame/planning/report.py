"""A plan as one HTML page for a funder, which needs no network."""

import math
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from qrgame.followers.forecast import Count
from qrgame.game.game import Game
from qrgame.leader.solve import solve
from qrgame.planning import wording
from qrgame.planning.plan import Plan, make_plan
from qrgame.planning.site_map import site_map
from qrgame.planning.wishes import with_limits
from qrgame.planning.wording import figure
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.runtime.files import write_whole
from qrgame.samplers.selection import resolve

AIMS = {
    "dm": "Rewards chosen to bring visits close to what is wanted, within the limits.",
    "zero-sum": "Rewards chosen to leave the follower worst off, within the limits.",
    "payoff": "Rewards chosen to raise the leader's own payoff, within the limits.",
}
FILTERS = ("figure", "tally", "span", "plural")


def write_report(
    path: str | Path,
    plan: Plan,
    period: str | None = None,
    wish: Callable[[Game], Game] | None = None,
) -> None:
    """Write what a finished plan will cost and bring, and how sure that is.

    If the game has a budget or a cap on the payout, it is solved again for half and twice as much.
    A target that depends on those limits is set again for each by `wish`.
    """
    game, outlook = plan.game, plan.forecast_for(path)
    before = np.asarray(plan.solution.rates_before)
    changes = np.asarray(plan.solution.rates_after) - before
    gains = -changes if wording.deters(game) else changes
    order = np.lexsort((-before, -gains)).tolist()
    most = np.array([each.high or each.expected for each in outlook.site_visits])
    highest, wanted = np.maximum(before, most / game.crowd).clip(1e-9), plan.solution.rates_wanted
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {name: getattr(wording, name) for name in FILTERS}
    template = (resources.files("qrgame.planning") / "report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        title=f"Reward plan for {period}" if period else "Reward plan",
        aim=AIMS.get(str(plan.kind), "Rewards chosen for your own objective, within the limits."),
        plan=plan,
        changes=changes,
        order=order,
        movers=[k for k in order[:10] if gains[k] > 1e-4],
        highest=highest,
        extents=highest if wanted is None else np.maximum(highest, wanted),
        causes={miss.site: miss.cause for miss in plan.misses},
        wording=wording,
        budgets=_budgets(plan, wish),
        replay=_replay(game.spec.fit or {}),
        assurances=_assurances(plan),
        map=site_map(game, wording.site_sizes(plan)),
    )
    write_whole(path, page)


def _budgets(
    plan: Plan, wish: Callable[[Game], Game] | None
) -> list[tuple[str, float, Plan | None]]:
    """Half, all and twice the budget or cap, each with its plan if one is found."""
    game, sampler, seed = plan.game, resolve(plan.sampler).fastest(), plan.seed
    ends = {"payout": game.rewards.payout, "budget": game.rewards.limits.most}
    if not (ends := {key: end for key, end in ends.items() if 0 < end < math.inf}):
        return []

    def scaled(factor: float) -> Plan | None:
        limits: dict[str, Any] = {key: factor * end for key, end in ends.items()}
        try:
            other, start = with_limits(game, **limits), plan.solution.rewards
            other = wish(other) if wish else other
            found = solve(other, plan.kind, sampler=sampler, seed=seed, start=start)
            made = make_plan(
                other, found, plan.kind, **vars(plan.rules), sampler=sampler, seed=seed
            )
        except (InputError, OutOfReach, OutOfTime):
            return None
        return made if made.finished and made.forecast else None

    end = next(iter(ends.values()))
    return [("Half", end / 2, scaled(0.5)), ("This plan", end, plan), ("Twice", 2 * end, scaled(2))]


def _replay(fit: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        return [
            row | {key: Count(**row[key]) for key in ("payout", "visits")}
            for row in fit.get("replay") or []
        ]
    except (TypeError, KeyError):
        raise InputError("fit.replay: not as `learn` wrote it; learn again") from None


def _assurances(plan: Plan) -> list[str]:
    """What the figures rest on, and how near the best the plan is."""
    game, found, fit, sentences = plan.game, plan.solution, plan.game.spec.fit or {}, []
    if model := fit.get("model_in_words"):
        sentences.append(f"The model: {model}")
    weights = np.unique([game.reward_weight(each) for each in game.followers])
    if len(weights) == 1 and weights[0]:
        verb, points = "double" if weights[0] > 0 else "halve", math.log(2) / abs(weights[0])
        sentences.append(f"The plan takes {figure(points)} points to {verb} the odds of a visit.")
    match fit.get("reward_weight_interval"):
        case [float(low), float(high)] if low * high > 0:
            ends = " and ".join(map(figure, sorted(math.log(2) / abs(end) for end in (low, high))))
            sentences.append(
                f"By the records, it takes between {ends} points to "
                f"{'double' if low > 0 else 'halve'} the odds of a visit, on average (95%)."
            )
    if found.objective is not None and found.initial_objective is not None:
        gain = (found.initial_objective - found.objective) * (-1 if plan.kind == "payoff" else 1)
        if gain > 0 and found.gap_bound is not None:
            share = math.floor(1000 * gain / (gain + found.gap_bound)) / 1000
            sentences.append(
                f"If the model is right, this plan achieves at least {share:.1%} of the gain that "
                "any rewards within the limits could."
            )
        if gain > 0 and (cost := plan.rounding_cost or 0) > 1e-3 * gain:
            share = cost / (gain + cost)
            sentences.append(f"The rules on what may be posted cost {share:.1%} of the gain.")
    return sentences
