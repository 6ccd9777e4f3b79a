"""The rules of torch's default collation, for NumPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from tensorkeep.data._torch import HAS_TORCH, torch

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], "np.ndarray[Any, Any] | None"]

# In a worker, gives shared memory for the arrays that are worth it.
allocate: Allocate | None = None


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    shared = None if allocate is None else allocate(shape, dtype)
    return np.empty(shape, dtype) if shared is None else shared


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples into a batch: of tensors if torch is installed, otherwise of arrays."""
    return torch.utils.data.default_collate(list(batch)) if HAS_TORCH else collate_arrays(batch)


def default_convert(data: Any) -> Any:
    """What a loader does to a sample when it does not batch."""
    return torch.utils.data.default_convert(data) if HAS_TORCH else convert_to_arrays(data)


def choose(framework: str, batched: bool) -> Callable[[Any], Any]:
    if framework == "torch":
        return torch.utils.data.default_collate if batched else torch.utils.data.default_convert
    return collate_arrays if batched else convert_to_arrays


def collate_arrays(batch: Sequence[Any]) -> Any:
    first = batch[0]
    if isinstance(first, np.ndarray) or _is_tensor(first):
        return _stack([_as_array(sample) for sample in batch])
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.generic | int | float):
        return _numbers(batch)
    if isinstance(first, Mapping):
        return _mapping_like(first, {k: collate_arrays([row[k] for row in batch]) for k in first})
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise RuntimeError("the sequences in a batch must be of equal size")
        return _sequence_like(first, [collate_arrays(c) for c in zip(*batch, strict=True)])
    raise _unsupported(type(first))


def convert_to_arrays(data: Any) -> Any:
    if _is_tensor(data) or isinstance(data, np.number | np.bool_):
        return _as_array(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: convert_to_arrays(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [convert_to_arrays(item) for item in data])
    return data


def _is_tensor(value: object) -> bool:
    return HAS_TORCH and isinstance(value, torch.Tensor)


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    if not _is_tensor(value):
        return np.asarray(value)
    if value.is_nested or value.layout is not torch.strided:
        raise RuntimeError("sparse and nested tensors need a collate_fn of their own")
    name = str(value.dtype).removeprefix("torch.")
    if name.startswith(("bfloat16", "float8")):
        import ml_dtypes

        bits = value.detach().view(torch.int16 if value.itemsize == 2 else torch.uint8)
        return np.asarray(bits.numpy(force=True).view(getattr(ml_dtypes, name)))
    return np.asarray(value.numpy(force=True))


def _stack(arrays: list[np.ndarray[Any, Any]]) -> np.ndarray[Any, Any]:
    shape = arrays[0].shape
    for position, array in enumerate(arrays):
        if array.shape != shape:
            raise RuntimeError(
                f"the arrays in a batch must be of equal size, but entry 0 is {shape} "
                f"and entry {position} is {array.shape}"
            )
    dtypes = {array.dtype for array in arrays}
    for dtype in dtypes:
        if dtype.kind in "SUOT":
            raise _unsupported(dtype)
    out = empty((len(arrays), *shape), _promote(dtypes))
    for position, array in enumerate(arrays):
        out[position] = array
    return out


def _promote(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """As in torch, integers never widen a floating type."""
    return np.result_type(*([dtype for dtype in dtypes if dtype.kind in "fc"] or dtypes))


def _numbers(batch: Sequence[Any]) -> np.ndarray[Any, Any]:
    if isinstance(batch[0], float):
        return np.array([float(number) for number in batch])
    # What torch takes a Python number for, when it does not come first.
    python = {bool: np.bool_, int: np.int64, float: np.float32, complex: np.complex64}
    dtypes: set[np.dtype[Any]] = set()
    for kind in set(map(type, batch)):
        twins = (twin for base, twin in python.items() if issubclass(kind, base))
        twin = kind if issubclass(kind, np.generic) else next(twins, object)
        if np.dtype(twin).kind in "SUO":
            raise _unsupported(kind)
        dtypes.add(np.dtype(twin))
    return np.array(batch, _promote(dtypes))


def _unsupported(kind: object) -> TypeError:
    return TypeError(
        f"default_collate takes arrays, numbers, strings, mappings and sequences; found {kind}"
    )


def _mapping_like(model: Any, items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)
        result = copy.copy(model)
        for key, value in items.items():
            result[key] = value
    except TypeError:
        return items
    return result


def _sequence_like(model: Any, items: list[Any]) -> Any:
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else items
    try:
        if not isinstance(model, MutableSequence):
            return type(model)(items)
        result = copy.copy(model)
        for position, value in enumerate(items):
            result[position] = value
    except TypeError:
        return items
    return result
