"""A list that workers read where it lies, since reading Python's own objects copies their pages."""

from __future__ import annotations

import mmap
import operator
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, Self, TypeVar, overload

from tensorkeep.data._memory_file import Descriptor, memory_file

T_co = TypeVar("T_co", covariant=True)

# An item is one byte that tells its kind, and then its content. A pickle starts with its own.
_TEXT, _BYTES = b"t", b"b"
_OFFSET_SIZE = 8


def _encode(item: object) -> bytes:
    if type(item) is str:
        return _TEXT + item.encode("utf-8", "surrogatepass")
    return _BYTES + item if type(item) is bytes else pickle.dumps(item, 5)


def _decode(data: bytes) -> Any:
    kind = data[:1]
    if kind == _TEXT:
        return data[1:].decode("utf-8", "surrogatepass")
    return data[1:] if kind == _BYTES else pickle.loads(data)


class SharedList(Sequence[T_co]):
    """A read-only sequence of anything that can be pickled, packed in shared memory.

    Workers read it without copying it, under fork, spawn and forkserver. Each read makes a new
    object, so changing an item does not change the list.
    """

    __module__ = "tensorkeep.data"

    def __init__(self, items: Iterable[T_co] = ()) -> None:
        offsets, end = array("Q", [0]), 0
        with memory_file() as file:
            for item in items:
                end += file.write(_encode(item))
                offsets.append(end)
            file.write(bytes(-end % _OFFSET_SIZE))
            file.write(offsets)
            # Mapping every page here keeps a worker from being charged for those that it reads.
            self._map(Descriptor.of(file), len(offsets) - 1, getattr(mmap, "MAP_POPULATE", 0))

    def _map(self, descriptor: Descriptor, length: int, flags: int = 0) -> None:
        self._descriptor, self._length = descriptor, length
        self._memory = mmap.mmap(descriptor.number, 0, mmap.MAP_SHARED | flags, mmap.PROT_READ)
        self._offsets = memoryview(self._memory)[-_OFFSET_SIZE * (length + 1) :].cast("Q")

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T_co: ...
    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(map(self._item, range(self._length)[index]))
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"index {at} is out of range for a SharedList of {self._length} items")
        return self._item(at % self._length)

    def _item(self, at: int) -> Any:
        return _decode(self._memory[self._offsets[at] : self._offsets[at + 1]])

    def __iter__(self) -> Iterator[T_co]:
        return map(self._item, range(self._length))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started shares the memory. Any other pickle holds the items."""
        if get_spawning_popen() is None:
            return SharedList, (list(self),)
        return _attach, (type(self), self._descriptor, self._length)


def _attach(kind: type[SharedList[Any]], descriptor: Descriptor, length: int) -> SharedList[Any]:
    shared = kind.__new__(kind)
    shared._map(descriptor, length)
    return shared
