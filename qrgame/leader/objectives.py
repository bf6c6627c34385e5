"""What a leader may minimise: smooth functions of the rewards r, of log Z and of the moments m.

Matching   log Z(r) - (what the target would earn): convex, with gradient weight * (m - wanted).
Distance   the sum over sites of KL(wanted rate || the crowd's rate).
Smooth     any f(r, m), such as a payoff. Its gradient is f_r + weight * Cov(statistics) f_m.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qrgame.followers.crowd import Crowd, Response
from qrgame.followers.incentives import Incentives
from qrgame.followers.ruled_out import within_rows
from qrgame.game.choice import ChoiceModel
from qrgame.game.game import Game
from qrgame.optimise.problem import Local
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError, NoTarget
from qrgame.runtime.numerics import UNSEEN
from qrgame.samplers.base import Estimate

_NEGLIGIBLE = 1e-6
"""Reward weights that differ by this share of the crowd's are taken to be the same."""
_LEAST_RATE = 1e-12
"""Curvature takes a rate to be at least this far from 0 and 1."""
_SMOOTHING = 1e-7
"""Distance draws rates this far in from 0 and 1. Its slope is 1 / rate, and a steeper one would
leave a covariance product no digits for the other sites."""


@dataclass(frozen=True)
class OwnObjective:
    """Your own smooth function to minimise. Pass it where "dm" or "zero-sum" would go.

    function(rewards, visit_rates) returns the value, its gradient in the rewards with the rates
    held still, and its gradient in the rates. The rates are the whole crowd's.
    """

    function: Callable[[Floats, Floats], tuple[float, ArrayLike, ArrayLike]]


Kind = str | OwnObjective


class Target(NamedTuple):
    """The wanted moments, and the part of the objective that no reward changes."""

    moments: Floats
    constant: float = 0.0
    ceilings: Floats | None = None
    """If there are any, `moments` are floors."""
    estimate: Estimate | None = None
    """Of a target model."""
    replicates: tuple["Target", ...] = ()
    unseen_error: float = 0.0
    """What sets too rare to have been seen leave uncertain in `constant`."""

    @classmethod
    def of_model(cls, crowd: Crowd, estimate: Estimate) -> "Target":
        """KL(Q || P) = log Z_P - log Z_Q + E_Q[u_Q - u_P]. An unknown log Z_Q counts as 0."""
        model = estimate.model
        shared = np.append(np.arange(model.size), model.graph.positions(crowd.game.graph.pairs))
        difference = model.parameters.copy()
        difference[shared] -= crowd.mean_parameters

        def at(moments: Floats) -> Target:
            constant = moments @ difference - (estimate.log_partition or 0.0)
            return cls(moments[shared[crowd.incentives.columns]], float(constant))

        replicates = tuple(map(at, estimate.replicates))
        unseen = UNSEEN / 2 * estimate.resolution * (1 + float(np.linalg.norm(difference)))
        return at(estimate.moments)._replace(
            estimate=estimate, replicates=replicates, unseen_error=unseen
        )

    @classmethod
    def of_rates(cls, crowd: Crowd, rates: Floats) -> "Target":
        floors, ceilings = within_rows(crowd, *(crowd.game.wished or (rates, rates)))
        others = 0, len(crowd.incentives.columns) - len(rates)
        return cls(np.pad(floors, others), ceilings=np.pad(ceilings, others))

    @property
    def exact(self) -> bool:
        return self.estimate is None or self.estimate.guarantee == "exact"

    @property
    def resolution(self) -> float:
        return self.estimate.resolution if self.estimate else 0.0

    def nearest(self, moments: Floats) -> Floats:
        """The wanted moments that are nearest to these."""
        return self.moments if self.ceilings is None else moments.clip(self.moments, self.ceilings)


class LeaderObjective(ABC):
    convex = False
    has_target = False
    relative = False
    """Whether it is known only up to a constant, and so is counted from the present rewards."""
    has_plateau = False
    """Whether many rewards are equally good, since the target is a range of rates."""
    sign = 1
    """Users see a payoff, and the optimiser its negative."""
    magnitude = 1.0
    """About what a visit is worth to it, or a unit of utility if that is less."""

    def __init__(self, incentives: Incentives) -> None:
        self.incentives = incentives
        self.log_weights = np.zeros(len(incentives.shares))
        """What each group's log Z counts for in the value."""

    @property
    def is_divergence(self) -> bool:
        """Whether it is 0 at the target and never less, so that its value bounds the loss."""
        return self.has_target and not self.relative

    @abstractmethod
    def __call__(self, rewards: Floats, response: Response, target: Target) -> Local: ...


