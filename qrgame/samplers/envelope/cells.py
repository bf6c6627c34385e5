"""Splitting a model into cells, each with some sites fixed and an envelope fitted to the rest.

Linear rows enter twice. Terms that are never negative on an allowed set are added to u, so that
the envelope of this *relaxed* utility bounds the allowed sets alone, and more tightly: a square
penalty for an equality, and a Lagrange multiplier for an inequality. And a node of a tree is
dropped once no completion of it can meet some row.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrgame.game.choice import ChoiceModel
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import OutOfReach
from qrgame.samplers.envelope.bound import Envelope, Spins, first_diagonal, fit
from qrgame.samplers.envelope.tree import Tree

MAX_SITES = 600
"""Newton's method takes time cubic in the sites, and must answer in a fraction of a second."""
MAX_SPREAD = 1e9
"""Of the utilities. Up to here, rounding moves no set's probability by one part in a million."""
_PENALTY = 20
"""An equality's, as a multiple of the diagonal. More changes nothing, as the fit can undo it."""
_MOST_MULTIPLIER_FITS = 20
_SMALLEST_WIDTH = 1024


class Cell(NamedTuple):
    fixed: Floats
    """Each site's spin, or 0 if it is free."""
    free: Ints
    """In the order of summing out. A tree decides them in the reverse order."""
    diagonal: Floats
    """From which their fit starts."""


class Relaxation:
    """A model with `scale` times the utility, and its rows folded in."""

    def __init__(self, model: ChoiceModel, scale: float = 1.0) -> None:
        if model.size > MAX_SITES:
            raise OutOfReach(f"envelope takes at most {MAX_SITES} sites")
        if scale * np.abs(model.parameters).sum() > MAX_SPREAD:
            raise OutOfReach(f"envelope takes utilities that add up to at most {MAX_SPREAD:.0e}")
        self.rows = rows = model.constraints.whole
        self.spins = Spins.of(ChoiceModel(model.graph, scale * model.parameters, model.constraints))
        self.seconds = 0.0
        """The work done so far, from operation counts."""
        self._bonus = np.zeros(model.size), 0.0
        diagonal = first_diagonal(self.spins)
        if len(rows.lower):
            self._penalise(_PENALTY * diagonal.mean())
        self.root = self._sorted(Cell(np.zeros(model.size), np.arange(model.size), diagonal))
        self.root = self._sorted(self.open(self.root).cell)
        if len(rows.lower):
            self._tilt()

    def open(self, cell: Cell, enough: float = -math.inf) -> "Fitted":
        """Fit the cell's envelope, at least until its log bound is below `enough`."""
        envelope, steps = fit(self.spins.given(cell.fixed, cell.free), cell.diagonal, enough)
        self.seconds += (steps + 1) * step_seconds(len(cell.free))
        return Fitted(self, cell._replace(diagonal=envelope.diagonal), envelope)

    def allowed(self, sets: Sets) -> tuple[Sets, Floats]:
        """Which sets meet the rows; and by how much the relaxed utility of each such exceeds u."""
        slopes, constant = self._bonus
        excess = sets @ slopes + constant if slopes.any() else np.zeros(len(sets))
        return self.rows.met(sets).all(axis=1), excess

    @staticmethod
    def _sorted(cell: Cell) -> Cell:
        """A site with a small diagonal entry loses little when it is summed out early."""
        order = np.argsort(cell.diagonal, kind="stable")
        return Cell(cell.fixed, cell.free[order], cell.diagonal[order])

    @cached_property
    def _units(self) -> Floats:
        """Each row's largest weight."""
        return np.asarray(np.abs(self.rows.weights).max(axis=1).clip(min=1))

    def _penalise(self, penalty: float) -> None:
        """Take penalty (w.x - k)^2 / 2 from u, for each equality w.x = k."""
        equal = self.rows.lower == self.rows.upper
        halves = self.rows.weights[equal] / self._units[equal, None] / 2
        targets = self.rows.lower[equal] / self._units[equal] - halves.sum(axis=1)
        self.spins = Spins(
            couplings=self.spins.couplings - penalty * halves.T @ halves,
            fields=self.spins.fields + penalty * targets @ halves,
            constant=self.spins.constant - penalty * targets @ targets / 2,
        )

    def _tilt(self) -> None:
        """Add theta (b - w.x) for each inequality w.x <= b, with the theta that lower the bound.

        A row that the centre oversteps by less than one visit gets none. Such a row, like "at
        least one", forbids a few heavy nodes, which cost less to drop than a tilt would.
        """
        rows, units = self.rows, np.tile(self._units, 2)
        weights = np.r_[rows.weights, -rows.weights] / units[:, None]
        limits = np.r_[rows.upper, -rows.lower] / units
        finite = np.isfinite(limits) & np.tile(rows.lower < rows.upper, 2)
        weights, limits = weights[finite], limits[finite]
        untilted, at_zero = self.spins, limits - weights.sum(axis=1) / 2

        def bound(multipliers: Floats) -> tuple[float, Floats]:
            self._bonus = -multipliers @ weights, float(multipliers @ limits)
            self.spins = untilted._replace(
                fields=untilted.fields - multipliers @ weights / 2,
                constant=untilted.constant + multipliers @ at_zero,
            )
            fitted = self.open(self.root)
            self.root = self._sorted(fitted.cell)
            room = at_zero - weights[:, fitted.cell.free] @ fitted.envelope.centre / 2
            return fitted.envelope.log_bound + multipliers.sum(), room + 1

        start = np.zeros(len(limits))
        if len(limits) and bound(start)[1].min() < 0:
            from scipy.optimize import minimize

            box = [(0, MAX_SPREAD / len(untilted.fields) ** 2)] * len(limits)
            options = {"maxfun": _MOST_MULTIPLIER_FITS, "gtol": 0.25}
            bound(minimize(bound, start, jac=True, bounds=box, options=options).x)


