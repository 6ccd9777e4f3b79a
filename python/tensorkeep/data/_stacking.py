"""Rules for torch's default collation that give the same batches in quicker memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.data._collate import Allocate, collate_arrays
from tensorkeep.data._pickling import NUMPY_DTYPES, in_numpy_dtype, is_plain_tensor
from tensorkeep.data._torch import HAS_TORCH, torch

# From this size NumPy asks for huge pages, which spares most of the page faults.
_HUGE_FROM = 4 << 20
_ALIGNMENT = 64
_SHARED_DTYPES = set(NUMPY_DTYPES.values())

if HAS_TORCH:
    from torch.utils.data._utils import collate as stock


def _stack_tensors(allocate: Allocate, batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return stock.collate_tensor_fn(batch)
    dtype = first.dtype
    if is_plain_tensor(first) and all(
        type(t) is torch.Tensor and t.dtype is dtype and not t.requires_grad for t in batch
    ):
        stand_in, real = in_numpy_dtype(first)
        if (out := allocate((len(batch), *first.shape), NUMPY_DTYPES[stand_in.dtype])) is not None:
            stacked = torch.from_numpy(out)
            return torch.stack(batch, out=stacked if real is None else stacked.view(real))
    return torch.stack(batch)


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    dtype = batch[0].dtype
    if (
        dtype in _SHARED_DTYPES
        and getattr(collate_fn_map.get(torch.Tensor), "func", None) is _stack_tensors
        and all(type(array) is np.ndarray and array.dtype == dtype for array in batch)
    ):
        return torch.from_numpy(collate_arrays(batch))
    return stock.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)


def _stack_integers(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if set(map(type, batch)) == {int} and max(map(abs, batch)) < 2**63:
        return torch.from_numpy(np.array(batch, np.int64))
    return stock.collate_int_fn(batch)


def replace_rules(allocate: Allocate) -> None:
    """For a worker, where torch's rule makes a new shared file for each tensor."""
    table = stock.default_collate_fn_map
    replacements: list[tuple[type, Any, Any]] = [
        (torch.Tensor, stock.collate_tensor_fn, partial(_stack_tensors, allocate)),
        (np.ndarray, stock.collate_numpy_array_fn, _stack_arrays),
        (int, stock.collate_int_fn, _stack_integers),
    ]
    for kind, original, ours in replacements:
        if table.get(kind) is original:
            table[kind] = ours


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _stack_large_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if len(batch) * first.numel() * first.itemsize < _HUGE_FROM or not first.is_contiguous():
        return stock.collate_tensor_fn(batch)
    return _stack_tensors(_allocate_aligned, batch)


def _collate_locally(batch: Any) -> Any:
    table = stock.default_collate_fn_map
    if table.get(torch.Tensor) is stock.collate_tensor_fn:
        table = table | {torch.Tensor: _stack_large_tensors}
    return stock.collate(batch, collate_fn_map=table)


def without_workers(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function to call in the parent, where torch's own table must stay as it is."""
    return _collate_locally if HAS_TORCH and collate_fn is stock.default_collate else collate_fn
