"""What the native code needs to know about other libraries' CUDA memory and streams."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._dtypes import torch_dtype
from tensorkeep._native import TypedStorage, UntypedStorage

# DLPack's device types for ordinary and for managed CUDA memory.
_DLPACK_CUDA = (2, 13)
_LEGACY_STREAM = 1


def _torch_cuda() -> Any:
    """`torch.cuda`, if torch has started it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() and not torch.version.hip else None


def current_device() -> int | None:
    return cuda.current_device() if (cuda := _torch_cuda()) else None


def current_stream(index: int) -> int:
    handle = cuda.current_stream(index).cuda_stream if (cuda := _torch_cuda()) else None
    return handle or _LEGACY_STREAM


def release_idle_memory() -> None:
    """Gives the driver what torch's allocator has cached and what other processes have returned."""
    _native.empty_cache()
    if cuda := _torch_cuda():
        cuda.empty_cache()


def is_nvidia(device: Any) -> bool:
    """Whether a torch device is one of the CUDA driver's. ROCm's are also called "cuda"."""
    return device.type == "cuda" and not sys.modules["torch"].version.hip


def torch_extent(storage: Any) -> tuple[int, int, int]:
    """The device index, address and size of a torch storage, whatever a subclass says."""
    base = sys.modules["torch"]._C.StorageBase
    device, address = base.device.__get__(storage), base.data_ptr(storage)
    if not is_nvidia(device):
        raise BufferError(f"expected CUDA memory, not a storage on {device}")
    return device.index, address, base.nbytes(storage) if address else 0


class Located(NamedTuple):
    """Where an array lies in CUDA memory. `offset` counts bytes, and `strides` elements."""

    memory: UntypedStorage
    dtype: _native.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def run(self, order: list[int]) -> UntypedStorage | None:
        """Its bytes, if they are row-major without gaps once the dimensions are in `order`."""
        nbytes, step = math.prod(self.shape) * self.dtype.itemsize, 1
        for axis in reversed(order):
            if nbytes and self.shape[axis] > 1 and self.strides[axis] != step:
                return None
            step *= self.shape[axis]
        run: UntypedStorage = self.memory[self.offset : self.offset + nbytes]
        if len(run) != nbytes:
            raise BufferError("the tensor lies outside its storage")
        return run


def _is_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _exports_cuda(value: Any) -> bool:
    try:
        return hasattr(type(value), "__dlpack_device__") and (
            value.__dlpack_device__()[0] in _DLPACK_CUDA
        )
    except BufferError:
        # It lies on several devices, or on one that DLPack does not know.
        return False


def is_foreign(value: Any) -> bool:
    """Whether it is a CUDA array that we know only through DLPack, such as CuPy's.

    JAX's are not: they are immutable, so they are replaced and never filled. Nor is a NumPy
    view of managed memory, which the host reaches.
    """
    torch = sys.modules.get("torch")
    return (
        not isinstance(value, _native._StorageBase)
        and not (torch and isinstance(value, torch.Tensor))
        and not isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
        and not _is_jax(value)
        and _exports_cuda(value)
    )


def locate(value: Any) -> Located | None:
    """None for anything but a dense array, a storage or a DLPack capsule in CUDA memory."""
    torch = sys.modules.get("torch")
    if isinstance(value, UntypedStorage | TypedStorage):
        return _locate_storage(value.untyped(), value) if value.is_cuda else None
    if torch and isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        untyped = getattr(value, "_untyped_storage", value)
        if not is_nvidia(untyped.device):
            return None
        return _locate_storage(_native._borrow_torch_cuda(untyped), value)
    if torch and isinstance(value, torch.Tensor):
        return _locate_tensor(value) if value.is_cuda and is_nvidia(value.device) else None
    if not is_foreign(value):
        return _locate_capsule(value, is_mutable=False)
    return _locate_capsule(_capsule(value), is_mutable=hasattr(type(value), "__setitem__"))


def _locate_capsule(capsule: Any, is_mutable: bool) -> Located | None:
    borrowed = _native._borrow_cuda(capsule, is_mutable)
    if borrowed is None:
        return None
    storage, shape, strides = borrowed
    return Located(storage.untyped(), storage.dtype, tuple(shape), tuple(strides))


def _locate_storage(memory: UntypedStorage, storage: Any) -> Located:
    dtype = _native._as_dtype(getattr(storage, "dtype", "uint8"))
    return Located(memory, dtype, (len(memory) // dtype.itemsize,), (1,))


def _locate_tensor(tensor: Any) -> Located | None:
    torch = sys.modules["torch"]
    if (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or tensor._is_zerotensor()
    ):
        return None
    return Located(
        _native._borrow_torch_cuda(tensor.untyped_storage()),
        _native._as_dtype(tensor.dtype),
        tuple(tensor.shape),
        tensor.stride(),
        tensor.storage_offset() * tensor.element_size(),
    )


def _capsule(array: Any) -> Any:
    """The producer makes the caller's stream wait for its own work."""
    stream = current_stream(array.__dlpack_device__()[1])
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        return array.__dlpack__(stream=stream)


def holds_its_values(array: Any) -> bool:
    """False for a torch tensor whose values are the conjugates or negatives of its memory's."""
    return not (hasattr(array, "is_conj") and (array.is_conj() or array.is_neg()))


def as_storage(value: Any) -> TypedStorage | None:
    if _is_jax(value) and _exports_cuda(value):
        value = _capsule(value)
    found = locate(value) if holds_its_values(value) else None
    if found is None:
        return None
    if (run := found.run(list(range(len(found.shape))))) is None:
        raise BufferError("the memory is not C-contiguous; make a contiguous copy first")
    return TypedStorage(wrap_storage=run, dtype=found.dtype)


def to_torch(storage: Any, dtype: _native.dtype) -> Any:
    import torch

    if len(storage) == 0:
        return torch.empty(0, dtype=torch_dtype(dtype), device=str(storage.device))
    whole_elements = storage.untyped()[: len(storage) * dtype.itemsize]
    return torch.from_dlpack(whole_elements).view(torch_dtype(dtype))  # type: ignore[attr-defined, unused-ignore]
