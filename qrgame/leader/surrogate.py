"""The leader's problem as the optimiser sees it.

`LeaderProblem` turns a request into a sample of the crowd and of the target. `SampledObjective`
turns that sample into the objective near those rewards, with the error that sampling leaves in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from qrgame.followers.crowd import Crowd, CrowdEstimate, Response
from qrgame.game.choice import ChoiceModel
from qrgame.game.game import Game
from qrgame.game.limits import Limits
from qrgame.leader.objectives import Cost, Kind, Smooth, Target, make_objective
from qrgame.optimise.problem import Local, Noise, Request
from qrgame.optimise.steps import CAP_SLACK
from qrgame.results import ProvenanceLog
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import OutOfReach, UnboundedRewards
from qrgame.runtime.numerics import SATURATED
from qrgame.runtime.seeds import stream

_LEAST_CHECK = 4096
"""The least effort of a check, on which the figures of the answer rest."""
_FLATTEST = 1e-8
"""The least curvature, as a share of the largest: projections need their digits."""
_FOLLOWERS, _TARGET = range(2)
_Key = tuple[bytes, int, int]


@dataclass(eq=False)
class LeaderProblem:
    crowd: Crowd
    kind: Kind
    provenance: ProvenanceLog = field(default_factory=ProvenanceLog)
    """The work of the crowd's own sampler goes in here. A check by another does not."""
    branch: int = 0
    """Problems on different branches draw independently."""
    polish: bool = True
    """Whether the optimiser's checks go to the scoring samplers."""
    normalise: bool = False
    """Whether log Z is worth extra work even outside a check."""

    def __post_init__(self) -> None:
        incentives = self.crowd.incentives
        self.game: Game = self.crowd.game
        self.units = incentives.units
        self.objective = make_objective(incentives, self.kind)
        self.payout = Smooth(incentives, Cost(incentives, pays=self.game.crowd))
        self.capped = self.game.rewards.payout < np.inf
        self.provable = self.objective.convex and not self.capped
        self.evaluations = 0
        self.samples = 0
        """How often the objective has been computed, and the crowd sampled."""
        self._samples: dict[tuple[_Key, bool], CrowdEstimate] = {}
        self._targets: dict[tuple[int, bool], Target] = {}

    @cached_property
    def feasible(self) -> Limits:
        limits = self.game.rewards.limits
        if self.capped:
            most = np.maximum(self.game.rewards.initial, 0) + SATURATED / self.units
            limits = replace(limits, upper=np.where(np.isinf(limits.upper), most, limits.upper))
        for end in ("upper", "lower"):
            if np.isinf(getattr(limits, end)).any():
                raise UnboundedRewards(
                    f"rewards.{end}: solving needs a finite {end} bound, or a budget"
                )
        return limits

    def surrogate(
        self, request: Request, accepted: Request | None, /, target_effort: int | None = None
    ) -> "SampledObjective":
        """Other samples are dropped, but for the first: a solve ends by asking for it again."""
        kept = [_key(each) for each in (request, accepted) if each]
        kept += [key for key, _ in list(self._samples)[:1]]
        self._samples = {key: each for key, each in self._samples.items() if key[0] in kept}
        return self.measure(request._replace(check=request.check and self.polish), target_effort)

    def measure(self, request: Request, target_effort: int | None = None) -> "SampledObjective":
        followers = self._followers(request)
        target = self._target(target_effort or request.effort, request.check)
        return SampledObjective(self, request.point, followers, target)

    def _followers(self, request: Request) -> CrowdEstimate:
        key = _key(request), request.check
        if key in self._samples:
            return self._samples[key]
        crowd = self.crowd
        if exact := self._exact_sampler:
            if request.check:
                return self._followers(request._replace(check=False))
            crowd = crowd.using(crowd.selector.only(exact))
        elif request.check:
            crowd = crowd.using(crowd.selector.scoring())
        purpose = self.branch, request.check, _FOLLOWERS, request.turn
        crowd = crowd.under(request.point, _effort(request.effort, request.check), purpose)
        self.samples += 1
        try:
            self._samples[key] = crowd.measure(self._needs_log_z(request.check))
        except OutOfReach:
            if not request.check:
                raise
            self._samples[key] = self._followers(request._replace(check=False))
        if not request.check:
            self.provenance.merge(crowd.provenance)
        return self._samples[key]

    def _target(self, effort: int, check: bool) -> Target:
        exact = next((each for each in self._targets.values() if each.exact), None)
        if exact is None and (effort, check) not in self._targets:
            self._targets[effort, check] = self._new_target(effort, check)
        return exact or self._targets[effort, check]

    def _new_target(self, effort: int, check: bool) -> Target:
        crowd = self.crowd
        wanted = self.game.target
        if wanted is None or not self.objective.has_target:
            return Target(np.zeros(len(crowd.incentives.columns)))
        if not isinstance(wanted, ChoiceModel):
            return Target.of_rates(crowd, wanted)
        selector = crowd.selector.scoring() if check else crowd.selector
        rng = stream(crowd.seed, self.branch, check, _TARGET, effort, 0)
        normalise = self._needs_log_z(check)
        try:
            estimate = selector.estimate(wanted, _effort(effort, check), rng, normalise=normalise)
        except OutOfReach:
            if not check:
                raise
            return self._target(effort, check=False)
        if not check:
            self.provenance.enter(estimate)
        return Target.of_model(crowd, estimate)

    @property
    def _exact_sampler(self) -> str | None:
        """Rewards cannot take a game out of exact reach, so that choice stands, unchecked."""
        samplers = list(self.provenance.reasons)
        return samplers[0] if self.provenance.guarantee == "exact" and len(samplers) == 1 else None

    def _needs_log_z(self, check: bool) -> bool:
        return (check or self.normalise) and bool(self.objective.log_weights.any())


