"""Rules for torch's default collation that give the same batches in quicker memory."""

from __future__ import annotations

import array
import math
import weakref
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorkeep._native import Memory, Outbox
from tensorkeep.data._collate import Allocate, collate_arrays
from tensorkeep.data._pickling import NUMPY_DTYPES, in_numpy_dtype, is_plain_tensor
from tensorkeep.data._torch import HAS_TORCH, torch

# From this size NumPy asks for huge pages, which spares most of the page faults.
_HUGE_FROM = 4 << 20
_ALIGNMENT = 64
_RECYCLED_BLOCKS = 4
_SHARED_DTYPES = set(NUMPY_DTYPES.values())
_DTYPE_CODES = {ours: numpy.char for ours, numpy in NUMPY_DTYPES.items()}
_INT64 = np.dtype(np.int64).char

if HAS_TORCH:
    from torch.utils.data._utils import collate as stock


class Unwrapped:
    """Stands for a tensor in a worker's batch. The parent makes the real one from its bytes."""

    __slots__ = ("data", "layout")

    def __init__(self, data: Any, shape: tuple[int, ...], dtype_code: str) -> None:
        self.data, self.layout = data, (shape, dtype_code)


def _are_alike(tensors: Any) -> bool:
    """Whether stacking them gives a plain tensor of the first one's dtype."""
    kind, dtype = torch.Tensor, tensors[0].dtype
    for tensor in tensors:
        if type(tensor) is not kind or tensor.dtype is not dtype or tensor.requires_grad:
            return False
    return is_plain_tensor(tensors[0])


def _stack_tensors(allocate: Allocate, batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return stock.collate_tensor_fn(batch)
    if _are_alike(batch):
        stand_in, real = in_numpy_dtype(first)
        if (out := allocate((len(batch), *first.shape), NUMPY_DTYPES[stand_in.dtype])) is not None:
            stacked = torch.from_numpy(out)
            return torch.stack(batch, out=stacked if real is None else stacked.view(real))
    return torch.stack(batch)


def _arrays(batch: Any, table: dict[Any, Any]) -> np.ndarray[Any, Any] | None:
    dtype = batch[0].dtype
    if (
        dtype in _SHARED_DTYPES
        and getattr(table.get(torch.Tensor), "func", None) is _stack_tensors
        and all(type(one) is np.ndarray and one.dtype == dtype for one in batch)
    ):
        stacked: np.ndarray[Any, Any] = collate_arrays(batch)
        return stacked
    return None


def _stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if (stacked := _arrays(batch, collate_fn_map)) is None:
        return stock.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
    return torch.from_numpy(stacked)


def _integers(batch: Any) -> bytes | None:
    """The bytes of an int64 tensor, if all are integers that fit one."""
    if set(map(type, batch)) != {int}:
        return None
    try:
        return array.array("q", batch).tobytes()
    except OverflowError:
        return None


def _stack_integers(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if (data := _integers(batch)) is None:
        return stock.collate_int_fn(batch)
    return torch.from_numpy(np.frombuffer(data, np.int64).copy())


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


def _collate_field(outbox: Outbox, samples: Any, table: dict[Any, Any]) -> Any:
    first = samples[0]
    rule = table.get(type(first))
    if rule is _stack_integers:
        if data := _integers(samples):
            return Unwrapped(data, (len(samples),), _INT64)
    elif rule is _stack_arrays:
        if (stacked := _arrays(samples, table)) is not None and stacked.size:
            # Both are quicker to send than the array's own buffer.
            base: Any = stacked.base
            memory = base if type(base) is Memory else stacked.tobytes()
            return Unwrapped(memory, stacked.shape, stacked.dtype.char)
    elif getattr(rule, "func", None) is _stack_tensors:
        code = _DTYPE_CODES.get(first.dtype)
        if code and (joined := outbox.stack(samples)) is not None:
            return Unwrapped(joined, (len(samples), *first.shape), code)
    return stock.collate(samples, collate_fn_map=table)


def _collate_for_sending(outbox: Outbox, batch: Any) -> Any:
    """`default_collate` with a fast path, for batches that go straight to the parent."""
    table = stock.default_collate_fn_map
    first = batch[0]
    kind = type(first)
    if (kind is tuple or kind is dict) and not _has_rule(kind, tuple(table)):
        if kind is dict:
            return {k: _collate_field(outbox, [row[k] for row in batch], table) for k in first}
        if len(set(map(len, batch))) == 1:
            return [_collate_field(outbox, column, table) for column in zip(*batch)]  # noqa: B905
    return _collate_field(outbox, batch, table)


_has_rule: Callable[[type, tuple[Any, ...]], bool] = lru_cache(issubclass)


def in_worker(collate_fn: Callable[[Any], Any], outbox: Outbox) -> Callable[[Any], Any]:
    """The function to call in a worker. Its batches can hold `Unwrapped` tensors."""
    is_default = HAS_TORCH and collate_fn is stock.default_collate
    return partial(_collate_for_sending, outbox) if is_default else collate_fn


class _Recycler:
    """Reuses the memory of large batches that have died, since fresh pages are slow."""

    def __init__(self) -> None:
        # Each block, and the array through which a tensor's storage holds it.
        self._blocks: deque[tuple[Any, weakref.ref[Any]]] = deque(maxlen=_RECYCLED_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        length = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        for at, (memory, lent) in enumerate(self._blocks):
            if lent() is None and length <= len(memory) <= 2 * length:
                del self._blocks[at]
                break
        else:
            memory = np.empty(length, np.uint8)
        view = np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
        self._blocks.append((memory, weakref.ref(view)))
        return view

    def stack(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if len(batch) * first.numel() * first.itemsize < _HUGE_FROM or not first.is_contiguous():
            return stock.collate_tensor_fn(batch)
        return _stack_tensors(self.allocate, batch)

    def collate(self, batch: Any) -> Any:
        table = stock.default_collate_fn_map
        if table.get(torch.Tensor) is stock.collate_tensor_fn:
            table = table | {torch.Tensor: self.stack}
        return stock.collate(batch, collate_fn_map=table)


def without_workers(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function to call in the parent, where torch's own table must stay as it is."""
    return _Recycler().collate if HAS_TORCH and collate_fn is stock.default_collate else collate_fn
