"""Where a table stands among a file's lines: its title, its headers, and the rows under each."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from qrgame.game.names import tidy
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError

SEPARATORS = ",;\t|"
OTHER_NAMES = {
    "visitor": ("visitor id", "observer"),
    "period": ("week", "date", "timestamp", "day", "month"),
    "site": ("site id", "locality id"),
    "reward": ("rewards", "points"),
    "label": ("name", "site name", "locality"),
    "latitude": ("lat",),
    "longitude": ("lon", "long", "lng"),
    "rate": ("visit rate", "wanted rate", "wanted"),
    "lower": ("min", "minimum"),
    "upper": ("max", "maximum"),
}
"""The titles that may stand for a column, in order of preference."""
APPENDED_HEADER = re.compile(r'(?<=[\w"])(?=\ufeff?period,site,reward\b)')
"""A sheet that was appended to a file with no final line end starts in mid-line."""
REMARK = re.compile(r'"?#.*|.*:"?')
MOST_TITLE_LINES = 30
"""A title is a few lines. More than this above a header, or within one, is a table."""
ROWS_PER_CHECK = 10_000
"""About 10 ms of reading between two looks at the time limit."""


class Header(NamedTuple):
    separator: str
    names: list[str]
    """What each column goes by: its title in lower case, or the name that the title stands for."""
    titles: list[str]
    text: str
    end: int
    """The number of its last line."""


class Section(NamedTuple):
    header: Header
    lines: list[str]


def plain_name(title: str) -> str:
    """R writes OBSERVER ID as OBSERVER.ID or observer_id."""
    return re.sub(r"_|(?<=[a-z])\.(?=[a-z])", " ", tidy(title).lower())


def as_header(
    lines: Sequence[str], first: int, needed: Sequence[str], columns: Mapping[str, str] = {}
) -> Header | None:
    """The row that begins on line `first` as a header, if it names the needed columns.

    `columns` gives the user's own title for some of them.
    """
    csv.field_size_limit(2**31 - 1)
    found = []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        titles = [tidy(cell) for cell in next(reader, [])]
        names = _column_names(titles, needed, columns)
        if set(needed) <= set(names):
            found.append(Header(separator, names, titles, lines[0], first + reader.line_num - 1))
    return max(found, key=lambda header: len(header.names), default=None)


def _column_names(
    titles: list[str], needed: Sequence[str], columns: Mapping[str, str]
) -> list[str]:
    names = [plain_name(title) for title in titles]
    mapped = {plain_name(own): name for name, own in columns.items() if plain_name(own) in names}
    names = [mapped.get(n, f"other {n}" if n in mapped.values() else n) for n in names]
    for name, others in OTHER_NAMES.items():
        # A remark may follow a name: "Reward (points)".
        bare = [each.partition(" (")[0] for each in names] if name in needed else names
        stand_in = next((other for other in (name, *others) if other in bare), None)
        if stand_in and name not in names:
            names[bare.index(stand_in)] = name
    return names


def sections(
    path: str | Path, lines: list[str], needed: Sequence[str], columns: Mapping[str, str]
) -> list[Section]:
    """Each header with the lines under it. Only a title may stand above the first."""
    key = needed[0]
    titles = (key, *OTHER_NAMES.get(key, ()), columns.get(key, key))
    any_title = "|".join(".".join(map(re.escape, plain_name(each).split())) for each in titles)
    has_title = re.compile(rf'(?:{any_title})[\s"]*(?:[{SEPARATORS}(]|$)').search
    found: list[Section] = []
    body = above = list[str]()
    header_end = 0
    for number, line in enumerate(lines, 1):
        if number <= header_end:
            continue
        if has_title(line.lower()) or (not found and number <= MOST_TITLE_LINES):
            *row, line = APPENDED_HEADER.split(line)
            body += row
            following = lines[number : number + MOST_TITLE_LINES]
            if header := as_header([line, *following], number, needed, columns):
                body = []
                found.append(Section(header, body))
                header_end = header.end
                continue
        body.append(line)
    if found:
        check_title(path, above, found[0].header)
    return found


def check_title(path: str | Path, lines: list[str], header: Header) -> None:
    """Refuse to skip lines that look like rows.

    A title is prose, or lines of `key: value`. One line may have several cells, such as headings
    for groups of columns, unless it is as full as a row and has numbers.
    """
    written = [line.strip() for line in lines if tidy(line).strip(SEPARATORS)]
    between_cells = re.compile(f"[{SEPARATORS}]" + ("" if _is_spaced(header) else "(?! )"))
    cells = [[cell for cell in between_cells.split(line) if cell.strip('"')] for line in written]
    rows = [row for row in cells if len(row) > 1 and not REMARK.fullmatch(row[0])]
    width = min(sum(map(bool, header.names)), 3)  # no table needs more columns
    has_data = any(len(row) >= width and re.search(r"\d", "".join(row)) for row in rows)
    if len(written) > MOST_TITLE_LINES or len(rows) > 1 or has_data:
        raise InputError(
            f"{path}, line {header.end}: the lines above this header look like another table, "
            "and would be lost. If files were joined, give each by itself; or delete those lines"
        )


def _is_spaced(header: Header) -> bool:
    """Whether a space follows each separator, as it otherwise does only in prose."""
    return header.text.count(f"{header.separator} ") >= max(len(header.names) - 1, 1)


def split_rows(
    path: str | Path, header: Header, lines: Iterable[str], least: int, escape: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row under a header. A row has `least` separators or more.

    A stray quote makes one cell of the rows that follow it. Such a cell differs from a long note
    in that it has a row's separators, with no space after them unless the header has one too.
    """
    separator = header.separator
    spaced = separator == "\t" or len(header.names) == 1 or _is_spaced(header)
    between_cells = re.compile(re.escape(separator) + ("" if spaced else "(?! )"))
    sentinel = "\0"  # only a quote left open can swallow this last line
    reader = csv.reader(
        chain(lines, [sentinel]), delimiter=separator, skipinitialspace=True, escapechar=escape
    )
    end = header.end
    for cells in reader:
        line = end + 1
        end = header.end + reader.line_num
        if end > line:
            for cell in (cell for cell in cells if "\n" in cell or sentinel in cell):
                if cell.endswith(sentinel) or len(between_cells.findall(cell)) >= least:
                    raise InputError(
                        f"{path}, line {line}: a double quote is opened and not closed in this row"
                    )
        if not line % ROWS_PER_CHECK:
            check_deadline()
        yield line, cells
