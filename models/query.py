"""Asking a solver for the points of one cell, one query after another."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qrgame.models import formulation
from qrgame.models.solvers import Session, SolverFault

_LARGE = 44
"""Past this many sites the trees are deep enough for other settings to pay."""


class Query:
    """Each cell gets a model and a solver object of its own, so nothing piles up between cells."""

    def __init__(self, cell: formulation.Cell, solver: str, options: Mapping[str, Any]) -> None:
        self._model, self._bits, self._columns = formulation.build(cell)
        self._session = Session(solver, options, large=len(cell.linear) > _LARGE)
        self._threshold = cell.threshold
        self._bounds = np.full((1, 2), np.nan)
        self.hashed = len(cell.parities) + len(cell.optional) > 0
        self._excluded: dict[bytes, int] = {}

    def exclude(self, points: NDArray[np.bool_], radius: int = 0) -> None:
        for point in points:
            if self._excluded.get(point.tobytes(), -1) < radius:
                self._excluded[point.tobytes()] = radius
                formulation.exclude(self._model, self._bits, point, radius)

    def raise_threshold(self, threshold: float) -> None:
        if threshold > self._threshold:
            self._threshold = threshold
            self._model.rows.add(self._model.threshold.body >= threshold)

    def ask(self, seconds: float) -> NDArray[np.bool_]:
        """One or more new points, excluded from now on; or none, which the solver has proved."""
        values = self._session.ask(self._model, self._bits, seconds)
        found = np.unique(np.array(values).reshape(-1, len(self._bits)) > 0.5, axis=0)
        new = found[[point.tobytes() not in self._excluded for point in found]]
        if len(found) and not len(new):
            raise SolverFault(
                f"solver {self._session.name!r} returned a point that the query excludes; "
                "tighten its tolerances, or use another solver"
            )
        self.exclude(new)
        return new

    def complete(
        self, lower: NDArray[np.float64], upper: NDArray[np.float64], seconds: float
    ) -> NDArray[np.float64] | None:
        """Values of the custom block's columns within these bounds, if there are any."""
        bounds = np.c_[lower, upper]
        for k in np.flatnonzero((bounds != self._bounds).any(axis=1)):
            self._columns[k].bounds = bounds[k].tolist()
        self._bounds = bounds
        values = self._session.ask(self._model, self._columns, seconds)
        return np.array(values[0]) if values else None

    def as_file(self, suffix: str) -> tuple[str, bytes]:
        """A name that differs between queries, and the query in "lp" or "mps" format."""
        import pyomo.environ  # noqa: F401  (it registers the writers)

        with TemporaryDirectory() as folder:
            path = Path(folder, f"query.{suffix}")
            self._model.write(str(path), io_options={"symbolic_solver_labels": True})
            content = path.read_bytes()
        return f"query-{hashlib.sha256(content).hexdigest()[:12]}.{suffix}", content
