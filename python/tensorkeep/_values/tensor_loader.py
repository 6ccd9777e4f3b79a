"""Turns rows of the tensor table into the arrays of a framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from tensorkeep import _native
from tensorkeep._dtypes import numpy_dtype
from tensorkeep._frameworks.placing import Place
from tensorkeep._frameworks.views import remember_origin
from tensorkeep._native import TensorView
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.torch_loader import Placement, TorchLoader
from tensorkeep._values.torch_loader import naming_errors as naming_errors

Framework = Literal["numpy", "torch", "jax"]
FRAMEWORKS = get_args(Framework)


def float_dtype(dtype: Any) -> _native.dtype | None:
    """Checks a `dtype=` argument."""
    if dtype is None:
        return None
    found = _native._as_dtype(dtype)
    if not found.is_floating_point or found.name.endswith("_x2"):
        raise ValueError(
            f"dtype= casts between real floating-point dtypes, and {found.name} is not one"
        )
    return found


class TensorLoader(TorchLoader):
    """Loads one checkpoint's tensors as arrays of `framework`."""

    def __init__(
        self,
        framework: str,
        verify: bool | None = None,
        place: Place | None = None,
        name_storage: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        super().__init__(verify, place, name_storage)
        self.framework = framework

    def as_framework(self, framework: str) -> TensorLoader:
        return TensorLoader(framework, self.verify, self.place, self.name_storage)

    def load(
        self,
        views: Sequence[TensorView],
        *,
        cast: _native.dtype | None = None,
        whole_storages: bool = False,
        mmap: bool = False,
    ) -> list[Any]:
        if self.framework == "torch":
            return super().load(views, cast=cast, whole_storages=whole_storages, mmap=mmap)
        memories, placements = self._read(views, cast, whole_storages, mmap)
        arrays = [_array(*pair, memories) for pair in zip(views, placements, strict=True)]
        if self.framework == "jax":
            arrays = _to_jax(arrays)
        for array in arrays:
            if hasattr(array, "__array__"):
                remember_origin(array)
        return arrays


def _array(view: TensorView, placement: Placement | None, memories: list[Any]) -> Any:
    import numpy as np

    if placement is None:
        return TensorParts._dense(view, {})
    index, dtype, offset, strides = placement
    memory, width = memories[index], dtype.itemsize
    if view.role != "tensor":
        untyped = _native.as_storage(memory).untyped()
        typed = view.role == "typed_storage"
        return _native.TypedStorage(wrap_storage=untyped, dtype=dtype) if typed else untyped
    steps = [step * width for step in strides]
    twin = numpy_dtype(dtype)
    if twin is None:
        raw = np.ndarray((*view.shape, width), np.uint8, memory, offset * width, (*steps, 1))
        flags = {"conj": view.conj, "neg": view.neg}
        loaded = TensorView(memory, dtype, view.shape, strides, offset * width, **flags)  # type: ignore[arg-type]
        return TensorParts._dense(loaded, {"bytes": raw, **flags})
    array = np.ndarray(view.shape, twin, memory, offset * width, steps)
    if view.conj or view.neg:
        resolved = TensorView(
            memory, dtype, view.shape, strides, offset * width, conj=view.conj, neg=view.neg
        )
        return np.ndarray(view.shape, twin, _native.read_view(resolved, None))  # type: ignore[arg-type]
    return array


def _to_jax(arrays: list[Any]) -> list[Any]:
    import jax
    import numpy as np

    # JAX would otherwise narrow 64-bit values without a word.
    with jax.enable_x64(True):
        return [jax.device_put(item) if isinstance(item, np.ndarray) else item for item in arrays]
