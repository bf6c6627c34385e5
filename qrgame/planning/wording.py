"""Results in words that need no statistics. The terminal and the report both use these."""

import math

import numpy as np

from qrgame.followers.forecast import Count, Forecast
from qrgame.game.game import Game
from qrgame.paper.algorithms import Theorem
from qrgame.planning.plan import Plan
from qrgame.planning.wishes import mean_weights, wants_at_least
from qrgame.results import Result
from qrgame.runtime.arrays import Floats, Sets

Facts = dict[str, str | None]
"""Sentences under their labels. One that is None does not apply."""

_STATUS = {
    "completed": "completed the steps asked for, converged or not",
    "noise limit": "stopped where the largest sample could not tell better rewards apart",
    "out of rounds": "stopped at the limit on rounds, before converging",
    "unfinished": "UNFINISHED: stopped early; these are the best rewards so far",
    "out of reach": "UNFINISHED: the game moved out of the samplers' reach; these are the best "
    "rewards so far",
}
_GUARANTEES = {
    None: "none: the run stopped before its first sample",
    "exact": "exact: no sampling was involved",
    "bounded": "bounded: the draws are exact, and only their number limits the accuracy",
    "heuristic": "heuristic: there is no guarantee that the samples are right",
}
_OBJECTIVES = {
    "dm": "the mismatch with the target (KL); lower is better",
    "rates": "the change in mismatch with the wanted rates (KL); lower is better",
    "zero-sum": "the follower's expected utility; lower is better",
    "payoff": "the leader's payoff from one follower; higher is better",
}


def figure(value: float, sign: str = "") -> str:
    """A number as a reader wants it: three digits, or all of the whole ones."""
    return f"{value:{sign},.0f}" if abs(value) >= 100 else f"{round(value, 4) + 0.0:{sign}.3g}"


def tally(value: float, sign: str = "") -> str:
    """A count of visits or points earned, to no more digits than a forecast can bear."""
    digits = 0 if abs(value) >= 9.95 else 1 if abs(value) >= 0.995 else 2
    return f"{value:{sign},.{digits}f}" if abs(value) >= 0.005 else "0"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(count: Count, sign: str = "") -> str:
    """The 90% range; empty if there is none."""
    if count.low is None or count.high is None:
        return ""
    return f"{tally(count.low, sign)} to {tally(count.high, sign)}"


def ranged(count: Count, unit: str, sign: str = "") -> str:
    ends = span(count, sign)
    return f"{tally(count.expected, sign)} {unit}" + (ends and f" (90% range: {ends})")


def with_error(value: float | None, error: float | None) -> str:
    if value is None:
        return "not available from this sampler"
    if error is None or math.isnan(error):
        return f"{value:.4f} (error unknown)"
    return f"{value:.4f}" + (f" (give or take {2 * error:.2g})" if error else "")


def objective_in_words(
    game: Game, kind: object, value: float | None, error: float | None, initial: float | None = None
) -> str:
    on_rates = kind == "dm" and isinstance(game.target, np.ndarray)
    start = "" if initial is None or on_rates else f", from {initial:.4f}"
    meaning = _OBJECTIVES.get("rates" if on_rates else str(kind), "your own; lower is better")
    return f"{with_error(value, error)}{start}: {meaning}"


def assurance(result: Result) -> Facts:
    """What a result's guarantee means, and which sampler gave it."""
    meaning = _GUARANTEES[result.guarantee]
    if result.guarantee == "bounded" and result.delta and result.delta > 1:
        meaning = (
            "bounded: every set of sites is drawn with a probability within a factor "
            f"delta = {result.delta:.4f} of the true one"
        )
    if result.risk:
        meaning += f", unless a first estimate was too high (a risk of {result.risk:.0%} at most)"
    return {
        "Guarantee": meaning,
        "Doubts": " ".join(result.doubts) or None,
        "Sampler": result.sampler and f"{result.sampler} ({result.reason})",
        "MILP solves": f"{result.milp_solves:,}",
    }


def site_labels(game: Game) -> list[str]:
    labels = game.details.label or game.sites
    return [label or site for label, site in zip(labels, game.sites, strict=True)]


