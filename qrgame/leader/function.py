"""The objective as a plain function, for callers with optimisers of their own."""

import math
from dataclasses import replace

import numpy as np

from qrgame.game.game import Game
from qrgame.game.keys import RewardsLike
from qrgame.leader.measurement import Measurement
from qrgame.leader.objectives import Kind, Response
from qrgame.leader.problem import Problem
from qrgame.optimise.problem import Request
from qrgame.runtime.arrays import Floats
from qrgame.samplers.base import Guarantee, Sampler
from qrgame.samplers.selection import resolve

_LEAST_EFFECTIVE = 0.25


class Objective:
    """objective(rewards) -> (value, gradient), as `scipy.optimize.minimize(jac=True)` wants.

    The value is to be minimised, so for "payoff" it is minus the payoff. With exact inference it
    holds everywhere. Otherwise it reweights one frozen sample, which makes it smooth within
    `radius`, and it samples again when it is called further away. Where a heuristic sampler gives
    no log Z, the value is counted from the present rewards.
    """

    def __init__(
        self,
        game: Game,
        kind: Kind = "dm",
        *,
        sampler: str | Sampler = "fastest",
        seed: int = 0,
        effort: int = 16384,
    ) -> None:
        self._problem = Problem(game, kind, resolve(sampler), seed, normalise=True)
        self._request = Request(game.rewards.present, effort)
        self._at, self._offset = self._measure(), 0.0
        if self._problem.relative or math.isinf(self._at.noise.value):
            self._offset = -self._at.centre.value

    def refresh(self, rewards: RewardsLike) -> None:
        """Sample afresh at these rewards."""
        centre, earlier = self._problem.game.rewards.flat(rewards).copy(), self._at
        self._request = self._request._replace(point=centre, turn=self._request.turn + 1)
        self._at = self._measure()
        if math.isinf(self._at.noise.value):  # with no log Z, join the two samples halfway
            middle = (centre + earlier.rewards) / 2
            self._offset += earlier(middle).value - self._at(middle).value

    def __call__(self, rewards: RewardsLike) -> tuple[float, Floats]:
        local = self._problem.objective(*self._respond(rewards))
        return local.value + self._offset, local.gradient

    def payout(self, rewards: RewardsLike) -> tuple[float, Floats]:
        """What the whole crowd is expected to earn in a period, and its gradient."""
        return self._problem.payout(*self._respond(rewards))[:2]

    @property
    def guarantee(self) -> Guarantee:
        """The weakest of its samples'."""
        return self._problem.ledger.guarantee

    @property
    def radius(self) -> float:
        """How far every reward may move at once before a call samples again."""
        return self._reach / self._problem.units.sum()

    @property
    def bounds(self) -> Floats:
        """Rows (lower, upper): the game's box, cut to the radius. No other limit is in it."""
        limits = self._problem.game.rewards.limits
        centre = self._at.rewards.clip(limits.lower, limits.upper)
        box = limits.around(centre, np.full(len(centre), self.radius))
        return np.column_stack([box.lower, box.upper])

    @property
    def _reach(self) -> float:
        """Within it, no set's odds change by the sample's size, so no unseen set can take over."""
        resolution = max(each.resolution for each in self._at.estimates)
        return -math.log(resolution) if resolution else math.inf

    def _measure(self) -> Measurement:
        return replace(self._problem.surrogate(self._request, ()), payout=None, far=False)

    def _respond(self, rewards: RewardsLike) -> tuple[Floats, Response]:
        point = self._problem.game.rewards.flat(rewards)
        if np.abs(point - self._at.rewards) @ self._problem.units <= self._reach * (1 + 1e-9):
            response, effective = self._at.respond(point)
            if effective >= _LEAST_EFFECTIVE:
                return point, response
        self.refresh(point)
        return point, self._at.respond(point)[0]
