"""From a path to lines of text, through archives and workbooks."""

import csv
import gzip
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from charset_normalizer import from_bytes

from qrgame.formats.workbook import WORKBOOKS, visible_sheets
from qrgame.game.names import some
from qrgame.runtime.errors import InputError

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)

Pages = dict[str, list[str]]
"""The lines of a text file, or of each sheet of a workbook, under its name in messages."""


@contextmanager
def opened(path: str | Path) -> Iterator[TextIO]:
    """The unpacked file as UTF-8. Other bytes survive, so `decoded` can still read them."""
    try:
        with ExitStack() as stack:
            file = _unpacked(stack.enter_context(Path(path).open("rb")), str(path), stack)
            yield io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
    except DAMAGE as error:
        raise InputError(f"cannot read {path}: the archive is damaged ({error})") from None
    except (OSError, RuntimeError, csv.Error) as error:  # RuntimeError: a zip with a password
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _unpacked(file: Any, name: str, stack: ExitStack) -> Any:
    stem, _, suffix = name.lower().rpartition(".")
    inner: Any
    if suffix in ("gz", "tgz"):
        member = stem if suffix == "gz" else f"{stem}.tar"
        inner = gzip.GzipFile(fileobj=file)
    elif suffix == "zip":
        zipped = stack.enter_context(zipfile.ZipFile(file))
        member = _member([each.filename for each in zipped.infolist() if each.file_size], name)
        inner = zipped.open(member)
    elif suffix == "tar":
        tar = stack.enter_context(tarfile.TarFile(fileobj=file))
        member = _member([each.name for each in tar if each.isfile()], name)
        while file.read(io.DEFAULT_BUFFER_SIZE):  # a checksum round the tar is tested at its end
            pass
        inner = tar.extractfile(member)
    else:
        return file
    return _unpacked(stack.enter_context(inner), member, stack)


def _member(names: list[str], archive: str) -> str:
    """The only file, or eBird's records: for choice its checklists, which miss no visit."""
    names = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    ebird = [name for name in names if re.search(r"(^|/)ebd_[^/]*\.txt(\.gz)?$", name)]
    ebird = [name for name in ebird if not re.search(r"_(unvetted|provisional)\.", name)]
    names = [name for name in ebird if "sampling" in PurePosixPath(name).name] or ebird or names
    if len(names) != 1:
        held = some(names) or "nothing"
        raise InputError(f"{archive} holds {held}; it needs one table, or one eBird download")
    return names[0]


def decoded(raw: str, path: str | Path) -> str:
    """What `opened` gave, in the encoding that it was saved in."""
    # A table is not prose, so how the text looks must carry no weight.
    match = from_bytes(
        raw.encode(errors="surrogateescape"),
        steps=1,
        chunk_size=1,
        threshold=100,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return str(match)


def read_text(path: str | Path) -> str:
    with opened(path) as file:
        return decoded(file.read(), path)


def as_pages(path: str | Path, lines: Iterable[str]) -> Pages:
    """From the lines that `opened` gave."""
    raw = "".join(lines)
    if Path(path).suffix.lower() in WORKBOOKS:
        texts = visible_sheets(path, raw.encode(errors="surrogateescape"))
    else:
        texts = {str(path): decoded(raw, path)}
    return {name: list(io.StringIO(text, newline=None)) for name, text in texts.items()}
