"""Hands the dataset to workers that are not forked from the parent.

`multiprocessing` would pickle it for each worker, and wait until that worker had imported its
modules and read it. A parcel is pickled once into shared memory, so workers start side by side.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
from collections.abc import Callable
from functools import partial
from multiprocessing import context as contexts
from multiprocessing import forkserver, reduction
from typing import Any, NamedTuple

from tensorkeep._native import UntypedStorage
from tensorkeep.data._memory_file import Descriptor, memory_file
from tensorkeep.data._plan import Source
from tensorkeep.data._torch import HAS_TORCH, torch

_ALIGNMENT = 64
_PRELOAD = "tensorkeep.data._preload"

# The descriptors and storages of the parcel that this process is opening.
_inherited: list[Descriptor] = []
_enclosed: list[Any] = []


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


def _is_for_one_receiver(value: Any) -> bool:
    """Whether its pickle holds a handle that is counted, or used up, when it is opened."""
    if HAS_TORCH and isinstance(value, torch.Tensor):
        return bool(value.is_cuda)
    if HAS_TORCH and isinstance(value, torch.UntypedStorage):
        return bool(torch.multiprocessing.get_sharing_strategy() == "file_system")
    return isinstance(value, UntypedStorage)


def _enclosure(at: int) -> Any:
    return _enclosed[at]


class Parcel:
    def __init__(self, source: Source) -> None:
        worker, pickled = _AnyWorker(), io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        # These stay attributes, so `multiprocessing` makes a handle of them for each worker.
        self._enclosures: list[Any] = []
        pickler = reduction.ForkingPickler(pickled, 5, True, buffers.append)
        table: Any = pickler.dispatch_table
        table.update({kind: partial(self._reduce, reducer) for kind, reducer in table.items()})
        starting = contexts.get_spawning_popen()
        contexts.set_spawning_popen(worker)  # type: ignore[arg-type]
        try:
            pickler.dump(source)
        finally:
            contexts.set_spawning_popen(starting)
        self._descriptors = worker.descriptors
        self._spans = []
        with memory_file() as file:
            for part in (pickled.getbuffer(), *(buffer.raw() for buffer in buffers)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append(slice(file.tell(), file.tell() + file.write(part)))
            self._file = Descriptor.of(file)

    def _reduce(self, reducer: Callable[[Any], Any], value: Any) -> Any:
        if not _is_for_one_receiver(value):
            return reducer(value)
        self._enclosures.append(value)
        return _enclosure, (len(self._enclosures) - 1,)

    def open(self) -> Source:
        """Arrays stay in the shared memory. A page is copied only if the worker writes to it."""
        memory = memoryview(mmap.mmap(self._file.number, 0, access=mmap.ACCESS_COPY))
        pickled, *buffers = (memory[span] for span in self._spans)
        _inherited[:], _enclosed[:] = self._descriptors, self._enclosures
        try:
            source: Source = pickle.loads(pickled, buffers=buffers)
        finally:
            _inherited.clear()
            _enclosed.clear()
            self._descriptors.clear()
        return source


def for_workers(source: Source, context: Any) -> Source | Parcel:
    """What to start workers with."""
    method = context.get_start_method()
    if method not in ("spawn", "forkserver"):
        return source
    if method == "forkserver" and HAS_TORCH:
        modules = getattr(forkserver._forkserver, "_preload_modules", ["__main__"])
        if _PRELOAD not in modules:
            # Last, since the main module may set up the environment before it imports torch.
            forkserver.set_forkserver_preload([*modules, _PRELOAD])
    return Parcel(source)
