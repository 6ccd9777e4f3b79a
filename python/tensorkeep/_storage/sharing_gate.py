"""Follows torch's moves of storages to shared memory, which free their old memory.

torch keeps a table with a lock for each storage that is being moved, and enters any lock that it
finds there before a move. Where torch cannot lend us a storage's memory, we put a gate there.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from typing import Any

import torch

_locks: dict[int, Any] = torch.storage._share_memory_map
# torch lists no lock for a move that came through a gate.
_let_through: weakref.WeakSet[Any] = weakref.WeakSet()
_PAUSE = 0.001


class Keeper:
    """While it lives, a move to shared memory does not free the storage's memory."""

    __slots__ = ("__weakref__", "clones", "storage", "threads")

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.clones: list[torch.Tensor] = []
        self.threads: set[int] = set()

    def keep_memory(self) -> bool:
        """A lazy clone owns the memory too. torch makes one only of memory that it allocated."""
        if self.storage.is_shared():
            # The hold has a mapping of its own.
            return True
        try:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.storage)
            self.clones.append(torch._lazy_clone(whole))
        except RuntimeError:
            if threading.get_ident() in self.threads:
                raise RuntimeError(
                    "this torch cannot share a storage while the same thread saves or fills it"
                ) from None
            return False
        return True


class _Gate(weakref.ref[Keeper]):
    """Lets a move begin once the memory is kept, or else once the keeper has died."""

    def __enter__(self) -> None:
        if (keeper := self()) is None:
            return
        storage, is_kept = keeper.storage, keeper.keep_memory()
        del keeper
        while not is_kept and self() is not None:
            time.sleep(_PAUSE)
        _let_through.add(storage)

    def __exit__(self, *_exception: object) -> None:
        pass


def keeper_of(storage: Any) -> Keeper:
    """Returns once no move of the storage is under way."""
    key, own = storage._cdata, Keeper(storage)
    # The callback is native, so an interrupt cannot leave the gate behind.
    gate = _Gate(own, functools.partial(_locks.pop, key))
    try:
        while True:
            found = _locks.setdefault(key, gate)
            keeper = found() if type(found) is _Gate else None
            # Under this lock, torch may be about to replace the gate.
            is_settled = not torch.storage._share_memory_lock.locked() and _locks.get(key) is found
            if keeper and is_settled and not _is_moving(storage):
                break
            if not _is_any_thread_in_storage_code():
                if keeper is None:
                    _locks[key], keeper = gate, own
                break
            time.sleep(_PAUSE)
    finally:
        # An unused gate must die before its keeper, or its callback would remove the one in use.
        del gate
    keeper.threads.add(threading.get_ident())
    return keeper


def wait_for_moves(storages: list[Any]) -> None:
    """torch changes the address only after the copy, so a move under way would go unnoticed."""
    while _locks and any(map(_is_moving, storages)) and _is_any_thread_in_storage_code():
        time.sleep(_PAUSE)


def _is_moving(storage: Any) -> bool:
    lock = _locks.get(storage._cdata)
    if lock is not None and type(lock) is not _Gate:
        return True
    return bool(_let_through) and storage in _let_through and not storage.is_shared()


def _is_any_thread_in_storage_code() -> bool:
    """A forked child inherits the locks of threads that it does not have."""
    files = {frame.f_code.co_filename for frame in sys._current_frames().values()}
    return torch.storage.UntypedStorage.__getitem__.__code__.co_filename in files


def _remove_gates() -> None:
    for key in [key for key, lock in _locks.items() if type(lock) is _Gate]:
        del _locks[key]


os.register_at_fork(after_in_child=_remove_gates)
