"""A run's folder: the names of its steps, and the lock that admits one writer."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import re
import warnings
import weakref
from typing import NamedTuple

from tensorkeep import _native
from tensorkeep._checkpointer import step_folders
from tensorkeep._errors import CheckpointError

_STEP_NAME = re.compile(r"step-([0-9]+)(\.pt|\.tk|)")
_LOCK_NAME = ".tensorkeep.lock"

_held_locks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A worker that outlives a killed run must not keep its successor out."""
    for lock in list(_held_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class StepFile(NamedTuple):
    """Sorts by step. A file that is replaced is another `StepFile`."""

    step: int
    modified: int
    path: str


def _name(step: int, suffix: str) -> str:
    return f"step-{step:09}{suffix}"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # The program may change its directory while a save is pending.
        self.path = os.path.abspath(path)
        self._lock: io.FileIO | None = None

    def path_for(self, step: int, suffix: str) -> str:
        return os.path.join(self.path, _name(step, suffix))

    def files(self) -> list[StepFile]:
        """Oldest first. A step has two files if a save in another format was cut short."""
        found = []
        for name in os.listdir(self.path) if os.path.lexists(self.path) else ():
            match = _STEP_NAME.fullmatch(name)
            if match and name == _name(int(match[1]), match[2]):
                path = os.path.join(self.path, name)
                if not match[2] and not os.path.isdir(path):
                    continue
                try:
                    found.append(StepFile(int(match[1]), os.lstat(path).st_mtime_ns, path))
                except FileNotFoundError:
                    continue
        return sorted(found)

    def claim(self) -> None:
        """Creates the folder, becomes its only writer, and clears up after killed ones."""
        if self._lock is not None:
            return
        _create_durably(self.path)
        lock = io.FileIO(os.path.join(self.path, _LOCK_NAME), "a")
        _held_locks.add(lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                lock.close()
                if not isinstance(error, BlockingIOError):
                    raise
                raise CheckpointError(
                    "another Checkpointer is writing here; pass read_only=True to read beside it",
                    self.path,
                ) from None
            warnings.warn(f"{self.path} has no locks to keep a second writer out", stacklevel=4)
        self._lock = lock
        step_folders.sweep(self.path)
        for leftover in _native.sweep_folder(self.path):
            warnings.warn(f"a stale temporary file stays: {leftover}", stacklevel=4)

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None and not lock.closed:
            # Closing alone would leave it to a child that was forked a moment ago.
            with lock, contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)


def _create_durably(path: str) -> None:
    """A checkpoint survives a power cut only if the folders that lead to it do."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    _create_durably(parent)
    os.makedirs(path, exist_ok=True)
    _native.sync_folder(parent)
