"""What held in each period: the rewards that were posted, and the sites that were closed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qrgame.formats.periods import DAYS, Calendar, Grouping, first_day
from qrgame.formats.tables import Table, read_table
from qrgame.game.names import Names, iso_date, lookalike, some, standard_periods
from qrgame.runtime.arrays import Floats, Ints, Sets


def read_history(
    table: Table, periods: Sequence[str], sites: Names, grouping: Grouping | None = None
) -> tuple[Floats, list[str]]:
    """Periods by sites, and notes. Rows for other sites are passed over.

    With `grouping`, the periods came from it, and each gets the rewards that ran at the time.
    """
    labels, met = table.text("period"), periods
    if grouping and grouping.posted:
        table = table.having("period", [str(grouping.starts[label]) for label in labels])
        met = [str(grouping.posted.start(day)) for day in map(iso_date, periods) if day]
    place = {name: k for k, name in enumerate(dict.fromkeys(met))}
    rows = _periods(table, list(place), all_may_be_spare=False)
    columns, notes = _sites(table, sites, "Rewards")
    values = table.numbers("reward") + table.numbers("on top of", blank=0.0)
    used = np.flatnonzero((rows >= 0) & (columns >= 0))
    posted = np.zeros((len(place), len(sites.names)))
    posted[rows[used], columns[used]] = values[used]
    clashes = used[posted[rows[used], columns[used]] != values[used]]
    if len(clashes):
        raise table.fault(clashes[0], "another line gives this period and site a different reward")
    named = set(rows.tolist())
    if bare := [name for name, k in place.items() if k not in named]:
        notes.append(f"Periods with no rewards, which count as zero: {some(bare)}.")
    if spare := list(dict.fromkeys(labels[row] for row in np.flatnonzero(rows < 0))):
        notes.append(f"Periods with rewards but no visits, which are not used: {some(spare)}.")
    return posted[[place[name] for name in met]], notes


def read_mean_rewards(path: str | Path, sites: Names) -> Floats:
    """Each site's mean over the periods of a history, or its row in a table with no periods.

    Of a sheet that was itself made on top of something, only that counts.
    """
    table = read_table(path, "site", "reward")
    labels = table.columns.setdefault("period", ["all"] * len(table.lines))
    if standing := table.columns.pop("on top of", None):
        cells = zip(standing, table.columns["reward"], strict=True)
        table.columns["reward"] = [stays or posted for stays, posted in cells]
    for name in dict.fromkeys(table.text("site")):
        sites.require(name, str(path))
    periods = set(standard_periods(labels, path).values())
    return read_history(table, sorted(periods), sites)[0].mean(axis=0)


def read_closures(
    table: Table, periods: Sequence[str], sites: Names, visited: Sets, grouping: Grouping | None
) -> tuple[Sets, list[str]]:
    """Periods by sites, as `visited` is, and notes."""
    labels, by_day = table.text("period"), False
    standard = standard_periods(labels, table.path)
    own = list(standard_periods(periods, table.path).values())
    starts = dict(zip(map(first_day, own), periods, strict=True))
    days = {label: first_day(period) for label, period in standard.items()}
    if None not in starts and len(starts) == len(periods) and all(days.values()):
        calendar = grouping.calendar if grouping else Calendar.through(filter(None, starts))
        falls = {label: calendar.start(day) for label, day in days.items() if day}
        by_day = falls != days
        table = table.having("period", [starts.get(falls[k], str(falls[k])) for k in labels])
    rows = _periods(table, periods, all_may_be_spare=True)
    columns, notes = _sites(table, sites, "Closures")
    used = np.flatnonzero((rows >= 0) & (columns >= 0))
    closed = np.zeros_like(visited)
    closed[rows[used], columns[used]] = True
    if len(clashes := used[visited[rows[used], columns[used]]]) and not by_day:
        raise table.fault(clashes[0], "this site has visits in this period, so it was not closed")
    if partly := (closed & visited).sum():
        notes.append(
            f"Closures for part of a period that has visits, which count as open: {partly}."
        )
    return closed & ~visited, notes


def _sites(table: Table, sites: Names, what: str) -> tuple[Ints, list[str]]:
    site_at = {name: sites.find(name) for name in set(table.text("site"))}
    others = sum(place < 0 for place in site_at.values())
    notes = [f"{what} are not used for {others} of the sites named, which are not kept."]
    places = np.array([site_at[name] for name in table.columns["site"]], dtype=np.int64)
    return places, notes if others else []


def _periods(table: Table, periods: Sequence[str], all_may_be_spare: bool) -> Ints:
    """Where each row's period stands, or -1 for one with no visits. A slip is an error."""
    labels = table.text("period")
    standard = standard_periods(labels, table.path)
    own = standard_periods(periods, table.path)
    period_at = {own[name]: place for place, name in enumerate(periods)}
    named = set(standard.values())
    bare = [name for name in periods if own[name] not in named]
    unmatched, days = len(bare) == len(periods), [iso_date(name) for name in periods]
    weekdays = {day.weekday() for day in days if day}
    for label in (label for label, period in standard.items() if period not in period_at):
        day = iso_date(standard[label])
        if day and len(weekdays) == 1 and len(periods) > 2 and day.weekday() not in weekdays:
            why = f"it is a {day:%A}, and their weeks start on {DAYS[min(weekdays)].title()}"
            why += ". If the visits' periods are days, group them by week"
        elif (not any(days) if day else all(days)) or (unmatched and not all_may_be_spare):
            why = f"theirs are {some(periods, 3)}"
        elif not day and (meant := lookalike(label, bare, by_number=True)):
            why = f"did you mean {meant!r}?"
        else:
            continue
        raise table.fault(labels.index(label), f"no visits have the period {label!r}; {why}")
    return np.array([period_at.get(standard[label], -1) for label in labels], dtype=np.int64)
