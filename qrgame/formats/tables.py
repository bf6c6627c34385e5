"""Tables as people save them, and what their cells mean. Every table is read here."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.formats.layout import Section, sections, split_rows
from qrgame.formats.text import Pages, as_pages, opened
from qrgame.game.fields import MAX_NUMBER
from qrgame.game.names import Names, folded, natural, tidy
from qrgame.runtime.arrays import Floats, Ints
from qrgame.runtime.errors import InputError

ANSWERS = dict.fromkeys(("yes", "y", "true", "1", "x", "\N{CHECK MARK}"), True)
ANSWERS |= dict.fromkeys(("no", "n", "false", "0"), False)
BELOW_A_THOUSAND = ("latitude", "longitude", "rate")
"""The columns in which 1.234 and 1,234 can only be decimals."""
THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
NOT_SITES = re.compile(
    "notes?|comments?|remarks?|label|id|date|time(stamp)?|year|e-?mail.*|(grand )?totals?|sum"
)
FOOTER = re.compile("(grand )?totals?:?|sum|`{3}", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#N/A|#NV|#[^\W\d][^\s!?]*[!?]|Err:\d+")
ROUNDED_CODE = re.compile(r"\d[.,]\d+[Ee]\+\d\d")
"""What a spreadsheet makes of a long number, such as a card's."""


