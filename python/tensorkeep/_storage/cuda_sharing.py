"""Lends CUDA memory to other processes.

The driver does not keep memory for those who have opened it. So each handle comes with a counter
in shared memory, and the sender keeps the storage until the counter says that it is done with.
"""

from __future__ import annotations

import os
from typing import Any

from tensorkeep import _forks, _native
from tensorkeep._native import TypedStorage, UntypedStorage

# Its import teaches `multiprocessing` to send the storages that are about to exist by handle.
from tensorkeep._storage import sharing as sharing

# While a handle is open, its counter holds the receiver's process id.
_IN_TRANSIT, _RETURNED = -1, 0
_MANAGER = b"tensorkeep"
_COUNTER_BYTES = 8

# By the counter's handle: the counter, and a view that keeps the memory where it is.
_lent: dict[bytes, tuple[TypedStorage, UntypedStorage]] = {}
_collect_at = 0

os.register_at_fork(after_in_child=_lent.clear)


def _is_over(state: int) -> bool:
    if state > 0:
        try:
            os.kill(state, 0)
        except ProcessLookupError:
            return True
        except OSError:
            # We may not signal another user's process, which is alive all the same.
            return False
    return state == _RETURNED


def collect(only_if_due: bool = False) -> None:
    """Lets go of the memory whose receivers are done with it, or dead."""
    global _collect_at
    if only_if_due and len(_lent) < _collect_at:
        return
    for handle, (counter, _) in list(_lent.items()):
        if _is_over(counter[0]):
            _lent.pop(handle, None)
    # Sending a whole model would otherwise take quadratic time.
    _collect_at = 2 * len(_lent) if len(_lent) > 64 else 0


def share(storage: Any) -> tuple[Any, ...]:
    """Has the fields of torch's handle. No event is needed: the queued work is waited for here."""
    if not storage.is_cuda:
        raise RuntimeError("only a CUDA storage has a CUDA handle")
    view = storage.untyped()[:]
    if len(view) == 0:
        return view.get_device(), None, 0, 0, None, 0, None, False
    collect(only_if_due=True)
    handle, offset = _native._export_cuda(view)
    counter = _as_counter(UntypedStorage._new_using_filename_cpu(_COUNTER_BYTES)).fill_(_IN_TRANSIT)
    name = counter._share_filename_cpu_()[1]
    _lent[name] = counter, view
    return view.get_device(), handle, len(view), offset, name, 0, None, False


def _as_counter(memory: UntypedStorage) -> TypedStorage:
    return TypedStorage(wrap_storage=memory, dtype="int64")


def _unused_counter(name: bytes) -> TypedStorage:
    try:
        memory = UntypedStorage._new_shared_filename_cpu(_MANAGER, name, _COUNTER_BYTES)
    except FileNotFoundError as error:
        raise RuntimeError(
            "the CUDA handle is stale: it was used before, or its sender has exited"
        ) from error
    counter = _as_counter(memory)
    if counter[0] != _IN_TRANSIT:
        raise RuntimeError("the CUDA handle is stale: it was used before")
    return counter


class _Lease:
    def __init__(self, counter: TypedStorage) -> None:
        self._counter, self._generation = counter, _forks.generation()
        # The lender uses the id to find out whether this process is still alive.
        counter[0] = os.getpid()

    def __del__(self, generation: Any = _forks.generation) -> None:
        if generation() == self._generation:
            self._counter[0] = _RETURNED


def receive(
    device: int,
    handle: bytes | None,
    nbytes: int,
    offset: int,
    counter_name: bytes,
    _counter_offset: int,
    _event: bytes | None,
    _needs_event: bool,
) -> UntypedStorage:
    if handle is None:
        return UntypedStorage(0, device=device)
    # A process cannot open its own handle.
    if (own := _lent.get(counter_name)) is not None:
        # This refuses a used handle, whose memory must stay lent.
        decline(counter_name, 0)
        _lent.pop(counter_name, None)
        return own[1]
    return _native._open_cuda(device, handle, offset, nbytes, _Lease(_unused_counter(counter_name)))


def decline(counter_name: bytes | None, _counter_offset: int) -> None:
    if counter_name is not None:
        _unused_counter(counter_name)[0] = _RETURNED
