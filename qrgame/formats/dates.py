"""Dates as people write them, and the standard spelling of a period's label.

In standard spelling a day is 2026-04-13, a time stamp 2026-04-13 09:30:00 and a month 2026-04.
Any other label is a name, and is folded. Labels of one kind then sort by time.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

from qrgame.game.names import folded
from qrgame.runtime.errors import InputError

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
UNAMBIGUOUS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%Y %b %d")
DAY_FIRST = ("%d %m %Y", "%d %m %y")
MONTH_FIRST = ("%m %d %Y", "%m %d %y")
TIME_OF_DAY = re.compile(
    r"""
    (?: T | ,?[ ] (?:at[ ])? )
    (?P<hour> \d\d? )
    (?: [:.] (?P<minute> \d\d ) (?: [:.] (?P<second> \d\d ) (?:[.,]\d+)? )? | (?= [ ]?[ap]\.?m\b ) )
    [ ]? (?: (?P<half> [ap] ) \.?m\.? )?
    [ ]? [a-z]{0,5} [ ]? (?: [-+][\d:]{1,5} )? $  # the zone is passed over: a day is the local one
    """,
    re.IGNORECASE | re.VERBOSE,
)


def standard_periods(labels: Iterable[str], where: object) -> dict[str, str]:
    """Each label's standard spelling. One file has one order of day and month."""
    both = {label: readings(label) for label in dict.fromkeys(labels)}
    dated = {label: days for label, days in both.items() if any(days)}
    orders = [order for order in (0, 1) if all(days[order] for days in dated.values())]
    standard = {}
    for label, (day_first, month_first) in both.items():
        if day_first and month_first and day_first != month_first:
            if len(orders) != 1:
                raise InputError(
                    f"{where}: {label!r} may be {day_first} or {month_first}; "
                    "write it as one of those"
                )
            day = both[label][orders[0]]
        else:
            day = day_first or month_first
        standard[label] = f"{day}{_time(label)}" if day else standard_name(label)
    return standard


def spelled_out(labels: list[str], where: object) -> list[str]:
    """The labels with each date in standard spelling, so that they can join another file's."""
    standard = standard_periods(labels, where)
    dates = {label: period for label, period in standard.items() if day_of(period)}
    return [dates.get(label, label) for label in labels]


def standard_name(label: str) -> str:
    """The standard spelling of a label that has been spelled out, or that is no date."""
    month = _dates(f"1 {label}")[0] if re.fullmatch(r"[A-Za-z]+\W+\d{4}", label) else None
    return month.strftime("%Y-%m") if month else folded(label)


def as_date(label: str, where: str) -> date:
    if not (day := day_of(standard_periods([label], where)[label])):
        raise InputError(f"{where}: {label!r} is not a date; write it as YYYY-MM-DD")
    return day


def iso_date(period: str) -> date | None:
    """The date of a period in standard spelling, if it is a day."""
    return _dates(period)[0] if re.fullmatch(r"\d{4}-\d\d-\d\d", period) else None


def day_of(period: str) -> date | None:
    """The same, if it is a day or a time stamp."""
    return iso_date(re.sub(r" \d\d:\d\d:\d\d$", "", period))


def first_day(period: str) -> date | None:
    """The same, if it is a day, a time stamp or a month."""
    return day_of(period) or iso_date(f"{standard_name(period)}-01")


def readings(label: str) -> tuple[date | None, date | None]:
    """The date that a label spells if days come before months, and if they come after."""
    return _dates(TIME_OF_DAY.sub("", label))


@lru_cache(maxsize=20_000)  # fifty years of days
def _dates(text: str) -> tuple[date | None, date | None]:
    if re.fullmatch(r"\d{4}-\d\d-\d\d|\d{4}-W\d\d|(19|20)\d{6}", text):
        with suppress(ValueError):
            return date.fromisoformat(text), date.fromisoformat(text)
    shortened = re.sub(r"([a-z]{3})[a-z]+", r"\1", text.lower())
    words = re.findall(r"\d+|[a-z]{3}", shortened)
    if len(words) == 4 and any(day.startswith(words[0]) for day in WEEKDAYS):
        del words[0]
    if len(words) != 3:
        return None, None
    if day := _parsed(words, UNAMBIGUOUS):
        return day, day
    if not re.fullmatch(r"\d+([-/.]) ?\d+\1 ?\d+", text):
        return None, None
    # Dates with dots are day first wherever they are used.
    return _parsed(words, DAY_FIRST), None if "." in text else _parsed(words, MONTH_FIRST)


def _parsed(words: list[str], formats: Iterable[str]) -> date | None:
    for each in formats:
        with suppress(ValueError):
            return datetime.strptime(" ".join(words), each).date()
    return None


def _time(label: str) -> str:
    """Its time of day with a space before it, or nothing at midnight."""
    if not (found := TIME_OF_DAY.search(label)):
        return ""
    time = found.groupdict("00")
    hour = int(time["hour"])
    if found["half"]:
        hour = hour % 12 + (12 if found["half"] in "pP" else 0)
    return f" {hour:02}:{time['minute']}:{time['second']}".removesuffix(" 00:00:00")
