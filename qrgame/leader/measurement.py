"""One round of sampling, as a surrogate for the objective: what it says, and how surely."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from qrgame.followers.response import Reaction, Responder
from qrgame.leader.objectives import Incentives, LeaderObjective, Response
from qrgame.leader.target import Target
from qrgame.optimise.problem import Local, Noise
from qrgame.optimise.steps import CAP_SLACK
from qrgame.runtime.arrays import Floats
from qrgame.samplers.base import Estimate
from qrgame.samplers.reweighting import Reweighted
from qrgame.samplers.selection import Selector

_FLATTEST = 1e-8
"""The least curvature, as a share of the largest: projections need their digits."""
_FAR_OFF = 4.0
"""A step that promises this much would leave too few of the sets with any weight."""


@dataclass(frozen=True, eq=False)
class Measurement:
    """The followers' estimates at some rewards, and the objective that they give nearby."""

    incentives: Incentives
    objective: LeaderObjective
    payout: LeaderObjective | None
    """The whole crowd's, if there is a cap on it."""
    selector: Selector
    rewards: Floats
    estimates: Sequence[Estimate]
    target: Target
    pooled: Sequence[Sequence[Estimate]] = ()
    far: bool = True
    """Whether the sample may be stretched, for long steps that another sample will check."""

    def __getstate__(self) -> dict[str, Any]:
        """What is cached holds closures, which do not pickle."""
        return {key.name: getattr(self, key.name) for key in fields(self)}

    @cached_property
    def exact(self) -> bool:
        return self.target.exact and all(each.guarantee == "exact" for each in self.estimates)

    @cached_property
    def resolution(self) -> float:
        return max(each.resolution for each in self.sources)

    @property
    def sources(self) -> list[Estimate]:
        return [*self.estimates, *filter(None, [self.target.estimate])]

    @property
    def moments(self) -> Floats:
        """The whole crowd's, of the statistics that rewards touch."""
        rewarded = len(self.incentives.game.rewarded)
        return (self.incentives.shares @ self._response.moments)[:rewarded].clip(0, 1)

    @property
    def visit_rates(self) -> Floats:
        return self.moments[: len(self.incentives.game.sites)]

    @cached_property
    def centre(self) -> Local:
        """At the rewards that were sampled."""
        return self.evaluate(self.rewards, self._response)

    def __call__(self, rewards: Floats) -> Local:
        if rewards is self.rewards:
            return self.centre
        local = self.evaluate(rewards, *self.respond(rewards))
        if not self._needs_products:
            return local

        # The reweighted sample gives the shape, and the centre's sharper products the slope.
        def tilted(local: Local, sharp: Local, blunt: Local) -> Local:
            tilt = sharp.gradient - blunt.gradient
            value = local.value + float(tilt @ (rewards - self.rewards))
            cap = local.cap and sharp.cap and blunt.cap and tilted(local.cap, sharp.cap, blunt.cap)
            return local._replace(value=value, gradient=local.gradient + tilt, cap=cap)

        return tilted(local, self.centre, self._blunt)

    def evaluate(self, rewards: Floats, response: Response, effective: float = 1.0) -> Local:
        value, gradient, curvature, *_ = self.objective(rewards, response)
        squares, cap = self.incentives.units**2, None
        curvature = curvature + squares * (_FLATTEST * (curvature / squares).max() + 1e-100)
        if self.payout is not None:
            paid, most = self.payout(rewards, response), self.incentives.game.rewards.payout
            unit = abs(most) or 1.0
            # Aiming just under the cap keeps an answer that is within the slack under it too.
            excess = (paid.value - most) / unit + CAP_SLACK * (most != 0)
            cap = Local(excess, paid.gradient / unit, paid.curvature / unit)
        return Local(value, gradient, curvature, effective, cap)

    def respond(self, rewards: Floats) -> tuple[Response, float]:
        """The response to these rewards, and the least effective sample size behind it."""
        changes = self.incentives.spread(self.incentives.weights * (rewards - self.rewards))
        types = [react(change) for react, change in zip(self._reactions, changes, strict=True)]
        response = self._response._replace(
            log_partitions=np.array([each.log_partition for each in types]),
            moments=np.array([each.moments for each in types]),
            covariance=lambda vector: np.array([each.covariance(vector) for each in types]),
        )
        return response, min(each.effective for each in types)

    @cached_property
    def _responders(self) -> list[Responder]:
        columns, only = self.incentives.columns, self.selector.only
        return [Responder(each, columns, only(each.sampler)) for each in self.estimates]

    @cached_property
    def _response(self) -> Response:
        """At the centre."""
        types = self._responders  # a closure on `self` would keep old samples alive
        return Response(
            np.array([each.log_partition or 0.0 for each in self.estimates]),
            np.array([each.moments[self.incentives.columns] for each in self.estimates]),
            lambda vector: np.array([each.product(vector)[0] for each in types]),
            self.target.moments.mean(axis=0),
            float(np.nan_to_num(self.target.constants.mean())),
            self.resolution,
        )

    @cached_property
    def _reactions(self) -> list[Callable[[Floats], Reaction]]:
        def reaction(number: int, own: Responder) -> Callable[[Floats], Reaction]:
            if own.estimate.sets is None:
                return own.computed
            pooled, stretch = [each[number] for each in self.pooled], self._stretch(own.estimate)
            return partial(own.reweighted, Reweighted(own.estimate, own.columns, pooled, stretch))

        return [reaction(number, own) for number, own in enumerate(self._responders)]

    def _stretch(self, estimate: Estimate) -> float:
        """It grows with the sites in play. Far from the end, weak couplings are dropped."""
        if estimate.peaked or not self.far:
            return 1.0
        in_play = np.abs(estimate.visit_rates * (1 - estimate.visit_rates)).sum()
        stretch = max(float(np.sqrt(in_play)) / 2, 1.0)
        if estimate.delta != 1 or estimate.model.constraints or self._needs_products:
            return stretch
        gradient, scale = self.centre.gradient, 1 / self.centre.curvature
        end = self.incentives.game.rewards.limits.project(self.rewards - scale * gradient, scale)
        return np.inf if gradient @ (self.rewards - end) > _FAR_OFF * stretch**2 else stretch

    @cached_property
    def _needs_products(self) -> bool:
        """Whether some gradient rests on a sampled covariance."""
        return not self.exact and (self.payout is not None or not self.objective.log_weights.any())

    @cached_property
    def _blunt(self) -> Local:
        return self.evaluate(self.rewards, *self.respond(self.rewards))

    @cached_property
    def deviations(self) -> list[tuple[Estimate, Floats]]:
        """For each sampled source, how each of its replicates would move the figures.

        A row holds the gradient and the value, and then the same of the cap if there is one.
        """
        variances = np.abs(self._response.moments * (1 - self._response.moments))
        usual = self._response._replace(covariance=lambda vector: variances * vector)

        def varied(number: int) -> Iterator[Response]:
            if number == len(self.estimates):
                for moments, constant in zip(*self.target[:2], strict=True):
                    yield usual._replace(wanted=moments, constant=np.nan_to_num(constant))
                return
            for replicate in self.estimates[number].replicates:
                moments = usual.moments.copy()
                moments[number] = replicate[self.incentives.columns]
                yield usual._replace(moments=moments)

        sampled = [(k, each) for k, each in enumerate(self.sources) if each.guarantee != "exact"]
        tables = [(each, np.array([*map(self._figures, varied(k))])) for k, each in sampled]
        return [(each, rows - rows.mean(axis=0)) for each, rows in tables]

    def _figures(self, response: Response) -> Floats:
        local = self.evaluate(self.rewards, response)
        both = [local, local.cap] if local.cap else [local]
        return np.hstack([np.append(each.gradient, each.value) for each in both])

    @cached_property
    def noise(self) -> Noise:
        if self.exact:
            return Noise()
        variances = sum(np.square(d).mean(axis=0) / max(len(d) - 1, 1) for _, d in self.deviations)
        if self._needs_products:

            def off(vector: Floats) -> Floats:
                products = (each.product(vector) for each in self._responders)
                return np.array([product + np.sqrt(variance) for product, variance in products])

            moved = self._figures(self._response._replace(covariance=off))
            variances = variances + np.square(moved - self._figures(self._response))
        own, *cap = np.reshape(variances, (-1, len(self.rewards) + 1))
        weights = [*self.objective.log_weights, 1.0]
        errors = [
            np.nan if each.log_partition is None else weight * each.log_partition_error
            for weight, each in zip(weights, self.sources, strict=False)
            if weight
        ]
        error = np.nan_to_num(np.sqrt(own[-1] + np.square(errors).sum()), nan=np.inf, posinf=np.inf)
        return Noise(own[:-1], float(error), *((cap[0][:-1], cap[0][-1] ** 0.5) if cap else ()))
