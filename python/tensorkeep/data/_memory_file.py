"""Files in memory that have no name, and that a new process can inherit."""

from __future__ import annotations

import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import IO, Any


def memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tensorkeep"), "w+b")
    return tempfile.TemporaryFile()


class Descriptor:
    """Owns a file descriptor. Pickled for a process that is being started, it is inherited."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False

    @classmethod
    def of(cls, file: IO[bytes]) -> Descriptor:
        file.flush()
        return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self.number),)


def _inherit(duplicate: Any) -> Descriptor:
    number = duplicate.detach()
    os.set_inheritable(number, False)
    return Descriptor(number)
