"""What held in each period: the rewards that were posted, and the sites that were closed.

Each comes as a table with a period and a site in every row, and leaves as periods by sites.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qrgame.formats.dates import first_day, iso_date, spelled_out, standard_name
from qrgame.formats.periods import Calendar
from qrgame.formats.tables import Table, looked_up, numbered, read_table
from qrgame.game.names import Names, chronological, lookalike, some
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import InputError


def read_rewards(path: str | Path, columns: Mapping[str, str]) -> Table:
    """From a row for each period and site, or a column for each site."""
    table = read_table(path, "period", "site", "reward", or_just=["period"], columns=columns)
    missing = {"site", "reward"} - table.columns.keys()
    if len(missing) == 1:
        raise InputError(f"{path}: no column is called {missing.pop()}")
    table = table.long(["period"], "reward") if missing else table
    return _standard(table, table.numbers("reward") + table.numbers("on top of", blank=0.0))


def read_closures(path: str | Path, columns: Mapping[str, str]) -> Table:
    table = read_table(path, "period", "site", columns=columns, empty=True)
    return table.having(period=spelled_out(table.text("period"), table.path))


def _standard(table: Table, rewards: Floats) -> Table:
    """With dates and numbers spelled so that it can join a file that spelled them otherwise."""
    periods = spelled_out(table.text("period"), table.path)
    return table.having(period=periods, reward=list(map(str, rewards.tolist())))


def read_mean_rewards(path: str | Path, sites: Names) -> Floats:
    """Each site's mean over the periods of a history, or its row in a table with no periods.

    Of a sheet that was itself made on top of something, only that counts.
    """
    table = read_table(path, "site", "reward")
    table.columns.setdefault("period", ["all"] * len(table.lines))
    standing = table.numbers("on top of", blank=np.nan)
    table = _standard(table, np.where(np.isnan(standing), table.numbers("reward"), standing))
    looked_up(lambda name: sites.require(name, str(path)), table.text("site"))
    _, periods = numbered(table.columns["period"], standard_name)
    return posted_rewards(table, periods, sites)[0].mean(axis=0)


def posted_rewards(
    table: Table, periods: Sequence[str], sites: Names, calendar: Calendar | None = None
) -> tuple[Floats, list[str]]:
    """Periods by sites, and notes. Rows for other sites are passed over.

    With the rewards' `calendar`, the periods are dates, and each gets what ran at the time.
    """
    labels = table.columns["period"]
    if calendar:
        table = table.having(period=calendar.periods(labels))
        periods = calendar.periods(periods)
    repeats, distinct = numbered(periods, standard_name, chronological)
    rows = _period_rows(table, distinct, must_match=True)
    columns, notes = _site_columns(table, sites, "Rewards")
    values = np.array(table.columns["reward"], dtype=float)
    used = np.flatnonzero((rows >= 0) & (columns >= 0))
    posted = np.zeros((len(distinct), len(sites.names)))
    posted[rows[used], columns[used]] = values[used]
    if len(clashes := used[posted[rows[used], columns[used]] != values[used]]):
        raise table.fault(clashes[0], "another line gives this period and site a different reward")
    if bare := [distinct[row] for row in np.setdiff1d(range(len(distinct)), rows)]:
        notes.append(f"Periods with no rewards, which count as zero: {some(bare)}.")
    if spare := list(dict.fromkeys(labels[row] for row in np.flatnonzero(rows < 0))):
        notes.append(f"Periods with rewards but no visits, which are not used: {some(spare)}.")
    return posted[repeats], notes


def closed_sites(
    table: Table, periods: Sequence[str], sites: Names, visited: Sets, calendar: Calendar | None
) -> tuple[Sets, list[str]]:
    """Periods by sites, as `visited` is, and notes. `calendar` is what grouped the visits."""
    starts = set(filter(None, map(first_day, periods)))
    whole_periods = True
    if len(starts) == len(periods):
        calendar = calendar or Calendar.through(starts)
        days = filter(None, map(first_day, set(table.columns["period"])))
        whole_periods = all(calendar.start(day) == day for day in days)
        table = table.having(period=calendar.periods(table.columns["period"]))
        periods = calendar.periods(periods)
    rows = _period_rows(table, periods, must_match=False)
    columns, notes = _site_columns(table, sites, "Closures")
    used = np.flatnonzero((rows >= 0) & (columns >= 0))
    closed = np.zeros_like(visited)
    closed[rows[used], columns[used]] = True
    if whole_periods and len(clashes := used[visited[rows[used], columns[used]]]):
        raise table.fault(clashes[0], "this site has visits in this period, so it was not closed")
    if partly := (closed & visited).sum():
        notes.append(
            f"Closures for part of a period that has visits, which count as open: {partly}."
        )
    return closed & ~visited, notes


def _site_columns(table: Table, sites: Names, what: str) -> tuple[Ints, list[str]]:
    cells = table.text("site")
    others = sum(sites.find(name) < 0 for name in set(cells))
    note = f"{what} are not used for {others} of the sites named, which are not kept."
    return looked_up(sites.find, cells), [note] if others else []


def _period_rows(table: Table, periods: Sequence[str], must_match: bool) -> Ints:
    """Where each row's period stands, or -1 for one with no visits.

    A slip is an error. With `must_match`, so is a table in which no period has visits.
    """
    labels = table.columns["period"]
    places = {standard_name(name): place for place, name in enumerate(periods)}
    rows = looked_up(lambda label: places.get(standard_name(label), -1), labels)
    bare = [periods[row] for row in np.setdiff1d(range(len(periods)), rows)]
    kinds = {bool(iso_date(period)) for period in periods}
    for label in dict.fromkeys(labels[row] for row in np.flatnonzero(rows < 0)):
        is_date = bool(iso_date(label))
        if is_date not in kinds or (must_match and len(bare) == len(periods)):
            hint = f"theirs are {some(periods, 3)}"
        elif not is_date and (meant := lookalike(label, bare, by_number=True)):
            hint = f"did you mean {meant!r}?"
        else:
            continue
        raise table.fault_at("period", label, f"no visits have the period {label!r}; {hint}")
    return rows
