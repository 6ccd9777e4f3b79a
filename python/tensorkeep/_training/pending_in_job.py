"""Lets a job's other ranks wait for a file that is being saved to a store without locks.

The mark is a counter in the key-value store through which the ranks found one another. Processes
outside the job do not wait, and read the previous file until the new one is there.
"""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

from tensorkeep._native import Location

_POLL_SECONDS = 0.02


def announce(file: Location) -> contextlib.ExitStack:
    """Holds up the other ranks' `wait_for(file)` until the result is exited."""
    mark = contextlib.ExitStack()
    if (store := _store_of_the_job()) is not None:
        store.add(_key_of(file), 1)
        mark.callback(_withdraw, store, file)
    return mark


def wait_for(file: Location) -> None:
    """Raises `TimeoutError` after the job's own timeout, since the saving rank may have died."""
    if (store := _store_of_the_job()) is None:
        return
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(_key_of(file), 0) > 0:
        if time.monotonic() > deadline:
            raise TimeoutError(f"another rank is still saving {file}")
        time.sleep(_POLL_SECONDS)


def _withdraw(store: Any, file: Location) -> None:
    # The job may have ended before the save.
    with contextlib.suppress(RuntimeError):
        store.add(_key_of(file), -1)


def _key_of(file: Location) -> str:
    return f"tensorkeep/pending/{file}"


def _store_of_the_job() -> Any:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.distributed_c10d._get_default_store()
    return None