@dataclass(frozen=True)
class Table:
    path: str | Path
    columns: dict[str, list[str]]
    """Tidy cells, under names in lower case."""
    titles: dict[str, str]
    """Each column's name as it was typed."""
    lines: list[int]
    sources: list[str | Path]
    """Each row's line, and the file that it is in."""
    commas: bool = True
    """Whether commas split the cells, as they do where the decimal mark is a point."""

    @classmethod
    def joined(cls, parts: Sequence["Table"]) -> "Table":
        """All their rows. A column that only some have is empty in the others."""
        if len(parts) == 1:
            return parts[0]
        names = dict.fromkeys(name for part in parts for name in part.columns)
        return cls(
            path=" and ".join(dict.fromkeys(str(part.path) for part in parts)),
            columns={name: [c for part in parts for c in part.or_blank(name)] for name in names},
            titles={name: title for part in parts[::-1] for name, title in part.titles.items()},
            lines=[line for part in parts for line in part.lines],
            sources=[source for part in parts for source in part.sources],
            commas=all(part.commas for part in parts),
        )

    def or_blank(self, column: str) -> list[str]:
        return self.columns.get(column) or [""] * len(self.lines)

    def fault(self, row: int | np.integer, reason: str) -> InputError:
        return InputError(f"{self.sources[row]}, line {self.lines[row]}: {reason}")

    def fault_at(self, column: str, cell: str, reason: str) -> InputError:
        """An error at the first row that has this cell."""
        return self.fault(self.or_blank(column).index(cell), reason)

    def only(self, rows: Ints) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        lines = [self.lines[row] for row in rows]
        return replace(self, columns=columns, lines=lines, sources=[self.sources[k] for k in rows])

    def having(self, **columns: list[str]) -> "Table":
        return replace(self, columns=self.columns | columns)

    def long(self, keys: Sequence[str], value: str) -> "Table":
        """From a column for each site to a row for each. Empty cells are 0."""
        sites = [name for name in self.columns if not (name in keys or NOT_SITES.fullmatch(name))]
        for name in sites:
            for cell in dict.fromkeys(self.text(name, blanks=True, codes=False)):
                if cell and as_number(cell) is None and cell.lower() not in ANSWERS:
                    raise self.fault_at(
                        name,
                        cell,
                        f"no column is called site, and {self.titles[name]!r} holds text, so it is "
                        "not one site's column; map the site's header, or delete this column",
                    )
        if len(sites) < 2:
            raise InputError(f"{self.path}: needs a column called site, or a column for each site")
        shared = {key: self.columns[key] for key in keys}
        parts = []
        for name in sites:
            own = {"site": [self.titles[name]] * len(self.lines)}
            own[value] = [cell or "0" for cell in self.columns[name]]
            parts.append(replace(self, columns=shared | own))
        return Table.joined(parts)

    def text(self, column: str, blanks: bool = False, codes: bool = True) -> list[str]:
        """Cells that no spreadsheet has spoilt. `codes` are names, which rounding would spoil."""
        cells = self.or_blank(column)
        for cell in dict.fromkeys(cells):
            if not cell and not blanks:
                reason = "is empty"
            elif SPREADSHEET_ERROR.fullmatch(cell):
                reason = f"{cell!r} is a spreadsheet's error; mend that cell"
            elif codes and ROUNDED_CODE.fullmatch(cell):
                reason = f"{cell!r} has lost its last digits; format that column as text"
            else:
                continue
            raise self.fault_at(column, cell, f"the {column} {reason}")
        return cells

    def numbers(self, column: str, blank: float | None = None) -> Floats:
        """With `blank`, that number stands for an empty cell or an absent column."""
        cells = self.text(column, blanks=blank is not None, codes=False)
        values = {cell: as_number(cell) for cell in dict.fromkeys(cells) if cell}
        unclear = self._unclear(column, list(values))
        for cell, value in values.items():
            if value is None or np.isnan(value):
                reason = "is not a plain number, such as -1.5"
            elif abs(value) > MAX_NUMBER:
                reason = f"is beyond {MAX_NUMBER:g} in size"
            elif cell in unclear:
                reason = f"may be {value:g} or {value * 1000:g}; write {cell}0 or {value * 1000:g}"
            else:
                continue
            raise self.fault_at(column, cell, f"the {column} {cell!r} {reason}")
        return np.array([values.get(cell, blank) for cell in cells], dtype=np.float64)

    def _unclear(self, column: str, cells: list[str]) -> set[str]:
        """The cells such as 1.200 whose mark the column does not show to be decimal."""
        doubtful = set(filter(THOUSANDS_OR_DECIMAL.fullmatch, cells))
        if marks := {_decimal_mark(cell) for cell in cells if cell not in doubtful} - {""}:
            return {cell for cell in doubtful if marks != {_decimal_mark(cell)}}
        if column in BELOW_A_THOUSAND:
            return set()
        if not self.commas:
            return doubtful
        # A program that pads 1.2 to 1.200 would pad 800 too.
        unpadded = any(cell.lstrip("+-0").isdecimal() for cell in cells)
        return {cell for cell in doubtful if "," in cell or (unpadded and cell.endswith("0"))}

    def places(self, names: Names) -> Ints:
        """For a table with at most one row a site: where each row's site stands in `names`."""
        rows: dict[int, int] = {}
        for row, cell in enumerate(self.text("site")):
            place = names.require(cell, f"{self.path}, line {self.lines[row]}")
            if rows.setdefault(place, row) != row:
                raise self.fault(row, f"the same site is on line {self.lines[rows[place]]}")
        return np.array(list(rows), dtype=np.int64)


def numbered(
    cells: Sequence[str], key: Callable[[str], str] = folded, order: Callable[[str], Any] = natural
) -> tuple[Ints, list[str]]:
    """A number for each cell's key, whatever the order of rows, and each number's first cell."""
    keys = {cell: key(cell) for cell in dict.fromkeys(cells)}
    spelling = {each: cell for cell, each in reversed(keys.items())}
    numbers = {each: number for number, each in enumerate(sorted(spelling, key=order))}
    by_cell = {cell: numbers[each] for cell, each in keys.items()}
    return np.fromiter(map(by_cell.get, cells), np.int64), [spelling[each] for each in numbers]


def looked_up(find: Callable[[str], int], cells: Sequence[str]) -> Ints:
    """What `find` gives for each cell. It is asked once about each."""
    return np.fromiter(map(cache(find), cells), np.int64)


def _decimal_mark(cell: str) -> str:
    marks = re.findall("[.,]", cell)
    return marks[-1] if marks and marks.count(marks[-1]) == 1 else ""