def amount(game: Game, rate: float) -> str:
    """Visits a period if the crowd is known, and else the rate."""
    return tally(game.crowd * rate) if game.spec.crowd else f"{rate:.1%}"


def site_columns(
    game: Game,
    rewards: Floats,
    before: Floats | None,
    after: Floats | None,
    wanted: Floats | None = None,
    outlook: Forecast | None = None,
) -> dict[str, list[str]]:
    """A table with a row for each site."""
    columns = {"Site": site_labels(game)}
    if game.rewards.on == "sites":
        columns["Points"] = [figure(reward) for reward in rewards]
    first = "Visits before" if game.spec.crowd else "Visit rate before"
    for title, rates in ((first, before), ("After", after)):
        if rates is not None:
            columns[title] = [amount(game, rate) for rate in rates]
    if outlook and outlook.payout.low is not None:
        columns["90% range"] = [span(each) for each in outlook.site_visits]
    if wanted is not None and wants_at_least(game):
        columns["Wanted, at least"] = [amount(game, rate) if rate else "" for rate in wanted]
    elif wanted is not None:
        columns["Wanted"] = [amount(game, rate) for rate in wanted]
    return columns


def reward_columns(plan: Plan) -> dict[str, list[str]]:
    """A table with a row for each pair or term that has points, the largest first."""
    points = plan.solution.rewards.ravel()
    posted = np.argsort(-np.abs(points), kind="stable")[: matter(points).sum()]
    columns = {
        "Reward": [plan.game.rewards.names[k] for k in posted],
        "Points": [figure(reward) for reward in points[posted]],
    }
    if plan.forecast:
        earned = np.array([each.expected for each in plan.forecast.earned])[posted]
        columns["Times earned"] = [tally(times) for times in earned]
        columns["In all"] = [tally(paid) for paid in earned * points[posted]]
    return columns


def matter(rewards: Floats) -> Sets:
    """Which show as other than 0. A search leaves traces behind."""
    return np.abs(rewards) > 5e-5


def deters(game: Game) -> bool:
    """Whether points drive followers away, as patrols and tolls do, and so are no prize."""
    known = all(each.reward_weight is not None for each in game.followers)
    return known and bool((mean_weights(game) < 0).all())


def site_sizes(plan: Plan) -> Floats:
    """How much the plan does at each site: its points, or else the change in its rate."""
    found = plan.solution
    if plan.game.rewards.on == "sites":
        return found.rewards
    if found.rates_before is None or found.rates_after is None:
        return np.zeros(len(plan.game.sites))
    return found.rates_after - found.rates_before


def raised_sites(game: Game, rewards: Floats) -> Sets:
    """Which sites have a part in a reward that is above its present level."""
    rise = rewards - game.rewards.present
    part = abs(game.rewards.theta_transposed) @ (matter(rise) & (rise > 0)) > 0
    part[game.rewards.graph.pairs[part[len(game.sites) :]]] = True
    return part[: len(game.sites)]


def raised_in_words(game: Game, raised: Sets) -> str:
    plain = bool(game.rewards.present.any()) or deters(game)
    sites = plural(int(raised.sum()), "site" if plain else "rewarded site")
    return f"at the {sites}" + " with more points than before" * plain


def forecast_facts(game: Game, rewards: Floats, outlook: Forecast | None) -> Facts:
    """What these flat rewards will cost and bring, and what that rests on."""
    if outlook is None:
        return {}
    cap, raised = game.rewards.payout, raised_sites(game, rewards)
    whom = "the whole crowd" if game.spec.crowd else "each follower"
    visits = ranged(outlook.visits, "in all")
    if raised.any() and not raised.all():
        gained = ranged(outlook.change(raised), raised_in_words(game, raised), "+")
        others = tally(outlook.change(~raised).expected, "+")
        visits = f"{gained} and {others} at the others, which makes {visits}"
    elif raised.any():
        visits = f"{ranged(outlook.change(), 'from the rewards', '+')}, which makes {visits}"
    label, way = ("Incurred", "by") if deters(game) else ("Payout", "to")
    facts: Facts = {
        label: ranged(outlook.payout, f"points a period {way} {whom}")
        + (f", under a cap of {figure(cap)} on the forecast" if cap < math.inf else ""),
        "Visits": visits,
    }
    if outlook.visitors and outlook.periods:
        visitors, periods = plural(outlook.visitors, "visitor"), plural(outlook.periods, "period")
        facts["Based on"] = f"the records of {visitors} over {periods}"
    return facts


