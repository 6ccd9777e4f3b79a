"""Uses the memory of torch tensors that another thread may share or resize meanwhile.

`queue.put(tensor)` is enough for that: the queue's thread moves the storage to shared memory.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from tensorkeep import _native, _torch_check  # noqa: F401
from tensorkeep._storage.sharing_gate import wait_for_moves

T = TypeVar("T")

# The native hold calls these. None of them runs Python code or gives up the GIL.
_StorageBase: Any = torch._C.StorageBase
address_of = _StorageBase.data_ptr
size_of = _StorageBase.nbytes
is_shared = _StorageBase.is_shared
# An older torch lacks it. Then `sharing_gate` keeps the memory, but resizing is not refused.
swap_memory = getattr(_StorageBase, "_swap_data_ptr_", None)
pointer_to = torch._C._construct_storage_from_data_pointer
users_of = torch._C._storage_Use_Count
CPU = torch.device("cpu")

# A storage moves to shared memory once, or again if the sharing strategy changes.
_MAX_WRITES = 4

os.register_at_fork(after_in_child=_native.end_inherited_holds)


def while_held(tensors: Iterable[Any], work: Callable[[], T]) -> T:
    """Calls `work`, during which the tensors' memory is not freed and cannot be resized."""
    return _call_holding(_storages_of(tensors), work)


def _call_holding(storages: list[Any], work: Callable[[], T]) -> T:
    def leaving_no_views() -> T:
        try:
            return work()
        except BaseException as error:
            # A view that outlives the hold passes for a NumPy array, and bars resizing.
            traceback.clear_frames(error.__traceback__)
            raise

    result: T = _native.call_holding(storages, leaving_no_views)
    return result


def write_held(tensors: Iterable[Any], write: Callable[[], object]) -> None:
    """As `while_held`, and calls `write` again if a tensor moved, which may have lost writes."""
    storages = _storages_of(tensors)

    def write_in_place() -> bool:
        addresses = list(map(address_of, storages))
        write()
        wait_for_moves(storages)
        return addresses == list(map(address_of, storages))

    if not any(_call_holding(storages, write_in_place) for _ in range(_MAX_WRITES)):
        raise RuntimeError("another thread keeps moving a torch storage that is being filled")


def _storages_of(values: Iterable[Any]) -> list[Any]:
    """The CPU storages of the values that are dense torch tensors or torch storages."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            if is_plain and value.is_cpu and torch._C._has_storage(value):
                found.append(value.untyped_storage())
        elif isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            storage = getattr(value, "_untyped_storage", value)
            if storage.device == CPU:
                found.append(storage)
    return found