def _key(request: Request) -> _Key:
    return request.point.tobytes(), request.effort, request.turn


def _effort(effort: int, check: bool) -> int:
    return max(effort, _LEAST_CHECK) if check else effort


@dataclass(frozen=True, eq=False)
class SampledObjective:
    """The objective at `rewards` and nearby, from one sample; or everywhere, if that is exact."""

    problem: LeaderProblem
    rewards: Floats
    followers: CrowdEstimate
    target: Target
    stretched: bool = True
    """Whether the sample may be stretched, for long steps that another sample will judge."""

    def __reduce__(self) -> tuple[Any, ...]:
        """What is cached holds closures, which do not pickle."""
        return SampledObjective, tuple(getattr(self, key.name) for key in fields(self))

    def __call__(self, rewards: Floats) -> Local:
        if rewards is self.rewards:
            return self.centre
        local = self._evaluate(rewards, self.respond(rewards), self.target)
        if not self._rests_on_covariance:
            return local
        return _tilted(local, self.centre, self._reweighted_centre, rewards - self.rewards)

    def value(self, rewards: Floats) -> float:
        """The value alone needs no covariance product, which is half the work of a payoff."""
        response = self.respond(rewards)
        still = response._replace(covariance=lambda _: 0 * response.moments)
        return self.problem.objective(rewards, still, self.target).value

    def moved_to(self, rewards: Floats) -> "SampledObjective":
        """An exact one, as if it had been measured at these rewards."""
        moved = replace(self, rewards=rewards)
        vars(moved)["response"] = self.respond(rewards)
        return moved

    @cached_property
    def response(self) -> Response:
        return self.followers.centre

    @cached_property
    def centre(self) -> Local:
        return self._evaluate(self.rewards, self.response, self.target)

    @cached_property
    def respond(self) -> Callable[[Floats], Response]:
        if self.exact or not self.stretched:
            return self.followers.nearby()
        if self._rests_on_covariance:
            return self.followers.nearby(promise=0.0)
        gradient = self.centre.gradient
        scale = 1 / self.centre.curvature
        end = self.problem.feasible.project(self.rewards - scale * gradient, scale)
        return self.followers.nearby(promise=float(gradient @ (self.rewards - end)))

    @cached_property
    def exact(self) -> bool:
        return self.target.exact and self.followers.provenance.guarantee == "exact"

    @cached_property
    def provenance(self) -> ProvenanceLog:
        provenance = ProvenanceLog()
        provenance.merge(self.followers.provenance)
        if self.target.estimate is not None:
            provenance.enter(self.target.estimate)
        return provenance

    @property
    def bounds_its_loss(self) -> bool:
        """No divergence is below zero. A KL that a cap holds far above it is not worth quoting."""
        objective = self.problem.objective
        held = self.problem.capped and objective.convex
        return objective.is_divergence and not held and self.provenance.guarantee != "heuristic"

    @property
    def moments(self) -> Floats:
        """The whole crowd's, of the statistics that rewards touch."""
        moments = self.problem.crowd.incentives.shares @ self.response.moments
        return moments[: len(self.problem.game.rewarded)].clip(0, 1)

    @cached_property
    def deviations(self) -> list[Floats]:
        """For the followers and the target, if sampled, how each replicate would move `_figures`.

        The covariance is held still, as that of independent sites: its error is counted apart.
        """
        variances = np.abs(self.response.moments * (1 - self.response.moments))
        still = self.response._replace(covariance=lambda vector: variances * vector)
        tables = []
        if self.followers.provenance.guarantee != "exact":
            responses = (still._replace(moments=each) for each in self.followers.replicates)
            tables.append([self._figures(each, self.target) for each in responses])
        if not self.target.exact:
            tables.append([self._figures(still, each) for each in self.target.replicates])
        return [rows - np.mean(rows, axis=0) for rows in tables]

    @cached_property
    def noise(self) -> Noise:
        if self.exact:
            return Noise()
        variances = sum(np.square(d).mean(axis=0) / max(len(d) - 1, 1) for d in self.deviations)
        if self._rests_on_covariance:
            response = self.response
            errors = self.followers.covariance_errors
            off = response._replace(covariance=lambda v: response.covariance(v) + errors(v))
            moved = self._figures(off, self.target) - self._figures(response, self.target)
            variances = variances + moved**2
        own, *cap = np.reshape(variances, (-1, len(self.rewards) + 1))
        noise = Noise(own[:-1], float(np.sqrt(own[-1] + self._log_partition_variance())))
        return noise._replace(cap_variances=cap[0][:-1], cap=cap[0][-1] ** 0.5) if cap else noise

    def _log_partition_variance(self) -> float:
        weights = self.problem.objective.log_weights
        counted = weights != 0
        variance = np.square(weights[counted] * self.followers.log_partition_errors[counted]).sum()
        if counted.any() and (target := self.target.estimate):
            variance += np.inf if target.log_partition is None else target.log_partition_error**2
        return np.inf if np.isnan(variance) else float(variance)

    def _evaluate(self, rewards: Floats, response: Response, target: Target) -> Local:
        problem = self.problem
        problem.evaluations += 1
        local = problem.objective(rewards, response, target)
        squares = problem.units**2
        flattest = _FLATTEST * (local.curvature / squares).max() + 1e-100
        cap = None
        if problem.capped:
            paid = problem.payout(rewards, response, target)
            most = problem.game.rewards.payout
            unit = abs(most) or 1.0
            # Aiming just under the cap keeps an answer that is within the slack under it too.
            excess = (paid.value - most) / unit + (CAP_SLACK if most else 0)
            cap = Local(excess, paid.gradient / unit, paid.curvature / unit)
        curvature = local.curvature + flattest * squares
        return Local(local.value, local.gradient, curvature, response.effective, cap)

    def _figures(self, response: Response, target: Target) -> Floats:
        """The gradient and the value, and then the same of the cap if there is one."""
        local = self._evaluate(self.rewards, response, target)
        both = [local, local.cap] if local.cap else [local]
        return np.hstack([np.append(each.gradient, each.value) for each in both])

    @cached_property
    def _rests_on_covariance(self) -> bool:
        """Whether some gradient rests on a sampled covariance."""
        return not self.exact and not self.problem.provable

    @cached_property
    def _reweighted_centre(self) -> Local:
        return self._evaluate(self.rewards, self.respond(self.rewards), self.target)


def _tilted(local: Local, sharp: Local, raw: Local, move: Floats) -> Local:
    """The raw sample gives the shape, and the centre's Rao-Blackwellised gradient the slope."""
    tilt = sharp.gradient - raw.gradient
    cap = local.cap and sharp.cap and raw.cap and _tilted(local.cap, sharp.cap, raw.cap, move)
    value = local.value + float(tilt @ move)
    return local._replace(value=value, gradient=local.gradient + tilt, cap=cap)
