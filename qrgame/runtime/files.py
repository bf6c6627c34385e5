"""Outputs are written whole or not at all, and replace only a file of their own kind."""

import os
import re
import signal
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import current_thread, main_thread
from typing import Literal

from qrgame.runtime.errors import InputError

Kind = Literal["game", "sheet", "report", "trace", "checkpoint", "figure"]
SIGNATURES: dict[Kind, bytes] = {
    "game": rb'\{(?=.*"sites"\s*:)(?=.*"followers?"\s*:)',
    "sheet": rb'"?period"?[,;]"?site"?[,;]"?reward\b',
    # Reports before 0.3.0 name no generator, and are known by their colours.
    "report": rb'<!DOCTYPE html>.{0,999}(name="generator" content="qrgame|--after: #0b6fb0)',
    "trace": rb"iteration,seconds,sampler,",
    "checkpoint": rb'\{\s*"checkpoint"\s*:',
    # matplotlib signs a PNG or an SVG by name, and a PDF by the comment on its second line.
    "figure": rb"(\x89PNG|<\?xml).{0,999}Matplotlib|%PDF-1\.\d\n%\xac\xdc \xab\xba",
}
"""How each kind of output begins, in every release."""
SIGNATURE_BYTES = 2**24
"""Enough to reach the follower in a game of the most sites, with their details."""


def check_output(path: str | Path, kind: Kind) -> None:
    """Raise unless `write_output` may write there. Call it before long work too."""
    target = Path(path)
    try:
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if _is_stream(target):
            return
        folder = target.resolve().parent
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: its folder does not exist")
        if not os.access(folder, os.W_OK):
            raise InputError(f"cannot write {path}: its folder is read-only")
        if not target.exists():
            return
        with target.open("r+b") as file:
            head = file.read(SIGNATURE_BYTES).removeprefix(BOM_UTF8).lstrip()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if head and not re.match(SIGNATURES[kind], head, re.DOTALL):
        raise InputError(
            f"cannot write {path}: it is not a {kind} of qrgame's, and would be lost; "
            "name another file, or delete this one"
        )


def write_output(path: str | Path, content: str | bytes, kind: Kind) -> None:
    """Write a user's file, unless that would replace one of another kind."""
    check_output(path, kind)
    write_whole(path, content)


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written to and never replaced."""
    return path.exists() and not path.is_file()


def write_whole(path: str | Path, content: str | bytes) -> None:
    """Replace the file in one step, so that a crash leaves the old one as it was."""
    data = content.encode() if isinstance(content, str) else content
    target = Path(path).resolve()
    try:
        if _is_stream(Path(path)):
            Path(path).write_bytes(data)
            return
        with _draft(target.parent) as draft:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """A name that is gone afterwards. A plain `kill` waits until then."""
    draft = folder / f".{os.urandom(16).hex()}.part"
    kills = []
    ours = current_thread() is main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda number, _: kills.append(number))
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if kills:
            signal.raise_signal(signal.SIGTERM)
