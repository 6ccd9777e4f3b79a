"""Stand-ins for locks that another thread may hold at a fork, which the child would wait on."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ProcessLock:
    """A reentrant lock that is free in a forked child."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def of_this_process(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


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
