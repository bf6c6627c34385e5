"""Visits as rows of (visitor, period, site), and the plain tables that hold them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.formats.dates import day_of, first_day, readings, spelled_out, standard_name
from qrgame.formats.layout import plain_name
from qrgame.formats.periods import Grouping
from qrgame.formats.tables import ANSWERS, Table, as_number, find_table
from qrgame.formats.text import Pages
from qrgame.game.names import folded, some
from qrgame.runtime.errors import InputError

KEYS = ("visitor", "period", "site")
SHAPES = (KEYS, ("visitor", "site"), ("visitor", "period"), ("visitor",))
"""The columns that make a header: the dates may go by any name, and each site may be a column."""
NOWHERE = ""
"""The site of a visitor who went nowhere."""
NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "none", "-")
CHOSEN = ("chosen", "visited", "count", "visits", "visit count", "selected", "choice")
AVAILABLE = ("available", "availability", "avail", "av", "open", "closed", "offered", "in stock")
AROUND_A_TITLE = re.compile(r"^(is|was|n|num|number of) | ?(\?|\(.*)")
"""What makes "Visited? (Y/N)" of visited, and "n visits" of visits."""
WEEKDAY = re.compile("(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?", re.IGNORECASE)
MIXED_CASE_CODE = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.+[A-Z])\w+")
NAMES_PERIODS = re.compile("period|week|month|round")
"""Under any other title, dates are the days of visits."""
PART_OF = {"day": ("month", "year"), "week": ("year",), "month": ("year",)}
LEAST_FULL_TABLE = 10
"""In fewer rows, every visitor may well have been to every site."""


@dataclass(frozen=True)
class Filters:
    """What to take from a file of visits."""

    columns: Mapping[str, str]
    """The user's own titles."""
    listed: Collection[str] = ()
    """The folded names on the site list. These sites are always kept."""
    county: Sequence[str] = ()
    since: date = date.min
    until: date = date.max
    personal: bool = False

    @property
    def by_date(self) -> bool:
        return (self.since, self.until) != (date.min, date.max)


@dataclass
class Visits:
    """What the files of visits have said so far. Each reader adds its own file's."""

    visitors: list[str] = field(default_factory=list)
    periods: list[str] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)
    """These three have an entry for each row. Dates are in standard spelling."""
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each site that was named, visited or not. eBird gives each a label and a position."""
    are_days: bool = False
    """Whether some file says that its dates are the days of visits, and not names of periods."""
    counties: set[str] = field(default_factory=set)
    """eBird's folded county codes, kept or not."""
    notes: list[str] = field(default_factory=list)


def visitor_key(name: str) -> str:
    """Typed names vary in case, but in a code such as a0Bc3 the case may tell people apart."""
    return name if MIXED_CASE_CODE.fullmatch(name) else folded(name)


def add_plain_visits(
    visits: Visits, path: str | Path, pages: Pages, filters: Filters, grouping: Grouping
) -> None:
    """From a list of visits, a row for each site with its answer, or a column for each site."""
    own = {name: title for name, title in filters.columns.items() if name != "reward"}
    table = find_table(path, pages, SHAPES, own)
    if missing := own.keys() - table.columns.keys():
        raise InputError(f"{path}: no column is called {own[min(missing)]!r}")
    table = _with_periods(table, wants_dates=grouping.asked or bool(grouping.starts))
    _check_periods(table, filters, grouping)
    is_wide = "site" not in table.columns
    if is_wide:
        table = _from_wide(table, visits.notes)
    if filters.by_date:
        table = _within(table, filters.since, filters.until)
    _check_names(table, filters.listed)
    _check_all_available(table)
    sites = table.columns["site"]
    visits.details |= {site: visits.details.get(site, {}) for site in dict.fromkeys(sites) if site}
    if column := _titled(table, CHOSEN):
        sites = _chosen_sites(table, column)
        if not is_wide and sites != table.columns["site"]:
            visits.notes.append(f"Rows where {table.titles[column]!r} is 0 or no are not visits.")
    else:
        _check_not_full(table)
    visits.visitors += table.columns["visitor"]
    visits.periods += table.columns["period"]
    visits.sites += sites
    visits.are_days |= not NAMES_PERIODS.search(plain_name(table.titles["period"]))


def _with_periods(table: Table, wants_dates: bool) -> Table:
    """The one column of dates serves if there are no periods, or if they are not the ones meant."""
    dated = [name for name, cells in table.columns.items() if any(readings(cells[0]))]
    labels = table.columns.get("period")
    if len(dated) == 1 and (not labels or wants_dates or WEEKDAY.fullmatch(labels[0])):
        table.columns["period"] = table.columns.pop(dated[0])
        table.titles["period"] = table.titles[dated[0]]
    elif not labels:
        raise InputError(
            f"{table.path}: needs a column called period, or just one column of dates; map "
            "another header, as in --column period=Round"
        )
    return table.having(period=spelled_out(table.text("period"), table.path))


