"""What every save of a distributed checkpoint does around the native `DcpSave`, without torch."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from tensorkeep._file_objects import FileWriter
from tensorkeep._native import DcpSave, ItemDraft, Location, Progress, TensorView

# A file, an offset, a length and the descriptors of the transforms.
ItemPlace = tuple[str, int, int, list[str]]

# For a save whose owner is not told when it ends: the thread and the frame that run it.
_drivers: weakref.WeakKeyDictionary[DcpSave, tuple[int, object]] = weakref.WeakKeyDictionary()


class ItemWriter:
    """The options of a save.

    Several transforms become one pipeline, since torch decodes a list in the wrong order.
    """

    def __init__(self, transforms: Sequence[Any] = (), durable: bool = True) -> None:
        self._transform = None
        if transforms := list(transforms):
            from tensorkeep._transforms.built_in import Pipeline

            pipeline = Pipeline(transforms)
            self._transform = transforms[0] if len(transforms) == 1 else pipeline
        self._durable = durable

    def start(self, folder: Location, is_coordinator: bool) -> DcpSave:
        close_orphans()
        return DcpSave(folder, self._durable, is_coordinator)

    def coding(self) -> tuple[str, Any] | None:
        """The transform as a native save takes it: its descriptor and its codec."""
        transform = self._transform
        return None if transform is None else (transform.get_descriptor(), _codec(transform))

    def write(
        self, save: DcpSave, rank: int, items: Sequence[ItemDraft | TensorView], progress: Progress
    ) -> list[ItemPlace]:
        """Writes one rank's items into one new file."""
        return save.write(rank, items, self.coding(), progress)


def close_after(save: DcpSave, driver: FrameType) -> None:
    """Has a later save close this one, once the call that `driver` stands for has ended."""
    _drivers[save] = threading.get_ident(), _identity(driver)


def _identity(frame: FrameType) -> object:
    """Keeping the frame itself would keep the state that it is saving."""
    return id(frame), frame.f_code


def close_orphans(new_driver: FrameType | None = None) -> None:
    """Closes the saves whose drivers have ended, so that their files no longer count as in use.

    `new_driver` has started no save yet. It may have the identity of a frame that has ended.
    """
    for reference in _drivers.keyrefs():
        if (save := reference()) is None or (driver := _drivers.get(save)) is None:
            continue
        frame = sys._current_frames().get(driver[0])
        while frame is not None and _identity(frame) != driver[1]:
            frame = frame.f_back
        if frame is None or frame is new_driver:
            _drivers.pop(save, None)
            # In a forked child it may seem busy, with a call that only the parent is making.
            with contextlib.suppress(RuntimeError):
                save.close()


def _codec(transform: Any) -> Any:
    """zstd's level, a native chain, or a function that starts a stream of a Python transform."""
    from tensorkeep._transforms.built_in import ZStandard, is_native

    if not is_native(transform):
        return lambda: _encoder(transform)
    return transform._level if isinstance(transform, ZStandard) else transform._chain()


def _encoder(transform: Any) -> Callable[[bytes, bool], bytes]:
    output = _Output()
    stream = transform.transform_to(output)
    write = FileWriter(stream)

    def encode(data: bytes, ends: bool) -> bytes:
        write(data)
        if ends:
            stream.close()
        return output.take()

    return encode


class _Output(io.RawIOBase):
    """Keeps what a transform writes until it is taken, which may be after it is closed."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._blocks.append(block := bytes(data))
        return len(block)

    def take(self) -> bytes:
        blocks, self._blocks = self._blocks, []
        return b"".join(blocks)
