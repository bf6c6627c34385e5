"""A solution made ready to post: within the organiser's rules, with its forecast and its misses."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.followers.forecast import Forecast, forecast
from qrgame.formats.sheet import write_sheet
from qrgame.game.fit_report import fit_report
from qrgame.game.game import Game
from qrgame.game.keys import RewardsLike
from qrgame.leader.certificate import rescore
from qrgame.leader.function import Objective
from qrgame.leader.objectives import Kind
from qrgame.leader.solution import Interrupted, Solution
from qrgame.leader.solve import solve
from qrgame.planning.rules import AllowedPlans, Rules
from qrgame.planning.search import PlanSearch
from qrgame.planning.wishes import LEAST_RATE, NEAR_CAP, mean_weights, stated_bounds
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.runtime.threads import one_blas_thread
from qrgame.samplers.base import Sampler
from qrgame.samplers.selection import resolve

UNFINISHED = ("unfinished", "out of reach")
MET_SHARE = 0.05
"""A rate is met within this share of the wanted rate's distance from 0 or 1."""
MET_RATE = 0.002
"""It is also met within both this and half a visit."""
NEAR_LIMIT = 0.02
"""A reward is at a limit if the rest of the way would move the log-odds by less than this."""
NEAR_ROW = 1e-4
"""A row binds if this share of its terms is all that is left."""
UNSPENT_CAP = 0.05
"""Whole points seldom spend this last share of a cap, which still holds them."""
SAFE_TRIES = 8
SAFE_SLACK = 0.01
"""The top of a safe payout's range may fall this share short of its limit."""


@dataclass(frozen=True)
class Miss:
    """A site whose visit rate stays short of its wish, or above it."""

    site: str
    wanted: float
    expected: float
    cause: str


@dataclass(frozen=True, eq=False)
class Plan:
    """Rewards to post, with what they will cost and bring. `make_plan` makes one."""

    game: Game
    """The game that was solved."""
    kind: Kind
    """Its objective, as `solve` took it."""
    solution: Solution
    """Its rewards are the ones to post, and its figures are theirs."""
    misses: list[Miss]
    """The wanted rates that the plan does not meet, the furthest first."""
    rounding_cost: float | None
    """How much of the objective was lost to whole points and the other rules."""
    rules: Rules
    """The rules that `make_plan` was given."""
    sampler: str | Sampler
    """For the figures that are worked out later, as is `seed`."""
    seed: int

    @property
    def finished(self) -> bool:
        """Whether the search ran to its end. Only then can a sheet or report be written."""
        return self.solution.status not in UNFINISHED

    @cached_property
    def forecast(self) -> Forecast | None:
        """The whole crowd's visits and payout in one period; None if the run stopped too soon."""
        found = self.solution
        if found.rates_after is None:
            return None
        rates = {"rates": found.moments_after, "present_rates": found.moments_before}
        try:
            return forecast(self.game, found.rewards, self.sampler, self.seed, **rates)
        except (OutOfTime, OutOfReach):  # a run that stopped may not have seen "before"
            return None

    @property
    def payout(self) -> float | None:
        """Expected points for one visitor in one period. `forecast.payout` is the crowd's."""
        return self.forecast.payout.expected / self.game.crowd if self.forecast else None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return self.solution.to_dict() | {
            **forecast_keys(self.game, self.forecast),
            "rounding_cost": self.rounding_cost,
            "out_of_reach": [asdict(miss) for miss in self.misses],
        }

    def forecast_for(self, path: str | Path) -> Forecast:
        """The forecast, or an error if this plan is not fit to be written to a file."""
        if not self.finished or self.forecast is None:
            raise InputError(f"{path} was not written: the run stopped before it had finished")
        return self.forecast

    def write_sheet(self, path: str | Path, period: str) -> None:
        """Write the rewards to post in this period as CSV rows, with their forecast."""
        earned = self.forecast_for(path).earned
        write_sheet(path, self.game, [period], [self.solution.rewards.ravel()], [earned])


def forecast_keys(game: object, outlook: Forecast | None) -> dict[str, Any]:
    """A forecast as --json gives it."""
    valued = outlook if isinstance(game, Game) and game.spec.leader else None
    return {
        "crowd": outlook and outlook.crowd,
        "payout": outlook and outlook.payout._asdict(),
        "visits": outlook and outlook.visits._asdict(),
        "site_visits": outlook and [each._asdict() for each in outlook.site_visits],
        "expected_payout": outlook and outlook.payout.expected / outlook.crowd,
        "payoff": valued and valued.payoff._asdict(),
        "payoff_change": valued and valued.payoff_change._asdict(),
    }


