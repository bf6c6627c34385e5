"""The running account of which samplers did the work, and how far it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Assurance, Guarantee, weaker

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN = 60, 20
"""The most rows and columns of a table in a notebook."""


class Table(NamedTuple):
    rows: Sequence[Any]
    columns: dict[str, Any]

    @classmethod
    def of(cls, matrix: Any, names: Sequence[str], rows: Sequence[Any] = ()) -> "Table":
        return cls(rows or range(len(matrix)), dict(zip(names, matrix.T, strict=True)))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """What every answer says of itself. A figure that could not be had is None."""

    guarantee: Guarantee | None
    """The weakest behind the answer: "exact", "bounded" or "heuristic"."""
    delta: float | None
    """Each draw's probability was within this factor of the truth."""
    risk: float
    """The chance, for any one estimate, that a pilot misjudged Z and `delta` is too small."""
    sampler: str | None
    """The sampler that did the work; several are joined by "+"."""
    reason: str
    """Why it was chosen."""
    milp_solves: int
    doubts: tuple[str, ...] = ()
    """A sentence for each of a heuristic's own checks that failed."""
    sites: tuple[str, ...] = field(default=(), repr=False)
    """The sites' names, in the order of every array."""
    reward_names: tuple[str, ...] = field(default=(), repr=False)
    """The same for rewards, if the result has any."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON. What is not a finite number is None."""
        return {name: _plain(value) for name, value in self._figures().items()}

    def to_frame(self, table: str | None = None) -> "DataFrame":
        """The result's arrays as a pandas DataFrame, labelled by name.

        A result with several tables gives the first, or the one that you name.
        """
        tables = self._tables()
        if table not in (None, *tables):
            raise InputError(f"table: no {table!r}; use {', '.join(tables)}")
        from pandas import DataFrame

        rows, columns = tables[table or next(iter(tables))]
        return DataFrame(columns, index=rows)

    def _figures(self) -> dict[str, Any]:
        return {key.name: getattr(self, key.name) for key in fields(self) if key.repr}

    def _tables(self) -> dict[str, Table]:
        """A row for each site. Rewards that are not on sites have a table of their own."""
        arrays = {k: v for k, v in self._figures().items() if isinstance(v, np.ndarray)}
        tables = {}
        if self.reward_names != self.sites and "rewards" in arrays:
            tables["rewards"] = Table(self.reward_names, {"rewards": arrays.pop("rewards").ravel()})
        return tables | {"sites": Table(self.sites, arrays)}

    def __repr__(self) -> str:
        with np.printoptions(precision=4, suppress=True, threshold=12):
            lines = [f"  {name}: {_text(value)}" for name, value in self._figures().items()]
        return "\n".join([type(self).__name__, *lines])

    def _repr_html_(self) -> str:
        facts = {k: v for k, v in self._figures().items() if not isinstance(v, np.ndarray | list)}
        summary = Table(list(facts), {type(self).__name__: list(facts.values())})
        # These classes keep MathJax off names that hold a dollar sign.
        tables = "".join(map(_html, [summary, *self._tables().values()]))
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.where(np.isfinite(value), value, np.array(None)).tolist()
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 2000 else f"{text[:2000]} ..."


def _html(table: Table) -> str:
    def line(head: Any, cells: Sequence[Any], tag: str = "td") -> str:
        rest = "".join(f"<{tag}>{escape(_text(cell))}</{tag}>" for cell in cells)
        return f"<tr><th>{escape(str(head))}</th>{rest}</tr>"

    rows, names = table.rows[: _SHOWN[0]], list(table.columns)[: _SHOWN[1]]
    body = (line(row, [table.columns[name][k] for name in names]) for k, row in enumerate(rows))
    html = f"<table>{line('', names, 'th')}{''.join(body)}</table>"
    if (len(rows), len(names)) != (whole := (len(table.rows), len(table.columns))):
        html += "<p>Part of {:,} rows by {:,} columns: to_frame() has them all.</p>".format(*whole)
    return html


@dataclass
class Ledger:
    reasons: dict[str, str] = field(default_factory=dict)
    """Each sampler used, with why it was first chosen."""
    guarantee: Guarantee = "exact"
    delta: float | None = 1.0
    risk: float = 0.0
    milp_solves: int = 0
    doubts: list[str] = field(default_factory=list)

    def enter(self, work: Assurance) -> None:
        """The weakest link decides."""
        self.reasons.setdefault(work.sampler, work.reason)
        self.guarantee = weaker(self.guarantee, work.guarantee)
        self.delta = max(self.delta, work.delta) if self.delta and work.delta else None
        self.risk = max(self.risk, work.risk)
        self.milp_solves += work.milp_solves
        self.doubts = list(work.doubts or self.doubts)

    def summary(self) -> dict[str, Any]:
        """The fields of a Result."""
        return {
            "guarantee": self.guarantee if self.reasons else None,
            "delta": self.delta if self.reasons else None,
            "risk": self.risk,
            "sampler": "+".join(self.reasons) or None,
            "reason": "; ".join(dict.fromkeys(self.reasons.values())),
            "milp_solves": self.milp_solves,
            "doubts": tuple(self.doubts),
        }
