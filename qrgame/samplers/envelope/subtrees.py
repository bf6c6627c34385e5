"""Subtrees: some sites are fixed, and an envelope is fitted afresh to the others.

One that grows too wide is dropped, and split in two on one site. Each half then gets a tighter
bound than the whole could give it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.samplers.envelope.bound import Envelope, fit
from qrgame.samplers.envelope.relaxation import Relaxation
from qrgame.samplers.envelope.tree import STEP_SECONDS, Tree, predicted_steps

_TOLERANCE = 3.0
"""For a subtree's fit, which starts from its parent's. One Newton step is then often enough."""
_FIRST_FITS = 10
"""What the relaxation and a beam search cost, in fits."""
_SPLITS_AFTER = 30
"""A tree is worth splitting once it costs this many fits."""
_SPLITTING_POWER = 0.67
"""Fitted to dense random couplings at 110 to 200 sites."""
_LEAST_WIDTH = 1024
_MOST_WIDTH = 32768
"""This keeps a tree within 100 MB, and within half a second of a time limit."""


class Subtree(NamedTuple):
    fixed: Floats
    """Each site's spin, or 0 if it is free."""
    diagonal: Floats
    """For every site. The fit starts from it, and sums out the sites with small entries first."""

    @classmethod
    def whole(cls, relaxation: Relaxation) -> "Subtree":
        return cls(np.zeros(len(relaxation.diagonal)), relaxation.diagonal)

    def fitted(self, relaxation: Relaxation, threshold: float = -math.inf) -> "FittedSubtree":
        """The fit stops early if the whole subtree falls below the threshold."""
        free = np.flatnonzero(self.fixed == 0)
        free = free[np.argsort(self.diagonal[free], kind="stable")]
        spins = relaxation.spins.given(self.fixed, free)
        envelope, seconds = fit(spins, self.diagonal[free], _TOLERANCE, enough=threshold)
        return FittedSubtree(relaxation, self.fixed, free, envelope, seconds)


@dataclass(frozen=True, eq=False)
class FittedSubtree:
    """A subtree with its envelope."""

    relaxation: Relaxation
    fixed: Floats
    free: Ints
    """In the order of summing out. The tree decides them in the reverse order."""
    envelope: Envelope
    seconds: float
    """What the fit took, from operation counts."""

    @property
    def size(self) -> int:
        return len(self.free)

    @property
    def width(self) -> int:
        """A tree wider than this costs more than the fits that splitting takes."""
        return min(_LEAST_WIDTH + self.size**2 // 3, _MOST_WIDTH)

    @cached_property
    def tree(self) -> Tree:
        factor = self.envelope.factor[::-1, ::-1]
        rows = self.relaxation.rows
        pivots = factor.diagonal()
        slopes = np.divide(factor.T, -pivots[:, None] / 2, order="C")  # s = 2x - 1
        np.fill_diagonal(slopes, 0)
        weights = np.ascontiguousarray(rows.weights[:, self.free[::-1]])
        used = rows.weights @ (self.fixed > 0)
        return Tree(
            log_bound=self.envelope.log_bound,
            starts=self.envelope.solved[::-1] / pivots - slopes.sum(axis=1) / 2,
            slopes=slopes,
            precisions=pivots**2,
            ceilings=self.envelope.ceilings[::-1].copy(),
            weights=weights,
            least=-_most(-weights, used - rows.lower),
            most=_most(weights, rows.upper - used),
        )

    def predicted_seconds(self, threshold: float) -> float:
        """To search the whole subtree. Splitting cuts a large tree to about a power of its size."""
        unsplit = predicted_steps(self.tree, threshold) * STEP_SECONDS
        affordable = _SPLITS_AFTER * self.seconds
        split = affordable * (unsplit / affordable) ** _SPLITTING_POWER
        return float(_FIRST_FITS * self.seconds + min(unsplit, split))

    def allowed(self, leaves: Sets, logs: Floats) -> tuple[Sets, Floats]:
        """The leaves that meet the rows, as whole sets; and `logs`, less the relaxation's terms."""
        sets = np.tile(self.fixed > 0, (len(leaves), 1))
        sets[:, self.free[::-1]] = leaves
        return self.relaxation.allowed(sets, logs)

    def split(self) -> list[Subtree]:
        """The two halves, the likelier last, on the site whose doubt loosens the bound most."""
        centre = self.envelope.centre
        pick = np.argmax(self.envelope.diagonal * (1 - centre**2))
        likelier, diagonal = np.zeros((2, len(self.fixed)))
        likelier[self.free[pick]] = math.copysign(1, centre[pick])
        diagonal[self.free] = self.envelope.diagonal
        return [Subtree(self.fixed - likelier, diagonal), Subtree(self.fixed + likelier, diagonal)]


def _most(weights: Floats, upper: Floats) -> Floats:
    """For each depth and row, the most that the sites before may add up to, if the row is to hold.

    It is infinite where no test is needed: none could fail, or the last one said the same.
    """
    if not len(weights):
        return np.zeros(weights.T.shape)
    falls = weights.T.clip(max=0)
    rises = weights.T.clip(min=0)
    most = upper - falls[::-1].cumsum(axis=0)[::-1]
    needed = most < rises.cumsum(axis=0) - rises
    needed[1:] &= weights.T[:-1] != 0
    return np.ascontiguousarray(np.where(needed, most, np.inf))
