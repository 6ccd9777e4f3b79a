"""DCP's `StorageReader`."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from tensorkeep._checkpoint.builder import index_trusted
from tensorkeep._checkpoint.files import Path
from tensorkeep._checkpoint.filling import copy_into
from tensorkeep._checkpoint.loader import Loader
from tensorkeep._checkpoint.reading import access_for, build_tree
from tensorkeep._checkpoint.saving import Saver
from tensorkeep._checkpointer.reading import unbuilt_classes
from tensorkeep._distributed.location import InFolder, finished
from tensorkeep._distributed.metadata import check_coverage, read_metadata
from tensorkeep._errors import CheckpointError, CorruptCheckpointError, UnsupportedFormatError
from tensorkeep._native import ItemReader, TensorView

# A planner may allocate a tensor for each item until it is committed.
_BATCH_BYTES = 256 << 20


class Reader(InFolder, StorageReader):
    """Reads only what this rank needs, checks it, and builds no class outside `trusted`.

    `key` and `registry` are for transformed items. `verify` is as for `tensorkeep.open`.
    """

    __module__ = "tensorkeep.distributed"

    def __init__(
        self,
        path: Path | None = None,
        *,
        key: bytes | None = None,
        registry: Any = None,
        trusted: Iterable[type] = (),
        verify: bool | None = None,
    ) -> None:
        super().__init__(path)
        self._access = access_for(key, registry)
        self._trusted = index_trusted(trusted)
        self._verify = verify
        self._metadata = Metadata({})

    # Without a `kwargs` parameter, torch asks once and on failure quotes the cause.
    def read_metadata(self) -> Metadata:
        rank = dist.get_rank() if dist.is_initialized() else 0
        return read_metadata(self._folder, rank, self._trusted.values())

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        # All are checked, since a tensor that lost the chunks this rank needs is in no plan.
        for name, described in self._metadata.state_dict_metadata.items():
            with self._blaming(None):
                check_coverage(name, described)
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items = ItemReader(self._folder, self._access)
        objects, slices = [], []
        for request in plan.items:
            with self._blaming(request.storage_index.fqn):
                if request.type == LoadItemType.BYTE_IO:
                    objects.append((request, self._vetted(items, request)))
                else:
                    slices.append((request, self._slice(items, request)))
        for batch in _batches(slices):
            self._fill(batch, planner)
        for request, data in objects:
            planner.load_bytes(request, data)
        return finished(None)

    def _location(self, request: ReadItem) -> tuple[str, int, int, list[str]]:
        place = self._metadata.storage_data.get(request.storage_index)
        if place is None:
            raise CorruptCheckpointError("the metadata does not say where it is")
        descriptors = list(place.transform_descriptors or ())
        return place.relative_path, place.offset, place.length, descriptors

    def _vetted(self, items: ItemReader, request: ReadItem) -> io.BytesIO:
        """The planner unpickles without restriction, so it gets only what we pickled anew."""
        opened = items.object(request.storage_index.fqn, self._location(request))
        loader = Loader("torch")
        leaves = loader.load(opened.views(), whole_storages=True)
        value = build_tree(opened, loader, self._trusted, leaves)
        if unknown := unbuilt_classes(value):
            names = ", ".join(unknown)
            raise UnsupportedFormatError(f"it names {names}; pass classes you trust in trusted=")
        Saver(data := io.BytesIO(), keep_numpy=True, keep_storages=True).save_unreported(value)
        data.seek(0)
        return data

    def _slice(self, items: ItemReader, request: ReadItem) -> TensorView:
        name = request.storage_index.fqn
        described: Any = self._metadata.state_dict_metadata[name]
        dtype = described.properties.dtype
        view = items.tensor(
            name, self._location(request), math.prod(described.size) * dtype.itemsize
        )
        ends = [
            start + n for start, n in zip(request.storage_offsets, request.lengths, strict=True)
        ]
        fits = len(ends) == len(view.shape) and all(map(int.__le__, ends, view.shape))
        if view.dtype != dtype or not fits:
            raise CorruptCheckpointError(
                f"a chunk is {view.dtype.name} of shape {view.shape}, unlike its metadata"
            )
        for dimension, (start, end) in enumerate(zip(request.storage_offsets, ends, strict=True)):
            view = view.narrow(dimension, start, end - start, 1)
        return view

    def _fill(self, batch: list[tuple[ReadItem, TensorView]], planner: LoadPlanner) -> None:
        names = {view.storage_id: request.storage_index.fqn for request, view in batch}
        targets = [planner.resolve_tensor(request).detach() for request, _ in batch]
        for (request, view), target in zip(batch, targets, strict=True):
            if target.shape != view.shape or target.is_meta:
                found = f"a tensor of shape {tuple(target.shape)} on {target.device}"
                raise ValueError(f"{found} cannot take {view.shape} of {request.dest_index.fqn!r}")
        pairs = [(view, target) for (_, view), target in zip(batch, targets, strict=True)]
        copy_into(pairs, Loader("torch", self._verify, name_storage=names.get))
        for (request, _), target in zip(batch, targets, strict=True):
            planner.commit_tensor(request, target)

    @contextlib.contextmanager
    def _blaming(self, name: str | None) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            error.file, error.tensor = error.file or self._folder, error.tensor or name
            raise


def _batches(
    slices: list[tuple[ReadItem, TensorView]],
) -> Iterator[list[tuple[ReadItem, TensorView]]]:
    batch, size = [], 0
    for request, view in slices:
        batch.append((request, view))
        if (size := size + view.nbytes()) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
