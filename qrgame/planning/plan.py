"""A solution made ready to post: within the organiser's rules, with its forecast and its misses."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.followers.forecast import Forecast, forecast
from qrgame.formats.sheet import write_sheet
from qrgame.game.game import Game
from qrgame.game.keys import RewardsLike
from qrgame.leader.certificate import rescore
from qrgame.leader.objectives import Kind
from qrgame.leader.solution import Solution
from qrgame.planning.reach import Miss, out_of_reach
from qrgame.planning.rounding import best_within
from qrgame.planning.rules import Rules
from qrgame.planning.wishes import wants_at_least
from qrgame.runtime.errors import InputError, OutOfReach, OutOfTime
from qrgame.samplers.base import Guarantee, Sampler

UNFINISHED = ("unfinished", "out of reach")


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
    """The wanted rates that a limit puts out of reach."""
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
            **forecast_keys(self.forecast),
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


def forecast_keys(outlook: Forecast | None) -> dict[str, Any]:
    """A forecast as --json gives it."""
    return {
        "crowd": outlook and outlook.crowd,
        "payout": outlook and outlook.payout._asdict(),
        "visits": outlook and outlook.visits._asdict(),
        "site_visits": outlook and [each._asdict() for each in outlook.site_visits],
        "expected_payout": outlook and outlook.payout.expected / outlook.crowd,
    }


def make_plan(
    game: Game,
    solution: Solution,
    kind: Kind = "dm",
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
    `sampler` gives its solver and workers, and does the work where no guarantee reaches.
    """
    before = None if last is None else game.rewards.flat(last, "last")
    rules = Rules(whole, tuple(points), max_sites, before, max_change, max_total_change)
    posted, cost = solution, None
    if rules and solution.status in UNFINISHED:
        posted = _unscored(game, rules, solution, solution.status)
    elif rules:
        try:
            rewards, cost, guarantee = best_within(rules, game, kind, solution, sampler, seed)
            posted = rescore(game, kind, solution, rewards, sampler, seed)
            posted = _sharpened(posted, solution, cost, guarantee)
        except (OutOfTime, OutOfReach) as error:
            status = "unfinished" if isinstance(error, OutOfTime) else "out of reach"
            posted, cost = _unscored(game, rules, solution, status), None
    if wants_at_least(game) and isinstance(game.target, np.ndarray) and kind == "dm":
        posted = replace(posted, rates_wanted=game.target)  # a solve drops those of closed sites
    misses = [] if posted.status in UNFINISHED else out_of_reach(game, posted, bool(rules))
    return Plan(game, kind, posted, misses, cost, rules, sampler, seed)


def _sharpened(posted: Solution, free: Solution, cost: float, guarantee: Guarantee) -> Solution:
    """A rounded plan's slope bounds its gap loosely. The free bound plus the cost is sharp."""
    comparable = guarantee != "heuristic" and posted.gap_sampler == free.gap_sampler
    if not comparable or posted.gap_bound is None or free.gap_bound is None:
        return posted
    noise = 0 if guarantee == "exact" else 3 * posted.objective_error
    return replace(posted, gap_bound=min(max(free.gap_bound + cost + noise, 0), posted.gap_bound))


def _unscored(game: Game, rules: Rules, free: Solution, status: str) -> Solution:
    """The nearest rewards within the rules, with no claim about them."""
    unknown: dict[str, Any] = dict.fromkeys(
        ("objective", "gap_bound", "gap_sampler", "stationarity", "rates_after", "moments_after")
    )
    rewards = rules.nearest(game, free.rewards.ravel()).reshape(game.rewards.shape)
    return replace(free, rewards=rewards, status=status, **unknown)
