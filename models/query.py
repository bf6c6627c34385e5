"""Asking a solver for the points of one cell, one query after another."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qrgame.models import formulation
from qrgame.models.cell import Cell
from qrgame.models.solvers import Session

_LARGE = 44


class Query:
    """Each cell gets a model and a solver object of its own, so nothing piles up between cells."""

    def __init__(self, cell: Cell, solver: str, options: Mapping[str, Any]) -> None:
        self._model, self._bits = formulation.build(cell)
        self._session = Session(solver, options, large=len(cell.linear) > _LARGE)
        self._excluded: set[bytes] = set()

    def exclude(self, points: NDArray[np.bool_]) -> None:
        for point in points:
            if point.tobytes() not in self._excluded:
                self._excluded.add(point.tobytes())
                formulation.exclude(self._model, self._bits, point)

    def raise_threshold(self, threshold: float) -> None:
        row = self._model.threshold
        if threshold > row.lb:
            row.set_value(row.body >= threshold)

    def pin(self, point: NDArray[np.bool_]) -> None:
        for bit, value in zip(self._bits, point.astype(int).tolist(), strict=True):
            bit.bounds = value, value

    def ask(self, seconds: float) -> NDArray[np.bool_]:
        """One or more points; or none, which the solver has proved."""
        found = self._session.ask(self._model, self._bits, seconds)
        return np.unique(np.array(found, dtype=bool).reshape(-1, len(self._bits)), axis=0)

    def as_file(self, suffix: str) -> tuple[str, bytes]:
        """A name that differs between queries, and the query in "lp" or "mps" format."""
        import pyomo.environ  # noqa: F401  (it registers the writers)

        with TemporaryDirectory() as folder:
            path = Path(folder, f"query.{suffix}")
            self._model.write(str(path), io_options={"symbolic_solver_labels": True})
            content = path.read_bytes()
        return f"query-{hashlib.sha256(content).hexdigest()[:12]}.{suffix}", content
