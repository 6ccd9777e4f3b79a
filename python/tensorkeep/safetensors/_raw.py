"""The functions that take and give plain memory, for callers with tensors of their own kind."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import UnsavableValueError
from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep.safetensors import _header, _writing
from tensorkeep.safetensors._reading import safe_open
from tensorkeep.safetensors._writing import Metadata


class TensorSpec:
    """A row-major tensor at an address. The caller keeps that memory alive until it is saved."""

    __module__ = "tensorkeep.safetensors"

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        import ctypes

        if dtype not in _header.CODES:
            raise UnsavableValueError(f"dtype {dtype!r} is not one of {', '.join(_header.CODES)}")
        if data_len != math.prod(shape) * _native._as_dtype(dtype).itemsize:
            raise UnsavableValueError(f"{data_len} bytes are not a {dtype} tensor of {list(shape)}")
        if data_len and not data_ptr:
            raise UnsavableValueError("data_ptr is null")
        memory = (ctypes.c_ubyte * data_len).from_address(data_ptr) if data_len else b""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self._view = _native.TensorView(memoryview(memory).cast("B"), dtype, shape, strides, 0)
        self.dtype, self.shape = _header.CODES[dtype], _header.shape_of(self._view)
        self.data_ptr, self.data_len = data_ptr, data_len


def _views_of(specs: Mapping[str, TensorSpec]) -> dict[str, _native.TensorView]:
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            raise UnsavableValueError(f"{name!r} is a {type(spec).__name__}, not a TensorSpec")
    return {name: spec._view for name, spec in specs.items()}


def serialize(tensor_dict: Mapping[str, TensorSpec], metadata: Metadata = None) -> bytes:
    """The bytes of a file that holds the tensors."""
    return _writing.to_bytes(_views_of(tensor_dict), metadata)


def serialize_file(
    tensor_dict: Mapping[str, TensorSpec],
    filename: Path,
    metadata: Metadata = None,
    *,
    durable: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Saves the tensors to a path or a URL, atomically."""
    _writing.write(_views_of(tensor_dict), filename, metadata, durable, storage_options)


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor's name, with its `shape`, `dtype` and `data`."""
    with safe_open(memoryview(bytes), "numpy") as file:
        parts = {name: file.get_slice(name) for name in file.offset_keys()}
    return [
        (
            name,
            {
                "shape": part.get_shape(),
                "dtype": part.get_dtype(),
                "data": bytearray(part._tensor.tobytes()),
            },
        )
        for name, part in parts.items()
    ]
