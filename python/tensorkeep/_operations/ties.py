"""Finds the names of a destination that share memory, and whether a checkpoint agrees on them."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import MismatchError, first_few
from tensorkeep._frameworks.views import address_of, is_numpy, is_torch, wraps_tensors
from tensorkeep._native import Progress, TensorView
from tensorkeep._values import flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque


def memory_address(array: Any) -> int:
    """Zero for whatever has no strided memory of its own."""
    if is_numpy(array):
        return address_of(array) if array.size else 0
    if not is_torch(array):
        return 0
    torch = sys.modules["torch"]
    if wraps_tensors(array) or torch.nn.parameter.is_lazy(array):
        return 0
    return array.data_ptr() if array.layout == torch.strided and not array.is_nested else 0


def _strides(array: Any) -> tuple[int, ...] | None:
    if not memory_address(array):
        return None
    return tuple(array.strides if is_numpy(array) else array.stride())


def order_of(array: Any) -> list[int] | None:
    """The dimensions from the slowest in memory, so that a transposed tie lines up."""
    strides = _strides(array)
    if strides is None:
        return None
    return sorted(range(len(strides)), key=lambda axis: (-strides[axis], array.shape[axis]))


def groups(arrays: dict[str, Any]) -> list[list[str]]:
    """Each set of two or more names for the same elements."""
    by_address = defaultdict(list)
    for name, array in arrays.items():
        by_address[memory_address(array) or -id(array)].append(name)
    tied = defaultdict(list)
    for address, sharing in by_address.items():
        for name in sharing if len(sharing) > 1 else ():
            array = arrays[name]
            strides = _strides(array)
            layout = () if strides is None else sorted(zip(strides, array.shape, strict=True))
            tied[address, getattr(array, "dtype", None), *layout].append(name)
    return [group for group in tied.values() if len(group) > 1]


def conflict(first: str, second: str) -> str:
    return f"{first!r} and {second!r} are tied here, but differ in it"


def refuse(conflicts: list[str]) -> None:
    if conflicts:
        raise MismatchError(f"it does not fit the destination: {first_few(conflicts, '; ')}")


def agree(first: tuple[Any, Any], second: tuple[Any, Any], verify: bool) -> bool:
    """Whether two saved values, each with its destination, would write the same there."""
    views = [flat.dense_view(value) for value, _ in (first, second)]
    if views[0] is None or views[1] is None:
        return _same_parts(first[0], second[0], verify)
    a, b = (
        view if (order := order_of(target)) is None else view.arrange(list(order))
        for view, (_, target) in zip(views, (first, second), strict=True)
        if view is not None
    )
    if _same_values(a, b, verify):
        return True
    # Values that differ in the file may be equal once they are cast to the destination's dtype.
    cast = _dtype_of(first[1])
    if cast is None or a.dtype == b.dtype == cast or not flat.has_casts(a.dtype, b.dtype, cast):
        return False
    is_comparable = a.shape == b.shape and a.has_data and b.has_data
    return is_comparable and not _native.compare_views(a, b, verify, Progress(), cast)[0]


def _dtype_of(array: Any) -> _native.dtype | None:
    try:
        return _native._as_dtype(array.dtype)
    except (AttributeError, TypeError, ValueError):
        return None


def _same_values(a: TensorView, b: TensorView, verify: bool) -> bool:
    if a.shape != b.shape or not (a.has_data and b.has_data):
        return a.shape == b.shape and a.has_data == b.has_data
    if a.dtype != b.dtype and not flat.has_casts(a.dtype, b.dtype):
        return False
    # A file usually stores a tie once, and then nothing needs to be read.
    if a.storage_id == b.storage_id and (a.conj, a.neg) == (b.conj, b.neg):
        places = _native.plan_views([a, b], None, True)[1]
        if places[0] is not None and places[0] == places[1]:
            return True
    return not _native.compare_views(a, b, verify, Progress())[0]


def _same_parts(first: Any, second: Any, verify: bool) -> bool:
    """For tensors that are made of others."""
    a, b = (
        dict(names.walk(value, lambda node: names.children(node) is None))
        for value in (first, second)
    )

    def same(one: Any, other: Any) -> bool:
        if isinstance(one, LazyTensor) and isinstance(other, LazyTensor):
            return _same_values(one._view, other._view, verify)
        if type(one) is not type(other):
            return False
        return not (type(one) in names.SCALARS or isinstance(one, Opaque)) or bool(one == other)

    return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
