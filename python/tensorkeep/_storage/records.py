"""The storage records of torch's legacy files: an element count in 8 bytes, then the bytes."""

from __future__ import annotations

import io
import os
from typing import Any

from tensorkeep._native import UntypedStorage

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
    stream, data = _open(file, is_real_file, "w"), memoryview(storage.untyped().cpu())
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
    untyped = storage.untyped()
    if offset is not None and not is_real_file:
        raise RuntimeError("an offset needs a real file")
    stream = _reader(file, is_real_file, offset)
    nbytes = _read_size(stream, element_size)
    if nbytes != len(untyped):
        raise RuntimeError(f"the record holds {nbytes} bytes, but the storage {len(untyped)}")
    _read_into(stream, untyped)
    return untyped


def read_new(file: Any, element_size: int) -> UntypedStorage:
    stream = _reader(file, True, None)
    storage = UntypedStorage(_read_size(stream, element_size))
    _read_into(stream, storage)
    return storage


def _reader(file: Any, is_real_file: bool, offset: int | None) -> Any:
    """A file object reads for itself, so that its buffer and its position stay right."""
    stream = _open(file, is_real_file and not hasattr(file, "readinto"), "r")
    if offset is not None:
        stream.seek(offset, os.SEEK_SET)
    return stream


def _read_size(stream: Any, element_size: int) -> int:
    _check(element_size)
    count = bytearray(8)
    _read_exactly(stream, memoryview(count))
    return int.from_bytes(count, "little") * element_size


def _read_into(stream: Any, storage: UntypedStorage) -> None:
    if storage.is_cuda:
        _read_into(stream, host := UntypedStorage(len(storage)))
        storage.copy_(host)
        return
    data = memoryview(storage)
    if data.readonly:
        raise BufferError("the storage is read-only")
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
