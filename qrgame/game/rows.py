"""Linear rows on sets, in whole numbers: the one meaning of "this row is met".

A set meets lower <= w . x <= upper if it does so to the rounding of the terms in play: the bound,
and the weights of the sites that it visits. So 0.1 + 0.2 is at most 0.3, and 1e12 + 1 is more than
1e12. Each row is scaled to whole numbers that floats add exactly, with the allowance for rounding
folded into its bounds. Samplers may then add and subtract in any order, and all of them agree.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import InputError, NoAllowedSet

DUST = 1e-15
"""What is left of a zero that was computed in floats, as 0.1 + 0.2 - 0.3 is."""
ROUNDING = 1e-14
"""The relative error that a weight or a bound may have gathered before it reached us."""
ACCURACY = 1e-11
"""The most that an allowed set may overstep a row, relative to the terms in play."""
LARGEST_TOTAL = 2.0**50
"""Floats add whole numbers exactly up to 2^53. The spare bits allow differences of sums."""
_MANY_DIVISORS = 720720
"""Every number up to 16 divides it, so it makes thirds and sevenths whole."""
_GRIDS = np.r_[10.0 ** np.arange(15), _MANY_DIVISORS * 10.0 ** np.arange(10)]
"""Scales to try, for weights whose sizes add up to between 0.1 and 1. The last is the finest."""
_ON_GRID = 0.05
"""Weights that are this near to whole numbers, in all, are taken to mean them."""
_LEAST_REFINEMENT = 100
"""A finer row has weights at least this many times smaller than those of the row before it."""

Row = tuple[Floats, float, float]


class WholeRows(NamedTuple):
    """lower <= weights @ x <= upper, with no slack. Every number is whole, or an infinite bound."""

    weights: Floats
    lower: Floats
    upper: Floats
    sources: Ints
    """The given row that each stands for. One whose weights span very far may need several."""

    @classmethod
    def of(cls, weights: Floats, lower: Floats, upper: Floats) -> "WholeRows":
        totals = np.abs(weights).sum(axis=1)
        if (faulty := ~np.isfinite(totals) | np.isnan(lower) | np.isnan(upper)).any():
            raise InputError(
                f"constraints[{faulty.argmax()}]: has an infinite weight, or a value that is NaN"
            )
        ends = np.column_stack([lower, upper])
        as_given = (weights == np.rint(weights)).all(axis=1) & (ends == np.rint(ends)).all(axis=1)
        rescaled = {}
        for k in np.flatnonzero(~as_given | (totals > LARGEST_TOTAL)).tolist():
            rescaled[k] = list(_rescaled(weights[k][weights[k] != 0], *ends[k]))
        counts = [len(rescaled[k]) if k in rescaled else 1 for k in range(len(weights))]
        sources = np.arange(len(weights)).repeat(counts)
        whole = cls(weights[sources] + 0.0, lower[sources] + 0.0, upper[sources] + 0.0, sources)
        for k, rows in rescaled.items():
            sites = np.flatnonzero(weights[k])
            for place, row in enumerate(rows, start=int(np.searchsorted(sources, k))):
                whole.weights[place, sites], whole.lower[place], whole.upper[place] = row
        return whole._tightened()

    def met(self, sets: Sets) -> Sets:
        """For each set, and each row."""
        used = sets @ self.weights.T if len(self.lower) else np.zeros((len(sets), 0))
        return (used >= self.lower) & (used <= self.upper)

    def forced(self) -> tuple[Sets, Sets]:
        """The sites that the rows, one at a time, show to be always visited, and never."""
        count, size = self.weights.shape
        row, site = np.nonzero(self.weights)
        weight = self.weights[row, site]
        always, never = np.zeros((2, size), dtype=bool)
        while True:
            free = ~(always | never)[site]
            used = self.weights @ always
            least = used + np.bincount(row, np.minimum(weight, 0) * free, count)
            most = used + np.bincount(row, np.maximum(weight, 0) * free, count)
            if ((least > self.upper) | (most < self.lower)).any():
                raise NoAllowedSet
            kept_low = free & (np.abs(weight) > (self.upper - least)[row])
            kept_high = free & (np.abs(weight) > (most - self.lower)[row])
            if not (kept_low | kept_high).any():
                return always, never
            always[site[np.where(weight > 0, kept_high, kept_low)]] = True
            never[site[np.where(weight > 0, kept_low, kept_high)]] = True
            if (always & never).any():
                raise NoAllowedSet

    def given(self, visited: Sets, free: Sets) -> "WholeRows":
        """The rows that still bind on the `free` sites, given which others are `visited`."""
        weights = self.weights[:, free]
        used = self.weights @ (visited & ~free)
        lower, upper = self.lower - used, self.upper - used
        least, most = _extremes(weights)
        binds = (least < lower) | (most > upper)
        return WholeRows(weights[binds], lower[binds], upper[binds], self.sources[binds])

    def _tightened(self) -> "WholeRows":
        """Cut each big M of a one-sided row down to size: x - 1e9 y <= 0 becomes x - y <= 0.

        A weight larger than the most by which the row can be broken acts just as that amount does.
        """
        least, most = _extremes(self.weights)
        over, under = most - self.upper, self.lower - least
        for k in np.flatnonzero((over > 0) != (under > 0)):
            excess = max(over[k], under[k])
            self.weights[k] = self.weights[k].clip(-excess, excess)
            new_least, new_most = _extremes(self.weights[k])
            self.lower[k] = new_least + excess if under[k] > 0 else -np.inf
            self.upper[k] = new_most - excess if over[k] > 0 else np.inf
        return self


def without_dust(numbers: Floats, largest_weight: float) -> Floats:
    """Zero the numbers of a row that are tiny, both in themselves and beside its largest weight."""
    return np.where(np.abs(numbers) < DUST * min(largest_weight, 1), 0.0, numbers)


def _extremes(weights: Floats) -> tuple[Floats, Floats]:
    most = weights.sum(axis=-1, where=weights > 0)
    return weights.sum(axis=-1) - most, most


def _rescaled(weights: Floats, lower: float, upper: float) -> Iterator[Row]:
    """Rows in whole numbers that together mean this one.

    Rounding to a grid that holds the large weights can blur a set that visits only small ones.
    Such sets get a finer row, which drops the large weights that use up room, and is switched off
    by those that make room. It is implied by the given row, so it loses no set.
    """
    largest = np.abs(weights).max(initial=0)
    weights = without_dust(weights, largest)
    lower, upper = without_dust(np.array([lower, upper]), largest)
    row, first_error = _rounded(weights, lower, upper)
    yield row
    for side, limit in (weights, upper), (-weights, -lower):
        error = first_error
        small = side
        while small.any():
            cut = min(error / ACCURACY, np.abs(small).max() / _LEAST_REFINEMENT)
            small = np.where(np.abs(side) < cut, side, 0)
            excess = small.clip(min=0).sum() - limit
            if abs(limit) >= cut or excess <= 0:
                break
            switches = -excess * (side <= -cut)
            row, error = _rounded(small + switches, -np.inf, limit)
            yield row


def _rounded(weights: Floats, lower: float, upper: float) -> tuple[Row, float]:
    """The row on the coarsest grid that holds it, and the most that it may now be overstepped."""
    total = np.abs(weights).sum()
    if total == 0:
        return (weights, np.ceil(lower), np.floor(upper)), 0.0
    unit = 10 ** np.ceil(np.log10(total))
    scaled = np.outer(_GRIDS, weights / unit)
    errors = np.abs(scaled - np.rint(scaled))
    fits = (errors <= ROUNDING * np.abs(scaled)).all(axis=1) & (errors.sum(axis=1) <= _ON_GRID)
    fits[-1] = True
    grid = fits.argmax()
    error = errors[grid].sum()
    slack = error + ROUNDING * np.abs(scaled[grid]).sum()
    if grid < len(_GRIDS) - 1:  # sums are exact, so a bound need only find its own whole number
        slack = min(slack, 0.5 - _ON_GRID)
    limits = np.array([-lower, upper]) / unit * _GRIDS[grid]
    whole = np.floor(limits + slack)
    if whole.sum() < 0:  # no whole number lies between the bounds
        return (0 * weights, 1.0, np.inf), 0.0
    finite = np.isfinite(limits)
    widening = (whole[finite] - limits[finite]).max(initial=0)
    return (np.rint(scaled[grid]), -whole[0], whole[1]), (error + widening) / _GRIDS[grid] * unit
