"""DCP's `StorageReader`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from tensorkeep._distributed.location import InFolder, finished
from tensorkeep._distributed.metadata import check_coverage, read_metadata
from tensorkeep._distributed.tied_reads import check_ties
from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._frameworks.views import is_torch
from tensorkeep._native import ItemReader, OpenedFile, ReadAhead, TensorView, check_dcp_not_replaced
from tensorkeep._operations.filling import copy_into
from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep._operations.reading import access_for
from tensorkeep._operations.saving import Saver
from tensorkeep._operations.subclasses import is_wrapper, part_of
from tensorkeep._pickling import unbuilt
from tensorkeep._pickling.builder import Builder
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._values.tensor_loader import TensorLoader

# A planner may allocate a tensor for each item until it is committed.
_BATCH_BYTES = 256 << 20
_DIFFER = "the ranks' metadata differs"


class Reader(InFolder, StorageReader):
    """Reads only what this rank needs, and checks it.

    It builds what is in `trusted`, torch's safe globals and the destination's tensor subclasses.
    `key` and `registry` are for transformed items. `verify` and `storage_options` are as for
    `tensorkeep.open`.
    """

    __module__ = "tensorkeep.distributed"

    def __init__(
        self,
        path: Path | None = None,
        *,
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        verify: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(path, storage_options)
        # A bad key is an error now. The native form of a good one cannot be pickled.
        access_for(key, registry)
        self._key, self._registry = key, registry
        self._trusted = Trust.of(trusted)
        self._verify = verify
        self._metadata = Metadata({})
        self._fingerprint: int | None = None

    # Without a `kwargs` parameter, torch asks once and on failure quotes the cause.
    def read_metadata(self) -> Metadata:
        """Reads the folder's `.metadata` without running its code. torch calls this."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        metadata, self._fingerprint = read_metadata(self._folder, rank, self._trusted)
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Takes the metadata of the load that begins. torch calls this."""
        self._metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Checks that the saved chunks cover each tensor. torch calls this."""
        # All are checked, since a tensor that lost the chunks this rank needs is in no plan.
        with self._blaming(None):
            for name, described in self._metadata.state_dict_metadata.items():
                check_coverage(name, described)
        return dataclasses.replace(plan, storage_data=self._fingerprint)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Tells each rank whether the ranks have read different metadata."""
        differ = len({plan.storage_data for plan in plans}) > 1
        return [
            dataclasses.replace(plan, storage_data=_DIFFER if differ else None) for plan in plans
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Reads the plan's items into their destinations and checks them. torch calls this."""
        # Ranks with folders of their own may differ. In one folder, a save has come between them.
        if plan.storage_data == _DIFFER:
            self._check_not_replaced()
        try:
            self._read(plan, planner)
        except CorruptCheckpointError:
            self._check_not_replaced()
            raise
        return finished(None)

    def _check_not_replaced(self) -> None:
        if self._fingerprint is not None:
            check_dcp_not_replaced(self._folder, self._fingerprint)

    def _read(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        items = ItemReader(self._folder, access_for(self._key, self._registry))
        trust = self._trusted.with_safe_globals()
        objects, slices = [], []
        if is_distant := not self._folder.is_local:
            with self._blaming(None):
                items.expect([self._place(request) for request in plan.items])
        for request in plan.items:
            with self._blaming(request.storage_index.fqn):
                if request.type == LoadItemType.BYTE_IO:
                    objects.append((request, self._vetted(items, request, trust)))
                elif isinstance(chunk := self._chunk(items, request), TensorView):
                    slices.append((request, _slice(chunk, request)))
                else:
                    self._fill_from_subclass(chunk, request, planner, trust)
        if is_distant:
            items.expect([])
        with self._blaming(None):
            check_ties(slices, getattr(planner, "state_dict", None), bool(self._verify))
        for batch in _batches(slices):
            self._fill(batch, planner)
        for request, data in objects:
            planner.load_bytes(request, data)

    def _place(self, request: ReadItem) -> tuple[str, int, int, list[str]]:
        place = self._metadata.storage_data.get(request.storage_index)
        if place is None:
            raise CorruptCheckpointError("the metadata does not say where it is")
        descriptors = list(place.transform_descriptors or ())
        return place.relative_path, place.offset, place.length, descriptors

    def _vetted(self, items: ItemReader, request: ReadItem, trust: Trust) -> io.BytesIO:
        """The planner unpickles without restriction, so it gets only what we pickled anew."""
        opened = items.object(request.storage_index.fqn, self._place(request), 0)
        value = _built(opened, trust, None)
        Saver(data := io.BytesIO(), keep_numpy=True, keep_storages=True).save_unreported(value)
        data.seek(0)
        return data

    def _chunk(self, items: ItemReader, request: ReadItem) -> TensorView | OpenedFile:
        """A dense tensor, or else the pickled object that a wrapper subclass is saved as."""
        name, location = request.storage_index.fqn, self._place(request)
        described: Any = self._metadata.state_dict_metadata[name]
        dtype = described.properties.dtype
        try:
            view = items.tensor(name, location, size := math.prod(described.size) * dtype.itemsize)
        except CorruptCheckpointError:
            with contextlib.suppress(CheckpointError):
                if (opened := items.object(name, location, size)).globals():
                    return opened
            raise
        _check_chunk(view, dtype, request)
        return view

    def _fill_from_subclass(
        self, item: OpenedFile, request: ReadItem, planner: LoadPlanner, trust: Trust
    ) -> None:
        target = planner.resolve_tensor(request).detach()
        chunk = _built(item, trust.with_live(target), self._verify)
        if not is_torch(chunk):
            raise CorruptCheckpointError("its item holds no tensor")
        _check_chunk(chunk, None, request)
        _check_target(target, request)
        target.copy_(part_of(chunk.detach(), request.storage_offsets, request.lengths))
        planner.commit_tensor(request, target)

    def _fill(self, batch: list[tuple[ReadItem, TensorView]], planner: LoadPlanner) -> None:
        names = {view.storage_id: request.storage_index.fqn for request, view in batch}
        targets = [planner.resolve_tensor(request).detach() for request, _ in batch]
        for (request, _), target in zip(batch, targets, strict=True):
            _check_target(target, request)
        pairs = [(view, target) for (_, view), target in zip(batch, targets, strict=True)]
        loader = TensorLoader("torch", self._verify, name_storage=names.get)
        copy_into([pair for pair in pairs if not is_wrapper(pair[1])], loader)
        wrapped = [pair for pair in pairs if is_wrapper(pair[1])]
        with ReadAhead([view for view, _ in wrapped]):
            for view, target in wrapped:
                target.copy_(loader.load([view])[0])
        for (request, _), target in zip(batch, targets, strict=True):
            planner.commit_tensor(request, target)

    @contextlib.contextmanager
    def _blaming(self, name: str | None) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            error.file, error.tensor = error.file or str(self._folder), error.tensor or name
            raise


def _built(opened: OpenedFile, trust: Trust, verify: bool | None) -> Any:
    loader = TensorLoader("torch", verify)
    builder = Builder(opened, loader, trust)
    value = builder.build(loader.load(opened.views(), whole_storages=True))
    unbuilt.refuse(builder.unbuilt(value))
    return value


def _check_chunk(chunk: Any, dtype: Any, request: ReadItem) -> None:
    ends = list(map(int.__add__, request.storage_offsets, request.lengths))
    fits = len(ends) == len(chunk.shape) and all(map(int.__le__, ends, chunk.shape))
    if not fits or (dtype is not None and chunk.dtype != dtype):
        found = getattr(chunk.dtype, "name", chunk.dtype)
        raise CorruptCheckpointError(
            f"a chunk is {found} of shape {tuple(chunk.shape)}, unlike its metadata"
        )


def _check_target(target: Any, request: ReadItem) -> None:
    if target.shape != request.lengths or target.is_meta:
        found = f"a tensor of shape {tuple(target.shape)} on {target.device}"
        wanted = f"{tuple(request.lengths)} of {request.dest_index.fqn!r}"
        raise ValueError(f"{found} cannot take {wanted}")


def _slice(view: TensorView, request: ReadItem) -> TensorView:
    if view.shape == request.lengths:
        return view
    for dimension, span in enumerate(zip(request.storage_offsets, request.lengths, strict=True)):
        view = view.narrow(dimension, *span, 1)
    return view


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
