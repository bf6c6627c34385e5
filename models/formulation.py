"""A cell as a Pyomo MILP. The builders fill a block and pick no solver."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyomo.core as pyo
from numpy.typing import NDArray
from pyomo.core.expr import LinearExpression, MonomialTermExpression

from qrgame.models.cell import Cell

_SPARSE = 4
_WEAK, _WEAK_SHARE = 0.1, 0.2


def build(cell: Cell) -> tuple[Any, list[Any]]:
    """The model and its hashed bits. The caller's own variables are never among those bits."""
    model = pyo.ConcreteModel()
    size = len(cell.linear)
    model.x = pyo.Var(range(size), domain=pyo.Binary)
    model.extra = pyo.Var(range(cell.bits - size), domain=pyo.Binary)
    bits = [*model.x.values(), *model.extra.values()]
    model.zero = pyo.Var(bounds=(0, 0))  # solvers refuse a row or an objective with no terms
    model.rows = pyo.ConstraintList()
    # A variable in no row would come back without a value.
    model.rows.add(_sum(np.ones(len(bits)), bits) >= 0)
    _add_constraints(model, cell)
    utility = _add_utility(model, cell)
    model.threshold = pyo.Constraint(expr=utility >= cell.threshold)
    _add_buckets(model, cell, utility)
    _add_parities(model, bits, cell.parities)
    # Any point will do, but an objective gives branching a direction.
    model.objective = pyo.Objective(expr=utility, sense=pyo.maximize)
    return model, bits


def exclude(model: Any, bits: list[Any], point: NDArray[np.bool_]) -> None:
    """sum(bits that are 0 at the point) + sum(1 - bits that are 1) >= 1."""
    model.rows.add(_sum(np.where(point, -1, 1), bits) >= 1 - int(point.sum()))


def _sum(weights: NDArray[Any], variables: Iterable[Any]) -> Any:
    terms = zip(weights.tolist(), variables, strict=True)
    return LinearExpression([MonomialTermExpression(term) for term in terms if term[0]])


def _add_constraints(model: Any, cell: Cell) -> None:
    """lower <= weights . x <= upper, each row scaled to 1 as solvers' tolerances assume."""
    for weights, lower, upper in zip(cell.weights, cell.lower, cell.upper, strict=True):
        scale = np.abs(weights).max() or 1.0
        ends = [float(end / scale) if np.isfinite(end) else None for end in (lower, upper)]
        used = _sum(np.r_[weights / scale, 1], [*model.x.values(), model.zero])
        model.rows.add((ends[0], used, ends[1]))
    if cell.custom is not None:
        model.custom = pyo.Block()
        model.custom.x = pyo.Reference(model.x)
        cell.custom(model.custom)


def _add_utility(model: Any, cell: Cell) -> Any:
    """Linearise the products, each only on the side that its sign would abuse.

    A bundle is a site i with couplings c_j of one sign, of total size C. Its variable y stands
    for x_i * sum(|c_j| x_j) / C, and adds C y to the utility or takes it away:

        positive: y <= x_i and y <= sum(|c_j| x_j) / C
        negative: y >= x_i + sum(|c_j| x_j) / C - 1

    With one partner these are McCormick's inequalities, the tightest there are.
    """
    bundles = _bundles(cell)
    model.y = pyo.Var(range(len(bundles)), bounds=(0, 1))
    x, totals = list(model.x.values()), []
    for (site, partners, couplings), y in zip(bundles, model.y.values(), strict=True):
        totals.append(couplings.sum())
        shares, visits = couplings / totals[-1], [x[j] for j in partners]
        if totals[-1] > 0:
            model.rows.add(y - x[site] <= 0)
            model.rows.add(_sum(np.r_[shares, -1], [*visits, y]) >= 0)
        else:
            model.rows.add(_sum(np.r_[shares, 1, -1], [*visits, x[site], y]) <= 1)
    return _sum(np.r_[cell.linear, totals, 1], [*x, *model.y.values(), model.zero])


def _bundles(cell: Cell) -> list[tuple[int, list[int], NDArray[np.float64]]]:
    """Strong products stand alone. Weak ones are bundled, which keeps dense models small."""
    sizes = np.abs(cell.couplings)
    alone = sizes > max(_WEAK, _WEAK_SHARE * sizes.max(initial=0))
    if np.count_nonzero(sizes) <= _SPARSE * len(cell.linear):
        alone = sizes > 0
    bundles = [
        (cell.pairs[k, 0], [cell.pairs[k, 1]], cell.couplings[[k]]) for k in np.flatnonzero(alone)
    ]
    for sign in (1, -1):
        chosen = ~alone & (sign * cell.couplings > 0)
        # Each site of a pair carries half of its coupling.
        ends = np.r_[cell.pairs[chosen], cell.pairs[chosen, ::-1]]
        halves = np.tile(cell.couplings[chosen] / 2, 2)
        for site in np.unique(ends[:, 0]):
            own = ends[:, 0] == site
            bundles.append((site, ends[own, 1].tolist(), halves[own]))
    return bundles


def _add_buckets(model: Any, cell: Cell, utility: Any) -> None:
    """u + (bucket - threshold) * sum(the bucket's extra bits) >= bucket."""
    extra = list(model.extra.values())
    for k, bucket in enumerate(cell.buckets):
        width = len(extra) // len(cell.buckets)
        raised = sum(extra[k * width : (k + 1) * width])
        model.rows.add(utility + (bucket - cell.threshold) * raised >= bucket)


def _add_parities(model: Any, bits: list[Any], parities: NDArray[np.bool_]) -> None:
    """a . bits - 2 s = b, with an integer slack s."""
    model.halves = pyo.Var(range(len(parities)), domain=pyo.NonNegativeIntegers)
    for row, slack in zip(parities.astype(int), model.halves.values(), strict=True):
        slack.setub(int(row[:-1].sum() - row[-1]) // 2)
        model.rows.add(_sum(np.r_[row[:-1], -2], [*bits, slack]) == int(row[-1]))
