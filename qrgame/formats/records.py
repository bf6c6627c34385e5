"""Records from an organiser's files."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qrgame.records import Records


def _rows(path: str | Path) -> list[list[str]]:
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


def read_records(
    visits: str | Path,
    *,
    rewards: str | Path | None = None,
    features: str | Path | None = None,
    sites: str | Path | None = None,
    county: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    top: int | None = None,
    week_start: str = "monday",
    personal: bool = False,
) -> Records:
    """Read a table of visits, with the tables that go with it. Only clean tables so far."""
    names = {row[2] for row in _rows(visits)[1:]} - {""}
    table = _rows(features) if features else []
    return _read(visits, sorted(names | {row[0] for row in table[1:]}), rewards, table)


def read_held_out(path: str | Path, like: Records, rewards: str | Path | None = None) -> Records:
    """A second table of visits, on the sites of `like`."""
    return _read(path, list(like.sites), rewards, [])


def _read(
    path: str | Path, sites: list[str], rewards: str | Path | None, features: list[list[str]]
) -> Records:
    rows = np.array(_rows(path)[1:])
    keys, row = np.unique(rows[:, :2], axis=0, return_inverse=True)
    names, periods = np.unique(keys[:, 1], return_inverse=True)
    site_at, period_at = ({name: k for k, name in enumerate(each)} for each in (sites, names))
    sets = np.zeros((len(keys), len(sites)), dtype=bool)
    went = rows[:, 2] != ""
    sets[row[went], [site_at[name] for name in rows[went, 2]]] = True
    posted = np.zeros((len(names), len(sites)))
    for period, site, value in _rows(rewards)[1:] if rewards else []:
        if period in period_at:
            posted[period_at[period], site_at[site]] = float(value)
    by_site = {each[0]: each[1:] for each in features[1:]}
    return Records(
        sets,
        sites=sites,
        visitors=keys[:, 0],
        periods=periods,
        period_names=names.tolist(),
        rewards=posted if rewards else None,
        features=np.array([by_site[name] for name in sites], float).T if features else None,
        feature_names=features[0][1:] if features else None,
    )