def _check_periods(table: Table, filters: Filters, grouping: Grouping) -> None:
    """Refuse labels that would put visits of different times in one period, or the reverse."""
    labels = table.columns["period"]
    title = table.titles["period"]
    distinct = dict.fromkeys(labels)
    for part in PART_OF.get(plain_name(title), ()):
        if len(set(zip(labels, table.columns.get(part, labels), strict=True))) > len(distinct):
            raise InputError(
                f"{table.path}: {title!r} has the same value in more than one {part}; "
                "put the whole date in one column"
            )
    undated = [label for label in distinct if not day_of(label)]
    needs_dates = grouping.asked or filters.by_date or len(undated) < len(distinct) / 2
    called_date = re.search("date|time|day", plain_name(title))
    for label in undated:
        is_known = first_day(label) or standard_name(label) in grouping.posted
        if needs_dates or (called_date and not is_known and _is_part_of_a_date(label)):
            reason = f"the period {label!r} is not a date, as 2026-04-13 is"
            raise table.fault_at("period", label, reason)
    if grouping.posted and not grouping.starts and not grouping.asked:  # names, or hours
        for label in distinct:
            if " " in label and day_of(label) and label not in grouping.posted:
                raise table.fault_at("period", label, f"the rewards have no period {label!r}")


def _is_part_of_a_date(label: str) -> bool:
    """As 7/4 and 7 April are, or else a count of days or seconds."""
    return bool(re.search(r"\d\W\d|\d{5}", label)) or any(readings(f"{label} 2000"))


def _within(table: Table, since: date, until: date) -> Table:
    labels = table.columns["period"]
    inside = {label for label in set(labels) if since <= (day_of(label) or date.min) <= until}
    return table.only(np.flatnonzero([label in inside for label in labels]))


def _from_wide(table: Table, notes: list[str]) -> Table:
    """A row for each visitor, period and site, from a column for each site."""
    long = table.long(["visitor", "period"], "chosen")
    is_answer = {site: set[bool]() for site in dict.fromkeys(long.columns["site"])}
    for site, cell in set(zip(long.columns["site"], long.columns["chosen"], strict=True)):
        is_answer[site].add(cell.lower() in ANSWERS or as_number(cell) in (0, 1))
    always = [site for site, kinds in is_answer.items() if kinds == {True}]
    never = [site for site, kinds in is_answer.items() if kinds == {False}]
    if never and len(always) > len(is_answer) / 2:
        raise InputError(
            f"{table.path}: most columns say yes or no for a site, but {never[0]!r} never does; "
            "delete it, or write 1 for a visit"
        )
    notes.append(f"Each column is read as a site: {some(list(is_answer))}.")
    return long


def _check_names(table: Table, listed: Collection[str]) -> None:
    """Refuse a cell that stands for no visitor or site, or for several."""
    for column, if_none, unless in (
        ("visitor", "Give each visitor a name or a number", ""),
        ("site", "Leave the cell empty for a visitor who went nowhere", ", or list it in --sites"),
    ):
        cells = table.text(column, blanks=column == "site")
        names = {folded(name): name for name in dict.fromkeys(cells) if name}
        for key, name in names.items():
            if column == "site" and key in listed:
                continue
            if key in NO_VALUE:
                advice = if_none
            elif _is_a_list(key, names):
                advice = f"Give each of several {column}s a row of its own"
            else:
                continue
            raise table.fault_at(column, name, f"is {name!r} a {column}? {advice}{unless}")


def _is_a_list(name: str, known: Collection[str]) -> bool:
    """As a form's tick boxes give, or a shared outing. "Smith, Jo" may stand beside a Jo."""
    parts = [part.strip() in known for part in re.split("[,;|]", name)]
    return len(parts) > 1 and (any(parts) if "|" in name else all(parts))


def _titled(table: Table, titles: Sequence[str]) -> str | None:
    """The column with the earliest of these titles, in its shortest wording."""
    longest_first = sorted(table.columns, key=len, reverse=True)
    bare = {AROUND_A_TITLE.sub("", name): name for name in longest_first}
    return next((bare[title] for title in titles if title in bare), None)


def _says_yes_and_no(cells: list[str]) -> bool:
    return {ANSWERS.get(folded(cell) or "no") for cell in set(cells)} >= {True, False}


def _check_all_available(table: Table) -> None:
    if (column := _titled(table, AVAILABLE)) and _says_yes_and_no(table.columns[column]):
        raise InputError(
            f"{table.path}: {table.titles[column]!r} says that some sites could not be chosen, "
            "which would pass for a lack of interest. Delete that column, and give the closures, "
            "which hold for all visitors, as period,site rows in --closed"
        )


def _chosen_sites(table: Table, column: str) -> list[str]:
    """Each row's site if this column says that it was visited, and else NOWHERE."""
    sites = table.columns["site"]
    cells = table.columns[column]
    sited = [row for row, site in enumerate(sites) if site]
    first_row = {cells[row]: row for row in reversed(sited)}
    counts = {cell: ANSWERS.get(cell.lower(), as_number(cell)) for cell in first_row}
    if "" in counts and {count for cell, count in counts.items() if cell} == {1}:
        counts[""] = 0  # an empty cell is a no only where the others are all ticks
    for cell, count in counts.items():
        if count is None or not count >= 0:
            raise table.fault(
                first_row[cell],
                f"the {column} {cell!r} is not yes, no or a count; if every row is a visit, "
                "rename that column",
            )
    return [site if counts.get(cell) else NOWHERE for site, cell in zip(sites, cells, strict=True)]


def _check_not_full(table: Table) -> None:
    """With a row for every site, some other column says which were visited."""
    answers = [name for name in table.columns if name not in KEYS]
    answers = [name for name in answers if _says_yes_and_no(table.columns[name])]
    if not answers or len(table.lines) < LEAST_FULL_TABLE:
        return
    sets = set(zip(table.columns["visitor"], table.columns["period"], strict=True))
    if len(table.lines) == len(sets) * len(set(table.columns["site"]) - {NOWHERE}):
        raise InputError(
            f"{table.path}: every visitor has a row for every site; if "
            f"{table.titles[answers[0]]!r} says which were visited, map it to chosen"
        )
