"""Checks and writes to a user's binary file objects."""

from __future__ import annotations

import io
from typing import Any


def check_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it in binary mode")
    if not hasattr(file, method):
        raise TypeError(f"expected a path or a binary file object, not {type(file).__name__}")


class FileWriter:
    """Writes all of each block, to file objects that may take less."""

    def __init__(self, file: Any) -> None:
        check_binary(file, "write")
        self._file = file

    def __call__(self, block: bytes | memoryview) -> None:
        while block:
            written = self._file.write(block)
            if written is None and not isinstance(self._file, io.RawIOBase):
                return
            if not written:
                raise BlockingIOError("the file object takes no more bytes")
            block = block[written:]
