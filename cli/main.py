"""The `qrgame` command. Commands import the library when they run, so that help is instant."""

import errno
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from qrgame.cli.compare import compare
from qrgame.cli.evaluate import evaluate, sample
from qrgame.cli.example import example
from qrgame.cli.generate import generate, solvers
from qrgame.cli.learn import learn
from qrgame.cli.pilot import pilot
from qrgame.cli.solve import solve
from qrgame.cli.terminal import INTERRUPTED
from qrgame.runtime.errors import QrgameError

NO_MEMORY = "out of memory; close other programs, or try a smaller game or less effort"


@contextmanager
def _in_one_line() -> Iterator[None]:
    """Turn every failure that is no bug into a message."""
    try:
        if sys.stdout is None:
            raise OSError(errno.EBADF, "it is closed")
        try:
            yield
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        click.echo("\nAborted!", err=True)
        raise SystemExit(INTERRUPTED) from None
    except QrgameError as error:
        raise click.ClickException(str(error)) from None
    except (MemoryError, ImportError, OSError) as error:
        # With no room left, a library fails to load.
        causes = f"{error} {error.__context__}"
        if (
            isinstance(error, MemoryError)
            or "failed to map" in causes
            or "allocate memory" in causes
        ):
            raise click.ClickException(NO_MEMORY) from None
        if not isinstance(error, OSError) or not error.strerror:
            raise
        with suppress(OSError, AttributeError):  # or Python would try the output again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        what = error.filename or "cannot write the output"
        raise click.ClickException(f"{what}: {error.strerror}") from None


class Commands(click.Group):
    def make_context(self, *arguments: Any, **named: Any) -> click.Context:
        with _in_one_line():  # --help prints from here
            return super().make_context(*arguments, **named)

    def invoke(self, context: click.Context) -> Any:
        with _in_one_line():
            return super().invoke(context)


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="qrgame")
def main() -> None:
    """Find a leader's best rewards when followers choose, noisily, among sets of sites."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks is no failure
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads would only slow the start
    gc.set_threshold(100_000)  # or collections take a fifth of the time spent on imports


for command in (solve, evaluate, sample, generate, compare, solvers, learn, pilot, example):
    main.add_command(command)
