"""How one type of follower responds to a change in its utilities, near an estimate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qrgame.runtime.arrays import Floats, Ints
from qrgame.samplers.base import Estimate
from qrgame.samplers.reweighting import Reweighted, covariance_product
from qrgame.samplers.selection import Selector

_NUDGE = 1e-6
"""The step, in utility, of the finite difference that gives an exact covariance product."""
_NO_DRAWS = np.random.default_rng(0)


class Reaction(NamedTuple):
    log_partition: float
    """Where the estimate has none, it is counted from there."""
    moments: Floats
    covariance: Callable[[Floats], Floats]
    effective: float = 1.0


@dataclass(frozen=True, eq=False)
class Responder:
    """An estimate with no sample is computed again; any other is reweighted."""

    estimate: Estimate
    columns: Ints
    selector: Selector
    _products: dict[bytes, tuple[Floats, Floats]] = field(default_factory=dict)

    def product(self, vector: Floats) -> tuple[Floats, Floats]:
        """The best covariance product that the estimate itself allows, and its variance."""
        if (key := vector.tobytes()) not in self._products:
            if self.estimate.sets is None:
                self._products[key] = self.computed(0 * vector).covariance(vector), 0 * vector
            else:
                self._products[key] = covariance_product(self.estimate, self.columns, vector)
        return self._products[key]

    def computed(self, change: Floats) -> Reaction:
        here = self._again(change)
        moments = here.moments[self.columns]

        def covariance(vector: Floats) -> Floats:
            step = _NUDGE / (np.abs(vector).max() or 1)
            return (self._again(change + step * vector).moments[self.columns] - moments) / step

        return Reaction(here.log_partition or 0.0, moments, covariance)

    def reweighted(self, reweighter: Reweighted, change: Floats) -> Reaction:
        near = reweighter(change)
        log_z = (self.estimate.log_partition or 0.0) + float(near.log_partition_change)
        return Reaction(log_z, near.moments, near.covariance, float(near.effective))

    def _again(self, change: Floats) -> Estimate:
        if not change.any():
            return self.estimate
        parameters = self.estimate.model.parameters.copy()
        parameters[self.columns] += change
        model = self.estimate.model.with_parameters(parameters)
        return self.selector.estimate(model, 1, _NO_DRAWS, normalise=True)
