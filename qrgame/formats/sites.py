"""Which sites the records have, and what the site list and the features say of each."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from qrgame.formats.tables import ANSWERS, Table, as_number, numbered
from qrgame.formats.visits import Visits, visitor_key
from qrgame.game.names import Names, folded, lookalike, natural, some
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError

Sites = dict[str, dict[str, Any]]
"""Each site's name, with those of its details that are known."""
DETAILS = {"label": None, "latitude": None, "longitude": None, "rewardable": True}
"""With the value of each where it is not given."""


def labelled(sites: Sites) -> Names:
    return Names(list(sites), [details.get("label") or name for name, details in sites.items()])


def listed_details(table: Table) -> Sites:
    sites = table.text("site")
    table.places(Names(numbered(sites)[1]))  # no site twice
    columns: dict[str, Sequence[Any]] = {"label": table.text("label", blanks=True)}
    for key, most in (("latitude", 90), ("longitude", 180)):
        degrees = table.numbers(key, blank=np.nan)
        if (np.abs(degrees) > most).any():
            raise table.fault(np.argmax(np.abs(degrees) > most), f"the {key} is beyond {most}")
        columns[key] = ["" if np.isnan(each) else each for each in degrees.tolist()]
    if "rewardable" in table.columns:
        answers = [ANSWERS.get(folded(cell)) for cell in table.columns["rewardable"]]
        if None in answers:
            raise table.fault(answers.index(None), "rewardable must be yes or no")
        columns["rewardable"] = answers
    return {
        site: {key: cells[row] for key, cells in columns.items() if cells[row] != ""}
        for row, site in enumerate(sites)
    }


def kept_sites(visits: Visits, listed: Sites, top: int | None) -> Sites:
    """The listed and the most visited sites, with what is known of each."""
    known = {name: visits.details[name] for name in numbered(list(visits.details))[1]}
    kept = dict(known)
    if top is not None:
        visitors = numbered(visits.visitors, visitor_key)[0].tolist()
        distinct = set(zip(visitors, visits.periods, map(cache(folded), visits.sites), strict=True))
        sets = Counter(site for _, _, site in distinct)
        kept = {name: known[name] for name in sorted(known, key=lambda n: -sets[folded(n)])[:top]}
    names = labelled(known)
    for name, details in listed.items():
        if (place := names.find(name)) >= 0:
            name = names.names[place]
        kept[name] = known.get(name, {}) | details
    return kept


def new_sites(table: Table, kept: Sites, some_known: bool = True) -> Sites:
    """The sites that only this table names. Nobody went there, unless the name is a slip."""
    cells = table.text("site")
    known = labelled(kept)
    _, spellings = numbered(cells)
    new = [name for name in spellings if known.find(name) < 0]
    if some_known and kept and new == spellings:
        raise table.fault(0, f"no site here is in the visits, which have {some(list(kept), 3)}")
    periods: dict[str, set[str]] = {}
    for name, period in zip(cells, table.or_blank("period"), strict=True):
        periods.setdefault(name, set()).add(period)
    for name in new:
        never_beside = (other for other in kept if periods[name].isdisjoint(periods.get(other, ())))
        if meant := lookalike(name, never_beside):
            advice = f"did you mean {meant!r}? If not, put it on the site list"
            raise table.fault_at("site", name, f"unknown site {name!r}; {advice}")
    return {name: {} for name in new}


def read_features(
    table: Table, names: Names, is_site_list: bool
) -> tuple[Floats, list[str], list[str]]:
    """Features by sites, their names, and notes."""
    sites = table.text("site")
    table = table.only(np.flatnonzero([names.find(name) >= 0 for name in sites]))
    places = table.places(names)
    if missing := [names.names[k] for k in np.setdiff1d(np.arange(len(names.names)), places)]:
        raise InputError(f"{table.path}: no features for {some(missing)}")
    others = {"site", "label", *(DETAILS if is_site_list else ())}
    columns = sorted(table.columns.keys() - others, key=natural)
    used = [key for key in columns if any(as_number(c) is not None for c in table.columns[key])]
    if not used:
        raise InputError(f"{table.path}: no column of numbers beside the site")
    notes = []
    if text := [table.titles[key] for key in columns if key not in used]:
        notes.append(f"Columns with no numbers, which are not used as features: {some(text)}.")
    if unused := len(sites) - len(places):
        notes.append(f"Features are not used for {unused} of the sites named, which are not kept.")
    values = np.array([table.numbers(key) for key in used])[:, np.argsort(places)]
    return values, [table.titles[key] for key in used], notes


def site_columns(sites: Sites, names: Names) -> dict[str, Any]:
    """A list in the order of `names` for each detail that some site has."""
    given = {key for each in sites.values() for key, value in each.items() if value is not None}
    columns = {key: [sites[name].get(key, DETAILS[key]) for name in names.names] for key in given}
    return columns | ({"label": list(names.labels)} if "label" in given else {})
