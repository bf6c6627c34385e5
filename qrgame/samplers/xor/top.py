"""The top sets of a model. They enter every pool unhashed, at their exact weights."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Sets


@dataclass(frozen=True, eq=False)
class TopSets:
    """Distinct allowed sets, best first."""

    sets: Sets
    utilities: Floats
    floor: float
    """No other allowed set has a higher utility. It is infinite where nothing is proved."""

    @classmethod
    def among(cls, model: ChoiceModel, sets: Sets, floor: float) -> "TopSets":
        utilities = model.utility(sets)
        order = np.argsort(-utilities, kind="stable")
        return cls(sets[order], utilities[order], floor)

    def __len__(self) -> int:
        return len(self.sets)

    @property
    def complete(self) -> bool:
        return self.floor == -math.inf

    def head(self, count: int) -> "TopSets":
        if count >= len(self):
            return self
        floor = max(self.floor, float(self.utilities[count]))
        return TopSets(self.sets[:count], self.utilities[:count], floor)

    @cached_property
    def log_weight(self) -> float:
        return float(logsumexp(self.utilities)) if len(self) else -math.inf

    @cached_property
    def shares_from(self) -> Floats:
        """For each set, the share of the list's weight that it and the later ones hold."""
        return np.exp(self.utilities - self.log_weight)[::-1].cumsum()[::-1]

    @property
    def unlisted_share(self) -> float:
        """A guess at the share of Z that is not listed: as much as the list's lighter half."""
        if self.complete:
            return 0.0
        return 1.0 if self.floor == math.inf else float(self.shares_from[len(self) // 2])

    @property
    def most_unlisted(self) -> float:
        """A bound on that share, as if every other set were at the floor."""
        return math.exp(min(self.sets.shape[1] * math.log(2) + self.floor - self.log_weight, 0))

    def pick(self, spots: Floats) -> Sets:
        """The set at each spot of [0, 1), on which each has a stretch as long as its share."""
        from_the_end = np.searchsorted(self.shares_from[:0:-1], spots, side="right")
        return self.sets[len(self) - 1 - from_the_end]

    def holds(self, sets: Sets) -> Sets:
        return np.array([each.tobytes() in self._keys for each in sets], dtype=bool)

    @cached_property
    def _keys(self) -> frozenset[bytes]:
        return frozenset(each.tobytes() for each in self.sets)
