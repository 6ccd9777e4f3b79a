"""The storage records of torch's legacy files: an element count in 8 bytes, then the bytes."""

from __future__ import annotations

import io
import os
from typing import Any

_STEP = 16 << 20


def _open(file: Any, is_real_file: bool, mode: str) -> Any:
    """As in torch, a real file is reached through its descriptor, past any buffering."""
    if not is_real_file:
        return file
    return io.FileIO(file if isinstance(file, int) else file.fileno(), mode, closefd=False)


def _check(element_size: int) -> None:
    if element_size < 1:
        raise RuntimeError("the element size must be positive")


def write(storage: Any, file: Any, is_real_file: bool, save_size: bool, element_size: int) -> None:
    _check(element_size)
    if is_real_file and hasattr(file, "flush"):
        file.flush()
    stream, data = _open(file, is_real_file, "w"), memoryview(storage.untyped())
    count = (len(data) // element_size).to_bytes(8, "little") if save_size else b""
    for rest in (memoryview(count), data):
        while rest:
            piece = rest[:_STEP]
            written = stream.write(piece)
            if written is None and not isinstance(stream, io.RawIOBase):
                written = len(piece)
            if not written:
                raise BlockingIOError("the file accepts no more bytes")
            rest = rest[written:]


def read(storage: Any, file: Any, offset: int | None, is_real_file: bool, element_size: int) -> Any:
    _check(element_size)
    stream, data = _open(file, is_real_file, "r"), memoryview(storage.untyped())
    if data.readonly:
        raise BufferError("the storage is read-only")
    if offset is None:
        _read_record(stream, data, element_size)
    elif not is_real_file:
        raise RuntimeError("an offset needs a real file")
    else:
        stream.seek(offset, os.SEEK_SET)
        _read_record(stream, data, element_size)
    return storage.untyped()


def _read_record(stream: Any, data: memoryview, element_size: int) -> None:
    count = bytearray(8)
    _read_exactly(stream, memoryview(count))
    nbytes = int.from_bytes(count, "little") * element_size
    if nbytes != len(data):
        raise RuntimeError(f"the record holds {nbytes} bytes, but the storage {len(data)}")
    _read_exactly(stream, data)


def _read_exactly(stream: Any, rest: memoryview) -> None:
    while rest:
        if hasattr(stream, "readinto"):
            count = stream.readinto(rest[:_STEP])
        else:
            piece = stream.read(min(len(rest), _STEP))
            count = len(piece)
            rest[:count] = piece
        if not count:
            raise RuntimeError(f"unexpected end of file: {len(rest)} more bytes were expected")
        rest = rest[count:]
