"""Writes the files of a distributed checkpoint, without torch.

Item files get names that no save has used, so nothing that the old `.metadata` refers to is
touched. Renaming the new `.metadata` into place commits, and only then are old files removed.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import ChecksumError, CorruptCheckpointError
from tensorkeep._file_objects import FileWriter
from tensorkeep._native import Progress
from tensorkeep._operations.locations import locate
from tensorkeep._pickling.reducer import Reducer

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_ITEM_FILE = re.compile(r"__\d+_\w+\.distcp")
# It and a CRC-32 follow the metadata's pickle, where torch does not look.
_SEAL = b"TKCRC1"


def is_part(name: str) -> bool:
    """Whether a file of this name belongs to the distributed checkpoint in its folder."""
    return name == METADATA or bool(_ITEM_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name))


def _seal_of(pickled: bytes) -> bytes:
    return _SEAL + zlib.crc32(pickled).to_bytes(4, "little")


def unsealed(metadata: bytes) -> bytes:
    """The pickle, checked if it has our checksum."""
    end = -len(_SEAL) - 4
    if not metadata[end:].startswith(_SEAL):
        return metadata
    if metadata[end:] != _seal_of(pickled := metadata[:end]):
        raise ChecksumError("checksum mismatch in the metadata")
    return pickled


class Saved(NamedTuple):
    """An item that is a torch zip already."""

    data: bytes


class Location(NamedTuple):
    file: str
    offset: int
    length: int
    descriptors: list[str]


class ItemWriter:
    """Several transforms become one pipeline, since torch decodes a list in the wrong order."""

    def __init__(
        self, transforms: Sequence[Any] = (), durable: bool = True, cast: Any = None
    ) -> None:
        self._transform = None
        if transforms := list(transforms):
            from tensorkeep._transforms.built_in import Pipeline

            pipeline = Pipeline(transforms)
            self._transform = transforms[0] if len(transforms) == 1 else pipeline
        self._durable = durable
        self.cast = cast

    def write(
        self, folder: str, rank: int, values: Sequence[Any], reducer: Reducer, progress: Progress
    ) -> list[Location]:
        """Writes one rank's values into one new file."""
        locate(folder).make_folder()
        if not values:
            return []
        name = f"__{rank}_{os.urandom(6).hex()}.distcp"
        path = os.path.join(folder, name)
        items = [(v.data, True) if isinstance(v, Saved) else (v, False) for v in values]
        if self._transform is None:
            draft, ranges = _native.draft_items(items, reducer, self.cast)
            draft.save(locate(path), self._durable, progress)
            return [Location(name, *span, []) for span in ranges]
        drafts = [_native.draft_items([item], reducer, self.cast)[0] for item in items]
        ranges = self._write_transformed(path, drafts, self._transform, progress)
        return [Location(name, *span, [self._transform.get_descriptor()]) for span in ranges]

    def _write_transformed(
        self, path: str, drafts: list[_native.Draft], transform: Any, progress: Progress
    ) -> list[tuple[int, int]]:
        ranges = []
        with open(path, "xb") as file:
            try:
                for draft in drafts:
                    start = file.tell()
                    stream = transform.transform_to(_KeptOpen(file))
                    draft.stream(FileWriter(stream), progress)
                    stream.close()
                    ranges.append((start, file.tell() - start))
                file.flush()
                if self._durable:
                    os.fsync(file.fileno())
            except BaseException:
                os.unlink(path)
                raise
        return ranges

    def commit(
        self, folder: str, metadata: bytes, files: Collection[str], name: str = METADATA
    ) -> None:
        """Makes `metadata`, which refers to `files`, the checkpoint."""
        draft, _ = _native.draft_items([(metadata + _seal_of(metadata), True)], None, None)
        with _one_commit_at_a_time(folder):
            for file in files:
                if not os.path.exists(os.path.join(folder, file)):
                    raise CorruptCheckpointError(
                        f"{file!r} is not there to commit; all ranks must share the folder, "
                        "and saves into it must not overlap",
                        folder,
                    )
            draft.save(locate(folder) / name, self._durable, Progress())
            if name == METADATA:
                remove(folder, set(filter(is_part, os.listdir(folder))) - {METADATA, *files})


@contextlib.contextmanager
def _one_commit_at_a_time(folder: str) -> Iterator[None]:
    """Otherwise two overlapping saves could each remove the other's files, and leave neither."""
    with contextlib.ExitStack() as undo:
        # Some file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            undo.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            undo.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def remove(folder: str, files: Collection[str]) -> None:
    """A file that stays behind is harmless, and goes with the next commit."""
    for file in files:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, file))


class _KeptOpen(io.RawIOBase):
    """Closing a transform's stream closes its output, which the next item still needs."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        return self._file.write(data)
