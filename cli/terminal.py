"""Tables, JSON, progress and Ctrl-C. Results go to standard output, the rest to standard error."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

INTERRUPTED = 130
"""The exit code that shells give to Ctrl-C."""
_LABEL_WIDTH = 12
_LEAST_WIDTH = 60
"""A narrower window wraps the lines by itself."""


def print_json(content: dict[str, Any]) -> None:
    click.echo(json.dumps(content, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is a name and the rest are numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, justify="right" if k else "left") for k, title in enumerate(header)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as text:  # by itself it would meet a closed pipe in silence
        console.print(table)
    click.echo(text.get(), nl=False)


def print_facts(facts: Mapping[str, str | list[str] | None]) -> None:
    """Each text beside its label. The texts of a list get a line each."""
    import shutil
    import textwrap

    wrapper = textwrap.TextWrapper(
        width=max(shutil.get_terminal_size().columns, _LEAST_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,  # an option's name stays whole
    )
    click.echo()
    for label, texts in facts.items():
        for text in [texts] if isinstance(texts, str) and texts else texts or []:
            click.echo(wrapper.fill(label.ljust(_LABEL_WIDTH) + text))
            label = ""


@contextmanager
def holding_ctrl_c() -> Iterator[Callable[[], None]]:
    """A first Ctrl-C waits until there is something to print. Yields the call that releases it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: None
        return
    pressed = False

    def hold(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def release() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, hold)
    try:
        yield release
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yields update(share done, remark). It shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda share, remark: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), title, BarColumn(), TimeElapsedColumn(), "{task.description}"
    # Pyomo takes over standard error during each solve, so the bar has a handle of its own.
    with (
        os.fdopen(os.dup(sys.stderr.fileno()), "w") as terminal,
        Progress(
            *columns,
            console=Console(file=terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar,
    ):
        task = bar.add_task("", total=None)
        yield lambda share, remark: bar.update(
            task, total=1, completed=min(share, 0.99), description=remark
        )
