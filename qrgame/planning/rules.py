"""Rules on what may be posted, and the plans that they allow in a game.

Choosing a level for each reward, within the rules and the game's linear limits, is a MILP.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from qrgame.game.game import Game
from qrgame.game.limits import Limits
from qrgame.oracle.queries import Solver
from qrgame.planning.wishes import mean_weights, narrowed
from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.deadline import check_deadline, seconds_left
from qrgame.runtime.errors import InputError, SolverError
from qrgame.runtime.numerics import SATURATED

ROUNDING = 1e-9
"""A reward this near to a bound or a level is at it."""
NEAREST_RUNGS = 12
MOST_RUNGS = 3000
"""`nearest` offers each reward that many levels each way, up to about this many in all."""


@dataclass(frozen=True, eq=False)
class Rules:
    """What may be posted, beyond the game's limits. `make_plan` describes the fields."""

    whole: bool = False
    points: Sequence[float] = ()
    max_sites: int | None = None
    last: Floats | None = None
    max_change: float | None = None
    max_total_change: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_sites", "max_change", "max_total_change"):
            most = getattr(self, name)
            if most is not None and not 0 <= most < math.inf:
                raise InputError(f"{name.replace('_', ' ')}: must be 0 or more, not {most}")
        if self.max_sites is not None and self.max_sites % 1:
            raise InputError(f"max sites: must be a whole number, not {self.max_sites}")
        if (self.last is None) != (self.max_change is None and self.max_total_change is None):
            raise InputError("a limit on change and the last sheet go together: give both")
        if not np.isfinite(self.points).all():
            raise InputError("points: must be finite")
        if self.whole and np.mod(self.points, 1).any():
            raise InputError("points: the list holds fractions, but whole points were asked for")

    def __bool__(self) -> bool:
        return self.discrete or self.max_sites is not None or self.last is not None

    def __str__(self) -> str:
        asked = {
            "whole points": self.whole,
            "the listed points": len(self.points),
            "the limit on sites": self.max_sites is not None,
            "the limit on change": self.last is not None,
        }
        return " and ".join(rule for rule, applies in asked.items() if applies) or "rewards"

    @property
    def discrete(self) -> bool:
        return self.whole or len(self.points) > 0

    def narrow(self, game: Game) -> Game:
        """The game to solve first. Rules that leave some reward no level fail at once."""
        plans = AllowedPlans(self, game, Solver())
        if not len(self.points) and self.max_change is None:
            return game
        return narrowed(game, *plans.own_bounds())


