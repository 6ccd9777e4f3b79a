"""DCP's `StorageWriter`."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from tensorkeep._distributed.location import InFolder, finished
from tensorkeep._errors import LimitExceededError, UnsavableValueError
from tensorkeep._forks import without_collection
from tensorkeep._frameworks.views import is_torch, view_of
from tensorkeep._native import Progress, TensorView
from tensorkeep._operations import dcp_structure
from tensorkeep._operations.dcp_files import METADATA, ItemWriter, Saved
from tensorkeep._operations.dcp_structure import Notes
from tensorkeep._operations.locations import Path
from tensorkeep._operations.subclasses import is_wrapper
from tensorkeep._pickling.reducer import Reducer
from tensorkeep.metrics._library import report, report_transfer

_SAVER = "torch.distributed.checkpoint.state_dict_saver"


class Written(NamedTuple):
    """One rank's items. `nbytes` is their size before any transform."""

    results: list[WriteResult]
    nbytes: int
    is_transformed: bool

    def report(self, start: float) -> None:
        report_transfer("save", self.nbytes, start)
        stored = sum(result.size_in_bytes for result in self.results)
        if self.is_transformed and stored:
            report("save.compression.ratio", self.nbytes / stored)


class _SubclassResult(WriteResult):
    """Tells the coordinator that a tensor's item holds a wrapper subclass."""


class Writer(InFolder, StorageWriter):
    """Writes a checkpoint that stock torch reads, and replaces an old one whole or not at all.

    Each item passes through `transforms`. `durable=False` does not wait for the disk.
    """

    __module__ = "tensorkeep.distributed"

    def __init__(
        self, path: Path | None = None, *, transforms: Sequence[Any] = (), durable: bool = True
    ) -> None:
        super().__init__(path)
        self._items = ItemWriter(transforms, durable)
        self._rank = 0
        self._metadata_name = METADATA
        self._notes = Notes()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs.get("rank", 0)
        together = kwargs.get("use_collectives", True)
        self._metadata_name = METADATA if together else f"__{self._rank}.metadata"

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=str(uuid.uuid4()))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        taken = (
            os.path.exists(os.path.join(self._folder, name))
            for name in (METADATA, self._metadata_name)
        )
        if self._metadata_name != METADATA and any(taken):
            raise FileExistsError(
                f"{self._folder} holds a checkpoint, which ranks that save with "
                "use_collectives=False cannot replace all at once; save to a new folder"
            )
        return dataclasses.replace(plan, storage_data=_notes_of_this_save())

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._notes = Notes()
        # Most ranks send the same bytes.
        for pickled in dict.fromkeys(plan.storage_data for plan in plans):
            if isinstance(pickled, bytes):
                self._notes.update(pickle.loads(pickled))
        return [dataclasses.replace(plan, storage_data=None) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        start = time.monotonic()
        try:
            written = self._write(plan, planner)
        except Exception:
            report("save.failure", 1)
            raise
        written.report(start)
        return finished(written.results)

    def _write(self, plan: SavePlan, planner: SavePlanner) -> Written:
        values = [_item(item.index.fqn, planner.resolve_data(item)) for item in plan.items]
        reducer, progress = Reducer(keep_numpy=True, keep_storages=True), Progress()
        locations = self._items.write(self._folder, self._rank, values, reducer, progress)
        results = []
        for item, value, location in zip(plan.items, values, locations, strict=True):
            file, offset, length, applied = location
            is_usual = item.type == WriteItemType.BYTE_IO or isinstance(value, TensorView)
            place = filesystem._StorageInfo(file, offset, length, applied or None)
            results.append(
                (WriteResult if is_usual else _SubclassResult)(item.index, length, place)
            )
        return Written(results, progress.done, any(place.descriptors for place in locations))

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {item.index: item.storage_data for rank in results for item in rank}
        metadata.storage_meta = metadata.storage_meta or self.storage_meta()
        metadata.version = "1.0.0"
        # A planner that does not flatten has no paths for the notes to refer to.
        tables = self._notes.tables() if isinstance(metadata.planner_data, dict) else {}
        wrapped = {i.index.fqn for rank in results for i in rank if type(i) is _SubclassResult}
        tables |= {"subclasses": sorted(wrapped)} if wrapped else {}
        vars(metadata).pop(dcp_structure.ATTRIBUTE, None)
        if tables:
            setattr(metadata, dcp_structure.ATTRIBUTE, tables)
        files = {place.relative_path for place in metadata.storage_data.values()}
        with without_collection():
            pickled = pickle.dumps(metadata)
        self._items.commit(self._folder, pickled, files, self._metadata_name)


def _notes_of_this_save() -> bytes | None:
    """The pickled notes on the state dict that `dcp.save` was given, if that is the caller.

    torch's planner has made text of its keys before a writer is called, so only the calling frame
    still has them. Without that frame the folder is as torch's own.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != _SAVER:
        frame = frame.f_back
    state = frame.f_locals.get("state_dict") if frame else None
    if not isinstance(state, Mapping):
        return None
    try:
        dcp_structure.flatten(state, is_torch, notes := Notes())
    except LimitExceededError:
        return None
    return pickle.dumps(notes) if notes.keys or notes.counters or notes.empty_dicts else None


def _item(name: str, data: Any) -> Any:
    if isinstance(data, io.BytesIO):
        return Saved(data.getvalue())
    if is_wrapper(data) and not data.is_meta:
        return data.detach().cpu()
    view = view_of(data.detach())
    if view is None or not view.has_data:
        raise UnsavableValueError(f"cannot save {name!r}: it is not a dense tensor with data")
    return view.on_cpu()
