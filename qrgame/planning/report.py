"""A plan as one HTML page for a funder, which needs no network."""

import math
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined

from qrgame.game.fit_report import fit_report
from qrgame.game.game import Game
from qrgame.leader.solve import solve
from qrgame.planning import wording
from qrgame.planning.plan import Plan, make_plan
from qrgame.planning.wishes import with_limits
from qrgame.planning.wording import figure
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.runtime.files import check_output, write_output
from qrgame.samplers.selection import resolve

AIMS = {
    "dm": "Rewards chosen to bring visits close to what is wanted, within the limits.",
    "zero-sum": "Rewards chosen to leave the follower worst off, within the limits.",
    "payoff": "Rewards chosen to raise the leader's own payoff, within the limits.",
}
FILTERS = ("figure", "tally", "span", "plural")
MOST_MOVERS = 10
LEAST_MOVE = 1e-4
"""Of a visit rate, for the table of the sites that gain most."""
LEAST_RULES_COST = 1e-3
"""A smaller share of the gain is not worth a sentence."""

KILOMETRES_A_DEGREE = 111.2
MAP_CENTRE = 460, 268
MAP_EXTENT = 800, 430
"""The sites' place on the template's map, which is 920 units wide and 520 high."""
LONGEST_BAR = 160
RADII = 5.5, 18
"""The largest dot's radius is between these, and smaller among more sites."""
LEAST_RADIUS = 2.2
MOST_NAMES = 30
LONGEST_NAME = 22
HALF_LETTER = 3.3
LINE_HEIGHT = 15


class Budget(NamedTuple):
    name: str
    amount: float
    plan: Plan | None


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
    check_output(path, "report")
    game = plan.game
    outlook = plan.forecast_for(path)
    before = np.asarray(plan.solution.rates_before)
    changes = np.asarray(plan.solution.rates_after) - before
    relieving = wording.deters(game) or (game.wished is not None and game.wished[1].min() < 1)
    gains = -changes if relieving else changes
    order = np.lexsort((-before, -gains)).tolist()
    most = np.array([each.high or each.expected for each in outlook.site_visits])
    highest = np.maximum(before, most / game.crowd).clip(LEAST_MOVE)
    wanted = plan.solution.rates_wanted
    if game.wished is not None:
        wanted = np.where(game.wished[1] < 1, game.wished[1], game.wished[0])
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
        relieving=relieving,
        order=order,
        movers=[k for k in order[:MOST_MOVERS] if gains[k] > LEAST_MOVE],
        highest=highest,
        wanted=wanted,
        extents=highest if wanted is None else np.maximum(highest, wanted),
        causes={miss.site: miss.cause for miss in plan.misses},
        wishes=wording.wish_in_words(plan, spreading=wish is not None),
        wording=wording,
        budgets=_budgets(plan, wish),
        replay=fit_report(game).replay,
        assurances=_assurances(plan),
        map=_site_map(game, wording.site_sizes(plan)),
    )
    write_output(path, page, "report")


def _budgets(plan: Plan, wish: Callable[[Game], Game] | None) -> list[Budget]:
    """Half, all and twice the budget or cap, each with its plan if one is found."""
    game = plan.game
    running: dict[str, Any] = {"sampler": resolve(plan.sampler).fastest(), "seed": plan.seed}
    ends = {"payout": game.rewards.payout, "budget": game.rewards.limits.most}
    if not (ends := {key: end for key, end in ends.items() if 0 < end < math.inf}):
        return []

    def scaled(factor: float) -> Plan | None:
        limits: dict[str, Any] = {key: factor * end for key, end in ends.items()}
        try:
            other = with_limits(game, **limits)
            other = wish(other) if wish else other
            found = solve(other, plan.kind, start=plan.solution.rewards, **running)
            made = make_plan(other, found, **vars(plan.rules), **running)
        except (InputError, OutOfReach, OutOfTime):
            return None
        return made if made.finished and made.forecast else None

    end = next(iter(ends.values()))
    return [
        Budget("Half", end / 2, scaled(0.5)),
        Budget("This plan", end, plan),
        Budget("Twice", 2 * end, scaled(2)),
    ]


