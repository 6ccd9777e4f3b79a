"""Turns rows of the tensor table into the arrays of a framework."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkeep import _native
from tensorkeep._dtypes import numpy_dtype, torch_dtype
from tensorkeep._errors import CheckpointError
from tensorkeep._frameworks.placing import Place, load_storages
from tensorkeep._frameworks.views import remember_origin
from tensorkeep._native import Memory, TensorView
from tensorkeep._values.parts import TensorParts
from tensorkeep.metrics._library import is_wanted, report_if_checksum, report_transfer

FRAMEWORKS = ("numpy", "torch", "jax")

Placement = tuple[int, _native.dtype, int, list[int]]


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


class TensorLoader:
    """How one checkpoint's tensors are loaded. `name_storage` names a tensor for an error."""

    def __init__(
        self,
        framework: str,
        verify: bool | None = None,
        place: Place | None = None,
        name_storage: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        if framework not in FRAMEWORKS:
            raise ValueError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        self.framework = framework
        self.verify = verify
        self.place = place
        self.name_storage = name_storage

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
        start = time.monotonic()
        place = self.place if self.framework == "torch" else None
        with naming_errors([self]):
            if place and (targets := place.cuda_targets(views)):
                memories, placements = load_storages(
                    views, place, targets, cast, whole_storages, self.verify
                )
            else:
                memories, placements = _native.load_views(
                    views, cast=cast, whole_storages=whole_storages, mmap=mmap, verify=self.verify
                )
        if is_wanted() and any(view.storage_id for view in views):
            report_transfer("load", sum(map(len, memories)), start)
        if self.framework == "torch":
            return self._torch_tensors(views, memories, placements, cast)
        arrays = [_array(*pair, memories) for pair in zip(views, placements, strict=True)]
        if self.framework == "jax":
            arrays = _to_jax(arrays)
        for array in arrays:
            if hasattr(array, "__array__"):
                remember_origin(array)
        return arrays

    def _torch_tensors(
        self,
        views: Sequence[TensorView],
        memories: list[Memory],
        placements: list[Placement | None],
        cast: _native.dtype | None,
    ) -> list[Any]:
        import torch

        storages: dict[int, Any] = {}
        tensors = []
        for view, placement in zip(views, placements, strict=True):
            if placement is None:
                dtype = torch_dtype(cast if cast and view.dtype.is_floating_point else view.dtype)
                tensor = torch.empty_strided(view.shape, view.strides, dtype=dtype, device="meta")
                tensors.append(tensor.requires_grad_(view.requires_grad))
                continue
            index = placement[0]
            if type(memories[index]) is not Memory:
                storages[index] = memories[index]
            elif index not in storages:
                storage = _torch_storage(memories[index])
                storages[index] = self.place(storage, view.location) if self.place else storage
            tensors.append(_torch_tensor(view, placement, storages[index]))
        return tensors


@contextlib.contextmanager
def naming_errors(loaders: Any) -> Iterator[None]:
    """Adds the tensor's name to an error about a storage of one of the loaders' checkpoints."""
    try:
        yield
    except CheckpointError as error:
        report_if_checksum(error)
        for loader in loaders:
            if error.tensor is None and error._storage is not None:
                error.tensor = loader.name_storage(error._storage)
        raise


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


def _torch_storage(memory: Memory) -> Any:
    import torch

    if len(memory) == 0:
        return torch.UntypedStorage(0, device="cpu")
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _torch_tensor(view: TensorView, placement: Placement, storage: Any) -> Any:
    import torch

    _, dtype, offset, strides = placement
    if view.role != "tensor":
        # torch.load gives an untyped storage back as a typed one of bytes too.
        return torch.TypedStorage(wrap_storage=storage, dtype=torch_dtype(dtype), _internal=True)
    if dtype.name.startswith("q"):
        raise CheckpointError("a quantized storage is used without its scales")
    tensor = torch.empty(0, dtype=torch_dtype(dtype), device=storage.device)
    tensor.set_(storage, offset, view.shape, strides)
    if view.conj:
        tensor = tensor.conj()
    if view.neg:
        tensor = tensor._neg_view()
    if view.requires_grad and (dtype.is_floating_point or dtype.is_complex):
        tensor = tensor.detach().requires_grad_()
    return tensor
