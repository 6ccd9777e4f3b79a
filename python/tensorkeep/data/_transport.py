"""How a batch gets from a worker to the parent: arrays as parts of their own, the rest pickled."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkeep._native import Outbox
from tensorkeep.data import _collate
from tensorkeep.data._pickling import NUMPY_DTYPES, in_numpy_dtype, is_plain_tensor
from tensorkeep.data._torch import HAS_TORCH, torch

# Pickled out of band, so unpickling puts the next part in its place.
_NEXT_PART = pickle.PickleBuffer(bytearray())


def _array(part: Any, dtype: Any, shape: Any, strides: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, part, 0, strides)


def _tensor(torch_dtype: torch.dtype | None, *array: Any) -> torch.Tensor:
    tensor = torch.from_numpy(_array(*array))
    return tensor if torch_dtype is None else tensor.view(torch_dtype)


def _storage(data: torch.Tensor, dtype: torch.dtype) -> Any:
    storage: Any = torch.storage.TypedStorage
    return storage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


class _BatchPickler(pickle.Pickler):
    outbox: Outbox

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.nbytes and not value.dtype.hasobject:
                return _array, self._stage(value)
        elif is_plain_tensor(value):
            if value.numel():
                tensor, dtype = in_numpy_dtype(value)
                return _tensor, (dtype, *self._stage(tensor.numpy()))
        elif HAS_TORCH and type(value) is torch.storage.TypedStorage:
            # Subclasses and sparse tensors are pickled through their storages.
            untyped = value._untyped_storage
            if untyped.device.type == "cpu" and untyped.nbytes():
                data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(untyped)
                return _storage, (data, value.dtype)
        return NotImplemented

    def _stage(self, array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
        dense, strides = array, None
        if not array.flags.c_contiguous:
            # A layout such as channels-last is kept.
            dense = array.transpose(np.argsort(array.strides)[::-1])
            if dense.flags.c_contiguous:
                strides = array.strides
            else:
                dense = np.ascontiguousarray(array)
        self.outbox.stage(dense.reshape(-1).view(np.uint8))
        dtype = array.dtype
        return _NEXT_PART, dtype.char if dtype.isbuiltin == 1 else dtype, array.shape, strides


def stage_batch(outbox: Outbox, batch: object) -> None:
    """Adds the batch's arrays to the next reply, and then its pickle."""
    file = io.BytesIO()
    pickler = _BatchPickler(file, 5, buffer_callback=lambda buffer: buffer is not _NEXT_PART)
    pickler.outbox = outbox
    pickler.dump(batch)
    outbox.stage(file.getvalue())


def load_batch(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[-1], buffers=parts)


def collate_into(outbox: Outbox) -> None:
    """Makes this process's default collation write large batches straight into the arena."""

    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any] | None:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < Outbox.SHARED_FROM or dtype.hasobject:
            return None
        return _array(outbox.allocate(nbytes), dtype, shape, None)

    _collate.allocate = allocate
    if HAS_TORCH:
        _replace_torch_stacking(allocate)


def _replace_torch_stacking(allocate: _collate.Allocate) -> None:
    """In a worker torch's rule makes a new shared file for each tensor."""
    rules = torch.utils.data._utils.collate
    table = rules.default_collate_fn_map

    def stack_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return rules.collate_tensor_fn(batch)
        dtype, shape = first.dtype, first.shape
        if is_plain_tensor(first) and all(
            type(t) is torch.Tensor and t.dtype is dtype and not t.requires_grad for t in batch
        ):
            stand_in, real = in_numpy_dtype(first)
            if (out := allocate((len(batch), *shape), NUMPY_DTYPES[stand_in.dtype])) is not None:
                stacked = torch.from_numpy(out)
                return torch.stack(batch, out=stacked if real is None else stacked.view(real))
        return torch.stack(batch)

    def stack_arrays(batch: Any, *, collate_fn_map: Any = None) -> Any:
        dtype = batch[0].dtype
        if (
            dtype in shared_dtypes
            and collate_fn_map.get(torch.Tensor) is stack_tensors
            and all(type(array) is np.ndarray and array.dtype == dtype for array in batch)
        ):
            return torch.from_numpy(_collate.collate_arrays(batch))
        return rules.collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)

    def stack_integers(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if set(map(type, batch)) == {int} and max(map(abs, batch)) < 2**63:
            return torch.from_numpy(np.array(batch, np.int64))
        return rules.collate_int_fn(batch)

    shared_dtypes = set(NUMPY_DTYPES.values())
    if table.get(torch.Tensor) is rules.collate_tensor_fn:
        table[torch.Tensor] = stack_tensors
    if table.get(np.ndarray) is rules.collate_numpy_array_fn:
        table[np.ndarray] = stack_arrays
    if table.get(int) is rules.collate_int_fn:
        table[int] = stack_integers
