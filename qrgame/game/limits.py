"""The rewards that may be posted: a box, cut by a budget and by any linear rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from qrgame.game.projection import (
    FAR,
    STRICTER,
    LinearRows,
    dual_newton,
    linear_programme,
    meet_one_row,
    rounding_errors,
    rows_met,
)
from qrgame.runtime.arrays import Floats

_LONG_STEP = 1e9
"""A projected step this many times the box's size ends, all but exactly, at the best corner."""
_ROOM = 1e-7
"""A row that cannot be met is eased to leave this much room, relative to its terms."""
_SINGLE_ROW_TRIES = 2
"""Often one row alone binds: the budget, or the payout cap's tangent."""


@dataclass(frozen=True, eq=False)
class Limits:
    """lower <= r <= upper, least <= sum(r) <= most and row_lower <= rows @ r <= row_upper."""

    lower: Floats
    upper: Floats
    least: float = -np.inf
    most: float = np.inf
    rows: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    row_lower: Floats = field(default_factory=lambda: np.zeros(0))
    row_upper: Floats = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", self.rows.reshape(len(self.rows), len(self.lower)))

    @cached_property
    def all_rows(self) -> LinearRows:
        """The rows and their bounds, with the budget first if there is one."""
        if self.least == -np.inf and self.most == np.inf:
            return LinearRows(self.rows, self.row_lower, self.row_upper)
        return LinearRows(
            weights=np.vstack([np.ones(len(self.lower)), self.rows]),
            least=np.append(self.least, self.row_lower),
            most=np.append(self.most, self.row_upper),
        )

    def allow(self, point: Floats) -> bool:
        return self.broken(point) is None

    def broken(self, point: Floats) -> str | None:
        """The game file's key for a limit that the point breaks, if it breaks any."""
        errors = rounding_errors(point)
        if not (point >= self.lower - errors).all():  # NaN fails here
            return "rewards.lower"
        if not (point <= self.upper + errors).all():
            return "rewards.upper"
        met = rows_met(self.all_rows, point)
        if met.all():
            return None
        row = int(met.argmin()) - (len(met) - len(self.rows))
        return "rewards.total" if row < 0 else f"rewards.constraints[{row}]"

    def tightened(self) -> "Limits":
        """The same set, with each bound drawn in as far as the rows, one at a time, imply."""
        weights, least, most = self.all_rows
        ends = np.append(most, -least)
        sides = np.vstack([weights, -weights])[np.isfinite(ends)]
        ends = ends[np.isfinite(ends)]
        lower, upper = self.lower, self.upper
        unbounded = np.inf
        # Each pass can bound a reward through one that the last pass bounded.
        while len(sides) and np.isinf(upper - lower).sum() < unbounded:
            unbounded = np.isinf(upper - lower).sum()
            cheapest = np.where(sides > 0, lower, np.where(sides < 0, upper, 0))
            spare = np.maximum(ends - (sides * cheapest).sum(axis=1), 0)[:, None]
            with np.errstate(divide="ignore", invalid="ignore"):
                dearest = cheapest + spare / sides
            upper = np.fmin(upper, np.fmin.reduce(np.where(sides > 0, dearest, np.inf)))
            lower = np.fmax(lower, np.fmax.reduce(np.where(sides < 0, dearest, -np.inf)))
            lower = np.minimum(lower, upper)
        return replace(self, lower=lower, upper=upper)

    def around(self, point: Floats, radius: Floats) -> "Limits":
        """The part of this set within `radius` of an allowed point in every coordinate."""
        lower = np.maximum(self.lower, point - radius)
        upper = np.minimum(self.upper, point + radius)
        return replace(self, lower=lower, upper=upper)

    def project(self, point: Floats, scale: Floats | None = None) -> Floats:
        """The allowed r with the least sum of (r - point)^2 / scale.

        A step scaled by `scale` must be projected with it too, or descent settles at the wrong
        point. If nothing is allowed, neither is the answer; so too, rarely, under equalities whose
        weights span more than 1e7.
        """
        scale = np.ones_like(point) if scale is None else scale
        rows = self.all_rows
        return (self._by_one_row(rows, point, scale) or self._by_newton(rows, point, scale))[0]

    def project_under(
        self, point: Floats, scale: Floats, weights: Floats, most: float
    ) -> tuple[Floats, float]:
        """The same with one more row, weights . r <= most; and that row's multiplier.

        If that row cannot be met within the limits, it gives way, and they do not.
        """
        rows = self.all_rows.plus(weights, -np.inf, most)
        found = self._by_one_row(rows, point, scale)
        if found is None:
            near = self._clip(point)
            lowest = weights @ near - self._fall(near, weights)
            room = _ROOM * (abs(lowest) + abs(weights) @ abs(near))
            rows.most[-1] = np.maximum(most, lowest + room)
            found = self._by_newton(rows, point, scale)
        nearest, multipliers = found
        return nearest, max(float(multipliers[-1]), 0.0)

    def gap(self, point: Floats, gradient: Floats) -> float:
        """Frank and Wolfe's: the largest gradient . (point - s) over allowed s."""
        return max(self._fall(point, gradient), 0.0)

    def _fall(self, point: Floats, gradient: Floats) -> float:
        """The gap by weak duality, so that errors in the multipliers can only raise it."""
        weights, least, most = self.all_rows
        in_rows = 0.0
        if len(weights):
            multipliers = self._corner_multipliers(point, gradient)
            ends = np.where(multipliers > 0, most, least)
            multipliers[np.isinf(ends)] = 0
            in_rows = float(multipliers @ (np.where(multipliers == 0, 0, ends) - weights @ point))
            gradient = gradient + multipliers @ weights
        best = np.where(gradient > 0, self.lower, np.where(gradient < 0, self.upper, point))
        return float(gradient @ (point - best) + in_rows)

    def _corner_multipliers(self, point: Floats, gradient: Floats) -> Floats:
        """The rows' multipliers at the allowed corner with the least gradient . r."""
        widths = np.minimum(self.upper - self.lower, FAR) + 1e-30
        scale = widths**2 * (_LONG_STEP / (np.abs(gradient * widths).max() + 1e-100))
        found = self._by_one_row(self.all_rows, point - scale * gradient, scale)
        return (found or linear_programme(gradient, self.lower, self.upper, self.all_rows))[1]

    def _clip(self, point: Floats) -> Floats:
        return np.minimum(np.maximum(point, self.lower), self.upper)

    def _by_one_row(
        self, rows: LinearRows, point: Floats, scale: Floats
    ) -> tuple[Floats, Floats] | None:
        """The projection and the multipliers, if at most one row binds and is soon found."""
        multipliers = np.zeros(len(rows.weights))
        found = self._clip(point)
        used = rows.weights @ found
        wanted = np.minimum(np.maximum(used, rows.least), rows.most)
        if (used == wanted).all():
            return found, multipliers
        for k in np.flatnonzero(used != wanted)[:_SINGLE_ROW_TRIES]:
            step, found = meet_one_row(
                point, scale, rows.weights[k], self.lower, self.upper, wanted[k]
            )
            if len(used) == 1 or rows_met(rows, found, STRICTER).all():
                multipliers[k] = step
                return found, multipliers
        return None

    def _by_newton(self, rows: LinearRows, point: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """The projection and the multipliers. Should Newton stall, an LP keeps the limits."""
        found, multipliers = dual_newton(rows, self.lower, self.upper, point, scale)
        if not rows_met(rows, found).all():
            found = self._nearest_by_lp(rows, found)
        return found, multipliers

    def _nearest_by_lp(self, rows: LinearRows, point: Floats) -> Floats:
        """The least sum of moves, up and down, that takes a point of the box into the rows."""
        used = rows.weights @ point
        both_ways = np.hstack([rows.weights, -rows.weights])
        furthest = np.append(self.upper - point, point - self.lower)
        moves, _ = linear_programme(
            costs=np.ones(len(furthest)),
            lower=np.zeros(len(furthest)),
            upper=furthest,
            rows=LinearRows(both_ways, rows.least - used, rows.most - used),
        )
        up, down = np.split(moves, 2)
        return self._clip(point + up - down)