@one_blas_thread()
def make_plan(
    game: Game,
    solution: Solution,
    kind: Kind | None = None,
    *,
    whole: bool = False,
    points: Sequence[float] = (),
    max_sites: int | None = None,
    last: RewardsLike | None = None,
    max_change: float | None = None,
    max_total_change: float | None = None,
    sampler: str | Sampler = "fastest",
    seed: int = 0,
) -> Plan:
    """Turn a solution into rewards that keep the game's limits and these rules too.

    Each reward is a `whole` number, or 0 or one of `points`. At most `max_sites` are not 0. They
    differ from the `last` rewards by at most `max_change` each, and `max_total_change` in all.
    `kind` is the solution's by default. A solution of another game or kind is only a start, from
    which this one is solved. `sampler` gives its solver and workers, and does the work where no
    guarantee reaches. Ctrl-C raises Interrupted, as in `solve`.
    """
    kind = solution.kind if kind is None else kind
    if not solution.is_for(game, kind):
        solution = solve(game, kind, sampler=sampler, seed=seed, start=solution.rewards)
    before = None if last is None else game.rewards.flat(last, "last")
    rules = Rules(whole, tuple(points), max_sites, before, max_change, max_total_change)
    cost = None
    if rules:
        plans = AllowedPlans(rules, game, resolve(sampler).oracle.solver)
        solution, cost = _within_rules(plans, kind, solution, sampler, seed)
    misses = [] if solution.status in UNFINISHED else _misses(game, solution, rules)
    return Plan(game, kind, solution, misses, cost, rules, sampler, seed)


def _within_rules(
    plans: AllowedPlans, kind: Kind, free: Solution, sampler: str | Sampler, seed: int
) -> tuple[Solution, float | None]:
    """The best plan found, and what it loses against `free`."""
    if free.status in UNFINISHED:
        return _unscored(free, plans.nearest(free.rewards.ravel()), free.status), None
    game = plans.game
    fastest = resolve(sampler).fastest()
    search = None
    try:
        objective = judge = Objective(game, kind, sampler=fastest, seed=seed)
        if objective.convex and _can_round_up(game, free):
            # The convex objective puts a rate just under its floor before one well over it. A
            # ceiling, however high, brings in the distance, for which a wish that is met is met.
            target: Any = {"visit_rates": game.target, "at_least": True}
            one_sided = game.replace(
                target=target | {"at_most": [1 - LEAST_RATE] * len(game.sites)}
            )
            judge = Objective(one_sided, sampler=fastest, seed=seed)
        search = PlanSearch(plans, kind, judge, free.rewards.ravel(), fastest, seed)
        best = search.run().rewards
        cost = objective.value(best) - objective.value(free.rewards)
        posted = rescore(game, kind, free, best, sampler, seed)
    except (OutOfTime, OutOfReach, KeyboardInterrupt) as stop:
        status = "out of reach" if isinstance(stop, OutOfReach) else "unfinished"
        so_far = search and search.best
        rewards = so_far.rewards if so_far else plans.nearest(free.rewards.ravel())
        if isinstance(stop, KeyboardInterrupt):
            raise Interrupted(_unscored(free, rewards, status)) from None
        return _unscored(free, rewards, status), None
    guarantee = objective.guarantee
    comparable = guarantee != "heuristic" and posted.gap_sampler == free.gap_sampler
    if comparable and posted.gap_bound is not None and free.gap_bound is not None:
        # A rounded plan's slope bounds its gap loosely. The free bound plus the cost is sharp.
        noise = 0 if guarantee == "exact" else 3 * posted.objective_error
        bound = max(free.gap_bound + cost + noise, 0)
        posted = replace(posted, gap_bound=min(bound, posted.gap_bound))
    return posted, cost


def _can_round_up(game: Game, free: Solution) -> bool:
    """Whether floors are wished for, and the cap on the payout leaves room to pass them."""
    if game.wished is None or free.rates_wanted is None:
        return False
    payout = game.crowd * free.rewards @ np.asarray(free.rates_after)
    return bool(payout < NEAR_CAP * game.rewards.payout)


