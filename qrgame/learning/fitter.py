"""Maximum likelihood for one model, by the trust-region loop, on exact sums or on samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.limits import Limits
from qrgame.learning.data import Data
from qrgame.learning.fitted import Fitted
from qrgame.learning.likelihood import Form, Likelihood, Point
from qrgame.learning.priors import SitePrior
from qrgame.learning.site_effects import SiteEffects, site_effects
from qrgame.learning.sums import GivenSize, Independent, Listed, Sampled, Sums, sample_groups
from qrgame.optimise.descent import Descent
from qrgame.optimise.problem import Local, Noise, Request
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.mcmc.perfect import PerfectSampler
from qrgame.samplers.selection import Selector

_ROUNDS = 15
_LOSS_FOR_EACH = 1e-4
"""The log-likelihood that a fit may leave unclaimed, for each parameter."""
_SITE_ROUNDS = 4
_SETTLED = 0.05
"""The crowd and the site weights are fitted in turn, until the weights move by this share."""
_SECONDS_FOR_A_SAMPLE = 10.0
_FEWEST_DRAWS = 500
_FEW_GROUPS = 3
_DEAREST = 0.005
"""With `fastest`, a predicted cost above this for each site is out of reach. Costs soar at the edge
of a sampler's reach, so this also leaves room for the rewards that will be added."""
_SECONDS_FOR_A_CELL = 2e-8
"""Turns the count of an evaluation's array cells into the unit of a sampler's `cost`."""


@dataclass
class Fitter:
    prior: SitePrior
    features: Floats
    """Standardised, a column for each."""
    sampler: Selector
    effort: int
    rng: Generator
    work: float = 0.0
    """Done so far, in seconds as predicted from counts of operations."""

    def fit(
        self, data: Data, form: Form, start: Point | None = None, near: Fitted | None = None
    ) -> Fitted:
        """With sampled sums, log Z is carried over from the fit `near`, which is at `start`."""
        likelihood = Likelihood(data, self.prior, form, start)
        at = likelihood.start

        def sample(flat: Floats, last: Fitted | None) -> Fitted:
            drawn = Fitted(likelihood, flat, self.sums(data, form, likelihood.point(flat)))
            if last is not None:
                middle = likelihood.point((flat + last.coordinates) / 2).parameters(data)
                drawn.sums.match(middle, last.sums(middle).log_partitions)
            return drawn

        if near is not None and near.form.family is form.family:
            first = Fitted(likelihood, at, near.sums)
        else:
            first = sample(at, None)
            if near is not None:
                first.sums.match(first.point.parameters(data), near.log_partitions)
        if not first.sums.variance:
            return self._minimise(first)
        # The loop stops within the sample's noise. That last sample can still be used up.
        rough = self._minimise(first, sample)
        fitted = sample(self._minimise(rough).coordinates, rough)
        return replace(fitted, converged=rough.converged)

    def at(self, data: Data, form: Form, point: Point, normalise: bool = False) -> Fitted:
        """This point, as it is."""
        likelihood = Likelihood(data, self.prior, form, point)
        return Fitted(likelihood, likelihood.start, self.sums(data, form, point, normalise))

    def refit(self, fitted: Fitted, data: Data) -> Fitted:
        """To some of its sets, with no new sample."""
        likelihood = Likelihood(data, self.prior, fitted.form, fitted.point)
        return self._minimise(replace(fitted, likelihood=likelihood))

    def with_site_effects(self, fitted: Fitted) -> tuple[Fitted, SiteEffects]:
        """Backfitting. The sites come last, since only they allow for drift and odd periods."""
        for turn in range(_SITE_ROUNDS):
            if turn:
                fitted = self.fit(fitted.data, fitted.form, fitted.point)
            effects = site_effects(fitted, self.features)
            moved = np.log(effects.multipliers / fitted.data.multipliers).std()
            if moved:
                fitted = fitted.with_multipliers(effects.multipliers)
            if moved < _SETTLED:
                break
        return fitted, effects

    def sums(self, data: Data, form: Form, point: Point, normalise: bool = False) -> Sums:
        if form.given_size:
            return GivenSize(int(max(data.sizes.max(), data.frame.largest)))
        if not len(point.couplings):
            return Independent(data.frame.nonempty)
        # Any guaranteed route will do, and slow models are not worth waiting for.
        hurried = self.sampler.named is None and not self.sampler.candidates[0].preferred
        if hurried and Listed.takes(data):
            return Listed(form.family)
        at = point.parameters(data)
        groups, far = sample_groups(data, at.fields)
        busiest = form.family.model(
            at.fields[np.argmax(at.fields @ data.frame.rates)], at.couplings
        )
        # Draws are shared out among the groups, but exact sums cost the same again for each.
        selector = self.sampler
        if hurried and len(groups) > _FEW_GROUPS:
            order = sorted(selector.candidates, key=lambda each: each.name != PerfectSampler.name)
            selector = replace(selector, candidates=tuple(order))
        sampler = selector.choose(busiest, self.rng).sampler
        cost = sampler.cost(busiest, self.rng)
        effort = self.effort
        if not hurried:
            affordable = int(1e4 * _SECONDS_FOR_A_SAMPLE / (cost + 1e-9))
            effort = min(effort, max(_FEWEST_DRAWS, affordable))
        elif cost > _DEAREST * max(busiest.size, 100) and not normalise:
            raise OutOfReach("every guaranteed sampler would be slow on the fitted model")
        self.work += cost * effort / 1e4
        return Sampled(
            form.family,
            at,
            groups,
            shares=data.shares,
            sampler=sampler,
            effort=effort,
            rng=self.rng,
            normalise=normalise,
            far=far,
        )

    def _minimise(
        self, first: Fitted, sample: Callable[[Floats, Fitted], Fitted] | None = None
    ) -> Fitted:
        """With no way to `sample`, the first sums serve throughout."""
        spent = bool(first.sums.variance) and sample is None
        parameters = 20 + np.count_nonzero(first.scales)
        descent = Descent(
            tolerance=1e-12,
            least_loss=_LOSS_FOR_EACH * first.form.types**0.5 * parameters,
            rounds=1 if spent else _ROUNDS,
            exact_steps=60 if spent else 200,
            first_effort=2,  # the sums have their own
            most_effort=2,
        )
        problem = _Problem(first, sample)
        before = first.likelihood.cells_evaluated
        state = descent.minimise(problem, descent.begin(first.coordinates))[1]
        self.work += _SECONDS_FOR_A_CELL * (first.likelihood.cells_evaluated - before)
        ending = state.request if sample is None else state.accepted or state.request
        sums = problem.drawn.get(ending.turn, first).sums
        return Fitted(first.likelihood, ending.point, sums, state.status != "out of rounds")


