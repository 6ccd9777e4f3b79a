"""Lets other processes wait for a file that is being saved in the background."""

from __future__ import annotations

import contextlib

from tensorkeep._native import Location
from tensorkeep._training import pending_in_job


def _mark_of(file: Location) -> Location:
    file = file.resolve()
    return file.parent / f".{file.name}.pending"


def announce(file: Location) -> contextlib.ExitStack | None:
    """Holds up `wait_for(file)` until the result is exited. None if the disk has no locks."""
    if not file.is_local:
        return pending_in_job.announce(file)
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        mark = _mark_of(file)
        if (lock := mark.lock(exclusive=True)) is not None:
            undo.callback(lock.release)
        undo.callback(_remove, mark)
        return None if lock is None else undo.pop_all()
    return None


def wait_for(file: Location) -> None:
    """The mark of a killed process is not locked, and so holds nobody up."""
    if not file.is_local:
        return pending_in_job.wait_for(file)
    with contextlib.suppress(OSError):
        _mark_of(file).lock(exclusive=False)


def _remove(mark: Location) -> None:
    with contextlib.suppress(OSError):
        mark.remove()
