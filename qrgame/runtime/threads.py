"""Matrix products on one thread.

Ours are many and small. BLAS threads spin while they wait for each other, so with another program
on the cores a run stalls tenfold or more; and their number changes the last digits of a sum.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders: list[Any] = []
"""The limit is the whole process's: the first to enter sets it, and the last to leave lifts it."""


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy and Numba use a BLAS apart from NumPy's

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context, or a decorator. The caller's own setting comes back afterwards."""
    with _lock:
        _holders.append(_holders[0] if _holders else _libraries().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limit = _holders.pop()
            if not _holders:
                limit.restore_original_limits()