def _unscored(free: Solution, rewards: Floats, status: str) -> Solution:
    """Other rewards, with no claim about them."""
    unknown: dict[str, Any] = dict.fromkeys(
        ("objective", "gap_bound", "gap_sampler", "stationarity", "rates_after", "moments_after")
    )
    return replace(free, rewards=rewards.reshape(free.rewards.shape), status=status, **unknown)


def safe_plan(game: Game, most: float, plan_under: Callable[[float], Plan]) -> Plan:
    """A plan whose payout's 90% range ends at `most` or just below it.

    `plan_under(cap)` plans the game under that cap on the expected payout.
    """
    if not 0 < most < np.inf:
        raise InputError(f"safe payout: must be above 0, not {most:g}")
    if fit_report(game).uncertainty is None:
        raise InputError(
            "safe payout: only a game that `learn` wrote has ranges; cap the expected payout"
        )
    safe = None
    low = 0.0
    cap = high = min(most, game.rewards.payout)
    for _ in range(SAFE_TRIES):
        plan = plan_under(cap)
        if not plan.finished or plan.forecast is None:
            return plan
        expected, _, top = plan.forecast.payout
        assert top is not None
        if top <= most:
            safe = plan
            if cap == high or top >= (1 - SAFE_SLACK) * most:
                break
            low = cap
        else:
            high = min(cap, expected)
        # The range is about in proportion to the payout. Coarse points may need bisection.
        cap = expected * (1 - SAFE_SLACK / 2) * most / top if top > 0 else low
        if not low < cap < high:
            cap = (low + high) / 2
    if safe is None:
        raise InputError(f"safe payout: found no plan whose range ends at {most:g} or below")
    return safe


def _misses(game: Game, posted: Solution, rules: Rules) -> list[Miss]:
    rates = posted.rates_after
    if rates is None or posted.rates_wanted is None:
        return []
    wanted = posted.rates_wanted if game.wished is None else rates.clip(*game.wished)
    short = wanted - rates
    close = np.maximum(MET_SHARE * np.minimum(wanted, 1 - wanted), min(MET_RATE, 0.5 / game.crowd))
    causes = _limits_in_the_way(game, posted, short) if game.rewards.on == "sites" else {}
    everywhere = np.ones(len(rates), dtype=bool)
    if rules:
        causes[f"no closer with {rules}"] = everywhere
    # The rates of a target model are no wish in themselves, and noise may leave them unmet.
    if isinstance(game.target, np.ndarray) or game.rewards.on != "sites":
        causes["no rewards found come closer"] = everywhere
    misses = []
    for site in np.argsort(-np.abs(short), kind="stable"):
        cause = next((cause for cause, sites in causes.items() if sites[site]), None)
        if cause and abs(short[site]) > close[site]:
            misses.append(Miss(game.sites[site], float(wanted[site]), float(rates[site]), cause))
    return misses


def _limits_in_the_way(game: Game, posted: Solution, short: Floats) -> dict[str, Sets]:
    """For rewards on sites, where each limit keeps a rate from its wish. The first is blamed."""
    rewards = posted.rewards
    limits = game.rewards.limits
    weights = mean_weights(game)

    def spent(room: Floats | float) -> Sets:
        return np.abs(weights) * np.nan_to_num(room) < NEAR_LIMIT

    # The budget and the rows also cap each site, and then they are the limits to blame.
    lower, upper = stated_bounds(game)
    more = short * weights >= 0
    barred = ~np.array(game.details.rewardable or [True] * len(short))
    used = limits.rows @ rewards
    slack = np.minimum(limits.row_upper - used, used - limits.row_lower)
    binding = slack <= NEAR_ROW * (np.abs(limits.rows) @ np.abs(rewards))
    cap = game.rewards.payout
    payout = game.crowd * rewards @ np.asarray(posted.rates_after)
    # Under a ceiling, points at the other sites do the work.
    by_others = (short < 0) & ~more & (game.wished is not None)
    return {
        "closed": barred & game.constraints.forced[1],
        "may not carry points": barred & ~by_others,
        "already at the fewest points": ~more & ~by_others & spent(rewards - lower),
        "already at the most points": more & spent(upper - rewards),
        "the budget must be spent": ~more & ~by_others & spent(rewards.sum() - limits.least),
        "the budget is spent": (more | by_others) & spent(limits.most - rewards.sum()),
        "held by a limit that it shares with other sites": limits.rows[binding].any(axis=0),
        "the payout is at its cap": np.full(
            len(short), payout >= cap * (1 - UNSPENT_CAP * np.sign(cap))
        ),
    }
