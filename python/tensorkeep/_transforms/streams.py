"""What the transforms' streams have in common."""

from __future__ import annotations

import contextlib
import io
import operator
import os
import re
import warnings
from typing import Any

from tensorkeep._file_objects import FileWriter
from tensorkeep._native import ChunkEncoder, ZstdEncoder, as_storage, get_num_threads

_MAX_READ = 16 << 20


def batch_size() -> int:
    """Enough bytes to keep every thread busy."""
    return min(max(get_num_threads(), 2), 16) * (2 << 20)


def as_bytes(buffer: Any) -> memoryview:
    """The bytes of a contiguous buffer, array or tensor, without a copy."""
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        # Tensors, and arrays of the dtypes that NumPy cannot export.
        view = memoryview(as_storage(buffer).untyped())
    # The names of a record's fields stand between colons.
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError("an array of Python objects holds their addresses, not their data")
    if not view.c_contiguous:
        raise ValueError("the buffer is not contiguous")
    return view.cast("B") if view.nbytes else memoryview(b"")


def read_up_to(source: Any, count: int) -> bytes:
    """`count` bytes, or fewer if the source ends first."""
    pieces = []
    while count > 0:
        piece = source.read(min(count, _MAX_READ))
        if piece is None:
            raise BlockingIOError("transforms need a source that blocks until it has data")
        if not piece:
            break
        pieces.append(piece if isinstance(piece, bytes) else bytes(piece))
        count -= len(piece)
    return b"".join(pieces)


def call_if_present(stream: Any, method: str) -> None:
    if call := getattr(stream, method, None):
        call()


def check_open(stream: io.IOBase) -> None:
    if stream.closed:
        raise ValueError("I/O operation on closed file")


class EncodingWriter(io.RawIOBase):
    """Gathers writes into batches for an encoder. Only an orderly `close` marks the end."""

    def __init__(self, output: Any, encoder: ChunkEncoder | ZstdEncoder, batch: int) -> None:
        self._position = 0
        self._write = FileWriter(output)
        self._output = output
        self._encoder: ChunkEncoder | ZstdEncoder | None = encoder
        self._batch = batch
        self._pending = bytearray()

    def writable(self) -> bool:
        return True

    def readinto(self, _buffer: Any, /) -> int:
        raise io.UnsupportedOperation("this stream only writes")

    def tell(self) -> int:
        check_open(self)
        return self._position

    def write(self, data: Any, /) -> int:
        check_open(self)
        self._working_encoder()
        rest = as_bytes(data)
        size = len(rest)
        while len(self._pending) + len(rest) > self._batch:
            room = self._batch - len(self._pending)
            if self._pending:
                self._pending += rest[:room]
                self._push_pending()
            else:
                self._push(rest[:room])
            rest = rest[room:]
        self._pending += rest
        self._position += size
        return size

    def _working_encoder(self) -> ChunkEncoder | ZstdEncoder:
        if self._encoder is None:
            raise ValueError("an earlier write to this stream failed")
        return self._encoder

    def _push(self, data: Any, flushes: bool = False, ends: bool = False) -> None:
        # After a failure some bytes are lost, so the stream must never look complete.
        encoder, self._encoder = self._working_encoder(), None
        self._write(memoryview(encoder.push(data, flushes, ends)))
        self._encoder = None if ends else encoder

    def _push_pending(self, flushes: bool = False, ends: bool = False) -> None:
        pending, self._pending = self._pending, bytearray()
        self._push(pending, flushes, ends)

    def flush(self) -> None:
        """Hands everything written so far to the output, in a form that can be decoded."""
        check_open(self)
        if self._encoder and self._position:
            self._push_pending(flushes=True)
        call_if_present(self._output, "flush")

    def close(self) -> None:
        if self.closed:
            return
        with contextlib.ExitStack() as finally_:
            finally_.callback(call_if_present, self._output, "close")
            finally_.callback(super().close)
            if self._encoder:
                self._push_pending(ends=True)

    def __exit__(self, kind: type[BaseException] | None, *_rest: object) -> None:
        if kind is not None:
            self._encoder = None
        self.close()

    def __del__(self) -> None:
        if self._position and self._encoder:
            message = "a transform's stream was never closed, so its data is incomplete"
            warnings.warn(message, ResourceWarning, stacklevel=1, source=self)


class Reader(io.RawIOBase):
    """Serves reads from decoded blocks. A read is short only at the end of the data."""

    def __init__(self, source: Any) -> None:
        if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise TypeError(f"expected a binary stream, not {type(source).__name__}")
        self._source = source
        seekable = getattr(source, "seekable", None)
        self._origin: int | None = source.tell() if seekable and seekable() else None
        self._position = 0
        self._block_start = 0
        self._block = memoryview(b"")
        self._failure: BaseException | None = None

    def _decode_at(self, position: int, wanted: int) -> tuple[int, memoryview]:
        """The start and the bytes of a block that holds `position`; an empty one past the end."""
        raise NotImplementedError

    def _size(self) -> int:
        raise NotImplementedError

    def _take(self, wanted: int) -> memoryview:
        if not 0 <= self._position - self._block_start < len(self._block):
            if self._failure:
                raise self._failure
            try:
                self._block_start, self._block = self._decode_at(self._position, wanted)
            except BaseException as failure:
                # If the source cannot seek, the bytes already taken from it are gone.
                self._failure = failure
                raise
        part = self._block[self._position - self._block_start :][:wanted]
        self._position += len(part)
        return part

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._origin is not None

    def readinto(self, buffer: Any, /) -> int:
        check_open(self)
        room, filled = as_bytes(buffer), 0
        while filled < len(room) and (part := self._take(len(room) - filled)):
            room[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def read(self, size: int | None = -1, /) -> bytes:
        check_open(self)
        left = 1 << 62 if size is None or size < 0 else size
        parts = []
        while left and (part := self._take(left)):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)

    def write(self, _data: Any, /) -> int:
        raise io.UnsupportedOperation("this stream only reads")

    def readall(self) -> bytes:
        return self.read()

    def tell(self) -> int:
        check_open(self)
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        check_open(self)
        if not self.seekable():
            raise io.UnsupportedOperation("this stream cannot seek")
        position = sought(offset, whence, self._position, self._size)
        self._position, self._failure = position, None
        return position

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._block = memoryview(b"")
            call_if_present(self._source, "close")

    def __del__(self) -> None:
        """Leaves the source open: only an explicit `close` closes it."""


def sought(offset: int, whence: int, position: int, size: Any) -> int:
    """Where `seek` leads. `size` is a function, since the answer may take work."""
    if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
        raise ValueError(f"invalid whence: {whence}")
    base: int = size() if whence == os.SEEK_END else position if whence == os.SEEK_CUR else 0
    if (target := base + operator.index(offset)) < 0:
        raise ValueError(f"negative seek position: {target}")
    return target
