"""File locks that end with their process, and that its forked children do not hold."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import weakref

_opened: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited() -> None:
    """A worker that outlives a killed run must not keep its successor out."""
    for file in list(_opened):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def open_lock(path: str, mode: str) -> io.FileIO:
    """A file to `flock`, and then to `release`."""
    _opened.add(file := io.FileIO(path, mode))
    return file


def release(file: io.FileIO) -> None:
    if not file.closed:
        # Closing alone would leave the lock to a child that was forked a moment ago.
        with file, contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
