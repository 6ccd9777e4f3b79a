"""Describes arrays, tensors and storages in memory as rows of the tensor table, without a copy."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from tensorkeep import _native
from tensorkeep._frameworks import jax_arrays
from tensorkeep._native import TensorView
from tensorkeep._storage import cuda


class _Origin(weakref.ref[Any]):
    __slots__ = ("key", "wrapper")

    key: int
    wrapper: Any


# The arrays that were tensors in a file, by id. Inside an object, they are saved as tensors again.
_origins: dict[int, _Origin] = {}


# The default keeps the table within reach while the interpreter shuts down.
def _forget(origin: _Origin, origins: dict[int, _Origin] = _origins) -> None:
    origins.pop(origin.key, None)


def remember_origin(array: Any, wrapper: Any = None) -> None:
    """Notes that the array was loaded from a tensor, and the `Wrapper` that it had, if any."""
    origin = _Origin(array, _forget)
    origin.key, origin.wrapper = id(array), wrapper
    _origins[origin.key] = origin


def was_tensor(array: Any) -> bool:
    return id(array) in _origins


def original_wrapper(array: Any) -> Any:
    return getattr(_origins.get(id(array)), "wrapper", None)


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: if the module is not loaded, the answer is no."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_bare_torch(value: Any) -> bool:
    """Whether it is a torch tensor of no subclass and with no attributes, as most are."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and not value.__dict__


def is_numpy(value: Any) -> bool:
    return is_instance(value, "numpy", "ndarray")


def is_jax(value: Any) -> bool:
    return is_instance(value, "jax", "Array")


def is_module(value: Any) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_array(value: Any) -> bool:
    return is_torch(value) or is_numpy(value) or is_jax(value)


def is_storage(value: Any) -> bool:
    return any(
        is_instance(value, module, name)
        for module in ("tensorkeep._native", "torch")
        for name in ("UntypedStorage", "TypedStorage")
    )


def view_of(value: Any, keep_role: bool = False) -> Any:
    """The view of a dense array of numbers or of a storage, and None for anything else.

    A storage becomes a 1-D tensor unless `keep_role` is set.
    """
    if is_torch(value):
        return _torch_view(value)
    if is_numpy(value):
        return None if is_instance(value, "numpy.ma", "MaskedArray") else _numpy_view(value)
    if is_jax(value):
        return _numpy_view(jax_arrays.on_host(value))
    if cuda.is_foreign(value) and (found := cuda.locate(value)):
        return TensorView(*found, location=str(found.memory.device))
    return _storage_view(value, keep_role) if is_storage(value) else None


def wraps_tensors(tensor: Any) -> bool:
    """Whether a torch tensor is of a subclass whose memory does not hold its values."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _torch_view(tensor: Any) -> TensorView | None:
    torch = sys.modules["torch"]
    if (
        wraps_tensors(tensor)
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_quantized
    ):
        return None
    # `device.type` is slow.
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    location, requires_grad = str(tensor.device) if kind == "cuda" else None, tensor.requires_grad
    on_cuda = cuda.locate(tensor) if tensor.is_cuda else None
    if not on_cuda and (kind not in ("cpu", "meta") or tensor._is_zerotensor()):
        tensor = tensor.detach().to("cpu", copy=True)
    memory = on_cuda.memory if on_cuda else tensor.untyped_storage()
    return TensorView(
        None if kind == "meta" else memory,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset() * tensor.element_size(),
        conj=tensor.is_conj(),
        neg=tensor.is_neg(),
        requires_grad=requires_grad,
        location=location,
    )


def _numpy_view(array: Any) -> TensorView | None:
    import numpy as np

    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    try:
        dtype = _native._as_dtype(native)
    except (TypeError, ValueError):
        return None
    width = array.itemsize
    if not array.dtype.isnative or any(step < 0 or step % width for step in array.strides):
        array = np.array(array, native, order="C")
    memory, offset = _memory_around(np.asarray(array))
    return TensorView(memory, dtype, array.shape, [step // width for step in array.strides], offset)


def _memory_around(array: Any) -> tuple[Any, int]:
    """Contiguous memory that holds the array and its sibling views, and the array's offset."""
    import numpy as np

    if array.size == 0:
        return b"", 0
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if type(owner.base) is _native.Memory:
        owner = np.frombuffer(owner.base, np.uint8)  # type: ignore[call-overload]
    elif owner.flags.forc and not owner.dtype.hasobject:
        owner = np.asarray(owner).reshape(-1, order="A").view(np.uint8)
    else:
        span = sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
        first = array[(*[slice(1)] * array.ndim, ...)].reshape(1).view(np.uint8)
        owner = np.lib.stride_tricks.as_strided(first, (span + array.itemsize,), (1,))
    return owner, address_of(array) - address_of(owner)


def address_of(array: Any) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _storage_view(storage: Any, keep_role: bool) -> TensorView:
    typed = hasattr(storage, "_untyped_storage")
    untyped = storage._untyped_storage if typed else storage
    dtype = _native._as_dtype(storage.dtype if typed else "uint8")
    role = "typed_storage" if typed else "untyped_storage"
    on_cuda = cuda.locate(untyped)
    return TensorView(
        on_cuda.memory if on_cuda else None if untyped.device.type == "meta" else untyped.cpu(),
        dtype,
        [untyped.nbytes() // dtype.itemsize],
        [1],
        0,
        role=role if keep_role or dtype.name.startswith("q") else "tensor",
        location=str(untyped.device) if on_cuda else None,
    )
