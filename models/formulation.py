"""A cell as a Pyomo MILP. The builders fill a block and pick no solver."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyomo.core as pyo
from numpy.typing import NDArray
from pyomo.core.expr import LinearExpression, MonomialTermExpression

from qrgame.models.block import DIGIT, BadRow, Block, Row

_SPARSE = 4
_WEAK, _WEAK_SHARE = 0.1, 0.2
_WIDEST = 1e7
"""How far below the weight of a variable that cannot be split a row is resolved."""
_LARGEST = 1e9
"""Past this a value rounds by more than solvers' tolerances, and they lose sets."""


class Cell(NamedTuple):
    """The allowed x in {0,1}^n with u(x) >= threshold that meet some parities.

    u(x) = linear . x + the coupling of each pair whose sites are both in x.
    """

    linear: NDArray[np.float64]
    pairs: NDArray[np.int64]
    couplings: NDArray[np.float64]
    rows: list[Row]
    route: Any
    """None, or the `tails` and `heads` of the links, the `source`, the `sink` and `nodes`."""
    custom: Block | None
    threshold: float
    parities: NDArray[np.bool_]
    """Rows (a, b) for a . bits = b (mod 2), none with a = 0. The bits are x, then any extras."""
    optional: NDArray[np.bool_]
    """Further rows. Each that a set meets, before it first breaks one, adds ln 2 to its u(x)."""
    buckets: tuple[float, ...] = ()
    """For PAWS: a set with u(x) below buckets[i] must raise one of the i-th group of extra bits."""


def build(cell: Cell) -> tuple[Any, list[Any], list[Any]]:
    """The model, its hashed bits, and the custom block's columns. Only x is among both."""
    model = pyo.ConcreteModel()
    size = len(cell.linear)
    model.x = pyo.Var(range(size), domain=pyo.Binary)
    model.extra = pyo.Var(range(cell.parities.shape[1] - 1 - size), domain=pyo.Binary)
    bits = [*model.x.values(), *model.extra.values()]
    columns = list(model.x.values())
    model.zero = pyo.Var(bounds=(0, 0))  # solvers refuse a row or an objective with no terms
    model.custom = pyo.VarList()
    model.carries = pyo.VarList()
    model.rows = pyo.ConstraintList()
    # A variable in no row would come back without a value.
    model.rows.add(_sum(np.ones(len(bits)), bits) >= 0)
    if block := cell.custom:
        columns += [model.custom.add() for _ in block.lower[size:]]
        for column, *bounds, whole in zip(columns, *block.columns, strict=True):
            column.domain = pyo.Integers if whole else pyo.Reals
            column.bounds = bounds
    for row in cell.rows + (block.rows if block else []):
        _add_row(model, row, [columns[k] for k in row.columns])
    if cell.route is not None:
        _add_route(model, cell.route)
    utility = _add_utility(model, cell)
    _add_parities(model, bits, cell.parities)
    met = _add_optional_parities(model, bits, cell.optional)
    model.threshold = pyo.Constraint(expr=utility + math.log(2) * met >= cell.threshold)
    _add_buckets(model, cell, utility)
    # Any point will do, but an objective gives branching a direction.
    model.objective = pyo.Objective(expr=utility, sense=pyo.maximize)
    return model, bits, columns


def exclude(model: Any, bits: list[Any], point: NDArray[np.bool_], radius: int) -> None:
    """sum(bits that are 0 at the point) + sum(1 - bits that are 1) >= 1 + radius."""
    model.rows.add(_sum(np.where(point, -1, 1), bits) >= 1 + radius - int(point.sum()))


def _sum(weights: NDArray[Any], variables: Iterable[Any]) -> Any:
    terms = zip(weights.tolist(), variables, strict=True)
    return LinearExpression([MonomialTermExpression(term) for term in terms if term[0]])


