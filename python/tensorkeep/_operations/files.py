"""Adapts paths, bytes and file objects to the native sources and sinks."""

from __future__ import annotations

import io
import os
import stat
import threading
from typing import IO, Any

from tensorkeep import _forks
from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._file_objects import check_binary
from tensorkeep._native import Access, OpenedFile
from tensorkeep._operations.locations import Path, is_path, locate, shown

Source = Path | bytes | bytearray | memoryview | IO[bytes]
Target = Path | IO[bytes]


def name_of(source: Any) -> str:
    if is_path(source):
        return shown(source)
    name = getattr(source, "name", None) or getattr(source, "path", None)
    return shown(name) if isinstance(name, str) else f"<{type(source).__name__}>"


def open_native(source: Source, access: Access) -> tuple[OpenedFile, FileReader | None]:
    if is_path(source):
        return OpenedFile.from_location(locate(source), access), None
    if isinstance(source, bytes | bytearray | memoryview):
        return OpenedFile.from_memory(source, "<bytes>", access), None
    check_binary(source, "read")
    seekable = getattr(source, "seekable", None)
    if not (seekable() if seekable else hasattr(source, "seek")):
        return _open_stream(source, access), None
    reader, name = FileReader(source), name_of(source)
    if reader.start and not reader.size:
        raise CorruptCheckpointError(
            "the file object is at its end, so what is left is empty; seek(0) first"
        )
    if (descriptor := _descriptor_of(source)) is not None:
        return OpenedFile.from_descriptor(descriptor, reader.start, name, access), reader
    return OpenedFile.from_function(reader.read_at, reader.size, name, access), reader


def _descriptor_of(file: Any) -> int | None:
    """Only of a plain file: others, such as a `GzipFile`, have one whose bytes are not theirs."""
    if type(file).__name__ == "_TemporaryFileWrapper":
        file = file.file
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    if type(raw) is not io.FileIO or not stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        return None
    file.flush()
    return raw.fileno()


def _open_stream(stream: Any, access: Access) -> OpenedFile:
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return OpenedFile.from_descriptor(copy.fileno(), 0, name_of(stream), access)


class FileReader:
    """Reads a file object at offsets from where it stood."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._generation, self._turn = _forks.generation(), _forks.ProcessLock()
        self.start: int = file.tell()
        file.seek(0, os.SEEK_END)
        self.size: int = max(file.tell() - self.start, 0)

    def _lock(self) -> threading.RLock:
        # A forked child shares its parent's offset or connection, and would get others' bytes.
        if _forks.generation() != self._generation and not isinstance(self._file, io.BytesIO):
            raise RuntimeError("a file object cannot be read after a fork; open it in this process")
        return self._turn.of_this_process()

    def read_at(self, offset: int, count: int) -> bytes:
        pieces = []
        with self._lock():
            self._file.seek(self.start + offset)
            while count > 0:
                pieces.append(self._file.read(count))
                if not pieces[-1]:
                    raise CorruptCheckpointError("the file was truncated after it was opened")
                count -= len(pieces[-1])
        return b"".join(pieces)

    def leave_at(self, offset: int | None) -> None:
        """Positions the file after the checkpoint, where another may follow."""
        self._file.seek(self.start + (self.size if offset is None else offset))
