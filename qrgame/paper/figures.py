"""Plots as files. matplotlib is an extra, loaded only here."""

from io import BytesIO
from pathlib import Path
from typing import Any

from qrgame.runtime.errors import InputError
from qrgame.runtime.files import check_output, write_output


def blank_figure(path: str | Path) -> Any:
    """Raises if no figure could be saved at `path`, so that callers can ask before long work."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a figure's name must end in .png, .svg or .pdf")
    check_output(path, "figure")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("a figure needs matplotlib, which is qrgame's `plot` extra") from None
    return Figure(layout="constrained")


def write_figure(figure: Any, path: str | Path) -> None:
    picture = BytesIO()
    figure.savefig(picture, format=Path(path).suffix[1:].lower())
    write_output(path, picture.getvalue(), "figure")
