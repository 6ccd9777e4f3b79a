"""A run's folder: the names of its steps, and the lock that admits one writer."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import re
import warnings
from typing import NamedTuple

from tensorkeep import _native
from tensorkeep._errors import CheckpointError
from tensorkeep._operations.files import make_folder
from tensorkeep._training import locks, step_folders

_STEP_NAME = re.compile(r"step-([0-9]+)(\.pt|\.tk|)")
_LOCK_NAME = ".tensorkeep.lock"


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
                if not match[2] and not step_folders.may_be_step(path):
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
        make_folder(self.path)
        lock = locks.open_lock(os.path.join(self.path, _LOCK_NAME), "a")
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
        if lock is not None:
            locks.release(lock)
