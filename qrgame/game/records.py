"""Field records: who visited which sites in which period, and what was on offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qrgame.game import labels
from qrgame.game.fields import as_array, shaped
from qrgame.game.labels import by_column, by_row, label, own_labels
from qrgame.game.names import chronological
from qrgame.game.schema import SiteDetails, check_spec
from qrgame.runtime.arrays import Floats, Ints, Sets
from qrgame.runtime.errors import InputError


@dataclass(frozen=True, eq=False, init=False)
class Records:
    """Only `sets` is needed: by default each row is a new visitor, and all share one period.

    With `rewards` and no `periods`, row k of the rewards belongs to row k of the sets.
    `visitors` may be any labels; only anonymous numbers are kept. `periods` holds
    numbers from 0, or labels. `details` is a game's `site_details`. Dicts and pandas objects are
    matched by label.
    """

    sites: tuple[str, ...]
    sets: Sets
    """One row for each visitor and period."""
    visitors: Ints
    periods: Ints
    """For each row, its place in `period_names`."""
    period_names: tuple[str, ...]
    rewards: Floats | None
    """Periods by sites."""
    closed: Sets | None
    """Periods by sites: where nobody could go. No set holds a site that was closed."""
    features: Floats | None
    """Features by sites."""
    feature_names: tuple[str, ...]
    details: SiteDetails
    notes: tuple[str, ...]
    """What the user should be told, such as which periods had no rewards."""

    def __init__(
        self,
        sets: ArrayLike,
        *,
        sites: Sequence[str] | None = None,
        visitors: ArrayLike | None = None,
        periods: ArrayLike | None = None,
        period_names: Sequence[str] | None = None,
        rewards: ArrayLike | None = None,
        closed: ArrayLike | None = None,
        features: ArrayLike | None = None,
        feature_names: Sequence[str] | None = None,
        details: Any = None,
        notes: Sequence[str] = (),
    ) -> None:
        sites = _strings(sites) or own_labels(sets, -1) or own_labels(rewards, -1)
        if labels.is_frame(sets):
            rows = list(map(label, sets.index))
            visitors = by_row(visitors, rows, "visitors", "label")
            periods = by_row(periods, rows, "periods", "label")
            if periods is None and labels.is_frame(rewards) and len(rewards) == len(rows):
                rewards = by_row(rewards, rows, "rewards", "label")
        if sites or labels.is_sparse(sets):
            sets = by_column(sets, sites or (), "sets")
        sets = _sets(sets, "sets")
        count, size = sets.shape
        sites = _names(sites, size, "site")

        periods, period_names = _numbered(periods, _strings(period_names), rewards, closed)
        rewards = _table(rewards, period_names, sites, "rewards")
        periods, period_count = _periods(periods, count, period_names, rewards)
        if (closed := _table(closed, period_names, sites, "closed")) is not None:
            closed = _sets(shaped(closed, (period_count, size), "closed"), "closed")
            if (sets & closed[periods]).any():
                raise InputError("closed: a set holds a site that was closed in its period")

        if not labels.is_a(features, "pandas", "Series"):  # which is one feature
            features, feature_names = labels.features(features, feature_names, sites, "features")
        features = _table(features, None, sites, "features")
        feature_count = 0 if features is None else len(features)
        if details is not None and not isinstance(details, SiteDetails):
            details = check_spec({"sites": sites, "site_details": details}).site_details
        vars(self).update(
            sites=sites,
            sets=sets,
            visitors=_anonymous(visitors, count),
            periods=periods,
            period_names=_names(period_names, period_count, "period"),
            rewards=rewards,
            closed=closed,
            features=features,
            feature_names=_names(feature_names, feature_count, "feature"),
            details=(details or SiteDetails()).of(size, "details"),
            notes=tuple(notes),
        )

    def __repr__(self) -> str:
        sizes = len(self.sets), len(self.sites), len(self.period_names)
        return "<Records: {} sets, {} sites, {} periods>".format(*sizes)


def _strings(names: Any) -> list[str] | None:
    return None if names is None else list(map(label, names))


def _numbered(periods: Any, names: list[str] | None, *tables: Any) -> tuple[Any, list[str] | None]:
    """Each set's period as a number, and the periods' names if anything gives them."""
    own = next(filter(None, (own_labels(table, -2) for table in tables)), None)
    if periods is None or np.ndim(periods) != 1:
        return periods, names or own
    # Whole numbers are labels only where a frame has such labels.
    if np.asarray(periods).dtype.kind in "iufb" and not (own and all(map(str.isdecimal, own))):
        return periods, names or own
    if any(map(labels.is_blank, periods)):
        raise InputError("periods: each row needs one")
    given = list(map(label, periods))
    if not (names or own) and any(table is not None for table in tables):
        raise InputError("period_names: needed, to say which row is which period's")
    names = names or sorted(set(own or given), key=chronological)
    return labels.places(given, names, "periods", "period"), names


def _periods(given: Any, count: int, names: list[str] | None, rewards: Any) -> tuple[Ints, int]:
    """Each set's period, and how many periods there are."""
    known = len(names or ()) if rewards is None else len(rewards)
    if given is None and rewards is not None and known > 1:
        if known != count:
            raise InputError("periods: needed, to say which row of rewards each set met")
        given = range(count)
    periods: Any = np.zeros(count, dtype=np.int64) if given is None else np.asarray(given)
    shaped(periods, (count,), "periods")
    if periods.dtype.kind not in "iu" or periods.min() < 0 or 0 < known <= periods.max():
        raise InputError("periods: must be whole numbers that count the periods from 0")
    return periods.astype(np.int64), known or int(periods.max()) + 1


def _sets(given: Any, field: str) -> Sets:
    is_numeric = isinstance(given, np.ndarray) and given.dtype != object
    sets = given if is_numeric else as_array(given, field)  # a large array is not copied
    if sets.ndim != 2 or not sets.size:
        raise InputError(f"{field}: needs one or more rows, and a column for each site")
    if sets.dtype != bool and ((sets != 0) & (sets != 1)).any():
        raise InputError(f"{field}: must hold only 0 and 1")
    return np.ascontiguousarray(sets, dtype=bool)


def _table(given: Any, rows: list[str] | None, sites: Sequence[str], field: str) -> Any:
    """Numbers with a column for each site."""
    if given is None:
        return None
    if labels.is_frame(given):
        given = by_row(given, rows, field, "label")
    table = np.atleast_2d(as_array(by_column(given, sites, field, "label"), field))
    return shaped(table, (len(table), len(sites)), field)


def _anonymous(visitors: Any, count: int) -> Ints:
    given = shaped(np.asarray(range(count) if visitors is None else visitors), (count,), "visitors")
    try:
        if (given == given).all():
            return np.unique(given, return_inverse=True)[1]
    except TypeError:
        pass
    raise InputError("visitors: each row needs one, and all must be numbers or all text")


def _names(given: Sequence[str] | None, count: int, kind: str) -> tuple[str, ...]:
    if given is None:
        return tuple(f"{kind}-{number + 1}" for number in range(count))
    names = tuple(map(label, given))
    if len(set(names)) != count or len(names) != count:
        raise InputError(f"{kind} names: needs {count}, all different")
    return names
