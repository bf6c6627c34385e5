"""Linear constraints in whole numbers, so that equal partial sums compare equal."""

from typing import NamedTuple

import numpy as np

from qrgame.game.choice import Constraints
from qrgame.runtime.arrays import Ints, Sets


class Rows(NamedTuple):
    """The rows that bind, on the sites that are free, and then a row for each forced site.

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
        least, most = (
            sign * np.where(part.max(axis=1) > 0, part.clip(min=0).sum(axis=1), part.max(axis=1))
            for sign, part in ((-1, -weights), (1, weights))
        )
        return bool(((least >= self.lower[which]) & (most <= self.upper[which])).all())
