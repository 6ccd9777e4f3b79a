"""Lets other processes wait for a file that is being saved in the background."""

from __future__ import annotations

import contextlib

from tensorkeep._native import Location


def _mark_of(file: Location) -> Location:
    file = file.resolve()
    return file.parent / f".{file.name}.pending"


def announce(file: Location) -> contextlib.ExitStack | None:
    """Holds up `wait_for(file)` until the result is exited. None if the store has no locks."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        mark = _mark_of(file)
        if (lock := mark.lock(exclusive=True)) is not None:
            undo.callback(lock.release)
        undo.callback(_remove, mark)
        return None if lock is None else undo.pop_all()
    return None


def wait_for(file: Location) -> None:
    """The mark of a killed process is not locked, and so holds nobody up."""
    with contextlib.suppress(OSError):
        _mark_of(file).lock(exclusive=False)


def _remove(mark: Location) -> None:
    with contextlib.suppress(OSError):
        mark.remove()
