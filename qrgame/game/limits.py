"""The rewards that may be posted: a box, cut by a budget and by any linear rows.

The projection of p is clip(p - scale * (multipliers @ rows)), so only the rows' multipliers must be
found. Where one row binds, that is a search along a line. Otherwise it is Newton's method on the
dual, which is piecewise quadratic. Linear programmes over several rows go to HiGHS.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.compiled import kernel

TOLERANCE = 1e-8
"""How far a limit may be overstepped, relative to the size of its terms."""
_NOISE = 1e-12
"""The error in a computed reward that is not zero, relative to the largest reward, or to 1."""
_FAR = 1e13
"""It stands in for an infinite bound. A game's own numbers are smaller."""
_LONG_STEP = 1e9
"""A projected step this many times the box's size ends, all but exactly, at the best corner."""
_ROOM = 1e-7
"""A row that cannot be met is eased to leave this much room, relative to its terms."""
_SINGLE_ROW_TRIES = 2
"""Often one row alone binds: the budget, or the payout cap's tangent."""
_SLACK_SCALE = 1e6
"""A row's slack moves so much more freely than its rewards that it does not hold them back."""
_STRICTER = 1e-3
"""A projection keeps to this share of the tolerance, which leaves the rest to its callers."""
_NEWTON_STEPS = 200
"""Most projections take under 20, and those on 1,000 rows under 100."""
_RIDGE, _LEAST_RIDGE = 1e-10, 1e-14
"""For rows that repeat each other, and for rows whose rewards all sit at their bounds."""
_WIDEST = 1e6
"""A row of a linear programme is scaled by its least weight, or its largest over this."""
_OUTERMOST = np.array([-np.inf, 0.0, np.inf])


