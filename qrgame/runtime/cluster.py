"""A Dask cluster as an executor, whose failures come as one line."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from qrgame.runtime.deadline import check_deadline
from qrgame.runtime.errors import InputError, QrgameError

Result = TypeVar("Result")
CLUSTER_PATIENCE_SECONDS = 10.0
"""How long a cluster may have no worker: enough for one that died to be restarted."""
_REPLY_SECONDS = 60.0
"""A busy scheduler can be this slow to answer."""


class Cluster(Executor):
    """Dask's executor, which by itself would wait for ever for a worker."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._executor = client.get_executor(pure=False)
        self._checked = 0.0

    def submit(self, function: Callable[..., Result], /, *job: Any, **named: Any) -> Future[Result]:
        self.check()
        return self._executor.submit(function, *job, **named)

    def check(self) -> None:
        client = self._client
        since = time.monotonic()
        if client.status != "running":
            raise CancelledError
        if since < self._checked + 1:
            return
        try:
            while not client.sync(client.scheduler.ncores, callback_timeout=_REPLY_SECONDS):
                if time.monotonic() > since + CLUSTER_PATIENCE_SECONDS:
                    raise QrgameError(
                        f"the Dask cluster at {client.scheduler.address} has no workers"
                    )
                time.sleep(0.2)
                check_deadline()
        except (OSError, RuntimeError, AttributeError):  # a closed client has no `scheduler`
            raise CancelledError from None
        self._checked = time.monotonic()


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """The Dask cluster whose scheduler is at `address`. Its workers need qrgame installed."""
    try:
        from distributed import Client, KilledWorker
        from distributed.comm import get_address_host
    except ImportError:
        raise InputError(
            "a Dask cluster needs distributed, which is qrgame's `dask` extra"
        ) from None
    try:
        get_address_host(address)  # a client that fails on a malformed one hangs as it closes
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    # Dask would put pages of tracebacks before our one line.
    levels = {
        log: log.level for log in map(logging.getLogger, ("distributed", "distributed.client"))
    }
    for log in levels:
        log.setLevel(logging.CRITICAL + 1)
    try:
        cluster = Cluster(client)
        cluster.check()
        yield cluster
    except CancelledError:
        raise QrgameError(f"lost the Dask scheduler at {address}") from None
    except KilledWorker:
        raise QrgameError("a job killed its Dask workers, perhaps for lack of memory") from None
    finally:
        with suppress(OSError):
            client.close()
        for log, level in levels.items():
            log.setLevel(level)
