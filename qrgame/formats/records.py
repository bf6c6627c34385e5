"""Records from an organiser's files: visits, past rewards, features and a site list."""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.formats.ebird import HEADER_LINES, read_ebird
from qrgame.formats.history import read_closures, read_history
from qrgame.formats.periods import Grouping
from qrgame.formats.sites import (
    kept_sites,
    labelled,
    listed_details,
    new_sites,
    read_features,
    site_columns,
)
from qrgame.formats.tables import Table, find_table
from qrgame.formats.text import opened, sheets
from qrgame.formats.visits import SHAPES, Filters, Visits, plain_visits
from qrgame.game.names import Names, as_date, folded, natural, some
from qrgame.game.records import Records
from qrgame.game.schema import MAX_SITES, SiteDetails
from qrgame.runtime.errors import InputError

Paths = str | Path | Sequence[str | Path]
MAX_CELLS = 1_000_000_000
"""Sets times sites: a byte each."""


def read_records(
    visits: Paths,
    *,
    rewards: Paths | None = None,
    closed: Paths | None = None,
    features: str | Path | None = None,
    sites: str | Path | None = None,
    county: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    top: int | None = None,
    group_by: str | None = None,
    week_start: str | None = None,
    columns: Mapping[str, str] | None = None,
    personal: bool = False,
) -> Records:
    """Read a table of visits or an eBird download, with the tables that go with it.

    Dated visits fall into the rewards' periods, or else weeks, unless `group_by` is "day", "week"
    or "month". `columns` maps other headers, as {"visitor": "Name"} does. `top` keeps the most
    visited sites. `county` and `personal` are for eBird, of which only hotspots are kept unless
    `personal`. Sites on the list `sites` are always kept.
    """
    if top is not None and top < 1:
        raise InputError("top: must be at least 1")
    columns = dict(columns or {})
    if unknown := columns.keys() - {*SHAPES[0], "chosen", "reward"}:
        raise InputError(
            f"columns: {min(unknown)!r} is not visitor, period, site, chosen or reward"
        )
    site_list, feature_table = (_table(path, columns, ["site"]) for path in (sites, features))
    history = _history(rewards, columns)
    closures = _table(closed, columns, ["period", "site"], empty=True)
    listed = listed_details(site_list) if site_list else {}
    filters = Filters(
        Grouping(history, group_by, week_start),
        {folded(name) for name in listed},
        [county] if isinstance(county, str) else county,
        as_date(str(since), "since") if since else date.min,
        as_date(str(until), "until") if until else date.max,
        personal,
    )
    found = _read_visits(visits, filters, columns)
    kept = kept_sites(found, listed, top)
    # eBird's filters and `top` leave sites out on purpose, which other files may still name.
    if found.details is None and top is None:
        for table in filter(None, (None if site_list else feature_table, history)):
            kept |= {name: {} for name in new_sites(table, kept)}
        if closures:  # only to catch slips: a closure is no reason to plan for a site
            new_sites(closures, kept, some_known=False)
    names = labelled({name: kept[name] for name in sorted(kept, key=natural)})
    keys = _by_period(visits, found, names, history, closures)
    details = site_columns(kept, names)
    if (unvisited := ~keys["sets"].any(axis=0)).any():
        nobody = list(compress(names.names, unvisited))
        keys["notes"].append(f"Sites that nobody has visited: {some(nobody)}.")
        details["unvisited"] = unvisited.tolist()
    if feature_table:
        keys["features"], keys["feature_names"], said = read_features(
            feature_table, names, is_site_list=features == sites
        )
        keys["notes"] += said
    return Records(**keys, details=SiteDetails(**details))


def read_held_out(
    path: str | Path, like: Records, rewards: Paths | None = None, **reading: Any
) -> Records:
    """A second file of visits, on the sites of `like`, given the options that it was read with.

    Those that choose among visits, such as `until`, do not apply.
    """
    columns, names = reading.get("columns") or {}, Names(like.sites, like.details.label)
    history = _history(rewards, columns)
    grouping = Grouping(history, reading.get("group_by"), reading.get("week_start"))
    found = _read_visits(path, Filters(grouping, set(map(folded, like.sites))), columns)
    closures = _table(reading.get("closed"), columns, ["period", "site"], empty=True)
    keys = _by_period(path, found, names, history, closures)
    if others := sum(place < 0 for place in map(Names(like.sites).find, found.sites)):
        keys["notes"].append(
            f"Visits in {path} are not used for {others} sites that the fit lacks."
        )
    return Records(
        **keys, features=like.features, feature_names=like.feature_names, details=like.details
    )


