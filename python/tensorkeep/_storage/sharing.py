"""Teaches `multiprocessing` to send shared storages by handle. Imported when one first exists."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorkeep._native import UntypedStorage, _Segment, empty_cache
from tensorkeep._storage import courier, pickling

_Key = tuple[int, int, int]

_MAX_EXIT_WAIT_SECONDS = 5.0

# One object for each segment, so that a pickle holds one handle however many storages share it.
_travelling: weakref.WeakValueDictionary[_Key, _Segment] = weakref.WeakValueDictionary()


def register(cls: type[UntypedStorage]) -> None:
    ForkingPickler.register(cls, _reduce_storage)


def possible_receivers() -> list[int]:
    """The processes that keep a named segment alive in transit: this one and its parent."""
    parent = multiprocessing.parent_process()
    return [os.getpid(), *([parent.pid] if parent and parent.pid else [])]


def _reduce_storage(storage: UntypedStorage) -> Any:
    if storage.is_cuda:
        return _rebuild_cuda, (type(storage), storage._share_cuda_()), pickling.state_of(storage)
    location = storage._publish()
    if location is None:
        return storage.__reduce_ex__(4)
    segment, offset = location
    segment = _travelling.setdefault(segment.key, segment)
    arguments = type(storage), segment, offset, len(storage)
    return _rebuild_storage, arguments, pickling.state_of(storage)


def _rebuild_storage(
    cls: type[UntypedStorage], segment: _Segment, offset: int, nbytes: int
) -> UntypedStorage:
    return pickling.as_class(cls, segment.storage(offset, nbytes))


def _rebuild_cuda(cls: type[UntypedStorage], handle: tuple[Any, ...]) -> UntypedStorage:
    return pickling.as_class(cls, UntypedStorage._new_shared_cuda(*handle))


def _reduce_segment(segment: _Segment) -> Any:
    if segment.name is None:
        return _receive_descriptor, (segment.key, *courier.offer(segment))
    segment.begin_transit()
    return _receive_name, (segment.name,)


def _receive_descriptor(key: _Key, address: str, ticket: bytes) -> _Segment:
    if (segment := _Segment.find(key)) is not None:
        courier.discard(address, ticket)
        return segment
    descriptor = courier.fetch(address, ticket)
    try:
        return _Segment.from_fd(descriptor, key[2])
    finally:
        os.close(descriptor)


def _receive_name(name: str) -> _Segment:
    segment = _Segment.attach(name)
    segment.end_transit()
    return segment


def _await_receivers() -> None:
    """Delays exit until sent segments are fetched, or a pool would wait for a lost result."""
    parent, deadline = multiprocessing.parent_process(), time.monotonic() + _MAX_EXIT_WAIT_SECONDS
    while courier.has_offers() and parent and parent.is_alive() and time.monotonic() < deadline:
        time.sleep(0.001)


def _release_at_exit(_: object = None) -> None:
    """Unlike `atexit`, this also runs in workers, after their queues are flushed."""
    multiprocessing.util.Finalize(None, _await_receivers, exitpriority=-99)
    # Removes the names that only the pool holds.
    multiprocessing.util.Finalize(None, empty_cache, exitpriority=-100)


_release_at_exit()
multiprocessing.util.register_after_fork(_release_at_exit, _release_at_exit)
register(UntypedStorage)
ForkingPickler.register(_Segment, _reduce_segment)
