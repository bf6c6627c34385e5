"""Projecting onto a box that linear rows cut.

The projection of p is clip(p - scale * (multipliers @ rows)), so only the rows' multipliers must be
found. Where one row binds, that is a search along a line. Otherwise it is Newton's method on the
dual, which is piecewise quadratic. Linear programmes over several rows go to HiGHS.
"""

from typing import NamedTuple

import numpy as np

from qrgame.runtime.arrays import Floats, Sets
from qrgame.runtime.compiled import kernel

TOLERANCE = 1e-8
"""How far a limit may be overstepped, relative to the size of its terms."""
_NOISE = 1e-12
"""The error in a computed reward that is not zero, relative to the largest reward, or to 1."""
FAR = 1e13
"""It stands in for an infinite bound. A game's own numbers are smaller."""
_SLACK_SCALE = 1e6
"""A row's slack moves so much more freely than its rewards that it does not hold them back."""
STRICTER = 1e-3
"""A projection keeps to this share of the tolerance, which leaves the rest to its callers."""
_NEWTON_STEPS = 200
"""Most projections take under 20, and those on 1,000 rows under 100."""
_RIDGE, _LEAST_RIDGE = 1e-10, 1e-14
"""For rows that repeat each other, and for rows whose rewards all sit at their bounds."""
_DIVERGED = 1e100
"""Multipliers grow without end where the rows cannot be met."""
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


def rounding_errors(point: Floats) -> Floats:
    """How far each reward may be from one that keeps the limits."""
    sizes = np.abs(point)
    return TOLERANCE * sizes + _NOISE * sizes.max(initial=1) * (sizes > 0)


def rows_met(rows: LinearRows, point: Floats, share: float = 1.0) -> Sets:
    used = rows.weights @ point
    slack = np.abs(rows.weights) @ (share * rounding_errors(point))
    return (used >= rows.least - slack) & (used <= rows.most + slack)


def dual_newton(
    rows: LinearRows, lower: Floats, upper: Floats, point: Floats, scale: Floats
) -> tuple[Floats, Floats]:
    """Each row gets a slack, which moves almost freely within the row's bounds and must equal it.

    The dual is then unconstrained, and each Newton step ends in an exact search. The rewards and
    the slacks stand in one vector, in that order.
    """
    weights = rows.weights
    size = len(point)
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
        rewards = found[:size]
        slacks = found[size:]
        excess = weights @ rewards - slacks
        if (np.abs(excess) <= STRICTER * (sizes @ rounding_errors(rewards))).all():
            break
        # A row whose slack is free has no say, so only the others need a system of equations.
        binding = ~free[size:]
        moving = free[:size]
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
        step, found = meet_one_row(point, scale, along, lower, upper, 0.0)
        if not abs(step) < _DIVERGED / (1 + np.abs(direction).max()):
            break
        multipliers += step * direction
        point = point - step * scale * along
    return found[:size], multipliers


def linear_programme(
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


def meet_one_row(
    point: Floats, scale: Floats, weights: Floats, lower: Floats, upper: Floats, wanted: float
) -> tuple[float, Floats]:
    """The step at which clip(point - step * scale * weights) weighs `wanted`, and that point."""
    lower, upper = np.maximum(lower, -FAR), np.minimum(upper, FAR)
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
            before = middle
            over = excess
            heavy, trial = trial, heavy
        else:
            after = middle
            under = -excess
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
