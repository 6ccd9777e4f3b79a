"""Lets other processes wait for a file that is being saved in the background."""

from __future__ import annotations

import contextlib
import fcntl
import os

from tensorkeep._training import locks


def _mark_of(path: str) -> str:
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, f".{name}.pending")


def announce(path: str) -> contextlib.ExitStack | None:
    """Holds up `wait_for(path)` until the result is exited. None if that cannot be done."""
    mark = _mark_of(path)
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        file = locks.open_lock(mark, "a")
        undo.callback(locks.release, file)
        undo.callback(_remove, mark)
        fcntl.flock(file, fcntl.LOCK_EX)
        return undo.pop_all()
    return None


def wait_for(path: str) -> None:
    """The mark of a killed process is not locked, and so holds nobody up."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        file = locks.open_lock(_mark_of(path), "r")
        undo.callback(locks.release, file)
        fcntl.flock(file, fcntl.LOCK_SH)


def _remove(mark: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(mark)