class LinearRows(NamedTuple):
    """least <= weights @ r <= most."""

    weights: Floats
    least: Floats
    most: Floats

    def plus(self, weights: Floats, least: float, most: float) -> "LinearRows":
        stacked = np.concatenate([self.weights, weights[None]])
        return LinearRows(stacked, np.append(self.least, least), np.append(self.most, most))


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
        errors = _errors(point)
        if not (point >= self.lower - errors).all():  # NaN fails here
            return "rewards.lower"
        if not (point <= self.upper + errors).all():
            return "rewards.upper"
        met = _met(self.all_rows, point)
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
            rows.most[-1] = max(
                most, lowest + _ROOM * float(abs(lowest) + abs(weights) @ abs(near))
            )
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
        widths = np.minimum(self.upper - self.lower, _FAR) + 1e-30
        scale = widths**2 * (_LONG_STEP / (np.abs(gradient * widths).max() + 1e-100))
        found = self._by_one_row(self.all_rows, point - scale * gradient, scale)
        return (found or _linear_programme(gradient, self.lower, self.upper, self.all_rows))[1]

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
            step, found = _meet(point, scale, rows.weights[k], self.lower, self.upper, wanted[k])
            if len(used) == 1 or _met(rows, found, _STRICTER).all():
                multipliers[k] = step
                return found, multipliers
        return None

    def _by_newton(self, rows: LinearRows, point: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """The projection and the multipliers. Should Newton stall, an LP keeps the limits."""
        found, multipliers = _dual_newton(rows, self.lower, self.upper, point, scale)
        if not _met(rows, found).all():
            found = self._nearest_by_lp(rows, found)
        return found, multipliers

    def _nearest_by_lp(self, rows: LinearRows, point: Floats) -> Floats:
        """The least sum of moves, up and down, that takes a point of the box into the rows."""
        used = rows.weights @ point
        both_ways = np.hstack([rows.weights, -rows.weights])
        furthest = np.append(self.upper - point, point - self.lower)
        moves, _ = _linear_programme(
            costs=np.ones(len(furthest)),
            lower=np.zeros(len(furthest)),
            upper=furthest,
            rows=LinearRows(both_ways, rows.least - used, rows.most - used),
        )
        up, down = np.split(moves, 2)
        return self._clip(point + up - down)


def _errors(point: Floats) -> Floats:
    """How far each reward may be from one that keeps the limits."""
    sizes = np.abs(point)
    return TOLERANCE * sizes + _NOISE * sizes.max(initial=1) * (sizes > 0)


def _met(rows: LinearRows, point: Floats, share: float = 1.0) -> Sets:
    used = rows.weights @ point
    slack = np.abs(rows.weights) @ (share * _errors(point))
    return (used >= rows.least - slack) & (used <= rows.most + slack)


def _dual_newton(
    rows: LinearRows, lower: Floats, upper: Floats, point: Floats, scale: Floats
) -> tuple[Floats, Floats]:
    """Each row gets a slack, which moves almost freely within the row's bounds and must equal it.

    The dual is then unconstrained, and each Newton step ends in an exact search. The rewards and
    the slacks stand in one vector, in that order.
    """
    weights, size = rows.weights, len(point)
    stiffness = weights**2 @ scale + 1e-200
    sizes = np.abs(weights)
    point = np.append(point, (weights @ point.clip(lower, upper)).clip(rows.least, rows.most))
    scale = np.append(scale, _SLACK_SCALE * stiffness)
    lower, upper = np.append(lower, rows.least), np.append(upper, rows.most)
    found = point.clip(lower, upper)
    multipliers = np.zeros(len(weights))
    for _ in range(_NEWTON_STEPS):
        free = (point > lower) & (point < upper)
        point[free] = found[free]  # these have all their digits
        rewards, slacks = found[:size], found[size:]
        excess = weights @ rewards - slacks
        if (np.abs(excess) <= _STRICTER * (sizes @ _errors(rewards))).all():
            break
        # A row whose slack is free has no say, so only the others need a system of equations.
        binding, moving = ~free[size:], free[:size]
        block = weights[binding][:, moving]
        paces = block * scale[:size][moving]
        hessian = paces @ block.T
        ridge = _RIDGE * hessian.diagonal() + _LEAST_RIDGE * stiffness[binding]
        steps = np.linalg.solve(hessian + np.diag(ridge), excess[binding])
        moves = np.zeros(size)
        moves[moving] = steps @ paces
        direction = (excess - weights @ moves) / scale[size:]
        direction[binding] = steps
        along = np.append(direction @ weights, -direction)
        step, found = _meet(point, scale, along, lower, upper, 0.0)
        multipliers += step * direction
        point = point - step * scale * along
    return found[:size], multipliers


def _linear_programme(
    costs: Floats, lower: Floats, upper: Floats, rows: LinearRows
) -> tuple[Floats, Floats]:
    """The r with the least costs . r, and the rows' multipliers. Both are zero if there is none."""
    import highspy

    # The solver's tolerances are absolute, so the columns, rows and costs are rescaled.
    widths = upper - lower
    units = np.where(np.isfinite(widths) & (widths > 0), widths, 1)
    matrix = rows.weights * units
    largest = np.abs(matrix).max(axis=1)
    smallest = np.abs(matrix).min(axis=1, where=matrix != 0, initial=1e200)
    row_units = smallest.clip(largest / _WIDEST, largest) + 1e-200
    cost_unit = np.abs(costs * units).max() + 1e-200
    row, column = np.nonzero(matrix)
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("presolve", "off")  # it has called feasible problems infeasible
    for kind in "primal", "dual":
        solver.setOptionValue(f"{kind}_feasibility_tolerance", 1e-10)  # the least that it takes
    solver.addVars(len(costs), lower / units, upper / units)
    solver.changeColsCost(len(costs), np.arange(len(costs)), costs * units / cost_unit)
    starts = np.searchsorted(row, np.arange(len(matrix)))
    entries = len(row), starts, column, matrix[row, column] / row_units[row]
    solver.addRows(len(matrix), rows.least / row_units, rows.most / row_units, *entries)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return np.zeros(len(costs)), np.zeros(len(matrix))
    solution = solver.getSolution()
    return units * solution.col_value, -cost_unit / row_units * solution.row_dual


def _meet(
    point: Floats, scale: Floats, weights: Floats, lower: Floats, upper: Floats, wanted: float
) -> tuple[float, Floats]:
    """The step at which clip(point - step * scale * weights) weighs `wanted`, and that point."""
    lower, upper = np.maximum(lower, -_FAR), np.minimum(upper, _FAR)
    pace = scale * weights
    moving = np.where(pace == 0, np.inf, pace)
    kinks = np.concatenate([(point - upper) / moving, (point - lower) / moving, _OUTERMOST])
    kinks.sort()
    found = np.empty((3, len(point)))
    step, row = _between_kinks(kinks, point, pace, weights, lower, upper, float(wanted), found)
    return step, found[row]


@kernel
def _between_kinks(
    kinks: Floats,
    point: Floats,
    pace: Floats,
    weights: Floats,
    lower: Floats,
    upper: Floats,
    wanted: float,
    found: Floats,
) -> tuple[float, int]:
    """Bisection: the weight falls with the step, linearly between two neighbouring kinks.

    The rows of `found` take turns to hold the two ends and the trial. It says which has the answer.
    """
    # Rounding can leave a reward short of its bound at its own kink, but not at twice that.
    kinks[0] = 2 * kinks[1]
    kinks[-1] = 2 * kinks[-2]
    heavy, light, trial = 0, 1, 2
    before, after = -1, len(kinks)
    over = under = np.inf
    while after - before > 1:
        middle = (before + after) // 2
        excess = -wanted
        for k in range(len(point)):
            found[trial, k] = min(max(point[k] - kinks[middle] * pace[k], lower[k]), upper[k])
            excess += weights[k] * found[trial, k]
        if excess > 0:
            before, over = middle, excess
            heavy, trial = trial, heavy
        else:
            after, under = middle, -excess
            light, trial = trial, light
    near, far = (heavy, light) if over < under else (light, heavy)
    step = kinks[before if over < under else after]
    if over + under == np.inf:  # the row cannot be met, or only just
        return step, near
    far_step = kinks[after if over < under else before]
    # Blending the two points meets the row even where a long step has cost them their digits.
    share = min(over, under) / (over + under)
    for k in range(len(point)):
        found[near, k] += share * (found[far, k] - found[near, k])
    return step + share * (far_step - step), near
