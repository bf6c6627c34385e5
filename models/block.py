"""The caller's own Pyomo block, read once into plain rows that can be scaled, tested and hashed."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from typing import Any, NamedTuple

import numpy as np
import pyomo.core as pyo
from numpy.typing import NDArray
from pyomo.common.errors import PyomoException
from pyomo.common.log import LoggingIntercept
from pyomo.core.base.component import ActiveComponentData
from pyomo.core.expr.relational_expr import RelationalExpression
from pyomo.repn import generate_standard_repn

DIGIT = 1024
"""A row whose weights span no more than this is safe with any solver."""
_READ = (pyo.Block, pyo.Constraint)
_EASING = 1e-7
"""Of a row's smallest weight. It is the solvers' usual tolerance."""
_LONGEST_CHAIN = 12
"""Of big Ms, through which a variable's size is followed."""
_BOUND_ROUNDING = 1e-9
"""An integer's bound may miss a whole number by this much: 0.3 / 0.1 is just below 3."""
_HOW_TO_ADD = "add each rule to the block, as in block.rule = Constraint(expr=...)"


class BadRow(Exception):
    """A constraint that no solver can be trusted with. The message names it."""


class Row(NamedTuple):
    """lower <= weights . (the variables of these columns) <= upper, with no weight of zero."""

    name: str
    columns: NDArray[np.int64]
    weights: NDArray[np.float64]
    lower: float
    upper: float

    @property
    def tolerance(self) -> float:
        """How far the row is eased for a solver, so that its rounding loses no set."""
        return _EASING * float(np.abs(self.weights).min()) if len(self.weights) else 0

    def sides(self) -> Iterator[tuple[NDArray[np.float64], float]]:
        """The same as inequalities: weights . variables <= limit."""
        for sign, end in ((1, self.upper), (-1, self.lower)):
            if np.isfinite(end):
                yield sign * self.weights, sign * end


