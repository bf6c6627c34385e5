"""Names as people type them: cleaning, sorting, and matching one spelling to another."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cached_property

from qrgame.runtime.errors import InputError

TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""Colour and cursor codes, and every control character but tab and line feed."""
FORMULA = re.compile(r"[\s']*[-=+@]")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
SLIP_SIMILARITY = 0.8
"""difflib's ratio when one letter in five is wrong."""


def printable(text: str) -> str:
    return TERMINAL_CODES.sub("", text)


def as_text(cell: str) -> str:
    """A cell that no spreadsheet takes for a formula. `tidy` undoes it."""
    return f"'{cell}" if FORMULA.match(cell) else cell


def tidy(cell: str) -> str:
    """A cell with single spaces, and with nothing in it that does not print."""
    spaced = " ".join(unicodedata.normalize("NFC", cell).split())
    cell = " ".join(printable(spaced).strip("\ufeff").split())
    return cell[1:].lstrip() if cell.startswith("'") and FORMULA.match(cell) else cell


def folded(name: str) -> str:
    """What two spellings of one name share."""
    name = unicodedata.normalize("NFKC", tidy(name)).casefold()
    name = re.sub(r"^(\d+)\.0$", r"\1", name)  # exports often turn the name 12 into 12.0
    return re.sub(r"(?<=[^\W\d])\.$", "", name)  # a full stop after a word


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts 2 before 10."""
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name.casefold()), name


def chronological(period: str) -> tuple[int, tuple[str, str]]:
    """The same, and March before April."""
    start = period[:3].lower()
    month = MONTHS.index(start) if period.isalpha() and start in MONTHS else -1
    return month, natural(period)


def lookalike(name: str, others: Iterable[str], by_number: bool = False) -> str | None:
    """The one that `name` may be a slip for.

    It has the same numbers, and similar letters too unless `by_number`.
    """

    def numbers(text: str) -> list[str]:
        return [run.lstrip("0") for run in re.findall(r"\d+", text)]

    own = numbers(name)
    alike = [other for other in others if numbers(other) == own]
    cutoff = 0 if own and by_number else SLIP_SIMILARITY
    return next(iter(get_close_matches(name, alike, n=1, cutoff=cutoff)), None)


class Names:
    """Finds a name as it is spelt, or else by another spelling or a label that only it has."""

    def __init__(self, names: Sequence[str], labels: Sequence[str] | None = None) -> None:
        self.names = names
        self.labels = labels or ()
        self._exact = {name: place for place, name in enumerate(names)}

    @cached_property
    def _loose(self) -> dict[str, int]:
        loose: dict[str, int] = {}
        for spellings in (self.labels, self.names):
            places: dict[str, int] = {}
            for place, key in enumerate(map(folded, spellings)):
                places[key] = -1 if key in places else place
            loose |= places
        return loose

    def find(self, name: str) -> int:
        """Its place, or -1."""
        return self._exact[name] if name in self._exact else self._loose.get(folded(name), -1)

    def require(self, name: str, where: str, what: str = "site") -> int:
        if (place := self.find(name)) < 0:
            close = get_close_matches(name, self.names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the names are {some(self.names)}"
            raise InputError(f"{where}: unknown {what} {name!r}; {hint}")
        return place


def some(names: Sequence[str], most: int = 5) -> str:
    """A list for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