def _add_row(model: Any, row: Row, variables: list[Any]) -> None:
    """Each row is scaled to 1, as solvers' tolerances assume, and split if its weights span far.

    For w . v <= b, let B be the largest weight over 1024, and w = B q + r with q whole on integer
    variables and zero on others. With an integer carry t, the row is exactly

        q . v <= t  and  B t + r . v <= b

    The second is split again until it is narrow. No tolerance then hides a small weight.
    Whatever cannot be kept only loosens the row, and the test of each point makes up for it.
    """
    sizes = np.abs(row.weights) if variables else np.ones(1)
    if sizes.max() <= DIGIT * sizes.min() and np.isfinite([row.lower, row.upper]).any():
        ends = [float(e / sizes.max()) if np.isfinite(e) else None for e in (row.lower, row.upper)]
        used = _sum(np.r_[row.weights / sizes.max(), 1], [*variables, model.zero])
        model.rows.add((ends[0], used, ends[1]))
        return
    splittable = np.array([v.is_integer() and None not in v.bounds for v in variables], dtype=bool)
    unsplit = np.abs(row.weights[~splittable]).max(initial=0)
    if np.isfinite([row.lower, row.upper]).all() and 0 < unsplit * _LARGEST < sizes.max():
        raise BadRow(f"{row.name} can hold a variable at over {_LARGEST:g}; rescale its variables")
    least = max(sizes.min(), 1e-10 * sizes.max(), unsplit / _WIDEST)
    for weights, limit in row.sides():
        terms = list(variables)
        whole = splittable
        while (top := np.abs(weights[whole]).max(initial=0)) > max(DIGIT * least, unsplit):
            digits = np.where(whole, np.trunc(weights / (unit := top / DIGIT)), 0)
            weights = weights - unit * digits
            low, high = _range(digits, terms)
            rest = _range(weights, terms)
            first, last = np.floor((limit - rest[::-1]) / unit + (0, 1)).clip(low, high).tolist()
            # The row binds near t = last. Counting down from there keeps those values small.
            carry = model.carries.add()
            limit = limit - unit * last
            carry.domain = pyo.Integers
            carry.bounds = (0, last - first)
            terms = [*terms, carry]
            weights = np.r_[weights, -unit]
            whole = np.r_[whole, True]
            model.rows.add(_sum(np.r_[digits, 1], terms) <= last)
        # Remainders that a solver would drop are dropped here, on the safe side.
        dust = np.where(np.abs(weights) < 1e-3 * least, weights, 0)
        limit += max(1e-2 * least * whole.all(), row.tolerance) - _range(dust, terms)[0]
        scale = min(np.abs(weights).max(), DIGIT * least)
        if np.isfinite(limit):
            model.rows.add(_sum((weights - dust) / scale, terms) <= float(limit / scale))


def _range(weights: NDArray[np.float64], variables: list[Any]) -> NDArray[np.float64]:
    """The least and the most that weights . variables can be."""
    bounds = np.array([v.bounds for v in variables], dtype=float)
    bounds = np.where(np.isnan(bounds), [-np.inf, np.inf], bounds)[weights != 0]
    return np.sort(bounds * weights[weights != 0, None], axis=1).sum(axis=0)


def _add_route(model: Any, route: Any) -> None:
    """One unit flows from the source to the sink, and enters no node twice nor the source at all.

    Miller, Tucker and Zemlin's ranks forbid cycles: rank[head] >= rank[tail] + 1 on a used link.
    """
    x = list(model.x.values())
    nodes = route.nodes
    model.rank = pyo.Var(range(nodes), bounds=(0, nodes - 1))
    for node in range(nodes):
        leaves, enters = (np.r_[ends == node, 0] for ends in (route.tails, route.heads))
        entered = _sum(enters, [*x, 0])
        supply = int(node == route.source) - int(node == route.sink)
        model.rows.add(_sum(leaves - enters, [*x, 0]) + model.zero == supply)
        model.rows.add(entered + model.zero <= int(node != route.source))
    for link, tail, head in zip(x, route.tails.tolist(), route.heads.tolist(), strict=True):
        model.rows.add(model.rank[tail] - model.rank[head] + nodes * link <= nodes - 1)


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
    x = list(model.x.values())
    totals = []
    for (site, partners, couplings), y in zip(bundles, model.y.values(), strict=True):
        totals.append(couplings.sum())
        shares = couplings / totals[-1]
        visits = [x[j] for j in partners]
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


def _add_optional_parities(model: Any, bits: list[Any], parities: NDArray[np.bool_]) -> Any:
    """The number of these parities that are met before the first is broken, or any less.

    a_j . bits - 2 s_j + broken_j = b_j,    met_j <= 1 - broken_j,    met_j <= met_(j-1)
    """
    index = range(len(parities))
    model.later_halves = pyo.Var(index, domain=pyo.NonNegativeIntegers)
    model.broken = pyo.Var(index, domain=pyo.Binary)
    model.met = pyo.Var(index, bounds=(0, 1))
    for j, row in enumerate(parities.astype(int)):
        slack = model.later_halves[j]
        broken = model.broken[j]
        slack.setub(int(row[:-1].sum() + 1 - row[-1]) // 2)
        model.rows.add(_sum(np.r_[row[:-1], -2, 1], [*bits, slack, broken]) == int(row[-1]))
        model.rows.add(model.met[j] + broken <= 1)
        if j:
            model.rows.add(model.met[j] <= model.met[j - 1])
    return sum(model.met.values())