@dataclass(frozen=True, eq=False)
class Block:
    """The first columns are the sites, and the rest the caller's variables."""

    rows: list[Row]
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]
    integer: NDArray[np.bool_]

    @classmethod
    def read(cls, custom: Callable[[Any], None], size: int) -> "Block":
        """It refuses, by name, whatever would otherwise be dropped in silence."""
        model = _build(custom, size)
        columns = {id(site): (k, site) for k, site in enumerate(model.x.values())}
        constraints = model.component_data_objects(pyo.Constraint, active=True)
        rows = [_read_row(constraint, columns) for constraint in constraints]
        variables = [variable for _, variable in columns.values()]
        lower, upper = np.array([_read_bounds(variable) for variable in variables]).T
        integer = np.array([variable.is_integer() for variable in variables])
        block = cls(rows, lower, upper, integer)
        # A list of rules that happens to be empty is no mistake.
        if not (block.touched(size).any() or list(model.component_objects(pyo.Constraint))):
            raise BadRow(f"the function added no constraint; {_HOW_TO_ADD}")
        return block._rescaled()

    def touched(self, size: int) -> NDArray[np.bool_]:
        """Which of the `size` sites stand in a row, or have had a bound changed."""
        touched = (self.lower != 0) | (self.upper != 1)
        for row in self.rows:
            touched[row.columns] = True
        return touched[:size]

    def on(self, sites: NDArray[np.int64], size: int) -> "Block":
        """The same block over just these of the `size` sites, which include all that it touches."""
        kept = np.r_[sites, size : len(self.lower)]
        places = np.zeros(len(self.lower), np.int64)
        places[kept] = np.arange(len(kept))
        rows = [row._replace(columns=places[row.columns]) for row in self.rows]
        return Block(rows, self.lower[kept], self.upper[kept], self.integer[kept])

    def _rescaled(self) -> "Block":
        """Bound each real by the most that the rows can ask of it, and measure it in such units.

        A solver's tolerance is absolute, and each big M would multiply it. So x <= load <= M y and
        y <= w become x <= load <= z and z <= M w, where z is at most 2 and M no longer matters.
        """
        bounds = np.array([self.lower, self.upper])
        box, settled = self._needed_box()
        needs = np.abs(box).max(axis=0) * settled
        far = ~self.integer & (needs > 0) & ((needs < 1 / DIGIT) | (needs > DIGIT))
        units = 2 ** np.log2(np.where(far, needs, 1)).round()  # powers of two round nothing
        if settled.all():
            roomy = box + np.outer([-1, 1], np.maximum(needs, units))  # the box is rounded
            bounds = np.where(self.integer, bounds, roomy.clip(*bounds))
        rows = [row._replace(weights=row.weights * units[row.columns]) for row in self.rows]
        return Block(rows, bounds[0] / units, bounds[1] / units, self.integer)

    def _needed_box(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """A box in which each variable can make room for all the others; and which have settled.

        If all have, a solution stays one when it is clipped to the box.
        """
        bounds = np.array([self.lower, self.upper])
        given = self.integer & np.isfinite(bounds)
        box = np.where(given, bounds, np.clip(0, self.lower, self.upper))
        sides = [(row.columns, *side) for row in self.rows for side in row.sides()]
        for _ in range(_LONGEST_CHAIN):
            before = box.copy()
            for columns, weights, limit in sides:
                uses_room = (weights > 0).astype(int)
                terms = weights * box[uses_room, columns]
                ends = ((limit - _sums_of_others(terms)) / weights).clip(*bounds[:, columns])
                box[0, columns] = np.fmin(box[0, columns], np.where(uses_room, ends, np.nan))
                box[1, columns] = np.fmax(box[1, columns], np.where(uses_room, np.nan, ends))
            box = np.where(self.integer, [np.floor(box[0]), np.ceil(box[1])], box)
            if (settled := (box == before).all(axis=0)).all():
                break
        return box, settled

    @property
    def columns(self) -> tuple[list[float], list[float], list[bool]]:
        return self.lower.tolist(), self.upper.tolist(), self.integer.tolist()

    def digest(self) -> str:
        """The order of the rows and their names do not count."""
        rows = sorted(repr([np.add(part, 0.0).tolist() for part in row[1:]]) for row in self.rows)
        columns = (np.c_[self.lower, self.upper, self.integer] + 0.0).tolist()
        return hashlib.sha256(repr((rows, columns)).encode()).hexdigest()


def _sums_of_others(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Taking a large term from the sum of all would lose the digits of the rest."""
    padded = np.r_[0, terms, 0]
    return padded[:-2].cumsum() + padded[:1:-1].cumsum()[::-1]


def _build(custom: Callable[[Any], object], size: int) -> Any:
    """A model with the sites in `x`, and the caller's block in `custom`."""
    model = pyo.ConcreteModel()
    model.x = pyo.Var(range(size), domain=pyo.Binary)
    model.custom = pyo.Block()
    model.custom.x = sites = pyo.Reference(model.x)
    with _blaming("the function"):
        returned = custom(model.custom)
    if model.custom.component("x") is not sites:
        raise BadRow("custom.x holds the sites, and may not be replaced")
    if _is_stray_rule(returned):
        raise BadRow(f"the function returned a rule, which has no effect; {_HOW_TO_ADD}")
    for block in model.block_data_objects(active=True):
        for name, value in vars(block).items():
            if not name.startswith("_") and _is_stray_rule(value):
                raise BadRow(f"{block.name}.{name} is a rule that has no effect; {_HOW_TO_ADD}")
    for part in model.component_data_objects(active=True):
        # What cannot be deactivated, such as a Param, restricts nothing by itself.
        if isinstance(part, ActiveComponentData) and part.ctype not in _READ:
            raise BadRow(f"{part.name} is neither a variable nor a linear constraint")
    return model


def _is_stray_rule(value: object) -> bool:
    """Whether it is, or lists, a bare comparison or a Constraint that belongs to no block."""
    if isinstance(value, list | tuple):
        return any(map(_is_stray_rule, value))
    if isinstance(value, pyo.Constraint):
        return value.parent_block() is None
    return isinstance(value, RelationalExpression)


def _read_row(constraint: Any, columns: dict[int, tuple[int, Any]]) -> Row:
    """`columns` has each variable's column and itself, by its id. New variables are added."""
    name = constraint.name
    with _blaming(name):
        lower, body, upper = constraint.to_bounded_expression(evaluate_bounds=True)
        ends = _ends(lower, upper)
        terms = generate_standard_repn(body, quadratic=False)
    if not terms.is_linear():
        raise BadRow(f"{name} is not linear")
    weights = np.array(terms.linear_coefs, dtype=float)
    if not np.isfinite([*weights, terms.constant]).all():
        raise BadRow(f"{name} has a weight or a constant that is NaN or infinite")
    used = [columns.setdefault(id(v), (len(columns), v))[0] for v in terms.linear_vars]
    lower, upper = np.subtract(ends, terms.constant)
    return Row(name, np.array(used, np.int64)[weights != 0], weights[weights != 0], lower, upper)


def _read_bounds(variable: Any) -> tuple[float, float]:
    if not (variable.is_integer() or variable.is_continuous()):
        raise BadRow(f"{variable.name} must range over an interval of integers or reals")
    with _blaming(variable.name):
        lower, upper = _ends(*[pyo.value(variable)] * 2 if variable.fixed else variable.bounds)
    if variable.is_integer():
        return np.ceil(lower - _BOUND_ROUNDING), np.floor(upper + _BOUND_ROUNDING)
    return lower, upper


def _ends(lower: float | None, upper: float | None) -> tuple[float, float]:
    ends = -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)
    if np.isnan(ends).any():
        raise ValueError("a bound is NaN")
    return ends


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Pyomo's own complaints, such as of a Param with no value, as one line."""
    try:
        with LoggingIntercept(StringIO(), "pyomo", logging.ERROR):
            yield
    except (ValueError, PyomoException) as error:
        raise BadRow(f"{name} cannot be read: {' '.join(str(error).split())}") from error