def _table(
    path: Paths | None, columns: Mapping[str, str], *shapes: list[str], empty: bool = False
) -> Table | None:
    if not path:
        return None
    if not isinstance(path, str | Path):
        if len(path) == 1:
            return _table(path[0], columns, *shapes, empty=empty)
        return _joined([_table(each, columns, *shapes, empty=empty) for each in path])
    own = {name: title for name, title in columns.items() if name in shapes[0]}
    with opened(path) as file:
        return find_table(path, sheets(path, file), shapes, own, empty)


def _joined(tables: list[Any]) -> Table:
    titles = {name: title for table in tables for name, title in table.titles.items()}
    columns = {
        name: [
            cell for table in tables for cell in table.columns.get(name, [""] * len(table.lines))
        ]
        for name in dict.fromkeys(name for table in tables for name in table.columns)
    }
    lines = [line for table in tables for line in table.lines]
    return Table(" and ".join(str(table.path) for table in tables), columns, titles, lines)


def _history(path: Paths | None, columns: Mapping[str, str]) -> Table | None:
    table = _table(path, columns, ["period", "site", "reward"], ["period"])
    missing = {"site", "reward"} - table.columns.keys() if table else set()
    if len(missing) == 1:
        raise InputError(f"{path}: no column is called {missing.pop()}")
    return table.long(["period"], "reward") if table and missing else table


def _read_visits(path: Paths, filters: Filters, columns: Mapping[str, str]) -> Visits:
    if not isinstance(path, str | Path):
        if len(path) > 1:
            tables = [_table(each, columns, list(SHAPES[0])) for each in path]
            return plain_visits(_joined(tables), filters)
        path = path[0]
    with opened(path) as file:
        # A download may be gigabytes long, and a damaged byte in a comment must not stop it.
        head = list(islice(file, HEADER_LINES))
        if found := read_ebird(path, chain(head, file), filters):
            return found
        pages = sheets(path, chain(head, file))
    for page, lines in pages.items():  # homes stay private in a download that was saved again
        if found := read_ebird(page, iter(lines), filters):
            return found
    own = {name: title for name, title in columns.items() if name != "reward"}
    table = find_table(path, pages, SHAPES, own)
    for name in own.keys() - table.columns.keys():
        raise InputError(f"{path}: no column is called {own[name]!r}")
    return plain_visits(table, filters)


def _by_period(
    path: Paths, found: Visits, names: Names, history: Table | None, closures: Table | None
) -> dict[str, Any]:
    """The arguments of Records that have a row for each set or for each period."""
    visitor, period, site = found.rows.T
    column = np.array([*map(Names(names.names).find, found.sites), -1])[site]
    # Records with no empty set are silent on those who went nowhere: a filter must not add any.
    if (site >= 0).all():
        visitor, period, column = (each[column >= 0] for each in (visitor, period, column))
    if not (went := column >= 0).any():
        raise InputError(" ".join([f"{path}: no visit to any site is left.", *found.notes]))
    pairs, row = np.unique(visitor * len(found.periods) + period, return_inverse=True)
    shape = len(pairs), len(names.names)
    if shape[1] > MAX_SITES or shape[0] * shape[1] > MAX_CELLS:
        raise InputError(
            f"{path}: {shape[0]:,} sets by {shape[1]:,} sites is past the limit of {MAX_SITES:,} "
            f"sites or {MAX_CELLS:,} cells; keep the most visited sites, a county or fewer dates"
        )
    sets = np.zeros(shape, dtype=bool)
    sets[row[went], column[went]] = True
    visitors, periods = np.divmod(pairs, len(found.periods))
    used, periods = np.unique(periods, return_inverse=True)
    labels = [found.periods[place] for place in used]
    notes = [found.grouping.note(), *found.notes] if found.grouping else list(found.notes)
    keys = {"sets": sets, "visitors": visitors, "periods": periods, "period_names": labels}
    if history:
        keys["rewards"], said = read_history(history, labels, names, found.grouping)
        notes += said
    if closures and closures.lines:
        visited = np.zeros((len(labels), shape[1]), dtype=bool)
        visited[periods[row[went]], column[went]] = True
        keys["closed"], said = read_closures(closures, labels, names, visited, found.grouping)
        notes += said
    return keys | {"sites": names.names, "notes": notes}
