"""Which period a date falls in. A period goes by the date of its first day.

Dated visits are grouped by the calendar that the user asks for, or else by the rewards', or else
into weeks. Labels that already name periods stay as they are.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from statistics import median_low

from qrgame.formats.dates import WEEKDAYS, day_of, first_day, iso_date, standard_name
from qrgame.formats.tables import Table
from qrgame.runtime.errors import InputError

DAY, WEEK, MONTH = 1, 7, 0
"""Lengths in days. A month has none of its own."""
LENGTHS = {"day": DAY, "week": WEEK, "month": MONTH}
A_MONDAY = date(2001, 1, 1)
WEEKLY_SHARE = 0.75
"""If this share of the rewards' dates are on one weekday, the rest are slips."""


@dataclass(frozen=True)
class Calendar:
    """Periods begin on `starts`, and every `days` days where there are none."""

    starts: list[date]
    days: int

    @classmethod
    def through(cls, dates: Iterable[date], lone: int = WEEK) -> "Calendar":
        """The plainest calendar in which these dates begin periods. One alone lasts `lone`."""
        starts = sorted(set(dates))
        gaps = _gaps(starts)
        if not gaps:
            return cls(starts, lone)
        shortest = min(gaps)
        if all(day.day == 1 for day in starts) and (len(gaps) == 1 or shortest <= 31):
            return cls(starts, MONTH)
        if all(gap % WEEK == 0 for gap in gaps):  # one long gap is a break, and two are a habit
            is_habit = gaps.count(shortest) > max(1, len(gaps) / 2)
            return cls(starts, shortest if is_habit else WEEK)
        return cls(starts, DAY if shortest == DAY else median_low(gaps))

    def start(self, day: date) -> date:
        """The first day of this day's period."""
        if self.days == MONTH:
            return day.replace(day=1)
        place = bisect_right(self.starts, day)
        last = self.starts[max(place - 1, 0)]
        # A period runs on to the next start, unless another would fit between them.
        if 0 < place < len(self.starts) and (self.starts[place] - last).days < 2 * self.days:
            return last
        return date.fromordinal(max(1, day.toordinal() - (day - last).days % self.days))

    def periods(self, labels: Sequence[str]) -> list[str]:
        """The period of each label. One that is no date stays as it is."""
        days = {label: first_day(label) for label in set(labels)}
        starts = {label: str(self.start(day)) for label, day in days.items() if day}
        return [starts.get(label, label) for label in labels]

    def __str__(self) -> str:
        if self.days in (DAY, MONTH):
            return "days" if self.days == DAY else "months"
        if self.days == WEEK and _on_one_weekday(self.starts):
            return f"weeks that start on {self.starts[0]:%A}"
        even = all(gap % self.days == 0 for gap in _gaps(self.starts))
        return f"periods of {'' if even else 'about '}{self.days} days"


def _on_one_weekday(days: Iterable[date]) -> bool:
    return len({day.weekday() for day in days}) == 1


def _gaps(days: Iterable[date]) -> list[int]:
    return [(later - day).days for day, later in pairwise(sorted(days))]


class Grouping:
    """The calendars that the rewards and the options give, and the choice between them."""

    def __init__(self, rewards: Table | None, group_by: str | None, week_start: str | None) -> None:
        if group_by not in (None, *LENGTHS):
            raise InputError(f"group_by: must be day, week or month, not {group_by!r}")
        self.asked = bool(group_by or week_start)
        self._rewards = rewards
        self._length = LENGTHS[group_by or "week"]
        self._week_start = _weekday(week_start) if week_start else None
        if week_start and self._length != WEEK:
            raise InputError(f"week_start: has no meaning when grouping by {group_by}")
        self.posted = set(map(standard_name, set(rewards.columns["period"] if rewards else ())))
        """The rewards' periods."""
        starts = set(filter(None, map(first_day, self.posted)))
        self.starts = starts if len(starts) == len(self.posted) else set()
        """Their first days, unless they are names or there are several in a day."""

    def calendar(self, labels: Collection[str], are_days: bool) -> Calendar | None:
        """What to group these labels by, or None if they name periods as they are.

        `are_days` says that their column holds the days of visits, as one called date does.
        """
        days = set(filter(None, map(day_of, labels)))
        names = sorted(label for label in labels if not day_of(label))
        if days and names and are_days:
            raise InputError(f"some visits have dates, but the period {names[0]!r} is none")
        if names or not days:
            return None
        if self.asked:
            first = self._week_start or min(self.starts, default=A_MONDAY)
            return self._within_rewards(Calendar([first], self._length), days)
        stamped = not all(map(iso_date, labels))
        if not self.posted:
            return Calendar([A_MONDAY], WEEK) if are_days or stamped else None
        if not self.starts:
            return None
        by_month = not any(map(day_of, self.posted))
        if stamped or by_month or min(_gaps(days), default=WEEK) < WEEK:
            return self.of_rewards()
        if _on_one_weekday(days | self.starts):
            return None
        return self.of_rewards() if are_days else self._unless_shared(days)

    def _unless_shared(self, days: set[date]) -> Calendar | None:
        """Dates a week or more apart name periods if the rewards share them."""
        unshared = {day for day in self.starts - days if (day - max(days)).days < WEEK}
        if not unshared:
            return None
        calendar = self.of_rewards()
        if any(calendar.start(day) != day for day in days):
            raise self._fault(
                min(unshared),
                "and no visits have that period. If their periods are the days of the visits, "
                "say how to group them, as with --group-by week",
            )
        return calendar

    def of_rewards(self) -> Calendar:
        """The calendar of dated rewards."""
        if not any(map(day_of, self.posted)):
            return Calendar(sorted(self.starts), MONTH)
        usual, count = Counter(day.weekday() for day in self.starts).most_common(1)[0]
        slips = [day for day in self.starts if day.weekday() != usual]
        if slips and count >= WEEKLY_SHARE * len(self.starts):
            raise self._fault(min(slips), f"and the other weeks start on {WEEKDAYS[usual].title()}")
        can_last = self._length != MONTH or min(self.starts).day == 1
        return Calendar.through(self.starts, lone=self._length if can_last else WEEK)

    def _within_rewards(self, calendar: Calendar, days: set[date]) -> Calendar:
        """The calendar, if the rewards stay the same through each of its periods."""
        if self.starts:
            posted = self.of_rewards()
            if any(posted.start(calendar.start(day)) != posted.start(day) for day in days):
                raise InputError(
                    f"visits cannot be grouped into {calendar}: the rewards are for {posted}"
                )
        return calendar

    def note(self, calendar: Calendar) -> str:
        source = ", as the rewards are" if self.starts and not self.asked else ""
        return f"Visits are grouped by date into {calendar}{source}."

    def _fault(self, start: date, reason: str) -> InputError:
        """An error at the first row of rewards with this date."""
        assert self._rewards
        label = next(each for each in self._rewards.columns["period"] if day_of(each) == start)
        return self._rewards.fault_at("period", label, f"{label!r} is a {start:%A}, {reason}")


def _weekday(name: str) -> date:
    """Some date on that day of the week."""
    days = [k for k, day in enumerate(WEEKDAYS) if day.startswith(name.strip().lower())]
    if len(days) != 1:
        raise InputError(f"week_start: {name!r} is not a day of the week")
    return A_MONDAY + timedelta(days[0])
