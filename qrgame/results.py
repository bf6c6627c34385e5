"""What every answer says of itself: who did the work, and how far it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from html import escape
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from qrgame.runtime.errors import InputError
from qrgame.samplers.base import Guarantee, Provenance, weaker

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN_ROWS = 60
_SHOWN_COLUMNS = 20
"""A table in a notebook is cut where pandas cuts its own."""
_LONGEST_TEXT = 2000
"""A figure that prints longer than a screenful is cut."""


class ResultTable(NamedTuple):
    rows: Sequence[Any]
    columns: dict[str, Any]

    @classmethod
    def of(cls, matrix: Any, names: Sequence[str], rows: Sequence[Any] = ()) -> "ResultTable":
        return cls(rows or range(len(matrix)), dict(zip(names, matrix.T, strict=True)))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(Provenance):
    """What every answer says of itself. A figure that could not be had is None."""

    guarantee: Guarantee | None  # type: ignore[assignment]
    """The weakest behind the answer: "exact", "bounded" or "heuristic"."""
    sampler: str | None  # type: ignore[assignment]
    """The sampler that did the work; several are joined by "+"."""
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

    def _tables(self) -> dict[str, ResultTable]:
        """A row for each site. Rewards that are not on sites have a table of their own."""
        arrays = {k: v for k, v in self._figures().items() if isinstance(v, np.ndarray)}
        tables = {}
        if self.reward_names != self.sites and "rewards" in arrays:
            tables["rewards"] = ResultTable(
                self.reward_names, {"rewards": arrays.pop("rewards").ravel()}
            )
        return tables | {"sites": ResultTable(self.sites, arrays)}

    def __repr__(self) -> str:
        with np.printoptions(precision=4, suppress=True, threshold=12):
            lines = [f"  {name}: {_text(value)}" for name, value in self._figures().items()]
        return "\n".join([type(self).__name__, *lines])

    def _repr_html_(self) -> str:
        facts = {k: v for k, v in self._figures().items() if not isinstance(v, np.ndarray | list)}
        summary = ResultTable(list(facts), {type(self).__name__: list(facts.values())})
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
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."


def _html(table: ResultTable) -> str:
    def line(head: Any, cells: Sequence[Any], tag: str = "td") -> str:
        rest = "".join(f"<{tag}>{escape(_text(cell))}</{tag}>" for cell in cells)
        return f"<tr><th>{escape(str(head))}</th>{rest}</tr>"

    rows = table.rows[:_SHOWN_ROWS]
    names = list(table.columns)[:_SHOWN_COLUMNS]
    body = (line(row, [table.columns[name][k] for name in names]) for k, row in enumerate(rows))
    html = f"<table>{line('', names, 'th')}{''.join(body)}</table>"
    if (len(rows), len(names)) != (whole := (len(table.rows), len(table.columns))):
        html += "<p>Part of {:,} rows by {:,} columns: to_frame() has them all.</p>".format(*whole)
    return html


Role = Literal["took the last steps", "found a better start"]


@dataclass
class ProvenanceLog:
    """The running account of a job, from which its Result is made."""

    total: Provenance = field(default=Provenance(guarantee="exact", delta=1.0))
    """The weakest guarantee so far, and all the work."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Each sampler that did the job, with why it was first chosen."""
    assists: list[tuple[str, Role]] = field(default_factory=list)
    """Other samplers that moved the answer, and how."""

    @property
    def guarantee(self) -> Guarantee:
        return self.total.guarantee

    def enter(self, work: Provenance) -> None:
        self.reasons.setdefault(work.sampler, work.reason)
        self._absorb(work)

    def merge(self, other: "ProvenanceLog") -> None:
        for sampler, reason in other.reasons.items():
            self.reasons.setdefault(sampler, reason)
        self._absorb(other.total)

    def _absorb(self, work: Provenance) -> None:
        """The weakest link decides."""
        total = self.total
        self.total = replace(
            total,
            guarantee=weaker(total.guarantee, work.guarantee),
            delta=max(total.delta, work.delta) if total.delta and work.delta else None,
            risk=max(total.risk, work.risk),
            hashed_sites=max(total.hashed_sites, work.hashed_sites),
            doubts=work.doubts or total.doubts,
        )
        self.add(work.milp_solves, work.hashed_queries, work.scanned_cells)

    def add(self, milp_solves: int = 0, hashed_queries: int = 0, scanned_cells: int = 0) -> None:
        """Count work on which the guarantee does not rest."""
        self.total = replace(
            self.total,
            milp_solves=self.total.milp_solves + milp_solves,
            hashed_queries=self.total.hashed_queries + hashed_queries,
            scanned_cells=self.total.scanned_cells + scanned_cells,
        )

    def weaken(self, guarantee: Guarantee) -> None:
        self.total = replace(self.total, guarantee=weaker(self.guarantee, guarantee))

    def credit(self, helpers: "ProvenanceLog", role: Role) -> None:
        for name in helpers.reasons:
            if name not in self.reasons and (name, role) not in self.assists:
                self.assists.append((name, role))

    def summary(self) -> dict[str, Any]:
        """The fields of a Result. A helper's answer must not pass for a heuristic's own."""
        if not self.reasons:
            return vars(self.total) | {"guarantee": None, "delta": None, "sampler": None}
        helpers = [name for name, _ in self.assists if self.guarantee == "heuristic"]
        several = len(set(self.reasons.values())) > 1
        reasons = [f"{name}: {why}" if several else why for name, why in self.reasons.items()]
        notes = [f"{name} {role}" for name, role in self.assists]
        return vars(self.total) | {
            "sampler": "+".join(dict.fromkeys([*self.reasons, *helpers])),
            "reason": "; ".join(dict.fromkeys([*reasons, *notes])),
        }