def misses_in_words(plan: Plan, most: int = 3) -> list[str]:
    """A sentence for each cause."""
    game, sentences = plan.game, []
    label = dict(zip(game.sites, site_labels(game), strict=True))
    for cause in dict.fromkeys(miss.cause for miss in plan.misses):
        own = [miss for miss in plan.misses if miss.cause == cause]
        named = [
            f"{label[m.site]} ({amount(game, m.expected)}, wanted {amount(game, m.wanted)})"
            for m in own[:most]
        ]
        rest = f" and {len(own) - most:,} more" if len(own) > most else ""
        sentences.append(f"{cause.capitalize()}: {', '.join(named)}{rest}.")
    return sentences


def cautions(plan: Plan) -> list[str]:
    """What anyone who acts on the plan must know."""
    game, solution, fit = plan.game, plan.solution, plan.game.spec.fit or {}
    low, high = fit.get("reward_weight_interval") or (None, None)
    unvisited = sum(game.details.unvisited or ())
    stated = fit.get("reward_weight_stated")
    sentences = {
        f"The search {_STATUS.get(solution.status)}.": plan.finished
        and solution.status not in ("converged", "completed"),
        "This plan is a local optimum: quite different rewards might do better.": solution.local
        and plan.finished,
        'The initial rewards break the limits, so the plan may do worse than "before".': (
            game.rewards.present.any() and not game.rewards.limits.allow(game.rewards.present)
        ),
        "The payout has not been checked against its cap.": plan.forecast is None
        and game.rewards.payout < math.inf,
        "The figures come with no guarantee: the sampler may have missed whole patterns of "
        "visits.": solution.guarantee == "heuristic",
        "The model failed its fit check: it does not reproduce the records.": fit.get("status")
        == "failed",
        "The records do not show that points have any effect.": low is not None and low * high <= 0,
        "What a point does was stated, not measured: the figures hold only if it is right.": stated,
        f"Nobody has been recorded at {unvisited:,} of the sites, whose visits are guessed from "
        "the other sites.": unvisited,
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def technical_facts(plan: Plan) -> Facts:
    """The search, for those who want to check it."""
    found, cost = plan.solution, plan.rounding_cost
    figures = found.objective, found.objective_error, found.initial_objective
    if found.gap_bound is not None:
        sure = "for certain" if found.gap_sampler == "exact" else "with about 95% confidence"
        gap = (
            f"no rewards within the limits improve the objective by more than "
            f"{found.gap_bound:.3g}, {sure} (checked by {found.gap_sampler})"
        )
    elif found.local and plan.finished:
        gap = "unknown: the problem is not convex, so this is a local optimum"
        if found.stationarity is not None and cost is None:
            gap += f". To first order, {found.stationarity:.3g} is left to gain"
    else:
        gap = "unknown: no sampler with a guarantee has checked these rewards"
    return {
        "Status": _STATUS.get(found.status, found.status),
        "Objective": None
        if found.objective is None
        else objective_in_words(plan.game, plan.kind, *figures),
        "Gap": gap,
        "Rounding": None
        if cost is None
        else f"the rules on what may be posted lost {max(cost, 0):.2g} of the objective; every "
        "figure is that of the posted points",
        **assurance(found),
        "Theorem": _theorem(found.theorem) if found.theorem else None,
    }


def _theorem(theorem: Theorem) -> str:
    def holds(condition: bool) -> str:
        return "holds" if condition else "FAILS"

    loss = "unknown" if theorem.measured_loss is None else f"{theorem.measured_loss:.4g}"
    if theorem.bound is None:
        return f"{theorem.name} needs a sampler with delta below sqrt 2. Measured loss: {loss}"
    return (
        f"{theorem.name} bounds the expected loss by {theorem.bound:.4g}; measured: {loss}. "
        f"The step condition (eta at most {theorem.largest_step:.3g}) "
        f"{holds(theorem.step_condition)}; the sign condition {holds(theorem.sign_condition)}"
    )
