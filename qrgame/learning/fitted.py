"""A crowd at its fitted parameters: who is of which type, what it expects, and its draws."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy import sparse
from scipy.special import logsumexp

from qrgame.learning.data import Data, summing
from qrgame.learning.likelihood import Form, Likelihood, Point
from qrgame.learning.sums import Sums
from qrgame.runtime.arrays import Floats
from qrgame.runtime.numerics import pick_in_rows

_HALF_LIFE = 3.0
"""In periods, of a set's say in who the next period's visitors are."""
_SIMULATED_CELLS = 100_000_000


@dataclass(frozen=True, eq=False)
class Fitted:
    likelihood: Likelihood
    coordinates: Floats
    sums: Sums
    """Good at the coordinates."""
    converged: bool = True

    @property
    def data(self) -> Data:
        return self.likelihood.data

    @property
    def form(self) -> Form:
        return self.likelihood.form

    @cached_property
    def point(self) -> Point:
        return self.likelihood.point(self.coordinates)

    @cached_property
    def log_partitions(self) -> Floats:
        return self.sums(self.point.parameters(self.data)).log_partitions

    @cached_property
    def _classified(self) -> tuple[float, Floats]:
        log_prior = self.likelihood.log_prior(self.point)
        return self.likelihood.classify(self.point, self.log_partitions, log_prior)

    @property
    def posterior(self) -> Floats:
        """Each group's chance of each type."""
        return self._classified[1]

    @property
    def value(self) -> float:
        """The log-likelihood of the fitted sets."""
        return self._classified[0]

    @cached_property
    def shares(self) -> Floats:
        """Each set's chance of each type."""
        return self.posterior[self.likelihood.groups.labels]

    @cached_property
    def visit_shares(self) -> Floats:
        """Each type's share of the visits."""
        visits = self.data.sizes @ self.shares + 1e-12
        return visits / visits.sum()

    @cached_property
    def scales(self) -> Floats:
        return self.likelihood.scales(self.posterior)

    @property
    def weight(self) -> float:
        """The types' mean reward weight, in the frame's unit."""
        return float(self.visit_shares @ self.point.weights)

    @property
    def weight_scale(self) -> float:
        return self.likelihood.split(self.scales).weight[0]

    @property
    def responds(self) -> bool:
        """Whether rewards clearly act. If not, to ask where or on whom would only find noise."""
        return abs(self.weight) > 3 * self.weight_scale > 0

    @cached_property
    def recency(self) -> Floats:
        """Each set's say in what the next period will be like."""
        ages = self.data.set_levels.max() - self.data.set_levels
        return 0.5 ** (self.data.frame.follows_time * ages / _HALF_LIFE)

    @cached_property
    def recent_level(self) -> float:
        return float(np.average(self.point.levels[self.data.set_levels], weights=self.recency))

    def mix(self, weights: Floats) -> Floats:
        """The weighted share of the sets, by type and column."""
        columns = summing(self.data.sizes * self.form.given_size, self.likelihood.groups.columns)
        return (columns @ (weights[:, None] * self.shares)).T / weights.sum()

    def visits(self, point: Point, counts: Floats) -> Floats:
        """Expected, by scheme, type and site, of so many sets by scheme, type and column."""
        shape = len(self.data.levels), self.form.types, counts.shape[-1]
        counts = np.broadcast_to(counts, shape).reshape(-1, shape[2])
        return self.sums(point.parameters(self.data)).expected(counts)[0].reshape(*shape[:2], -1)

    @cached_property
    def expected(self) -> Floats:
        """The same for the fitted sets."""
        return self.visits(self.point, self.likelihood.counts(self.posterior))

    def with_multipliers(self, multipliers: Floats) -> "Fitted":
        """The same crowd with other site weights, and the same utilities at the mean rewards."""
        mean = np.average(multipliers, weights=self.data.frame.visits)
        data = replace(self.data, multipliers=multipliers / mean)
        at = self.likelihood.split(self.coordinates)
        return replace(
            self,
            likelihood=Likelihood(data, self.likelihood.prior, self.form, self.point),
            coordinates=at._replace(weight=mean * at.weight, responses=mean * at.responses).flat(),
        )

    def simulate(self, like: Data, count: int, rng: Generator) -> Data:
        """Sets drawn in the schemes of `like`, and with its sizes if the model is given them."""
        count = min(count, _SIMULATED_CELLS // like.frame.size)
        rows = np.resize(rng.permutation(len(like)), count)
        mix = self.mix(np.ones(len(self.data))) + 1e-12
        types = pick_in_rows(mix.T[like.sizes[rows] * self.form.given_size], rng)
        members = like.schemes[rows] * self.form.types + types
        sets = self.sums.draw(self.point.parameters(like), members, like.sizes[rows], rng)
        return replace(
            like,
            visits=sparse.csr_array(sets).astype(float),
            visitors=rows,
            periods=like.periods[rows],
            schemes=like.schemes[rows],
        )

    def scores(self, data: Data, sums: Sums, point: Point, mix: Floats) -> Floats:
        """The log-likelihood of other sets, knowing nothing of who made each."""
        logs = sums(point.parameters(data)).log_partitions
        if self.form.given_size:  # no size is ruled out, though none may have been seen
            sizes = np.arange(logs.shape[1])
            unseen = (sizes >= data.frame.nonempty) / (1 + sizes) ** 2 / len(self.data)
            mix = np.pad(mix, [(0, 0), (0, len(sizes) - mix.shape[1])])
            mix = mix + np.outer(mix.sum(axis=1), unseen)
        shares = mix.T[data.sizes * self.form.given_size] / mix.sum()
        return logsumexp(point.log_chances(data, self.form, logs) + np.log(shares + 1e-300), axis=1)
