"""Which live arrays a saved tensor can be read straight into, and that reading."""

from __future__ import annotations

import sys
from typing import Any

from tensorkeep._forks import without_collection
from tensorkeep._frameworks.views import address_of, is_instance, is_numpy, is_torch
from tensorkeep._operations.filling import copy_into
from tensorkeep._training.unread import Unread, is_unread
from tensorkeep._values.tensor_loader import TensorLoader

# A saved tensor, and the live array that gets its values.
Fill = tuple[Unread, Any]

_CASTABLE = frozenset({"torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"})


def is_dtensor(value: Any) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_part(array: Any) -> Any:
    return array._local_tensor if is_dtensor(array) else array


def is_writable(array: Any) -> bool:
    """Whether it is dense, with memory of its own for every element."""
    if is_numpy(array):
        writable, strides = array.flags.writeable, array.strides
    elif array.layout != sys.modules["torch"].strided or array.is_nested or array.is_quantized:
        return False
    else:
        writable, strides = not (array.is_meta or array.is_inference()), array.stride()
    if not writable or 0 not in strides:
        return bool(writable)
    return all(step or size <= 1 for size, step in zip(array.shape, strides, strict=True))


def memory_of(array: Any) -> int:
    """The address of its first element, or its id if it has none."""
    if is_numpy(array):
        return address_of(array)
    return (is_writable(array) and local_part(array).data_ptr()) or id(array)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a writable torch tensor whose class gives `copy_` no meaning of its own."""
    torch, cls = sys.modules["torch"], type(tensor)
    is_plain = cls is torch.Tensor or (
        issubclass(cls, torch.nn.Parameter)
        and cls.__torch_function__ is torch.nn.Parameter.__torch_function__
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    return is_plain and is_writable(tensor)


def can_fill(live: Any, saved: Any, *, may_cast: bool = False) -> bool:
    """Whether reading `saved` into `live` has the same result as loading it and copying it."""
    if is_unread(saved, "numpy"):
        numpy = sys.modules.get("numpy")
        is_plain = numpy is not None and type(live) in (numpy.ndarray, numpy.memmap)
        return (
            is_plain
            and (live.shape, live.dtype) == (saved.shape, saved.dtype)
            and is_writable(live)
        )
    if not (is_unread(saved, "torch") and is_torch(live)):
        return False
    sharding = (live.device_mesh, live.placements, live.shape) if is_dtensor(live) else None
    local = live if sharding is None else local_part(live)
    return (
        sharding == saved.sharding
        and is_ordinary(local)
        and local.shape == saved.view.shape
        and (
            live.dtype == saved.dtype
            or (may_cast and {str(live.dtype), str(saved.dtype)} <= _CASTABLE)
        )
    )


def fill(fills: list[Fill]) -> None:
    """Reads tensors whose checksums were verified. Whole records are checked once more."""
    if not fills:
        return
    loader = TensorLoader("numpy", name_storage=fills[0][0].loader.name_storage)
    with without_collection():
        copy_into([(saved.view, local_part(live)) for saved, live in fills], loader)
    if sharded := [live for _, live in fills if is_dtensor(live)]:
        sys.modules["torch"].autograd.graph.increment_version(sharded)
