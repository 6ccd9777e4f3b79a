"""How a batch gets from a worker to the parent: arrays as parts of their own, the rest pickled."""

from __future__ import annotations

import io
import marshal
import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorkeep._native import Memory, Outbox
from tensorkeep.data import _collate, _stacking
from tensorkeep.data._pickling import in_numpy_dtype, is_plain_tensor
from tensorkeep.data._stacking import Unwrapped
from tensorkeep.data._torch import HAS_TORCH, torch

# Pickled out of band, so unpickling puts the next part in its place.
_NEXT_PART = pickle.PickleBuffer(bytearray())


def _array(part: Any, dtype: Any, shape: Any, strides: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, part, 0, strides)


def _read_only_array(*array: Any) -> np.ndarray[Any, Any]:
    view = _array(*array)
    view.flags.writeable = False
    return view


def _is_expanded(array: np.ndarray[Any, Any]) -> bool:
    strides = array.strides
    return 0 in strides and any(
        n > 1 and not step for n, step in zip(array.shape, strides, strict=True)
    )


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
            return _tensor, (None, *self._stage(value.array))
        if type(value) is np.ndarray:
            if value.nbytes and not value.dtype.hasobject:
                # A write to one element of a broadcast array would change many, in silence.
                stays_expanded = _is_expanded(value) and not self.is_for_pinning
                return _read_only_array if stays_expanded else _array, self._stage(value)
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
        dtype, shape, strides = array.dtype, array.shape, None
        dense = array
        if not array.flags.c_contiguous:
            if _is_expanded(array) and not self.is_for_pinning:
                array = array[tuple(slice(None) if step else slice(1) for step in array.strides)]
            # A layout such as channels-last is kept.
            dense = array.transpose(np.argsort(array.strides)[::-1])
            if not dense.flags.c_contiguous:
                dense = array = np.ascontiguousarray(array)
            steps = zip(array.strides, array.shape, shape, strict=True)
            strides = tuple(step if kept == length else 0 for step, kept, length in steps)
        self.outbox.stage(dense.ravel().view(np.uint8))
        return _NEXT_PART, dtype.char if dtype.isbuiltin == 1 else dtype, shape, strides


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
        array: Any = field.array
        # Both are quicker to take than the array's own buffer.
        outbox.stage(array.base if type(array.base) is Memory else array.tobytes())
        layouts.append((array.shape, array.dtype.char))
    outbox.stage(marshal.dumps((container, layouts)))
    outbox.stage(b"")


def load_batch(parts: Sequence[Any]) -> Any:
    if len(parts[-1]):
        return pickle.loads(parts[-1], buffers=parts)
    container, layouts = marshal.loads(parts[-2])
    tensors = [
        torch.from_numpy(np.ndarray(shape, dtype, part))
        for (shape, dtype), part in zip(layouts, parts, strict=False)
    ]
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
