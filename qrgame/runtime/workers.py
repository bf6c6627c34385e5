"""Running independent jobs here, in local processes, or on any executor."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import (
    FIRST_EXCEPTION,
    BrokenExecutor,
    Executor,
    Future,
    wait,
)
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from qrgame.runtime.cluster import Cluster
from qrgame.runtime.deadline import check_deadline, seconds_left, time_limit
from qrgame.runtime.errors import QrgameError
from qrgame.runtime.threads import one_blas_thread

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Result = TypeVar("Result")
_WORTH_STARTING_SECONDS = 3.0
"""Predicted work, past which starting processes and loading Pyomo in each pays."""
_MOST_WORKERS = 8
"""Unless asked for more: an estimate seldom has more jobs than this."""


def run_all(
    executor: Executor | None,
    function: Callable[..., Result],
    jobs: Sequence[tuple[Any, ...]],
    seconds: float,
) -> list[Result]:
    """function(*job) for each job, in order and within the caller's time limit.

    `seconds` is what the jobs are predicted to take together.
    """
    if executor is None or (isinstance(executor, LocalWorkers) and not executor.pays(seconds)):
        return [function(*job) for job in jobs]
    futures: list[Future[Result]] = []
    try:
        for job in jobs:
            futures.append(executor.submit(_within, seconds_left(), function, *job))
        while True:
            done, waiting = wait(futures, timeout=0.1, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not waiting:
                return [future.result() for future in futures]
            check_deadline()
            if isinstance(executor, Cluster):
                executor.check()
    except BrokenExecutor:
        raise QrgameError("a worker process died, perhaps for lack of memory") from None
    finally:
        for future in futures:
            future.cancel()


def _within(seconds: float, function: Callable[..., Result], *job: Any) -> Result:
    with time_limit(seconds), one_blas_thread():
        return function(*job)


class LocalWorkers(Executor):
    """Processes that never outlive this one, nor the `with` block that opens them.

    They start with the first job. With no `count` there is one for each core, and they start only
    once there is enough work to pay.
    """

    def __init__(self, count: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._count = count or min(cores or 1, _MOST_WORKERS)
        self._patience = 0.0 if count else _WORTH_STARTING_SECONDS
        self._pool: Executor | None = None
        self._lifeline: Connection[Any, Any] | None = None

    def pays(self, seconds: float) -> bool:
        """Whether to send out work that is predicted to take this long."""
        self._patience -= seconds
        if self._pool is None and self._patience <= 0 and self._count > 1:
            self._start()
        return self._pool is not None

    def submit(self, function: Callable[..., Result], /, *job: Any, **named: Any) -> Future[Result]:
        return (self._pool or self._start()).submit(function, *job, **named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool is not None and self._lifeline is not None:
            self._lifeline.close()
            self._pool.shutdown(wait, cancel_futures=True)

    def _start(self) -> Executor:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        context = multiprocessing.get_context("spawn")  # HiGHS can hang in a forked child
        lifeline, self._lifeline = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(self._count, context, _start_worker, (lifeline,))
        for _ in range(self._count):
            self._pool.submit(import_module, "qrgame.models.query")
        return self._pool


def _start_worker(lifeline: "Connection[Any, Any]") -> None:
    import multiprocessing

    def leave_when_cut() -> None:
        lifeline.poll(None)  # nothing is ever sent: this returns when the parent's end closes
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if "fork" in multiprocessing.get_all_start_methods():
        # Nothing is forked, but the lock that Pyomo makes is then nameless and cannot leak.
        multiprocessing.set_start_method("fork", force=True)
    threading.Thread(target=leave_when_cut, daemon=True).start()
