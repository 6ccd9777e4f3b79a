"""What the native code needs to know about NumPy and torch."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from tensorkeep._dtypes import numpy_dtype, torch_dtype

if TYPE_CHECKING:
    import numpy as np
    import torch

    from tensorkeep import _native

_NOT_CONTIGUOUS = "the memory is not C-contiguous; make a contiguous copy first"


def numpy_bytes(array: Any) -> Any:
    """A byte view of a NumPy array, or None for any other object."""
    np = sys.modules.get("numpy")
    if np is None or not isinstance(array, np.ndarray):
        return None
    if not array.flags.c_contiguous:
        raise BufferError(_NOT_CONTIGUOUS)
    return np.asarray(array).reshape(-1).view(np.uint8)


def dense(array: Any) -> Any:
    """The numbers of a NumPy array or a tensor in contiguous CPU memory, else None."""
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if np is not None and type(array) is np.ndarray and not array.dtype.hasobject:
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        return np.ascontiguousarray(array, native)
    if torch is not None and type(array) in (torch.Tensor, torch.nn.Parameter):
        return array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return None


def locate_in_torch(obj: Any) -> tuple[torch.UntypedStorage, int, int, torch.dtype] | None:
    """The storage, byte offset, byte count and dtype of a torch tensor or storage, else None."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(obj, torch.UntypedStorage):
        return obj, 0, obj.nbytes(), torch.uint8
    if isinstance(obj, torch.TypedStorage):
        return obj._untyped_storage, 0, obj._untyped_storage.nbytes(), obj.dtype
    if not isinstance(obj, torch.Tensor):
        return None
    if obj.layout != torch.strided or obj.is_nested or not obj.is_contiguous():
        raise BufferError(_NOT_CONTIGUOUS)
    if obj.is_conj() or obj.is_neg():
        raise BufferError(
            "the tensor's memory does not hold its values; "
            "call resolve_conj() and resolve_neg() first"
        )
    width = obj.element_size()
    return obj.untyped_storage(), obj.storage_offset() * width, obj.numel() * width, obj.dtype


def torch_extent(storage: torch.UntypedStorage) -> tuple[int, int]:
    """The address and size of a torch storage's memory, whatever a subclass says."""
    base = sys.modules["torch"]._C.StorageBase
    device = base.device.__get__(storage)
    if device.type != "cpu":
        raise BufferError(f"expected CPU memory, not a tensor or storage on {device}")
    return base.data_ptr(storage), base.nbytes(storage)


def forbid_resizing(storage: torch.UntypedStorage) -> None:
    import torch

    if storage.resizable():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def to_numpy(memory: _native.Memory, dtype: _native.dtype) -> np.ndarray[Any, Any]:
    import numpy as np

    twin = numpy_dtype(dtype)
    if twin is None:
        raise TypeError(f"NumPy has no {dtype.name}; untyped().numpy() gives the bytes")
    return np.ndarray(len(memory), twin, buffer=memory)  # type: ignore[arg-type]


def to_torch(memory: _native.Memory, dtype: _native.dtype) -> torch.Tensor:
    import torch

    if len(memory) == 0:
        return torch.empty(0, dtype=torch_dtype(dtype), device="cpu")
    return torch.frombuffer(memory, dtype=torch_dtype(dtype))


def called_by_torch() -> bool:
    """Whether torch called the native method that asks."""
    caller = sys._getframe().f_back
    return caller is not None and caller.f_globals.get("__name__", "").split(".")[0] == "torch"
