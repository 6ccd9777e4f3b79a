"""An extension that is written in Python, as an example and for tests."""

from __future__ import annotations

import io
import os
from typing import IO, Any, cast

from tensorkeep._file_objects import FileWriter
from tensorkeep._transforms.protocol import StreamTransformExtension, check_version
from tensorkeep._transforms.streams import as_bytes, call_if_present, check_open


class Rot13Example(StreamTransformExtension):
    """Swaps the case of ASCII letters, as torch's test extension of this name does."""

    __module__ = "tensorkeep.testing"

    def __init__(self, chunk_size: int = io.DEFAULT_BUFFER_SIZE) -> None:
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be positive, not {chunk_size}")
        self._chunk_size = chunk_size

    @staticmethod
    def registry_name() -> str:
        return "stream.rot13"

    @staticmethod
    def from_descriptor(version: str) -> Rot13Example:
        check_version(Rot13Example.registry_name(), version)
        return Rot13Example()

    def get_descriptor(self) -> str:
        return f"{self.registry_name()}/1"

    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], _Writer(output, self._chunk_size))

    def transform_from(self, input: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], _Reader(input))


class _Wrapper(io.RawIOBase):
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def close(self) -> None:
        if not self.closed:
            try:
                super().close()
            finally:
                call_if_present(self._inner, "close")

    def __del__(self) -> None:
        """The inner stream is the caller's until `close` is called."""


class _Writer(_Wrapper):
    def __init__(self, output: Any, chunk_size: int) -> None:
        super().__init__(output)
        self._write = FileWriter(output)
        self._chunk_size = chunk_size
        self._position = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        check_open(self)
        view = as_bytes(data)
        for start in range(0, len(view), self._chunk_size):
            self._write(view[start : start + self._chunk_size].tobytes().swapcase())
        self._position += len(view)
        return len(view)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        check_open(self)
        call_if_present(self._inner, "flush")


class _Reader(_Wrapper):
    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int | None:
        check_open(self)
        room = as_bytes(buffer)
        data = self._inner.read(len(room))
        if data:
            room[: len(data)] = bytes(data).swapcase()
        return None if data is None else len(data)

    def seekable(self) -> bool:
        return bool(getattr(self._inner, "seekable", bool)())

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if not self.seekable():
            raise io.UnsupportedOperation("this stream cannot seek")
        self._inner.seek(offset, whence)
        return int(self._inner.tell())
