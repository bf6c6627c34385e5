"""Results in words that need no statistics. The terminal and the report both use these."""

import math

import numpy as np

from qrgame.followers.forecast import Count, Forecast
from qrgame.game.fit_report import fit_report
from qrgame.game.game import Game
from qrgame.leader.solution import Theorem
from qrgame.planning.plan import Plan
from qrgame.planning.wishes import has_weights, mean_weights
from qrgame.results import Result
from qrgame.runtime.arrays import Floats, Sets

Facts = dict[str, str | None]
"""Sentences under their labels. One that is None does not apply."""
MOST_NAMED = 3
"""A sentence names this many sites, and counts the rest."""
MOST_LISTED = 8
"""A decision with more rewards than this refers to its table."""
LEAST_SHOWN = 5e-5
"""A smaller reward prints as 0. A search leaves such traces behind."""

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
    "rates": "the mismatch with the wanted rates (KL), up to a constant; lower is better",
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
    start = "" if initial is None else f", from {initial:.4f}"
    meaning = _OBJECTIVES.get("rates" if on_rates else str(kind), "your own; lower is better")
    return f"{with_error(value, error)}{start}: {meaning}"


def provenance_facts(result: Result) -> Facts:
    """What a result's guarantee means, and what the samplers and the solver did for it."""
    meaning = _GUARANTEES[result.guarantee]
    if result.guarantee == "bounded" and result.delta and result.delta > 1:
        meaning = (
            "bounded: every set of sites is drawn with a probability within a factor "
            f"delta = {result.delta:.4f} of the true one"
        )
    if result.risk:
        meaning += f", unless a first estimate was too high (a risk of {result.risk:.0%} at most)"
    hashing = None
    if result.hashed_sites:
        hashing = f"XOR-sampling on {plural(result.hashed_sites, 'site')}"
        if rest := len(result.sites) - result.hashed_sites:
            hashing += f", exact rejection on {rest:,}"
    solves = f"{result.milp_solves:,}"
    if result.milp_solves:
        solves += f", of which {result.hashed_queries:,} held a parity"
    if result.scanned_cells:
        solves += f"; scans listed {plural(result.scanned_cells, 'hashed cell')} with no solver"
    return {
        "Guarantee": meaning,
        "Doubts": " ".join(result.doubts) or None,
        "Sampler": result.sampler and f"{result.sampler} ({result.reason})",
        "Hashing": hashing,
        "MILP solves": solves,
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
    if wanted is not None and game.wished is not None:
        for title, rates, no_wish in zip(("At least", "At most"), game.wished, (0, 1), strict=True):
            if (rates != no_wish).any():
                columns[title] = [amount(game, rate) if rate != no_wish else "" for rate in rates]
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
    """Which show as other than 0."""
    return np.abs(rewards) > LEAST_SHOWN


def deters(game: Game) -> bool:
    """Whether points drive followers away, as patrols and tolls do, and so are no prize."""
    return has_weights(game) and bool((mean_weights(game) < 0).all())


def site_sizes(plan: Plan) -> Floats:
    """How much the plan does at each site: its points, or else the change in its rate."""
    found = plan.solution
    if plan.game.rewards.on == "sites":
        return found.rewards
    if found.rates_before is None or found.rates_after is None:
        return np.zeros(len(plan.game.sites))
    return found.rates_after - found.rates_before


def focus(game: Game, rewards: Floats) -> tuple[Sets, str]:
    """The sites whose visits show what a plan buys, and what to call them."""
    if game.wished is not None and (relieved := game.wished[1] < 1).any():
        return relieved, f"{_the_sites(relieved)} to be relieved"
    rise = rewards - game.rewards.present
    part = abs(game.rewards.theta_transposed) @ (matter(rise) & (rise > 0)) > 0
    part[game.rewards.graph.pairs[part[len(game.sites) :]]] = True
    raised = part[: len(game.sites)]
    which = "more points than before" if game.rewards.present.any() else "points"
    return raised, f"{_the_sites(raised)} with {which}"


def _the_sites(sites: Sets) -> str:
    return "the site" if sites.sum() == 1 else f"the {sites.sum():,} sites"


def whom(game: Game) -> str:
    return "the whole crowd" if game.spec.crowd else "each follower"


def _listing(phrases: list[str], most: int = MOST_NAMED) -> str:
    rest = f" and {len(phrases) - most:,} more" if len(phrases) > most else ""
    return ", ".join(phrases[:most]) + rest


def decision(plan: Plan) -> str:
    """What to post, in a sentence."""
    game = plan.game
    rewards = plan.solution.rewards.ravel()
    posted = np.argsort(-np.abs(rewards), kind="stable")[: matter(rewards).sum()]
    if not len(posted):
        return "Post no points."
    names = site_labels(game) if game.rewards.on == "sites" else game.rewards.names
    each = [f"{figure(rewards[k])} at {names[k]}" for k in posted]
    named = _listing(each, MOST_LISTED if len(each) <= MOST_LISTED else MOST_NAMED)
    where = f"{len(posted):,} of the {len(rewards):,} {game.rewards.on}"
    total = f" They add up to {figure(rewards.sum())}." * (game.rewards.limits.most < math.inf)
    return f"Post points on {where}: {named}.{total}"


def follower_in_words(plan: Plan) -> str | None:
    """What a zero-sum plan buys."""
    found = plan.solution
    if plan.kind != "zero-sum" or found.objective is None or found.initial_objective is None:
        return None
    before, after = figure(found.initial_objective), figure(found.objective)
    return f"Their expected utility goes from {before} to {after}; lower is better."


def forecast_facts(game: Game, rewards: Floats, outlook: Forecast | None, payoff: bool) -> Facts:
    """What these flat rewards will bring and cost, and what that rests on."""
    if outlook is None:
        return {}
    facts: Facts = {}
    if payoff:
        change = ranged(outlook.payoff_change, f"a period from {whom(game)}", "+")
        facts["Payoff"] = f"{change}, which makes {ranged(outlook.payoff, 'in all')}."
    sites, called = focus(game, rewards)
    total = ranged(outlook.visits, f"visits a period from {whom(game)}")
    facts["Visits"] = f"All sites together get {total}."
    if sites.any():
        change = ranged(outlook.change(sites), f"at {called}", "+")
        others = tally(outlook.change(~sites).expected, "+")
        elsewhere = "" if others == "0" else f", and {others} at the others"
        facts["Visits"] = f"{change}{elsewhere}. {facts['Visits']}"
    label, way = ("Incurred", "by") if deters(game) else ("Payout", "to")
    facts[label] = ranged(outlook.payout, f"points a period {way} {whom(game)}") + "."
    if game.rewards.payout < math.inf:
        facts[label] = f"{facts[label]} The average is capped at {figure(game.rewards.payout)}."
    if outlook.visitors and outlook.periods:
        visitors = plural(outlook.visitors, "visitor")
        facts["Based on"] = f"The records of {visitors} over {plural(outlook.periods, 'period')}."
    return facts


def wish_in_words(plan: Plan, spreading: bool) -> list[str]:
    """How far the wanted visits are met, with a sentence for each limit that is in the way."""
    game = plan.game
    found = plan.solution
    before = found.rates_before
    if not plan.finished or found.rates_wanted is None or before is None:
        return []
    sentences = []
    if spreading and game.wished is not None:
        sentences.append(
            "The cap cannot buy even visits, so the points go to the quietest sites first, to "
            f"bring each up to {amount(game, game.wished[0].max())}."
        )
    if not plan.misses:
        return sentences + ["The wanted visits are met."] * isinstance(game.target, np.ndarray)
    floors, ceilings = game.wished or (found.rates_wanted, found.rates_wanted)
    # Points that can only attract are judged by the sites that need visits.
    ceilings = np.ones(len(before)) if game.wished is None and _only_attract(game) else ceilings
    was, left = (
        np.abs(rates - np.clip(rates, floors, ceilings)).sum()
        for rates in (before, np.asarray(found.rates_after))
    )
    if left < was:
        sentences.append(f"The plan closes {1 - left / was:.0%} of the gap to the wanted visits.")
    label = dict(zip(game.sites, site_labels(game), strict=True))
    groups: dict[tuple[bool, str], list[str]] = {}
    for miss in plan.misses:
        figures = f"{amount(game, miss.expected)}, wanted {amount(game, miss.wanted)}"
        key = miss.expected > miss.wanted, miss.cause
        groups.setdefault(key, []).append(f"{label[miss.site]} ({figures})")
    for (above, cause), named in sorted(groups.items(), key=lambda group: group[0][0]):
        state = "Still busier than wanted" if above else "Still short"
        sentences.append(f"{state} ({cause}): {_listing(named)}.")
    return sentences


def _only_attract(game: Game) -> bool:
    return bool((game.rewards.limits.lower >= 0).all() and (mean_weights(game) >= 0).all())


def cautions(plan: Plan) -> list[str]:
    """What anyone who acts on the plan must know."""
    game = plan.game
    found = plan.solution
    fit = fit_report(game)
    present = game.rewards.present
    unvisited = sum(game.details.unvisited or ())
    beyond = []
    if game.rewards.on == "sites" and not fit.reward_weight_stated:
        untried = fit.beyond_records(found.rewards + (game.details.standing or 0))
        labels = site_labels(game)
        beyond = [labels[k] for k in np.flatnonzero(untried & (found.rewards > LEAST_SHOWN))]
    sentences = {
        f"The search {_STATUS.get(found.status)}.": plan.finished
        and found.status not in ("converged", "completed"),
        "Only one start of the search led to this plan, so a better one may exist: try more "
        "starts.": plan.finished and found.gap_bound is None and found.starts_at_best == 1,
        'The initial rewards break the limits, so the plan may do worse than "before".': (
            present.any() and not game.rewards.limits.allow(present)
        ),
        "The payout has not been checked against its cap.": plan.forecast is None
        and game.rewards.payout < math.inf,
        "The figures come with no guarantee: the sampler may have missed whole patterns of "
        "visits.": found.guarantee == "heuristic",
        "The model failed its fit check: it does not reproduce the records.": fit.status
        == "failed",
        "The records do not show that points have any effect.": fit.effect_unclear,
        "What a point does was stated, not measured: the figures hold only if it is right.": (
            fit.reward_weight_stated
        ),
        f"The records have never seen so many points at {_listing(beyond)}, so the forecast "
        "there is less sure.": beyond,
        f"Nobody has been recorded at {unvisited:,} of the sites, so what points would draw there "
        "is little more than a guess.": unvisited,
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def technical_facts(plan: Plan) -> Facts:
    """The search, for those who want to check it."""
    found = plan.solution
    objective = rules = starts = None
    if found.objective is not None:
        figures = found.objective, found.objective_error, found.initial_objective
        objective = objective_in_words(plan.game, plan.kind, *figures)
    if plan.rounding_cost is not None:
        lost = max(plan.rounding_cost, 0)
        rules = f"keeping to {plan.rules} costs {lost:.2g} of the objective"
    if found.starts:
        starts = f"{found.starts_at_best} of {found.starts} reached the best answer found"
        starts += " without the rules" if plan.rules else ""
    return {
        "Status": _STATUS.get(found.status, found.status),
        "Objective": objective,
        "Gap": _gap(plan),
        "Starts": starts,
        "Rules": rules,
        **provenance_facts(found),
        "Theorem": _theorem(found.theorem) if found.theorem else None,
    }


def _gap(plan: Plan) -> str:
    found = plan.solution
    if found.gap_bound is not None:
        sure = "for certain" if found.gap_sampler == "exact" else "with about 95% confidence"
        return (
            f"at most {found.gap_bound:.3g} of the objective is left to gain within the limits, "
            f"{sure} (checked by {found.gap_sampler})"
        )
    if not (found.local and plan.finished):
        return "unknown: no sampler with a guarantee has checked these rewards"
    gap = "unknown: the problem is not convex, so this is a local optimum"
    if found.stationarity is not None and not plan.rules:
        gap += f". To first order, {found.stationarity:.3g} is left to gain"
    return gap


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
