"""The best plan within the rules, by local search on the true objective and payout.

The first plan takes the sites that gain most without the rules. The game is solved again for those
alone, and a MILP rounds each reward up or down. A move lowers or drops one reward, and sets another
at its best level. Moves are taken from that plan, from nothing and from random plans, until a
counted amount of work has brought no gain. Where the plans are few, all are scored instead.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from qrgame.followers.crowd import Crowd
from qrgame.game.game import Game
from qrgame.leader.function import Objective
from qrgame.leader.objectives import Kind
from qrgame.leader.solve import solve
from qrgame.planning.rules import AllowedPlans
from qrgame.runtime.arrays import Floats
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError
from qrgame.runtime.seeds import stream
from qrgame.samplers.base import Sampler

TOLERANCE = 1e-4
"""A share of the gain that is too small to renew the search's patience."""
SETTLED = 1e-6
"""A plan that loses no more of the gain is final. A distance is a square, so this is 0.1% of it."""
THRIFT = 1e-7
"""The share of the gain that a plan's size counts for, so that the smaller of equal plans wins."""
PATIENCE = 0.4
"""The work that may pass with no gain, in seconds as predicted from counts of operations."""
LEAST_PATIENCE = 200
"""In evaluations: a few swaps, however large the game."""
CONVEX_SHARE = 1 / 8
"""Of that patience, for a convex objective, whose solves and gradient point to good plans."""
CALL_WORK = 1.5e-4
"""An evaluation's overhead."""
SOLVE_EVALUATIONS = 20
"""What solving again for the chosen sites counts for."""
RUNGS = 6
"""The levels each way at which a move tries a reward."""
BREADTH = 6
"""How many rewards, the steepest first, are tried in place of each."""
RANDOM_STARTS = 12
CAP_TRIES = 6
"""How often a plan that turns out to be over the cap is made again, for a lower one."""
CAP_MARGIN = 3e-4
"""The share of the cap that rounding leaves for its own error, which saves most second tries."""
OVERRUN = 0.005
"""The share of its cap by which sampling error may leave the payout over it."""
PAYOUT_EFFORTS = (1 << 14, 1 << 16, 1 << 18)


@dataclass(frozen=True, eq=False)
class Trial:
    """Rewards with their true figures. The lesser of two trials is the better."""

    rewards: Floats
    value: float
    excess: float
    """Of the payout over its cap."""

    def __lt__(self, other: "Trial") -> bool:
        return (self.excess, self.value) < (other.excess, other.value)


