"""Hands the dataset to workers that are not forked from the parent.

`multiprocessing` would pickle it for each worker, and wait until that worker had imported its
modules and read it. A parcel is pickled once into shared memory, so workers start side by side.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
from multiprocessing import context as contexts
from multiprocessing import forkserver, reduction
from typing import Any, NamedTuple

from tensorkeep.data._memory_file import Descriptor, memory_file
from tensorkeep.data._plan import Source
from tensorkeep.data._torch import HAS_TORCH, torch

_ALIGNMENT = 64
_PRELOAD = "tensorkeep.data._preload"

# The descriptors of the parcel that this process is opening.
_inherited: list[Descriptor] = []


class _Inherited(NamedTuple):
    """Stands for a descriptor in the pickle, as `multiprocessing`'s own duplicates do."""

    at: int

    def detach(self) -> int:
        return os.dup(_inherited[self.at].number)


class _AnyWorker:
    """Plays the process that is being started. Locks, queues and tensors ask it to inherit."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[Descriptor] = []

    def duplicate_for_child(self, number: int) -> int:
        self.descriptors.append(Descriptor(os.dup(number)))
        return len(self.descriptors) - 1


class Parcel:
    def __init__(self, source: Source) -> None:
        worker, pickled = _AnyWorker(), io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        starting = contexts.get_spawning_popen()
        contexts.set_spawning_popen(worker)  # type: ignore[arg-type]
        try:
            reduction.ForkingPickler(pickled, 5, True, buffers.append).dump(source)
        finally:
            contexts.set_spawning_popen(starting)
        self._descriptors = worker.descriptors
        self._spans = []
        with memory_file() as file:
            for part in (pickled.getbuffer(), *(buffer.raw() for buffer in buffers)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append(slice(file.tell(), file.tell() + file.write(part)))
            self._file = Descriptor.of(file)

    def open(self) -> Source:
        """Arrays stay in the shared memory. A page is copied only if the worker writes to it."""
        memory = memoryview(mmap.mmap(self._file.number, 0, access=mmap.ACCESS_COPY))
        pickled, *buffers = (memory[span] for span in self._spans)
        _inherited[:] = self._descriptors
        try:
            source: Source = pickle.loads(pickled, buffers=buffers)
        finally:
            _inherited.clear()
            self._descriptors.clear()
        return source


def for_workers(source: Source, context: Any, count: int) -> list[Source | Parcel]:
    """What to start each of `count` workers with."""
    method = context.get_start_method()
    if method not in ("spawn", "forkserver"):
        return [source] * count
    if method == "forkserver" and HAS_TORCH:
        modules = getattr(forkserver._forkserver, "_preload_modules", ["__main__"])
        if _PRELOAD not in modules:
            # Last, since the main module may set up the environment before it imports torch.
            forkserver.set_forkserver_preload([*modules, _PRELOAD])
    if HAS_TORCH and torch.multiprocessing.get_sharing_strategy() == "file_system":
        # A tensor that is shared by name counts one reader for each time that it is pickled.
        return [Parcel(source) for _ in range(count)]
    return [Parcel(source)] * count