class AllowedPlans:
    """The flat reward vectors that keep both the rules and a game's linear limits.

    A table of levels has a row for each reward, which holds its levels and otherwise NaN.
    """

    def __init__(self, rules: Rules, game: Game, solver: Solver) -> None:
        self.rules = rules
        self.game = game
        self.solver = solver
        self.size = len(game.rewards.names)
        self.most_posted = self.size if rules.max_sites is None else int(rules.max_sites)
        self.listed = np.union1d(rules.points, 0.0)
        self.last = np.zeros(self.size) if rules.last is None else rules.last
        if game.rewards.on == "sites" and game.details.rewardable:
            self.last = self.last * game.details.rewardable  # a closure counts as no change
        self.limits = self._limits()

    def own_bounds(self) -> tuple[Floats, Floats]:
        """The bounds that the rules alone put on each reward."""
        change = math.inf if self.rules.max_change is None else self.rules.max_change
        lower = self.last - change
        upper = self.last + change
        if len(self.rules.points):
            return np.maximum(lower, self.listed[0]), np.minimum(upper, self.listed[-1])
        return lower, upper

    def _limits(self) -> Limits:
        """The game's, with each bound drawn in to a level."""
        limits = self.game.rewards.limits
        lower, upper = self.own_bounds()
        lower = self._level_above(np.maximum(lower, limits.lower))
        upper = self._level_below(np.minimum(upper, limits.upper))
        if (empty := lower > upper + ROUNDING).any():
            name = self.game.rewards.names[empty.argmax()]
            what = "whole number" if self.rules.whole and self.rules.last is None else "such number"
            raise InputError(f"{self.rules}: no {what} is within the limits for {name!r}")
        return replace(limits, lower=np.minimum(lower, upper), upper=upper)

    def _level_below(self, rewards: Floats) -> Floats:
        if len(self.rules.points):
            count = np.searchsorted(self.listed, rewards + ROUNDING)
            return np.append(-np.inf, self.listed)[count]
        return np.floor(rewards + ROUNDING) if self.rules.whole else rewards

    def _level_above(self, rewards: Floats) -> Floats:
        if len(self.rules.points):
            count = np.searchsorted(self.listed, rewards - ROUNDING)
            return np.append(self.listed, np.inf)[count]
        return np.ceil(rewards - ROUNDING) + 0.0 if self.rules.whole else rewards

    def holds(self, rewards: Floats) -> bool:
        """Whether rewards that stand at levels keep the other rules and the limits too."""
        if np.count_nonzero(rewards) > self.most_posted:
            return False
        most = self.rules.max_total_change
        if most is not None and np.abs(rewards - self.last).sum() > most * (1 + ROUNDING):
            return False
        return self.limits.allow(rewards)

    def either_side(self, rewards: Floats) -> Floats:
        """A table of each reward's level below and its level above. They are equal at a level."""
        rewards = rewards.clip(self.limits.lower, self.limits.upper)
        return np.column_stack([self._level_below(rewards), self._level_above(rewards)])

    def ladder(self, centre: Floats, rungs: int) -> Floats:
        """A table of the bounds, 0, the last plan, and levels that crowd near `centre`."""
        lower = self.limits.lower
        upper = self.limits.upper
        if len(self.rules.points):
            levels = np.tile(self.listed, (self.size, 1))
        else:
            steps = self._steps(rungs)
            centre = centre.round() if self.rules.whole else centre
            near = centre[:, None] + np.c_[np.zeros(self.size), steps, -steps]
            levels = np.column_stack([lower, upper, np.zeros(self.size), self.last, near])
            levels = np.sort(levels.round() if self.rules.whole else levels, axis=1)
        valid = np.isfinite(levels) & (levels >= lower[:, None]) & (levels <= upper[:, None])
        valid[:, 1:] &= levels[:, 1:] != levels[:, :-1]
        return np.where(valid, levels + 0.0, np.nan)

    def _steps(self, rungs: int) -> Floats:
        """For each reward, steps that grow geometrically from a small one towards its range."""
        width = self.limits.upper - self.limits.lower
        growth = np.arange(rungs) / rungs
        if self.rules.whole and np.isfinite(width).all():  # a pilot's game may have no weights
            return np.maximum(width[:, None] ** growth, np.arange(1, rungs + 1))
        unit = 1 / np.maximum(np.abs(mean_weights(self.game)) * self.game.rewards.reach, ROUNDING)
        width = np.where(np.isfinite(width), width, SATURATED * unit)
        smallest = np.ones(self.size) if self.rules.whole else np.minimum(unit, width / rungs)
        return smallest[:, None] ** (1 - growth) * width[:, None] ** growth

    def every_plan(self, most: int) -> Iterator[Floats]:
        """Discrete plans, the fewest sites first, whether or not they keep the rows.

        Of a reward's whole numbers it lists `most` and one more, which shows that they are many.
        """
        levels = {}
        for k in np.flatnonzero((self.limits.lower != 0) | (self.limits.upper != 0)):
            lower = self.limits.lower[k]
            own = self.listed if len(self.rules.points) else lower + np.arange(most + 2)
            levels[k] = own[(own >= lower) & (own <= self.limits.upper[k]) & (own != 0)]
        for count in range(min(self.most_posted, len(levels)) + 1):
            for posted in combinations(levels, count):
                for points in product(*(levels[k] for k in posted)):
                    plan = np.zeros(self.size)
                    plan[list(posted)] = points
                    yield plan

    def confined(self, posted: Sets, rising: Sets) -> Limits:
        """Linear limits, within which any fractions keep the rules on sites and on change.

        Only `posted` rewards may leave 0. Those that are `rising` stay above the last plan and
        the rest below it, which makes the total change a linear row.
        """
        lower = np.where(posted, self.limits.lower, 0.0)
        upper = np.where(posted, self.limits.upper, 0.0)
        if self.rules.max_total_change is None:
            return replace(self.limits, lower=lower, upper=upper)
        rising = (rising | (lower > self.last)) & (upper >= self.last)
        signs = np.where(rising, 1.0, -1.0)
        return replace(
            self.limits,
            lower=np.where(rising, np.maximum(lower, self.last), lower),
            upper=np.where(rising, upper, np.minimum(upper, self.last)),
            rows=np.vstack([self.limits.rows, signs]),
            row_lower=np.append(self.limits.row_lower, -np.inf),
            row_upper=np.append(
                self.limits.row_upper, self.rules.max_total_change + signs @ self.last
            ),
        )

    def nearest(self, rewards: Floats) -> Floats:
        """The allowed plan with the least squared distance from these rewards."""
        levels = self.ladder(rewards, max(min(NEAREST_RUNGS, MOST_RUNGS // self.size), 1))
        distance = (levels - rewards[:, None]) ** 2 / (np.square(rewards).max() or 1)
        # A run that is out of time still owes an allowed plan.
        plan = self.cheapest(levels, distance, np.zeros(levels.shape), math.inf)
        if plan is None or not self.holds(plan):
            raise InputError(f"{self.rules}: found no such rewards within the other limits")
        return plan

    def cheapest(
        self, levels: Floats, cost: Floats, excess: Floats, seconds: float | None = None
    ) -> Floats | None:
        """The allowed choice from a table of levels that costs least, if there is one.

        Where it can be, the choice's total `excess` is 0 or less.
        """
        from qrgame.models.rules import Knapsack, cheapest_shares
        from qrgame.models.solvers import SolverFault, Undecided

        offered = ~np.isnan(levels)
        reward = np.nonzero(offered)[0]
        level = levels[offered]
        weights, least, most = self.limits.all_rows
        rows = list(zip(weights[:, reward] * level, least, most, strict=True))
        if self.rules.max_sites is not None:
            rows.append((1.0 * (level != 0), -np.inf, self.most_posted))
        if self.rules.max_total_change is not None:
            rows.append((np.abs(level - self.last[reward]), -np.inf, self.rules.max_total_change))
        # A reward that may be a fraction is a blend of its levels, but is posted or is not.
        binary = self.rules.discrete | ((level == 0) & (self.rules.max_sites is not None))
        knapsack = Knapsack(reward, binary, cost[offered], excess[offered], rows)
        try:
            shares = cheapest_shares(
                knapsack, self.solver.name, self.solver.options, seconds or max(seconds_left(), 0)
            )
        except (SolverFault, Undecided) as fault:
            check_deadline()
            raise SolverError(f"{self.rules}: {fault}") from None
        return None if shares is None else np.bincount(reward, shares * level).astype(float)