class _Surrogate(NamedTuple):
    fitted: Fitted
    curvature: Floats
    exact: bool
    noise: Noise

    def __call__(self, point: Floats) -> Local:
        value, gradient, effective = self.fitted.likelihood.loss(point, self.fitted.sums)
        return Local(value, gradient, self.curvature, effective)


class _Problem:
    """A likelihood as the optimiser sees it."""

    provable = False

    def __init__(self, first: Fitted, sample: Callable[[Floats, Fitted], Fitted] | None) -> None:
        self.drawn = {0: first}
        self.units = np.ones(len(first.scales))
        self.feasible = Limits(-np.inf * self.units, np.inf * self.units)
        self._sample = sample
        self._curvature = np.where(first.scales, first.scales, 1) ** -2.0

    def surrogate(self, request: Request, accepted: Request | None, /) -> _Surrogate:
        if self._sample is None:
            return _Surrogate(self.drawn[0], self._curvature, exact=True, noise=Noise())
        if request.turn not in self.drawn:
            assert accepted is not None
            last = self.drawn[accepted.turn]
            self.drawn = {accepted.turn: last, request.turn: self._sample(request.point, last)}
        drawn = self.drawn[request.turn]
        variance = drawn.sums.variance * (drawn.sums.guarantee != "exact")
        information = np.maximum(self._curvature - drawn.likelihood.precisions, 0)
        variances = variance * len(drawn.data) * information * (drawn.scales > 0)
        return _Surrogate(drawn, self._curvature, exact=False, noise=Noise(variances, np.inf))
