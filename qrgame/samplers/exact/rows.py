"""Linear rows as the exact methods take them: in sparse form, and as penalties.

A row on one or two sites can be zeros in the tables of a method that knows no constraints. A
forbidden state pays a penalty so large that its probability is lost in rounding. One that is sure
to be enough would often cost digits, so it starts small and the result is checked.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from qrgame.game.choice import ChoiceModel, Constraints, Graph
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import NoAllowedSet
from qrgame.samplers.exact.method import Method

SHORT = 2
"""A row on at most so many sites is a quadratic function of them."""
_MARGIN = 45.0
"""exp(-45) is far below the rounding of 1."""
_GROWTH = 4
"""The first penalty is so many times the largest parameter, and each next so many times more."""
_NEGLIGIBLE = 1e-14
"""The mean count of violations that rounding alone can show, for each term that counts them."""


class Rows(NamedTuple):
    """The whole-number rows that bind the free sites, and then a row for each forced site.

    `row`, `site` and `weight` list the weights that are not zero, row by row.
    """

    row: Ints
    site: Ints
    weight: Ints
    lower: Ints
    upper: Ints

    @classmethod
    def of(cls, constraints: Constraints) -> "Rows":
        always, never = constraints.forced
        free = ~(always | never)
        weights, lower, upper, _ = constraints.whole.given(always, free)
        row, column = np.nonzero(weights)
        forced = np.flatnonzero(~free)
        least, most = weights.clip(max=0).sum(axis=1), weights.clip(min=0).sum(axis=1)
        return cls(
            row=np.r_[row, len(lower) + np.arange(len(forced))],
            site=np.r_[np.flatnonzero(free)[column], forced],
            weight=np.r_[weights[row, column], np.ones(len(forced))].astype(np.int64),
            lower=np.r_[np.maximum(lower, least), always[forced]].astype(np.int64),
            upper=np.r_[np.minimum(upper, most), always[forced]].astype(np.int64),
        )

    @property
    def lengths(self) -> Ints:
        return np.bincount(self.row, minlength=len(self.lower))

    def only_ask_for_a_visit(self, which: Sets, constraints: Constraints) -> bool:
        """Whether each of these rows allows every set but the empty one."""
        always, never = constraints.forced
        if not which.any():
            return True
        if always.any() or (self.lengths[which] < np.count_nonzero(~never)).any():
            return False
        weights = self.weight[which[self.row]].reshape(which.sum(), -1)
        # The most and the least that a set with any visit can use.
        most, least = _most_with_a_visit(weights), -_most_with_a_visit(-weights)
        return bool(((least >= self.lower[which]) & (most <= self.upper[which])).all())

    def violations(self, graph: Graph) -> ChoiceModel:
        """A model, on a graph that holds this one, whose utility counts the short rows broken."""
        short = self.lengths <= SHORT
        last = self.lengths.cumsum()[short] - 1
        first = last + 1 - self.lengths[short]
        paired = last > first
        one = self.weight[first]
        other = self.weight[last] * paired
        used = np.array([0 * one, one, other, one + other])
        broken = (used < self.lower[short]) | (used > self.upper[short])
        neither, left, right, both = broken.astype(float)
        ends = np.c_[self.site[first], self.site[last]]
        model = ChoiceModel.from_terms(
            linear=np.bincount(ends.T.ravel(), np.r_[left - neither, right - neither], graph.size),
            pairs=np.r_[graph.pairs, ends[paired]],
            couplings=np.r_[np.zeros(len(graph.pairs)), (both - left - right + neither)[paired]],
        )
        return replace(model, offset=neither.sum())


def _most_with_a_visit(weights: Ints) -> Ints:
    largest = weights.max(axis=1)
    return np.where(largest > 0, weights.clip(min=0).sum(axis=1), largest)


@dataclass(frozen=True)
class Penalised:
    method: Method
    violations: ChoiceModel
    places: Ints
    """Where the model's parameters stand among those of `violations`."""

    @property
    def nbytes(self) -> int:
        return self.method.nbytes + 32 * len(self.violations.parameters)

    def seconds(self, model: ChoiceModel) -> float:
        return 2e-5 + self.method.seconds(self.violations)

    def totals(self, model: ChoiceModel) -> tuple[float, Floats]:
        penalty, log_partition, moments = self._settle(model)
        return log_partition - penalty * self.violations.offset, moments[self.places]

    def draw(self, model: ChoiceModel, count: int, rng: Generator) -> Sets:
        penalty, _, _ = self._settle(model)
        return self.method.draw(self._penalised(model, penalty), count, rng)

    def _penalised(self, model: ChoiceModel, penalty: float) -> ChoiceModel:
        parameters = -penalty * self.violations.parameters
        parameters[self.places] += model.parameters
        return self.violations.with_parameters(parameters)

    def _settle(self, model: ChoiceModel) -> tuple[float, float, Floats]:
        """A penalty that is enough, and the totals under it."""
        counts = self.violations.parameters
        sizes = np.abs(model.parameters)
        surely_enough = _MARGIN + model.size + sizes.sum()
        penalty = _MARGIN + _GROWTH * float(np.ceil(sizes.max()))
        while True:
            log_partition, moments = self.method.totals(self._penalised(model, penalty))
            broken = self.violations.offset + counts @ moments
            if penalty > surely_enough and broken > 0.5:
                raise NoAllowedSet
            if penalty > surely_enough or broken < _NEGLIGIBLE * (10 + np.abs(counts).sum()):
                return penalty, log_partition, moments
            penalty *= _GROWTH
