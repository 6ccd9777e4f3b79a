"""How a batch gets from a worker to the parent: arrays as parts of their own, the rest pickled."""

from __future__ import annotations

import io
import marshal
import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorkeep._native import Outbox
from tensorkeep.data import _collate, _expanded, _stacking
from tensorkeep.data._pickling import in_numpy_dtype, is_plain_tensor
from tensorkeep.data._stacking import Unwrapped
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
    # torch cannot pin an expanded tensor, so it is written out for that.
    is_for_pinning: bool

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Unwrapped:
            self.outbox.stage(value.data)
            shape, dtype_code = value.layout
            return _tensor, (None, _NEXT_PART, dtype_code, shape, None)
        if type(value) is np.ndarray:
            if value.nbytes and not value.dtype.hasobject:
                part = _expanded.distinct_part(value, of_tensor=False)
                if part is not value:
                    return _expanded.whole_array, (part, value.shape)
                return _array, self._stage(value)
        elif is_plain_tensor(value):
            if value.numel():
                tensor, dtype = in_numpy_dtype(value)
                array = tensor.numpy()
                part = _expanded.distinct_part(array, of_tensor=True)
                if part is array or self.is_for_pinning:
                    return _tensor, (dtype, *self._stage(array))
                distinct = value[tuple(map(slice, part.shape))]
                return _expanded.whole_tensor, (distinct, array.shape)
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
        self.outbox.stage(dense.ravel().view(np.uint8))
        dtype = array.dtype
        return _NEXT_PART, dtype.char if dtype.isbuiltin == 1 else dtype, array.shape, strides


def stage_batch(outbox: Outbox, batch: Any, is_for_pinning: bool = False) -> None:
    """Adds the batch's arrays to the next reply, and then its pickle.

    The usual batch, tensors side by side, has their layouts and an empty part in place of that.
    """
    kind = type(batch)
    fields = batch if kind is list else batch.values() if kind is dict else (batch,)
    if set(map(type, fields)) == {Unwrapped} and (
        kind is not dict or set(map(type, batch)) == {str}
    ):
        _stage_flat(outbox, fields, list(batch) if kind is dict else kind is list)
        return
    file = io.BytesIO()
    pickler = _BatchPickler(file, 5, buffer_callback=lambda buffer: buffer is not _NEXT_PART)
    pickler.outbox, pickler.is_for_pinning = outbox, is_for_pinning
    pickler.dump(batch)
    outbox.stage(file.getvalue())


def _stage_flat(outbox: Outbox, fields: Iterable[Unwrapped], container: list[str] | bool) -> None:
    """`container` is a dictionary's keys, or else whether the tensors are in a list."""
    layouts = []
    for field in fields:
        outbox.stage(field.data)
        layouts.append(field.layout)
    outbox.stage(marshal.dumps((container, layouts)))
    outbox.stage(b"")


def load_batch(parts: Sequence[Any]) -> Any:
    if len(parts[-1]):
        return pickle.loads(parts[-1], buffers=parts)
    container, layouts = marshal.loads(parts[-2])
    tensors = []
    for at, (shape, dtype) in enumerate(layouts):
        tensors.append(torch.from_numpy(np.ndarray(shape, dtype, parts[at])))
    if isinstance(container, list):
        return dict(zip(container, tensors, strict=True))
    return tensors if container else tensors[0]


def collate_into(outbox: Outbox) -> None:
    """Makes this process's default collation write large batches straight into the arena."""

    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any] | None:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < Outbox.SHARED_FROM or dtype.hasobject:
            return None
        return _array(outbox.allocate(nbytes), dtype, shape, None)

    _collate.allocate = allocate
    if HAS_TORCH:
        _stacking.replace_rules(allocate)