class Matching(LeaderObjective):
    """With no target it is the followers' expected utility, log Z + Euler's constant.

    With one, a group that responds twice as strongly counts for half, so that the gradient is the
    whole crowd's rates less the wanted ones. That needs weights in proportion, and of one sign.
    """

    convex = True

    def __init__(self, incentives: Incentives, has_target: bool) -> None:
        super().__init__(incentives)
        game = incentives.game
        weights = incentives.weights
        self.has_target = has_target
        is_kl = isinstance(game.target, ChoiceModel) and len(weights) == 1 and not game.sized
        self.relative = has_target and not is_kl
        strengths, typical = _strengths(incentives)
        if not has_target:
            strengths = np.ones(len(weights))
        self._unmoved = (np.abs(strengths) < _NEGLIGIBLE)[:, None]
        self.log_weights = incentives.shares / np.where(self._unmoved[:, 0], np.inf, strengths)
        # A group that ignores rewards has the limit of log Z / strength: a line.
        self._pulls = incentives.shares[:, None] * (typical if has_target else weights)
        self._curvatures = np.abs(self._pulls * weights)

    def __call__(self, rewards: Floats, response: Response, target: Target) -> Local:
        incentives = self.incentives
        earned = incentives.earned(response.moments)
        wanted = incentives.earned(target.moments)
        slopes = (self._pulls * (earned * self._unmoved - wanted)).sum(axis=0)
        value = self.log_weights @ response.log_partition + rewards @ slopes
        value += target.constant if self.has_target else np.euler_gamma
        gradient = (self._pulls * (earned - wanted)).sum(axis=0)
        # With no target, steps aim to cut the rates by a factor e.
        aim = target.moments if self.has_target else incentives.shares @ response.moments / math.e
        variances = _variances_on_the_way(incentives, response, aim, target.resolution)
        return Local(float(value), gradient, (self._curvatures * variances).sum(axis=0))


class Distance(LeaderObjective):
    """Each site, and each rewarded pair, adds the Bernoulli KL from its nearest wanted rate."""

    has_target = True

    def __init__(self, incentives: Incentives) -> None:
        super().__init__(incentives)
        self.has_plateau = incentives.game.wished is not None

    def __call__(self, rewards: Floats, response: Response, target: Target) -> Local:
        incentives = self.incentives
        shares = incentives.shares
        moments = (shares @ response.moments).clip(0, 1)
        nearest = target.nearest(moments).clip(0, 1)
        unwanted = slice(len(incentives.game.rewarded), None)
        nearest[unwanted] = moments[unwanted]
        p = _SMOOTHING + (1 - 2 * _SMOOTHING) * moments
        q = _SMOOTHING + (1 - 2 * _SMOOTHING) * nearest
        value = q @ np.log(q / p) + (1 - q) @ np.log((1 - q) / (1 - p))
        movable = (moments > 0) & (moments < 1)
        by_moment = movable * (p - q) / (p * (1 - p))
        variances = _variances_on_the_way(incentives, response, nearest, target.resolution)
        curvature = shares @ (incentives.weights**2 * variances)
        return Local(float(value), _through_rates(incentives, response, by_moment), curvature)


class Thrifty(LeaderObjective):
    """Another objective, and a charge on the squares of the utilities that the rewards change."""

    has_target = True

    def __init__(self, inner: LeaderObjective, charge: float) -> None:
        super().__init__(inner.incentives)
        self._inner = inner
        self._charges = charge * inner.incentives.units**2

    def __call__(self, rewards: Floats, response: Response, target: Target) -> Local:
        local = self._inner(rewards, response, target)
        change = rewards - self.incentives.game.rewards.present
        slope = self._charges * change
        value = local.value + float(slope @ change) / 2
        return Local(value, local.gradient + slope, local.curvature + self._charges)


Function = Callable[[Floats, Floats], tuple[float, Floats, Floats]]
"""Of the rewards and the crowd's moments: a value, and its gradient in each argument."""


class Smooth(LeaderObjective):
    def __init__(self, incentives: Incentives, function: Function) -> None:
        super().__init__(incentives)
        self._function = function

    def __call__(self, rewards: Floats, response: Response, target: Target) -> Local:
        incentives = self.incentives
        moments = incentives.shares @ response.moments
        value, direct, by_moment = self._function(rewards, moments)
        indirect = _through_rates(incentives, response, by_moment)
        # The two parts of the gradient change by about their own size over a unit of utility.
        # Where both vanish, a reward takes its share of the others' curvature, by its variance.
        own = incentives.units * (np.abs(direct) + np.abs(indirect))
        usual = incentives.units**2 * incentives.earned_variances(np.abs(moments * (1 - moments)))
        curvature = (own + usual * own.sum() / (usual.sum() + 1e-300)) / 4
        return Local(float(value), direct + indirect, curvature)