class Fitted(NamedTuple):
    """A cell with its envelope."""

    relaxation: Relaxation
    cell: Cell
    envelope: Envelope

    @property
    def width(self) -> int:
        """A tree wider than this costs more than the fits that splitting it takes."""
        return _SMALLEST_WIDTH + len(self.cell.free) ** 2 // 2

    def split(self) -> list[Cell]:
        """The two halves, the likelier last, on the site whose doubt loosens the bound most."""
        fixed, free, diagonal = self.cell
        centre = self.envelope.centre
        pick = int(np.argmax(diagonal * (1 - centre**2)))
        order = np.argsort(diagonal, kind="stable")
        order = order[order != pick]
        likelier = np.zeros(len(fixed))
        likelier[free[pick]] = 1 if centre[pick] > 0 else -1
        return [Cell(fixed + side * likelier, free[order], diagonal[order]) for side in (-1, 1)]

    def tree(self) -> Tree:
        starts, slopes = self.envelope.means
        rows = self.relaxation.rows
        weights = np.ascontiguousarray(rows.weights[:, self.cell.free[::-1]])
        used = rows.weights @ (self.cell.fixed > 0)
        # What the sites from each depth on can take from each row, and add to it.
        falls = weights.T.clip(max=0)[::-1].cumsum(axis=0)[::-1]
        rises = weights.T.clip(min=0)[::-1].cumsum(axis=0)[::-1]
        least = rows.lower - used - rises
        most = rows.upper - used - falls
        # A test is needed only at the root or just after one of the row's sites, if it can fail.
        changed = np.r_[np.ones((1, len(used)), dtype=bool), weights.T[:-1] != 0]
        return Tree(
            starts=(starts - slopes.sum(axis=1))[::-1].copy(),
            slopes=2 * slopes[::-1, ::-1],
            precisions=self.envelope.precisions[::-1].copy(),
            ceilings=self.envelope.ceilings[::-1].copy(),
            weights=weights,
            least=np.ascontiguousarray(
                np.where(changed & (least > falls[0] - falls), least, -np.inf)
            ),
            most=np.ascontiguousarray(np.where(changed & (most < rises[0] - rises), most, np.inf)),
        )

    def whole(self, leaves: Sets) -> Sets:
        """The tree's leaves as sets of the whole model."""
        sets = np.tile(self.cell.fixed > 0, (len(leaves), 1))
        sets[:, self.cell.free[::-1]] = leaves
        return sets


def step_seconds(size: int) -> float:
    """Of one Newton step."""
    return 8e-5 + 8e-9 * size**2 + 6e-11 * size**3


NODE_SECONDS = 6e-9
