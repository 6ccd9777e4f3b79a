"""Reads rows of the tensor table into memory, and makes torch tensors of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkeep import _native
from tensorkeep._dtypes import torch_dtype
from tensorkeep._errors import CheckpointError
from tensorkeep._frameworks.placing import Place, load_storages
from tensorkeep._native import Memory, TensorView
from tensorkeep.metrics._library import is_wanted, report_if_checksum, report_transfer

# Where a loaded tensor is: the index of its memory, then its dtype, offset and strides there.
Placement = tuple[int, _native.dtype, int, list[int]]


class TorchLoader:
    """Loads one checkpoint's tensors for torch. `TensorLoader` adds NumPy and JAX.

    `place` chooses each storage's device, and `name_storage` names a tensor for an error.
    """

    framework = "torch"

    def __init__(
        self,
        verify: bool | None = None,
        place: Place | None = None,
        name_storage: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        self.verify = verify
        self.place = place
        self.name_storage = name_storage

    def for_torch(self) -> TorchLoader:
        return TorchLoader(self.verify, self.place, self.name_storage)

    def load(
        self,
        views: Sequence[TensorView],
        *,
        cast: _native.dtype | None = None,
        whole_storages: bool = False,
        mmap: bool = False,
    ) -> list[Any]:
        memories, placements = self._read(views, cast, whole_storages, mmap)
        return self._torch_tensors(views, memories, placements, cast)

    def _read(
        self,
        views: Sequence[TensorView],
        cast: _native.dtype | None,
        whole_storages: bool,
        mmap: bool,
    ) -> tuple[list[Any], list[Placement | None]]:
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
        return memories, placements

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
