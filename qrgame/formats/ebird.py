"""eBird's Basic Dataset and Sampling Event Data, read a line at a time.

Personal locations are often homes. So no message here quotes a cell, and a row that is not kept
leaves nothing behind but a count.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cache, lru_cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from sys import intern

from qrgame.formats import layout
from qrgame.formats.dates import readings
from qrgame.formats.layout import Header, as_header
from qrgame.formats.tables import as_number
from qrgame.formats.text import decoded
from qrgame.formats.visits import Filters, Visits
from qrgame.game.names import folded, tidy
from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError

NEEDED = ("observer id", "site", "observation date")
"""LOCALITY ID goes by the name `site`, and LOCALITY by `label`, as in every table."""
OPTIONAL = ("locality type", "county code", "label", "latitude", "longitude", "common name")
REMEMBERED_PLACES = 100_000
"""Bounds the memory that other people's homes take."""


def add_ebird_visits(
    visits: Visits, path: str | Path, lines: Iterator[str], filters: Filters
) -> bool:
    """Whether it is an eBird file. If not, only a title's worth of lines has been read."""
    above: list[str] = []
    for number, line in enumerate(islice(lines, layout.MOST_TITLE_LINES), 1):
        if header := as_header([line], number, NEEDED):
            layout.check_title(path, above, header)
            _check_columns(path, header, filters)
            _add_rows(visits, path, header, lines, filters)
            return True
        if as_header([line], number, ["observation date", "locality type"]):
            raise InputError(f"{path}: an eBird file needs OBSERVER ID and LOCALITY ID")
        if as_header([line], number, ["submission id", "location id"]):
            raise InputError(
                f"{path} is one person's export from eBird, which cannot tell homes from hotspots; "
                "download the Basic Dataset, which has every observer"
            )
        above.append(line)
    return False


def _check_columns(path: str | Path, header: Header, filters: Filters) -> None:
    if "locality type" not in header.names and not (filters.personal or filters.listed):
        raise InputError(
            f"{path} has no LOCALITY TYPE, so homes cannot be told from hotspots; give a site "
            "list, or ask for personal locations too"
        )
    if filters.county and "county code" not in header.names:
        raise InputError(f"county: {path} has no COUNTY CODE")


def _add_rows(
    visits: Visits, path: str | Path, header: Header, lines: Iterable[str], filters: Filters
) -> None:
    counties = set(map(folded, filters.county))

    @lru_cache(maxsize=REMEMBERED_PLACES)
    def why_not(site: str, kind: str, county: str) -> str:
        visits.counties.add(folded(county))
        if folded(site) in filters.listed:
            return ""
        if counties and folded(county) not in counties:
            return "in other counties"
        return "" if filters.personal or folded(kind) == "h" else "at places that are not hotspots"

    clean = cache(tidy)
    left_out: Counter[str] = Counter()
    species: set[str] = set()
    found: dict[tuple[str, str, date], None] = {}
    previous = None
    for number, day, cells in _rows(path, header, lines, left_out):
        observers, site, _, kind, county, label, latitude, longitude, bird = cells
        species.add(bird)
        inside = filters.since <= day <= filters.until
        if reason := why_not(site, kind, county) if inside else "on other dates":
            left_out[reason] += 1
        elif previous != (observers, site, day):  # there is a row for each species
            previous = observers, site, day
            found[intern(observers), intern(site), day] = None
            where = f"{path}, line {number}:"
            if not clean(site) or not observers.strip():
                raise InputError(f"{where} OBSERVER ID or LOCALITY ID is empty")
            if not visits.details.get(clean(site)):
                visits.details[clean(site)] = {
                    "label": tidy(decoded(label, f"{where} LOCALITY")) or None,
                    "latitude": _degrees(latitude, 90, f"{where} LATITUDE"),
                    "longitude": _degrees(longitude, 180, f"{where} LONGITUDE"),
                }
    spelling = cache(str)
    for observers, site, day in found:
        # Shared checklists have a row for each observer, unless a tool has joined them.
        for observer in observers.split(","):
            visits.visitors.append(clean(observer))
            visits.periods.append(spelling(day))
            visits.sites.append(clean(site))
    visits.are_days = True
    visits.notes += [f"eBird rows left out: {n:,} {reason}." for reason, n in left_out.items()]
    if len(species) == 1 and "" not in species:
        visits.notes.append(
            "The download holds one species, so it is not all birding: it shows only where that "
            "bird was seen. Download all species, or the sampling event data."
        )


def _degrees(cell: str, most: float, where: str) -> float | None:
    value = as_number(tidy(cell))
    if cell.strip() not in ("", "NA") and not (value is not None and abs(value) <= most):
        raise InputError(f"{where} is not a number of degrees")
    return value


def _rows(
    path: str | Path, header: Header, lines: Iterable[str], left_out: Counter[str]
) -> Iterator[tuple[int, date, tuple[str, ...]]]:
    """Each row's line number, its date, and the cells of NEEDED and OPTIONAL."""
    names = header.names
    places = [names.index(name) if name in names else -1 for name in NEEDED + OPTIONAL]
    pick = itemgetter(*places)
    last = max(places)
    date_at = names.index("observation date")
    free_text = [k for k, name in enumerate(names[:date_at]) if re.search("comments|^label$", name)]
    as_day = cache(_day)
    for number, cells in _cells(path, header, lines, last + 1):
        if not number % layout.ROWS_PER_CHECK:
            check_deadline()
        if len(cells) <= last:
            if tidy("".join(cells)):
                left_out["that are cut short"] += 1
            continue
        day = as_day(cells[date_at])
        if day is None:
            is_header = layout.plain_name(cells[date_at]) == "observation date"
            if is_header or not "".join(cells).strip():
                continue
            # Tabs in typed text push the later cells to the right.
            cells = "\t".join(cells).split("\t")
            while day is None and free_text and len(cells) > last + 1:
                del cells[free_text[0] + 1]
                day = as_day(cells[date_at])
            if day is None:
                raise InputError(f"{path}, line {number}: OBSERVATION DATE is not YYYY-MM-DD")
        cells.append("")  # what an absent column reads
        yield number, day, pick(cells)


def _cells(
    path: str | Path, header: Header, lines: Iterable[str], wanted: int
) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells. Only the first `wanted` are sure to be split."""
    quoted = '"' in header.text
    if header.separator == "\t" and not quoted:  # as delivered: a quote is only a character
        return enumerate((line.split("\t", wanted) for line in lines), header.end + 1)
    # R's write.table puts a backslash before a quote, and a row name before the columns.
    width = len(header.names)
    escape = "\\" if header.separator == "\t" else None
    rows = layout.split_rows(path, header, lines, least=width - 1, escape=escape)
    if quoted and header.names[0]:
        return ((k, row[1:] if len(row) > width and row[0].isdigit() else row) for k, row in rows)
    return rows


def _day(cell: str) -> date | None:
    """None too if day and month could be either way round."""
    days = set(readings(tidy(cell))) - {None}
    return days.pop() if len(days) == 1 else None
