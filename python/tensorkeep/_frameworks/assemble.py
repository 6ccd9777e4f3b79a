"""Builds torch's sparse, quantized and nested tensors from their parts.

Indices and strides come from a file, so they are checked: torch's kernels trust them.
"""

from __future__ import annotations

from typing import Any

from tensorkeep import _native
from tensorkeep._dtypes import torch_dtype
from tensorkeep._errors import CorruptCheckpointError

_VALUES_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}


def composite(kind: str, shape: Any, dtype: Any, parts: dict[str, Any]) -> Any:
    import torch

    # Any other object could bring methods of the file's choosing.
    plain = (int, float, bool, str, list, tuple, type(None))
    try:
        for name, part in parts.items():
            is_data = isinstance(part, torch.Tensor | torch.TypedStorage | torch.Size)
            if not is_data and type(part) not in plain:
                raise TypeError(f"its {name} is a {type(part).__name__}")
        if kind == "sparse_coo":
            return torch.sparse_coo_tensor(size=shape, check_invariants=True, **parts)
        if kind.startswith("sparse"):
            return _compressed(getattr(torch, kind), tuple(shape), **parts)
        if kind == "quantized":
            return _quantized(tuple(shape), _native._as_dtype(dtype), **parts)
        return _nested(**parts) if kind == "nested" else _jagged(**parts)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise CorruptCheckpointError(f"a {kind} tensor is malformed: {error}") from error


def _compressed(
    layout: Any, shape: tuple[int, ...], compressed_indices: Any, plain_indices: Any, values: Any
) -> Any:
    import torch

    def build(plain: Any, checked: bool) -> Any:
        return torch.sparse_compressed_tensor(
            compressed_indices, plain, values, shape, layout=layout, check_invariants=checked
        )

    # torch's own products leave indices unsorted, which its check refuses; it gets a sorted copy.
    positions = torch.arange(plain_indices.shape[-1], device=plain_indices.device)
    rows = torch.searchsorted(
        compressed_indices.long().contiguous(),
        positions.expand(plain_indices.shape).contiguous(),
        right=True,
    )
    by_index = plain_indices.argsort(stable=True)
    order = by_index.gather(-1, rows.gather(-1, by_index).argsort(stable=True))
    build(plain_indices.gather(-1, order), checked=True)
    return build(plain_indices, checked=False)


def _check_view(offset: int, shape: Any, strides: Any, available: int) -> None:
    if min(offset, *shape, *strides, 0) < 0:
        raise ValueError("its offset, shape or strides are negative")
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if all(shape) and last >= available:
        raise ValueError("it lies outside its storage")


def _quantized(
    shape: tuple[int, ...],
    dtype: _native.dtype,
    storage: Any,
    offset: int,
    strides: Any,
    **how: Any,
) -> Any:
    import torch

    untyped = storage._untyped_storage
    capacity = untyped.nbytes() // dtype.itemsize * _VALUES_PER_BYTE.get(dtype.name, 1)
    _check_view(offset, shape, strides, capacity)
    options = {"dtype": torch_dtype(dtype), "device": untyped.device}
    if "scale" in how:
        tensor = torch._empty_affine_quantized(
            [0], scale=how["scale"], zero_point=how["zero_point"], **options
        )
    else:
        scales, zero_points = (
            torch.tensor(values, dtype=torch.float64 if name == "scales" else None)
            if isinstance(values := how[name], list)
            else values
            for name in ("scales", "zero_points")
        )
        if not scales.shape == zero_points.shape == (shape[how["axis"]],):
            raise ValueError("it has not one scale for each channel")
        tensor = torch._empty_per_channel_affine_quantized(
            [0], scales=scales, zero_points=zero_points, axis=how["axis"], **options
        )
    return tensor.set_(storage, offset, shape, strides)


def _nested(buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Any:
    import torch

    for view in zip(offsets.tolist(), sizes.tolist(), strides.tolist(), strict=True):
        _check_view(*view, buffer.numel())
    return torch._nested_view_from_buffer(buffer, sizes.cpu(), strides.cpu(), offsets.cpu())


def _jagged(values: Any, offsets: Any, lengths: Any, jagged_dim: int) -> Any:
    import torch

    ends = offsets[1:] if lengths is None else offsets[:-1] + lengths
    starts, available = offsets[:-1], values.shape[jagged_dim - 1]
    if ((starts < 0) | (ends < starts) | (ends > available)).any():
        raise ValueError("its offsets lie outside its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim)


def shell(
    cls: Any,
    dtype: Any,
    shape: Any,
    strides: Any,
    offset: int,
    _layout: Any,
    _device: Any,
    grad: bool,
) -> Any:
    """An instance of a trusted wrapper subclass, with no data. Its state has the real tensors."""
    import torch

    return torch.Tensor._make_wrapper_subclass(
        cls,
        shape,
        strides=strides,
        storage_offset=offset,
        dtype=torch_dtype(_native._as_dtype(dtype)),
        requires_grad=grad,
    )