class PlanSearch:
    """`run` leaves its answer in `best`, which also holds the best so far if it is stopped."""

    def __init__(
        self,
        plans: AllowedPlans,
        kind: Kind,
        objective: Objective,
        free: Floats,
        sampler: Sampler,
        seed: int,
    ) -> None:
        self.plans = plans
        self.game = game = plans.game
        self.kind = kind
        self.objective = objective
        self.free = free
        """The best rewards without the rules."""
        self.sampler = sampler
        self.seed = seed
        self.cap = game.rewards.payout
        self.best: Trial | None = None
        self.idle = 0
        """Evaluations since the best plan last gained."""
        self._trials: dict[bytes, Trial] = {}
        self._slopes: dict[bytes, Floats] = {}

        before = objective.value(game.rewards.present)
        self.free_value = objective.value(free)
        self.gain = abs(before - self.free_value)
        self.thrift = THRIFT * self.gain / (np.abs(free - game.rewards.present).sum() or 1)
        work = CALL_WORK + Crowd(game, free, sampler, seed).cost()
        patience = max(PATIENCE / work, LEAST_PATIENCE)
        self.patience = int(patience * (CONVEX_SHARE if objective.convex else 1))

    def run(self) -> Trial:
        plans = self.plans
        nothing = np.zeros(plans.size).clip(plans.limits.lower, plans.limits.upper)
        self._consider(nothing)
        first = self._first_plan()
        if first is None or first.excess:
            first = self._consider(plans.nearest(self.free))
        assert first is not None and self.best is not None
        self.idle = 0
        if not self._is_settled() and not self._list_all():
            self._search(first, nothing)
        if self.best.excess:
            raise InputError(
                f"{plans.rules}: found no such rewards whose payout is at most {self.cap:g}"
            )
        return self.best

    def _is_settled(self) -> bool:
        """Whether the best plan is as good as one without rules, or too large to search from."""
        assert self.best is not None
        if self.best.excess:
            return False
        close = self.best.value <= self.free_value + SETTLED * self.gain
        return close or 2 * int(np.count_nonzero(self.best.rewards)) > self.patience

    def _list_all(self) -> bool:
        """Score every plan, if they are few enough."""
        if not self.plans.rules.discrete:
            return False
        listed = list(islice(self.plans.every_plan(self.patience), self.patience + 1))
        if len(listed) > self.patience:
            return False
        for rewards in listed:
            self._consider(rewards)
        return True

    def _search(self, first: Trial, nothing: Floats) -> None:
        rng = stream(self.seed)
        starts = sorted(filter(None, [first, self._consider(nothing)]))
        at_random = (self._random_start(nothing, rng) for _ in range(RANDOM_STARTS))
        for plan in filter(None, chain(starts, at_random)):
            while better := next((m for m in self._moves(plan) if m < plan), None):
                plan = better
            if self.idle > self.patience or self._is_settled():
                return

    def _random_start(self, nothing: Floats, rng: np.random.Generator) -> Trial | None:
        """Each site is drawn where the ones before it leave the most to gain.

        That finds rewards which pay only together, such as tolls on every way across a river.
        """
        rewards = nothing
        for _ in range(min(self.plans.most_posted, BREADTH)):
            promise = self._promise(rewards) * (rewards == nothing)
            if not promise.any():
                break
            site = rng.choice(len(promise), p=promise / promise.sum())
            if choices := [each for each in self._settings(rewards, site) if each[site] != 0]:
                rewards = choices[rng.integers(len(choices))]
        return self._refitted(rewards)

    def _moves(self, plan: Trial) -> Iterator[Trial]:
        """Allowed neighbours, the likeliest first, for as long as patience lasts."""
        bases = [plan.rewards, *self._releases(plan.rewards)]
        for turn in range(min(BREADTH, self.plans.size)):
            for rewards in bases:
                if self.idle > self.patience:
                    return
                base = self._trial(rewards)
                promise = self._promise(rewards)
                if np.count_nonzero(rewards) >= self.plans.most_posted:
                    promise = np.where(rewards != 0, promise, -1)
                site = np.argsort(-promise, kind="stable")[turn]
                freed = (plan.rewards - rewards).sum()
                tried = filter(None, map(self._consider, self._settings(rewards, site, freed)))
                move = min(tried, default=None)
                if move is None:
                    continue
                # A new site is worth a solve if it wins back half of what the old one brought.
                is_new = rewards[site] == plan.rewards[site] != move.rewards[site]
                if is_new and move.value < (base.value + plan.value) / 2:
                    move = min(move, self._refitted(move.rewards) or move)
                yield move

    def _releases(self, rewards: Floats) -> Iterator[Floats]:
        """The plan with one reward back at 0, back at the last plan's, or at a level next to it."""
        plans = self.plans
        ladder = plans.ladder(rewards, rungs=1 + RUNGS * plans.rules.whole)
        for site in np.flatnonzero((rewards != 0) | (rewards != plans.last)).tolist():
            own = ladder[site]
            levels = [*own[own == 0], *own[own == plans.last[site]]]
            if plans.rules.discrete:
                levels += [*own[own < rewards[site]][-1:], *own[own > rewards[site]][:1]]
            for level in dict.fromkeys(levels):
                if level != rewards[site]:
                    yield _with(rewards, site, level)

    def _settings(self, rewards: Floats, site: int, freed: float = 0.0) -> list[Floats]:
        """The allowed plans that differ from this one at most at one site."""
        own = self.plans.ladder(rewards, RUNGS)[site]
        levels = own[~np.isnan(own)].tolist()
        if not len(self.plans.rules.points):  # a total that is fixed allows no other level
            levels.append(rewards[site] + freed)
        plans = (_with(rewards, site, level) for level in levels)
        return [plan for plan in plans if self.plans.holds(plan)]

    def _promise(self, rewards: Floats) -> Floats:
        """How steeply the objective falls along each reward, in a direction that is open."""
        limits = self.plans.limits
        slope = self._slope(rewards)
        return np.abs(slope) * np.where(slope < 0, rewards < limits.upper, rewards > limits.lower)

    def _refitted(self, rewards: Floats) -> Trial | None:
        """With fractions allowed, the best rewards for these sites. Levels need no solve."""
        if self.plans.rules.discrete:
            return self._consider(rewards)
        return self._solve_again(rewards, np.where(rewards, np.inf, self._promise(rewards)))

    def _first_plan(self) -> Trial | None:
        """From the answer without rules: on the sites that gain most there, and rounded."""
        rewards = self.free
        if not self.plans.holds(rewards):
            # If the objective is convex, a reward gains at most its first slope times its move.
            present = self.game.rewards.present
            solved = self._solve_again(rewards, -self._slope(present) * (rewards - present))
            if solved is None:
                return None
            rewards = solved.rewards
        return self._rounded(rewards) if self.plans.rules.discrete else self._consider(rewards)

    def _solve_again(self, start: Floats, priority: Floats) -> Trial | None:
        """The best fractions on the sites with the highest priority, if any keep the limits."""
        plans = self.plans
        lower = plans.limits.lower
        upper = plans.limits.upper
        priority = np.where(upper > lower, priority, -np.inf)
        order = np.lexsort((-priority, (lower <= 0) & (upper >= 0)))  # first, those that must be
        posted = np.isin(np.arange(plans.size), order[: plans.most_posted])
        rising = np.where(start == plans.last, self._slope(start) < 0, start > plans.last)
        limits = plans.confined(posted, rising)
        start = limits.project(start)
        if not plans.holds(start):
            return None

        def solved(margin: float) -> Floats | None:
            game = copy.copy(self.game)  # it shares the samplers' plans
            game.rewards = replace(
                game.rewards, limits=limits, initial=start, payout=self.cap - margin
            )
            self.idle += SOLVE_EVALUATIONS
            with suppress(InputError):  # the cap cannot be met on these sites
                found = solve(
                    game, self.kind, sampler=self.sampler, seed=self.seed, start=start, starts=1
                )
                return found.rewards.ravel()
            return None

        return self._under_cap(solved, is_plan=not plans.rules.discrete)

    def _rounded(self, centre: Floats) -> Trial | None:
        """Each reward goes to its level below or above, as the MILP finds best.

        What a level costs comes from the trapezoid rule, on the true slopes at `centre` and at two
        roundings that mirror each other. Half of the rewards go each way in either, as in the end.
        """
        levels = self.plans.either_side(centre)
        everyone = np.arange(len(centre))
        side = np.cumsum(levels[:, 0] < levels[:, 1]) % 2
        slopes = np.empty((2, *levels.shape))
        payout, here = self._linearised(centre)
        for taken in (side, 1 - side):
            slopes[:, everyone, taken] = self._linearised(levels[everyone, taken])[1]
        cost, paid = (levels - centre[:, None]) * (slopes + here[..., None]) / 2
        cost += self.thrift * np.abs(levels - self.game.rewards.present[:, None])
        cost /= np.abs(cost).sum() or 1
        levels[levels[:, 0] == levels[:, 1], 1] = np.nan

        def chosen(margin: float) -> Floats | None:
            if self.cap == math.inf:
                return self.plans.cheapest(levels, cost, np.zeros(levels.shape))
            excess = (paid + (payout + margin - self.cap) / len(centre)) / (abs(self.cap) or 1)
            return self.plans.cheapest(levels, cost, excess + CAP_MARGIN / len(centre))

        return self._under_cap(chosen, is_plan=True)

    def _linearised(self, rewards: Floats) -> tuple[float, Floats]:
        """The payout, and a row each for the gradients of the objective and of the payout."""
        slope = self._slope(rewards)
        if self.cap == math.inf:
            return 0.0, np.array([slope, np.zeros(len(slope))])
        payout, payout_slope = self.objective.payout(rewards)
        return payout, np.array([slope, payout_slope])

    def _under_cap(self, propose: Callable[[float], Floats | None], is_plan: bool) -> Trial | None:
        """`propose(margin)` aims that far under the cap. The margin grows until it is met."""
        margin = 0.0
        trial = None
        for tries in range(CAP_TRIES):
            rewards = propose(margin)
            if rewards is None:
                break
            trial = self._consider(rewards) if is_plan else self._trial(rewards)
            if trial is None or not is_plan or trial.excess == 0:
                break
            margin += 2**tries * trial.excess + CAP_MARGIN * abs(self.cap)
        return trial

    def _consider(self, rewards: Floats) -> Trial | None:
        """Score rewards that stand at levels, if they are allowed, and keep the best."""
        if not self.plans.holds(rewards):
            return None
        trial = self._trial(rewards)
        best = self.best
        if best is None or trial < best:
            if best is None or best.excess or trial.value < best.value - TOLERANCE * self.gain:
                self.idle = 0
            self.best = trial
        return trial

    def _slope(self, rewards: Floats) -> Floats:
        key = rewards.tobytes()
        if key not in self._slopes:
            check_deadline()
            self.idle += 1
            self._slopes[key] = self.objective(rewards)[1]
        return self._slopes[key]

    def _trial(self, rewards: Floats) -> Trial:
        key = rewards.tobytes()
        if key not in self._trials:
            check_deadline()
            self.idle += 1
            size = np.abs(rewards - self.game.rewards.present).sum()
            value = self.objective.value(rewards) + self.thrift * size
            self._trials[key] = Trial(rewards, value, self._excess(rewards, value))
        return self._trials[key]

    def _excess(self, rewards: Floats, value: float) -> float:
        if self.cap == math.inf:
            return 0.0
        could_win = self.best is None or Trial(rewards, value, 0.0) < self.best
        if could_win and self.objective.guarantee != "exact":
            return max(_sampled_payout(self.game, rewards, self.sampler, self.seed) - self.cap, 0)
        return max(self.objective.payout(rewards)[0] - self.cap, 0)


def _with(rewards: Floats, site: int, level: float) -> Floats:
    changed = rewards.copy()
    changed[site] = level
    return changed


def _sampled_payout(game: Game, rewards: Floats, sampler: Sampler, seed: int) -> float:
    """The payout, and what two errors add past `OVERRUN`. Near the cap it takes more draws.

    An `Objective`'s reweighted sample is smooth, but may be several per cent out.
    """
    cap = game.rewards.payout
    paid = game.crowd * (game.rewards.theta_transposed @ rewards)
    for effort in PAYOUT_EFFORTS:
        crowd = Crowd(game, rewards, sampler, seed, effort)
        found = crowd.estimates(normalise=False)
        payouts = [each.replicates[:, game.rewarded] @ paid for each in found]
        errors = [each.std() / math.sqrt(len(each) - 1 or 1) for each in payouts]
        payout, error = map(float, crowd.mean([each.mean() for each in payouts], errors))
        if 2 * error <= max(OVERRUN * abs(cap), abs(payout - cap) / 2):
            break
    return payout + max(2 * error - OVERRUN * abs(cap), 0)
