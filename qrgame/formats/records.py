"""Records from an organiser's files: visits, past rewards, closures, features and a site list.

Each file is read by itself. The visits are then joined and grouped into periods, the sites are
chosen, and the rewards and closures are lined up with both.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from qrgame.formats import history
from qrgame.formats import sites as site_tables
from qrgame.formats.dates import as_date, standard_name
from qrgame.formats.ebird import add_ebird_visits
from qrgame.formats.layout import MOST_TITLE_LINES
from qrgame.formats.periods import Grouping
from qrgame.formats.tables import Table, looked_up, numbered, read_table
from qrgame.formats.text import as_pages, opened
from qrgame.formats.visits import KEYS, NOWHERE, Filters, Visits, add_plain_visits, visitor_key
from qrgame.game.names import Names, chronological, folded, natural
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
    """Read tables of visits or eBird downloads, with the tables that go with them.

    `visits`, `rewards` and `closed` are each one file or several. Dated visits fall into the
    rewards' periods, or else weeks, unless `group_by` is "day", "week" or "month". `columns` maps
    other headers, as {"visitor": "Name"} does. `top` keeps the most visited sites. `county` and
    `personal` are for eBird, of which only hotspots are kept unless `personal`. Sites on the list
    `sites` are always kept.
    """
    if top is not None and top < 1:
        raise InputError("top: must be at least 1")
    columns = columns or {}
    site_list = read_table(sites, "site", columns=columns) if sites else None
    listed = site_tables.listed_details(site_list) if site_list else {}
    feature_table = read_table(features, "site", columns=columns) if features else None
    filters = Filters(
        columns=columns,
        listed=set(map(folded, listed)),
        county=[county] if isinstance(county, str) else county,
        since=as_date(str(since), "since") if since else date.min,
        until=as_date(str(until), "until") if until else date.max,
        personal=personal,
    )
    files = _Files(visits, rewards, closed, filters, group_by, week_start)
    kept = site_tables.kept_sites(files.visits, listed, top)
    # eBird's filters and `top` leave sites out on purpose, which other files may still name.
    if not files.visits.counties and top is None:
        for table in filter(None, (None if site_list else feature_table, files.rewards)):
            kept |= site_tables.new_sites(table, kept)
        if files.closures:  # only to catch slips: a closure is no reason to plan for a site
            site_tables.new_sites(files.closures, kept, some_known=False)
    names = site_tables.labelled({name: kept[name] for name in sorted(kept, key=natural)})
    keys = files.on_sites(names)
    details = site_tables.site_columns(kept, names)
    if (unvisited := ~keys["sets"].any(axis=0)).any():
        details["unvisited"] = unvisited.tolist()
    if feature_table:
        keys["features"], keys["feature_names"], notes = site_tables.read_features(
            feature_table, names, is_site_list=features == sites
        )
        keys["notes"] += notes
    return Records(**keys, details=SiteDetails(**details))


def read_held_out(
    visits: Paths, like: Records, rewards: Paths | None = None, **options: Any
) -> Records:
    """More visits, on the sites of `like`, given the options that it was read with.

    Those that choose among visits, such as `until`, do not apply.
    """
    filters = Filters(options.get("columns") or {}, listed=set(map(folded, like.sites)))
    grouping = options.get("group_by"), options.get("week_start")
    files = _Files(visits, rewards, options.get("closed"), filters, *grouping)
    keys = files.on_sites(Names(like.sites, like.details.label))
    if others := sum(place < 0 for place in map(Names(like.sites).find, files.visits.details)):
        keys["notes"].append(
            f"Visits in {files.name} are not used for {others} sites that the fit lacks."
        )
    return Records(
        **keys, features=like.features, feature_names=like.feature_names, details=like.details
    )


class _Files:
    """What the files say, with the visits in their periods."""

    def __init__(
        self,
        visits: Paths,
        rewards: Paths | None,
        closed: Paths | None,
        filters: Filters,
        group_by: str | None,
        week_start: str | None,
    ) -> None:
        if unknown := filters.columns.keys() - {*KEYS, "chosen", "reward"}:
            raise InputError(
                f"columns: {min(unknown)!r} is not visitor, period, site, chosen or reward"
            )
        self.name = " and ".join(map(str, _several(visits))) or "visits"
        self.rewards = _joined(history.read_rewards, rewards, filters.columns)
        self.closures = _joined(history.read_closures, closed, filters.columns)
        self.grouping = Grouping(self.rewards, group_by, week_start)
        self.visits = Visits()
        for path in _several(visits):
            self._add_visits(path, filters)
        for code in filters.county:
            if folded(code) not in self.visits.counties:
                raise InputError(
                    f"county: no eBird row has the COUNTY CODE {code!r}; one is like US-NY-109"
                )
        self.calendar = self.grouping.calendar(set(self.visits.periods), self.visits.are_days)
        if self.calendar:
            self.visits.periods = self.calendar.periods(self.visits.periods)

    def _add_visits(self, path: str | Path, filters: Filters) -> None:
        with opened(path) as file:
            # A download may be gigabytes long, and a damaged byte in a comment must not stop it.
            head = list(islice(file, MOST_TITLE_LINES))
            as_delivered = "\0" not in "".join(head)  # which a workbook and UTF-16 are not
            if as_delivered and add_ebird_visits(self.visits, path, chain(head, file), filters):
                return
            pages = as_pages(path, chain(head, file))
        # Homes stay private in a download that was saved again.
        downloads = [add_ebird_visits(self.visits, p, iter(pages[p]), filters) for p in pages]
        if not any(downloads):
            add_plain_visits(self.visits, path, pages, filters, self.grouping)

    def on_sites(self, sites: Names) -> dict[str, Any]:
        """The arguments of Records that have a row for each set or for each period."""
        keys = self._sets(sites)
        periods = keys["period_names"]
        notes = [self.grouping.note(self.calendar)] if self.calendar else []
        notes += dict.fromkeys(self.visits.notes)
        if self.rewards:
            posted = self.grouping.of_rewards() if self.calendar and self.grouping.starts else None
            keys["rewards"], said = history.posted_rewards(self.rewards, periods, sites, posted)
            notes += said
        if self.closures:
            visited = np.zeros((len(periods), len(sites.names)), dtype=bool)
            rows, columns = np.nonzero(keys["sets"])
            visited[keys["periods"][rows], columns] = True
            keys["closed"], said = history.closed_sites(
                self.closures, periods, sites, visited, self.calendar
            )
            notes += said
        return keys | {"sites": sites.names, "notes": notes}

    def _sets(self, sites: Names) -> dict[str, Any]:
        """One for each visitor and period."""
        visitors, _ = numbered(self.visits.visitors, visitor_key)
        periods, labels = numbered(self.visits.periods, standard_name, chronological)
        columns = looked_up(Names(sites.names).find, self.visits.sites)
        if not (went := columns >= 0).any():
            notes = " ".join(self.visits.notes)
            raise InputError(f"{self.name}: no visit to any site is left. {notes}".strip())
        # Records with no empty set are silent on those who went nowhere: a filter must add none.
        counted = went | (NOWHERE in self.visits.sites)
        pairs, rows = np.unique((visitors * len(labels) + periods)[counted], return_inverse=True)
        size = len(sites.names)
        if size > MAX_SITES or len(pairs) * size > MAX_CELLS:
            raise InputError(
                f"{self.name}: {len(pairs):,} sets by {size:,} sites is past the limit of "
                f"{MAX_SITES:,} sites or {MAX_CELLS:,} cells; keep the most visited sites, a "
                "county or fewer dates"
            )
        sets = np.zeros((len(pairs), size), dtype=bool)
        sets[rows[went[counted]], columns[went]] = True
        visitors, periods = np.divmod(pairs, len(labels))
        used, periods = np.unique(periods, return_inverse=True)
        names = [labels[place] for place in used]
        return {"sets": sets, "visitors": visitors, "periods": periods, "period_names": names}


def _several(paths: Paths | None) -> list[str | Path]:
    if not paths:
        return []
    return [paths] if isinstance(paths, str | PathLike) else list(paths)


def _joined(
    read: Callable[..., Table], paths: Paths | None, columns: Mapping[str, str]
) -> Table | None:
    """The rows of all these files, if there are any."""
    table = Table.joined([read(path, columns) for path in _several(paths)])
    return table if table.lines else None
