"""The rules on what may be posted, as a Pyomo MILP: a multiple-choice knapsack.

Option k belongs to one reward and is taken with share s_k, which is 0 or 1 where it is binary.

    minimise    cost . s + OVERRUN_PRICE * overrun
    such that   each reward's shares add up to 1,
                lower <= weights . s <= upper for each row,
                excess . s <= overrun, and overrun >= 0.

One option of each reward, its default, has no variable: it takes the share that the others leave.
A choice between two levels is then one binary, which solvers round far better than an equation.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyomo.core as pyo
from numpy.typing import NDArray
from pyomo.core.expr import LinearExpression

from qrgame.models.solvers import Session

OVERRUN_PRICE = 1e4
"""Costs are scaled to about 1, so the excess passes 0 only if no choice can avoid it."""
WHOLE_SHARE = 1e-8
"""A share this near to 0 or 1 is the solver's rounding of it."""


class Knapsack(NamedTuple):
    """Each array has an entry for each option, and a reward's options stand together."""

    reward: NDArray[np.int64]
    binary: NDArray[np.bool_]
    cost: NDArray[np.float64]
    excess: NDArray[np.float64]
    rows: Sequence[tuple[NDArray[np.float64], float, float]]
    """Weights, and the lower and upper bound of their sum."""


def cheapest_shares(
    knapsack: Knapsack, solver: str, options: Mapping[str, Any], seconds: float
) -> NDArray[np.float64] | None:
    """Each option's share, or None if the solver proves that no choice meets the rows."""
    defaults = _defaults(knapsack)
    others = np.setdiff1d(np.arange(len(defaults)), defaults)
    model = _build(knapsack, defaults, others)
    if model is None:
        return None
    session = Session(solver, options, minimise=True)
    points = session.ask(model, [model.overrun, *model.share.values()], seconds)
    if not points:
        return None
    found = np.array(points[0][1:])
    whole = knapsack.binary[others] | (np.abs(found - found.round()) < WHOLE_SHARE)
    shares = np.zeros(len(defaults))
    shares[others] = np.where(whole, found.round(), found)
    shares[defaults] = 1 - np.bincount(knapsack.reward, shares)[knapsack.reward]
    return shares


def _defaults(knapsack: Knapsack) -> NDArray[np.int64]:
    """For each option, its reward's default: the cheapest, but no binary one among fractions."""
    order = np.lexsort((knapsack.cost, knapsack.binary, knapsack.reward))
    return order[np.searchsorted(knapsack.reward, knapsack.reward)]


def _build(knapsack: Knapsack, defaults: NDArray[np.int64], others: NDArray[np.int64]) -> Any:
    """None if a row that no choice can change is broken."""
    model = pyo.ConcreteModel()
    domains = [pyo.Binary if binary else pyo.UnitInterval for binary in knapsack.binary[others]]
    model.share = pyo.Var(range(len(others)), domain=lambda _, k: domains[k])
    model.overrun = pyo.Var(domain=pyo.NonNegativeReals)
    shares = np.fromiter(model.share.values(), dtype=object)

    def weighed(weights: NDArray[np.float64]) -> Any:
        extra = (weights - weights[defaults])[others]
        return LinearExpression(
            constant=float(weights[np.unique(defaults)].sum()),
            linear_coefs=extra[extra != 0].tolist(),
            linear_vars=list(shares[extra != 0]),
        )

    model.rows = pyo.ConstraintList()
    for own in np.split(shares, np.flatnonzero(np.diff(knapsack.reward[others])) + 1):
        if len(own) > 1:
            model.rows.add(LinearExpression(list(own)) <= 1)
    for weights, lower, upper in knapsack.rows:
        total = weighed(weights)
        if total.linear_vars:
            model.rows.add((float(lower), total, float(upper)))
        elif not lower - WHOLE_SHARE <= total.constant <= upper + WHOLE_SHARE:
            return None
    model.rows.add(weighed(knapsack.excess) - model.overrun <= 0)
    model.cost = pyo.Objective(expr=weighed(knapsack.cost) + OVERRUN_PRICE * model.overrun)
    return model
