"""The reward sheet: rows of period, site and reward, like the history that it is appended to."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from qrgame.formats.dates import iso_date, standard_periods
from qrgame.formats.tables import Table, read_table
from qrgame.formats.text import opened
from qrgame.game.game import Game
from qrgame.game.names import Names, as_text, some, tidy
from qrgame.game.schema import SiteDetails
from qrgame.runtime.arrays import Floats
from qrgame.runtime.errors import InputError
from qrgame.runtime.files import check_output, write_whole

JSON_OPENING = re.compile(r"\ufeff?\s*([\[{]|[-.\d]+\s*$)")
"""A list, an object or one number."""


def reward_names(game: Game) -> Names:
    """Sites go by their labels too."""
    return Names(game.rewards.names, game.details.label if game.rewards.on == "sites" else None)


def sheet_periods(labels: Sequence[str]) -> list[str]:
    """The labels as a sheet spells them: dates in the one way that cannot be misread."""
    labels = [tidy(label) for label in labels]
    standard = standard_periods(labels, "period")
    if "" in standard or len(set(standard.values())) < len(labels):
        raise InputError("period: each needs a label of its own")
    return [str(iso_date(standard[label]) or label) for label in labels]


def check_replaceable(path: str | Path, periods: Sequence[str]) -> None:
    """Raise unless a sheet for these periods may be written there.

    It may replace an older sheet, but not a history, which may be the only copy.
    """
    check_output(path, "sheet")
    if not Path(path).is_file() or not Path(path).read_bytes().strip():
        return
    try:
        table = read_table(path, "period", "site", "reward", empty=True)
        labels = set(table.text("period"))
        if len(labels) == 1 and "expected payout" in table.columns:
            return
        held = set(standard_periods(labels, path).values())
    except InputError as error:
        raise InputError(f"cannot write {path}: it may be a history ({error})") from None
    if held - set(standard_periods(periods, "period").values()):
        raise InputError(
            f"cannot write {path}: it holds the rewards of other periods, which would be lost; "
            "write the sheet elsewhere and append it"
        )


def write_sheet(
    path: str | Path,
    game: Game,
    periods: Sequence[str],
    rewards: Sequence[Floats],
    earned: Sequence[Sequence[tuple[float, float | None, float | None]]] | None = None,
) -> None:
    """A row for each period and reward.

    `earned` is how often the crowd is expected to earn each, with the ends of a range or None.
    """
    periods = sheet_periods(periods)
    check_replaceable(path, periods)
    details = game.details if game.rewards.on == "sites" else SiteDetails()
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for k, period in enumerate(periods):
        columns = {
            "period": [as_text(period)] * len(rewards[k]),
            "site": [as_text(name) for name in game.rewards.names],
            "reward": _figures(rewards[k]),
        }
        if details.label:
            columns["name"] = [as_text(label) for label in details.label]
        if details.standing:  # `learn` adds it to the reward, as the visitors did
            columns["on_top_of"] = _figures(details.standing)
        if earned is not None:
            columns |= _forecast_columns(np.array(earned[k], dtype=float), rewards[k], game.crowd)
        if k == 0:
            writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    # Excel takes a file with no byte-order mark for a local code page.
    content = text.getvalue()
    write_whole(path, content.encode("ascii" if content.isascii() else "utf-8-sig"))


def _forecast_columns(earned: Floats, rewards: Floats, crowd: float) -> dict[str, list[str]]:
    """To four digits. A forecast with no range has no columns for one."""
    visits, low, high = earned.T
    columns = {
        "expected_rate": visits / crowd,
        "expected_payout": visits * rewards / crowd,
        "visits": visits,
        "visits_low": low,
        "visits_high": high,
        "payout": visits * rewards,
        "payout_low": np.minimum(low * rewards, high * rewards),
        "payout_high": np.maximum(low * rewards, high * rewards),
    }
    known = {title: values for title, values in columns.items() if not np.isnan(values).any()}
    return {title: _figures(float(f"{x:.4g}") for x in values) for title, values in known.items()}


def _figures(values: Iterable[float]) -> list[str]:
    return [f"{value:z.10g}" for value in values]


def is_table(path: str | Path) -> bool:
    """Whether rewards are in a table and not in JSON. A pipe, read only once, is JSON."""
    if not Path(path).is_file() or Path(path).suffix.lower() == ".json":
        return False
    with opened(path) as file:
        return not JSON_OPENING.match(file.read(io.DEFAULT_BUFFER_SIZE))


def read_sheet(
    path: str | Path, game: Game, period: str | None = None, *, latest: bool = False
) -> Floats:
    """Flat rewards from rows of site and reward. A site with no row gets none.

    A file with several periods needs `period`, or `latest`: the last date, or else the last row's.
    """
    table = _in_periods(read_table(path, "site", "reward"), [period] if period else [], latest)
    rewards = np.zeros(len(game.rewards.names))
    rewards[table.places(reward_names(game))] = table.numbers("reward")
    return rewards


def read_closed(path: str | Path, periods: Sequence[str] = ()) -> list[str]:
    """The sites in a table, which may be empty; if it has periods, those closed in any of these."""
    table = read_table(path, "site", empty=True)
    return _in_periods(table, periods, or_later=True).text("site") if table.lines else []


def _in_periods(
    table: Table, periods: Sequence[str], latest: bool = False, or_later: bool = False
) -> Table:
    """The rows of these periods; with none, of the table's only one, or else its `latest`.

    With `or_later`, dates after all of the table's are no slip: they have no rows.
    """
    if "period" not in table.columns:
        return table
    labels = table.text("period")
    standard = standard_periods(labels, table.path)
    held = set(standard.values())
    named = set(standard_periods(map(tidy, periods), "period").values())
    dated = all(map(iso_date, held | named))
    if not named and (latest or len(held) == 1):
        named = {max(held) if dated else standard[labels[-1]]}
    all_later = dated and named and min(named) > max(held)
    if held.isdisjoint(named) and not (or_later and all_later):
        raise InputError(f"period: name one of those in {table.path}: {some(list(standard))}")
    return table.only(np.flatnonzero([standard[label] in named for label in labels]))