class Payoff(Smooth):
    sign = -1

    def __init__(self, incentives: Incentives) -> None:
        leader = incentives.game.leader
        values = leader.values[incentives.columns]
        super().__init__(incentives, Cost(incentives, leader.pays, leader.cost, values))
        sizes = np.abs(values).max(), np.abs(leader.pays / incentives.units).min()
        self.magnitude = float(min((size for size in sizes if 0 < size < 1e12), default=1.0))


@dataclass(frozen=True, eq=False)
class Cost:
    """What a leader pays for points earned and posted, less the value of the visits."""

    incentives: Incentives
    pays: Floats | float
    cost: Floats | float = 0.0
    values: Floats | float = 0.0

    def __call__(self, rewards: Floats, moments: Floats) -> tuple[float, Floats, Floats]:
        by_moment = self.incentives.spread(self.pays * rewards) - self.values
        value = by_moment @ moments + (self.cost * rewards).sum()
        return value, self.pays * self.incentives.earned(moments) + self.cost, by_moment


def make_objective(incentives: Incentives, kind: Kind) -> LeaderObjective:
    game = incentives.game
    if isinstance(kind, OwnObjective):
        return Smooth(incentives, partial(_checked, kind, game))
    if kind == "zero-sum":
        return Matching(incentives, has_target=False)
    if kind == "payoff":
        if game.spec.leader is None:
            raise InputError("leader: missing; the payoff game needs the leader's own values")
        return Payoff(incentives)
    if kind != "dm":
        raise InputError(f"game: must be 'dm', 'zero-sum' or 'payoff', not {kind!r}")
    if game.target is None:
        raise NoTarget("target: missing; the dm game needs a target model or visit rates")
    if _matching_meets_the_target(incentives):
        return Matching(incentives, has_target=True)
    return Distance(incentives)


def _matching_meets_the_target(incentives: Incentives) -> bool:
    """It takes floors too if rewards can only attract: it then posts none where one is passed."""
    strengths, typical = _strengths(incentives)
    misfit = np.abs(incentives.weights - np.outer(strengths, typical))
    if (misfit > _NEGLIGIBLE * np.abs(typical)).any() or strengths.min() < -_NEGLIGIBLE:
        return False
    game = incentives.game
    if game.wished is None:
        return True
    limits = game.rewards.limits
    repels = np.minimum(typical * limits.lower.clip(-1), typical * limits.upper.clip(None, 1)) < 0
    repels &= limits.lower < limits.upper
    return game.rewards.on == "sites" and game.wished[1].min() == 1 and not repels.any()


def _strengths(incentives: Incentives) -> tuple[Floats, Floats]:
    """The crowd's typical reward weights, second; and the nearest multiple for each group."""
    weights = incentives.weights
    typical = np.copysign(incentives.shares @ np.abs(weights), incentives.shares @ weights)
    if len(weights) == 1:
        return np.ones(1), typical
    return weights @ typical / (typical @ typical), typical


def _through_rates(incentives: Incentives, response: Response, by_moment: Floats) -> Floats:
    """The chain rule: from a gradient in the crowd's moments to one in the rewards."""
    moved = incentives.earned(response.covariance(by_moment))
    return incentives.shares @ (incentives.weights * moved)


def _variances_on_the_way(
    incentives: Incentives, response: Response, aim: Floats, resolution: float
) -> Floats:
    """Each group's variance of what each reward earns, averaged on the way to the rates `aim`.

    The average is the secant of the logistic curve, so independent sites need only one step.
    """
    least = _LEAST_RATE + max(response.resolution, resolution) / 2
    moments = response.moments.clip(least, 1 - least)
    here = incentives.shares @ moments
    there = aim.clip(least, 1 - least)
    odds = np.log(there / here * (1 - here) / (1 - there))
    tangent = here * (1 - here)
    secant = np.divide(there - here, odds, out=tangent.copy(), where=np.abs(odds) > 1e-3)
    return incentives.earned_variances(moments * (1 - moments) * (secant / tangent))


def _checked(
    own: OwnObjective, game: Game, rewards: Floats, moments: Floats
) -> tuple[float, Floats, Floats]:
    shape = game.rewards.shape
    size = len(game.sites)
    answer = own.function(rewards.reshape(shape).copy(), moments[:size].clip(0, 1))
    by_moment = 0 * moments
    try:
        value, direct, by_moment[:size] = answer
        value = float(value)
        direct = np.broadcast_to(np.asarray(direct, float), shape).ravel()
    except (TypeError, ValueError):
        raise InputError(
            "objective: the function must return a number, a gradient with an entry for each "
            f"of {len(rewards)} rewards, and a gradient with one for each of {size} sites"
        ) from None
    if not np.isfinite(value + direct.sum() + by_moment.sum()):
        raise InputError("objective: the function returned a number that is not finite")
    return value, direct, by_moment
