"""Adapts paths, bytes and file objects to the native sources and sinks."""

from __future__ import annotations

import io
import os
import threading
from typing import IO, Any

from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._native import Access, OpenedFile, sync_folder

Path = str | os.PathLike[str]
Source = Path | bytes | bytearray | memoryview | IO[bytes]
Target = Path | IO[bytes]


def name_of(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    name = getattr(source, "name", None) or getattr(source, "path", None)
    return name if isinstance(name, str) else f"<{type(source).__name__}>"


def is_special(path: Path) -> bool:
    """Whether the path is a pipe or a device, which must be streamed and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def make_folder(path: str) -> None:
    """A file survives a power cut only if the folders that lead to it do."""
    if not os.path.isdir(path):
        parent = os.path.dirname(os.path.abspath(path))
        make_folder(parent)
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)


def _check_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it in binary mode")
    if not hasattr(file, method):
        raise TypeError(f"expected a path or a binary file object, not {type(file).__name__}")


def open_native(source: Source, access: Access) -> tuple[OpenedFile, FileReader | None]:
    if isinstance(source, str | os.PathLike):
        return OpenedFile.from_path(os.fsdecode(source), access), None
    if isinstance(source, bytes | bytearray | memoryview):
        return OpenedFile.from_memory(source, "<bytes>", access), None
    reader = FileReader(source)
    return OpenedFile.from_function(reader.read_at, reader.size, name_of(source), access), reader


class FileReader:
    """Reads a file object at offsets from where it stood. A stream is first copied to a file."""

    def __init__(self, file: Any) -> None:
        _check_binary(file, "read")
        self._lock = threading.Lock()
        seekable = getattr(file, "seekable", None)
        self._file = file if (seekable() if seekable else hasattr(file, "seek")) else _spool(file)
        self._start = self._file.tell()
        self._file.seek(0, os.SEEK_END)
        self.size: int = max(self._file.tell() - self._start, 0)

    def read_at(self, offset: int, count: int) -> bytes:
        pieces = []
        with self._lock:
            self._file.seek(self._start + offset)
            while count > 0:
                pieces.append(self._file.read(count))
                if not pieces[-1]:
                    raise CorruptCheckpointError("the file was truncated after it was opened")
                count -= len(pieces[-1])
        return b"".join(pieces)

    def leave_at(self, offset: int | None) -> None:
        """Positions the file after the checkpoint, where another may follow."""
        self._file.seek(self._start + (self.size if offset is None else offset))


def _spool(stream: Any) -> IO[bytes]:
    import shutil
    import tempfile
    import weakref

    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(stream, spool)
        spool.seek(0)
        # The copy is closed with its last reader, and without a ResourceWarning.
        descriptor = os.dup(spool.fileno())
    copy = open(descriptor, "rb", closefd=False)  # noqa: SIM115
    weakref.finalize(copy, os.close, descriptor)
    return copy


class FileWriter:
    """Writes all of each block, to file objects that may take less."""

    def __init__(self, file: Any) -> None:
        _check_binary(file, "write")
        self._file = file

    def __call__(self, block: bytes) -> None:
        while block:
            written = self._file.write(block)
            if written is None and not isinstance(self._file, io.RawIOBase):
                return
            if not written:
                raise BlockingIOError("the file object takes no more bytes")
            block = block[written:]
