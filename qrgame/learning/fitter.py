"""Maximum likelihood for one model, on exact sums or on samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.limits import Limits
from qrgame.learning.data import Data
from qrgame.learning.likelihood import Fitted, Form, Likelihood, Point
from qrgame.learning.priors import SitePrior
from qrgame.learning.sums import (
    LARGEST_GROUP,
    GivenSize,
    Independent,
    Sampled,
    Sums,
    Tabled,
    similar,
)
from qrgame.optimise.descent import Descent
from qrgame.optimise.problem import Local, Noise, Request
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.selection import Selector

_ROUNDS = 15
_LOSS_FOR_EACH = 1e-4
"""The log-likelihood that a fit may leave unclaimed, for each parameter."""
_SECONDS_FOR_A_SAMPLE = 10.0
_DEAREST = 0.005
"""With `fastest`, a predicted cost above this for each site is out of reach. Costs soar at the edge
of a sampler's reach, so this also leaves room for the rewards that will be added."""


@dataclass(frozen=True)
class Fitter:
    data: Data
    """All the sets."""
    prior: SitePrior
    sampler: Selector
    effort: int
    rng: Generator

    @property
    def fastest(self) -> bool:
        """Whether any guaranteed route will do, so that slow models are not worth waiting for."""
        return self.sampler.name == "fastest"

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
            return _Problem(first).minimise()
        # The loop stops within the sample's noise. That last sample can still be used up.
        rough = _Problem(first, sample).minimise()
        return replace(
            sample(_Problem(rough).minimise().coordinates, rough), converged=rough.converged
        )

    def refit(self, fitted: Fitted, data: Data) -> Fitted:
        """To some of its sets, with no new sample."""
        likelihood = Likelihood(data, self.prior, fitted.form, fitted.point)
        return _Problem(replace(fitted, likelihood=likelihood)).minimise()

    def sums(self, data: Data, form: Form, point: Point, normalise: bool = False) -> Sums:
        if form.given_size:
            return GivenSize(int(max(data.sizes.max(), data.frame.largest)))
        if not len(point.couplings):
            return Independent(data.frame.nonempty)
        if self.fastest and Tabled.takes(data.sets.shape[1], len(data.levels)):
            return Tabled(form.family)
        return self.sample(data, form, point, normalise)

    def sample(self, data: Data, form: Form, point: Point, normalise: bool = False) -> Sampled:
        at, rates, effort = point.parameters(data), data.frame.rates, self.effort
        busiest = form.family.model(at.fields[np.argmax(at.fields @ rates)], point.couplings)
        # A few sheets of rewards get a sample each, which serves all their periods.
        if far := bool((sheets := data.sheets.max() + 1) > LARGEST_GROUP):
            groups = similar(at.fields, rates)
        else:
            groups = [np.flatnonzero(data.sheets == sheet) for sheet in range(sheets)]
        # Draws are shared out among the groups, but exact sums cost the same again for each.
        selector = self.sampler
        if self.fastest and len(groups) > 3:
            order = sorted(selector.candidates, key=lambda each: each.name != "perfect")
            selector = replace(selector, candidates=tuple(order))
        sampler = selector.choose(busiest, self.rng).sampler
        cost = sampler.cost(busiest, self.rng)
        if not self.fastest:
            effort = min(effort, max(500, int(1e4 * _SECONDS_FOR_A_SAMPLE / (cost + 1e-9))))
        elif cost > _DEAREST * max(busiest.size, 100) and not normalise:
            raise OutOfReach("every guaranteed sampler would be slow on the fitted model")
        return Sampled(
            form.family, at, groups, data.shares, sampler, effort, self.rng, normalise, far
        )


class _Surrogate(NamedTuple):
    fitted: Fitted
    curvature: Floats
    exact: bool
    noise: Noise

    def __call__(self, point: Floats) -> Local:
        value, gradient, effective = self.fitted.likelihood.loss(point, self.fitted.sums)
        return Local(value, gradient, self.curvature, effective)


class _Problem:
    """A likelihood as the optimiser sees it. With no way to `sample`, the first sums serve."""

    provable = False

    def __init__(
        self, first: Fitted, sample: Callable[[Floats, Fitted], Fitted] | None = None
    ) -> None:
        self._drawn, self._sample, self.units = {0: first}, sample, np.ones(len(first.scales))
        self._curvature = np.where(first.scales, first.scales, 1) ** -2.0
        self.feasible = Limits(-np.inf * self.units, np.inf * self.units)

    def surrogate(self, request: Request, accepted: Request | None, /) -> _Surrogate:
        if self._sample is None:
            return _Surrogate(self._drawn[0], self._curvature, True, Noise())
        if request.turn not in self._drawn:
            assert accepted is not None
            last = self._drawn[accepted.turn]
            self._drawn = {accepted.turn: last, request.turn: self._sample(request.point, last)}
        drawn = self._drawn[request.turn]
        sampled = drawn.sums.variance * (drawn.sums.guarantee != "exact")
        information = np.maximum(self._curvature - drawn.likelihood.precisions, 0) * (
            drawn.scales > 0
        )
        noise = Noise(sampled * len(drawn.likelihood.data.sets) * information, np.inf)
        return _Surrogate(drawn, self._curvature, False, noise)

    def minimise(self) -> Fitted:
        first = self._drawn[0]
        spent = first.sums.variance and self._sample is None
        descent = Descent(
            tolerance=1e-12,
            least_loss=_LOSS_FOR_EACH
            * first.likelihood.types**0.5
            * (20 + np.count_nonzero(first.scales)),
            rounds=1 if spent else _ROUNDS,
            exact_steps=60 if spent else 200,
            first_effort=2,  # the sums have their own
            most_effort=2,
        )
        state = descent.minimise(self, descent.begin(first.coordinates))[1]
        ending = state.request if self._sample is None else state.accepted or state.request
        sums = self._drawn.get(ending.turn, first).sums
        return Fitted(first.likelihood, ending.point, sums, state.status != "out of rounds")
