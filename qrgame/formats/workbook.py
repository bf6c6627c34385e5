"""A workbook's visible sheets as CSV text, so that one reader serves every table.

A cell that shows something must never pass for an empty one. So an error keeps its spelling, a
merged cell is copied to the cells that it covers, and what the library cannot see is refused.
"""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import Any

from qrgame.game.names import tidy
from qrgame.runtime.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNCALCULATED = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^<]*(</f>)?(<v ?/>|<v></v>)?</c>'
)
"""A formula with no stored value, as a program leaves it. One of type str may be an empty text."""
MERGED_IN_ODS = re.compile(
    rb'number-rows-spanned="(?!1")|</table:table-cell>\s*<[^>]*number-columns-spanned="(?!1")'
)
"""Downwards, or across from any cell but a row's first, which is where a title stands."""


def visible_sheets(path: str | Path, content: bytes) -> dict[str, str]:
    """Each one under its name in messages."""
    from python_calamine import CalamineError, SheetVisibleEnum, load_workbook

    knows_merges = Path(path).suffix.lower() != ".ods"
    texts = {}
    try:
        book = load_workbook(io.BytesIO(content))
        for name in (s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible):
            sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            for first, last in sheet.merged_cell_ranges if knows_merges else ():
                _unmerge(rows, first, last)
            text = io.StringIO()
            csv.writer(text).writerows(map(_shown, row) for row in rows)
            texts[f"{path}, sheet {name!r}"] = text.getvalue()
    except CalamineError as error:
        raise InputError(f"cannot read {path} as a workbook: {error}") from None
    except OverflowError:
        raise InputError(
            f"cannot read {path}: a number is too large for its format as a date or a duration"
        ) from None
    _refuse_unseen_cells(path, content)
    return texts


def _unmerge(rows: list[list[Any]], first: tuple[int, int], last: tuple[int, int]) -> None:
    """Words that run across are a heading, and stay in their first column. All else is copied."""
    top, left = first
    bottom, right = last
    if top >= len(rows) or left >= len(rows[top]):
        return
    value = rows[top][left]
    is_heading = isinstance(value, str) and len(value) > len("yes")
    for row in rows[top : bottom + 1]:
        for column in [left] if is_heading else range(left, min(right + 1, len(row))):
            row[column] = value


def _shown(value: Any) -> str:
    if isinstance(value, float):  # a spreadsheet shows 15 digits, but a card's number needs 16
        return f"{value:.16g}" if value.is_integer() else f"{value:.15g}"
    return tidy(str(getattr(value, "value", value)))  # an error's `value` is #N/A or the like


def _refuse_unseen_cells(path: str | Path, content: bytes) -> None:
    if not content.startswith(b"PK"):  # only .xls is no zip
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for part in archive.namelist():
            if part == "content.xml" and MERGED_IN_ODS.search(archive.read(part)):
                raise InputError(
                    f"{path} has merged cells, which cannot be read from .ods; save it as .xlsx"
                )
            if part.startswith("xl/worksheets/") and (
                formula := UNCALCULATED.search(archive.read(part))
            ):
                raise InputError(
                    f"{path}: the formula in cell {formula[1].decode()} has no stored value; "
                    "open the workbook in a spreadsheet, and save it"
                )