def as_number(cell: str) -> float | None:
    """Takes a decimal point or comma, marks between thousands, and per cent."""
    text = cell.replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
    mark = _decimal_mark(text)
    whole, _, fraction = text.partition(mark) if mark else (text, "", "")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([ .,']\d{3})+", whole):
        whole = re.sub("[ .,']", "", whole)
    try:
        return float(f"{whole}.{fraction}" if mark else whole) / (100 if "%" in cell else 1)
    except ValueError:
        return None


def read_table(
    path: str | Path,
    *needed: str,
    or_just: Sequence[str] = (),
    columns: Mapping[str, str] = {},
    empty: bool = False,
) -> Table:
    """The table with the needed columns, or else with those of `or_just`.

    `columns` gives the user's own title for some of them. `empty` allows no rows.
    """
    own = {name: title for name, title in columns.items() if name in needed}
    shapes = [needed, or_just] if or_just else [needed]
    with opened(path) as file:
        return find_table(path, as_pages(path, file), shapes, own, empty)


def find_table(
    path: str | Path,
    pages: Pages,
    shapes: Sequence[Sequence[str]],
    columns: Mapping[str, str],
    empty: bool = False,
) -> Table:
    """The one page with the columns of a shape. Earlier shapes are tried first."""
    if empty and not any(tidy(line) for lines in pages.values() for line in lines):
        return Table(path, {name: [] for name in shapes[0]}, titles={}, lines=[], sources=[])
    for needed in shapes:
        found = {page: sections(page, lines, needed, columns) for page, lines in pages.items()}
        fitting = [page for page in pages if found[page]]
        if len(fitting) > 1:
            raise InputError(
                f"{' and '.join(fitting)} all have these columns; keep one, or hide the rest"
            )
        if fitting:
            name = fitting[0] if len(pages) > 1 else path
            table = Table.joined([_table(name, each, len(needed)) for each in found[fitting[0]]])
            if table.lines:
                _check_all_are_rows(table, needed)
            elif not empty:
                raise InputError(f"{path}: no rows under the header")
            return table
    titles = ", ".join(columns.get(name, name) for name in shapes[0])
    hint = "; map other headers, as in --column visitor=Name" if "visitor" in shapes[0] else ""
    raise InputError(f"{path}: no header line with the columns {titles}{hint}")


def _table(path: str | Path, section: Section, keys: int) -> Table:
    header = section.header
    places: dict[str, int] = {}
    for place, name in enumerate(header.names):
        if name and places.setdefault(name, place) != place:
            title = header.titles[place]
            raise InputError(f"{path}, line {header.end}: two columns are called {title!r}")
    width = max(places.values()) + 1
    least_separators = min(max(keys - 1, 1), width - 1)
    clean = cache(tidy)
    cells: list[str] = []
    lines = []
    for line, row in split_rows(path, header, section.lines, least_separators):
        if len(row) > width and any(map(clean, row[width:])):
            advice = f"put quotes round a cell with a {header.separator!r}"
            raise InputError(f"{path}, line {line}: more cells than columns; {advice}")
        if (row and clean(row[0])) or any(map(clean, row)):
            lines.append(line)
            cells += row if len(row) == width else (row + [""] * width)[:width]
    return Table(
        path,
        columns={name: list(map(clean, cells[place::width])) for name, place in places.items()},
        titles={name: header.titles[place] for name, place in places.items()},
        lines=lines,
        sources=[path] * len(lines),
        commas=header.separator == "," or len(header.names) == 1,
    )


def _check_all_are_rows(table: Table, needed: Sequence[str]) -> None:
    if FOOTER.fullmatch(next(iter(table.columns.values()))[-1]):
        raise table.fault(-1, "this looks like a total or a footer; delete it, or move it up")
    for name in needed:
        if (title := table.titles[name]) in table.columns[name]:
            reason = "this looks like a header with other titles; give each file by itself"
            raise table.fault_at(name, title, reason)