def _assurances(plan: Plan) -> list[str]:
    """What the figures rest on, and how near the best the plan is."""
    found = plan.solution
    fit = fit_report(plan.game)
    sentences = [f"The model: {fit.model_in_words}"] if fit.model_in_words else []
    weights = np.unique([plan.game.reward_weight(each) for each in plan.game.types])
    if len(weights) == 1 and weights[0]:
        sentences.append(f"The plan takes {_to_double(weights)} the odds of a visit.")
    if fit.reward_weight_interval and not fit.effect_unclear:
        takes = _to_double(np.array(fit.reward_weight_interval))
        sentences.append(f"By the records, it takes {takes} the odds of a visit, on average (95%).")
    if found.objective is None or found.initial_objective is None:
        return sentences
    gain = (found.initial_objective - found.objective) * (-1 if plan.kind == "payoff" else 1)
    if gain > 0 and found.gap_bound is not None:
        share = math.floor(1000 * gain / (gain + found.gap_bound)) / 1000
        sentences.append(
            f"If the model is right, this plan achieves at least {share:.1%} of the gain that "
            "any rewards within the limits could."
        )
    if gain > 0 and (cost := plan.rounding_cost or 0) > LEAST_RULES_COST * gain:
        sentences.append(f"Keeping to {plan.rules} costs {cost / (gain + cost):.1%} of the gain.")
    return sentences


def _to_double(weights: Floats) -> str:
    """Such as "4 to 7 points to double", for one reward weight or the ends of its interval."""
    points = " to ".join(map(figure, np.sort(math.log(2) / np.abs(weights))))
    return f"{points} points to {'double' if weights[0] > 0 else 'halve'}"


def _site_map(game: Game, sizes: Floats) -> dict[str, Any] | None:
    """One scale in both directions, true at the middle latitude. None if no site has a place."""
    if not game.details.latitude or not game.details.longitude:
        return None
    places = np.array([game.details.latitude, game.details.longitude], dtype=float)
    order = np.argsort(-sizes, kind="stable")
    if not len(sites := order[np.isfinite(places).all(axis=0)[order]]):
        return None
    north, east = places[:, sites]
    if np.ptp(east % 360) < np.ptp(east) - 1:  # the sites straddle the date line
        east = east % 360
    east = east * math.cos(math.radians((north.min() + north.max()) / 2))
    scale = 1 / max(np.ptp(east) / MAP_EXTENT[0], np.ptp(north) / MAP_EXTENT[1], 1e-5)
    x = MAP_CENTRE[0] + (east - (east.min() + east.max()) / 2) * scale
    y = MAP_CENTRE[1] - (north - (north.min() + north.max()) / 2) * scale
    sizes = np.maximum(sizes[sites], 0)
    largest = np.clip(110 / math.sqrt(len(sites)), *RADII)
    radii = np.maximum(largest * (0.3 + 0.7 * np.sqrt(sizes / (sizes.max() or 1))), LEAST_RADIUS)
    labels = wording.site_labels(game)
    kilometres = _round_step(LONGEST_BAR / scale * KILOMETRES_A_DEGREE)
    return {
        "dots": list(zip(sites, sizes > 0, *np.round([x, y, radii], 1), strict=True)),
        "names": _map_names([labels[site] for site in sites], x, y, radii, sizes),
        "kilometres": f"{kilometres:g}",
        "bar": round(kilometres / KILOMETRES_A_DEGREE * scale),
    }


def _map_names(
    labels: list[str], x: Floats, y: Floats, radii: Floats, sizes: Floats
) -> list[tuple[float, float, str]]:
    """The names that fit above their dots, each with its place. The first ones have priority."""
    names: list[tuple[float, float, str]] = []
    for k, label in enumerate(labels):
        text = label if len(label) <= LONGEST_NAME else label[: LONGEST_NAME - 1] + "…"
        half = HALF_LETTER * len(text)
        top = y[k] - radii[k]
        clear = all(
            abs(x[k] - u) > half + HALF_LETTER * len(other) or abs(top - v) > LINE_HEIGHT
            for u, v, other in names
        )
        if len(labels) > MOST_NAMES and clear:  # a name over other dots could mean any of them
            under = (np.abs(x - x[k]) < half + radii) & (np.abs(y - top + 10) < 6 + radii)
            clear = sizes[k] > 0 and not under.any()
        if clear and len(names) < MOST_NAMES:
            names.append((round(x[k], 1), round(top, 1), text))
    return names


def _round_step(most: float) -> float:
    """The largest of 1, 2 or 5 times a power of ten that is at most `most`."""
    power = 10.0 ** math.floor(math.log10(most))
    return power * max(step for step in (1, 2, 5) if step == 1 or step * power <= most)
