"""State that stays right in a forked child, which has none of its parent's other threads."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tensorkeep import _native

T = TypeVar("T")


# `generation()` differs between a process and each of its forked descendants. Remember it, and
# compare later to notice a fork. It does not identify a process: two children of one parent have
# the same number, so it must not be stored or sent to another process.
generation = _native.fork_generation


class ProcessLock:
    """A reentrant lock that is free in a forked child."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def of_this_process(self) -> threading.RLock:
        return self._locks.setdefault(generation(), threading.RLock())


class cached_property(Generic[T]):
    """As `functools.cached_property`, which in Python 3.11 takes one lock for all instances.

    Threads that race may each compute the value, and all get the first result.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


# A threshold of allocations that is never reached, and that no program would choose.
_NEVER = 2**31 - 2
_pauses: set[object] = set()
_chosen_threshold = gc.get_threshold()[0]


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pauses automatic garbage collection while many long-lived objects are made.

    It raises the collector's threshold and leaves `gc.enable()` and `gc.disable()` to the user.
    The threshold returns when the last overlapping pause ends, and at once in a forked child.
    """
    global _chosen_threshold
    pause = object()
    try:
        _pauses.add(pause)
        if (threshold := gc.get_threshold()[0]) != _NEVER:
            _chosen_threshold = threshold
            gc.set_threshold(_NEVER)
        yield
    finally:
        _pauses.discard(pause)
        if not _pauses:
            _resume_collection()


def _resume_collection() -> None:
    # Any other threshold was set by the user during the pause, and stays.
    if gc.get_threshold()[0] == _NEVER:
        gc.set_threshold(_chosen_threshold)


def _end_inherited_pauses() -> None:
    _pauses.clear()
    _resume_collection()


os.register_at_fork(after_in_child=_end_inherited_pauses)
