"""DCP's `StorageWriter`."""

from __future__ import annotations

import dataclasses
import io
import pickle
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from tensorkeep._distributed.location import InFolder, finished
from tensorkeep._errors import LimitExceededError, UnsavableValueError
from tensorkeep._forks import without_collection
from tensorkeep._frameworks.views import is_torch, view_of
from tensorkeep._native import DcpSave, ItemDraft, Progress, TensorView
from tensorkeep._operations import dcp_saves, dcp_structure
from tensorkeep._operations.dcp_structure import Notes
from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep._operations.subclasses import is_wrapper
from tensorkeep._pickling.reducer import Reducer
from tensorkeep.metrics._library import report, report_compression, report_transfer

_DRIVER = "torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"


class Written(NamedTuple):
    """One rank's items, and their sizes before and, if there were any, after the transforms."""

    results: list[WriteResult]
    nbytes: int
    stored: int | None


class _SubclassResult(WriteResult):
    """Tells the coordinator that a tensor's item holds a wrapper subclass."""


class Writer(InFolder, StorageWriter):
    """Writes a checkpoint that stock torch reads, and replaces an old one whole or not at all.

    Each item passes through `transforms`. `durable=False` does not wait for the disk.
    `storage_options` has the credentials and settings for a URL.
    """

    __module__ = "tensorkeep.distributed"

    def __init__(
        self,
        path: Path | None = None,
        *,
        transforms: Sequence[Any] = (),
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._items = dcp_saves.ItemWriter(transforms, durable)
        self._rank = 0
        self._is_coordinator = True
        self._uses_collectives = True
        self._notes = Notes()
        self._save: DcpSave | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_save": None}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Learns this rank's part in the save that begins. torch calls this."""
        # An older torch does not pass the rank.
        self._rank = kwargs.get("rank", dist.get_rank() if dist.is_initialized() else 0)
        self._is_coordinator = is_coordinator
        self._uses_collectives = kwargs.get("use_collectives", True)
        self._close()
        dcp_saves.close_orphans(_driving_frame())

    def _started(self) -> DcpSave:
        if self._save is None:
            self._save = self._items.start(self._folder, self._is_coordinator)
            # torch tells a writer neither of another rank's failure nor of the commit.
            if driver := _driving_frame():
                dcp_saves.close_after(self._save, driver)
        return self._save

    def _close(self, *, has_failed: bool = False) -> None:
        """Ends this rank's part in the save, whose files other saves may then remove."""
        save, self._save = self._save, None
        if save is not None:
            (save.abandon if has_failed else save.close)()

    def storage_meta(self) -> StorageMeta:
        """What `.metadata` records about this save."""
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=str(uuid.uuid4()))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Looks over this rank's plan before anything is written. torch calls this."""
        if not self._uses_collectives:
            DcpSave.check_vacant(self._folder, self._rank)
        return dataclasses.replace(plan, storage_data=_notes_of_this_save())

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Collects the ranks' notes on the state. torch calls this on the coordinator."""
        self._notes = Notes()
        # Most ranks send the same bytes.
        for pickled in dict.fromkeys(plan.storage_data for plan in plans):
            if isinstance(pickled, bytes):
                self._notes.update(pickle.loads(pickled))
        return [dataclasses.replace(plan, storage_data=None) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Writes this rank's items. torch calls this."""
        start = time.monotonic()
        try:
            written = self._write(plan, planner)
        except Exception:
            report("save.failure", 1)
            raise
        report_transfer("save", written.nbytes, start)
        report_compression(written.nbytes, written.stored)
        return finished(written.results)

    def _write(self, plan: SavePlan, planner: SavePlanner) -> Written:
        reducer, progress = Reducer(keep_numpy=True, keep_storages=True), Progress()
        values = [_content(item.index.fqn, planner.resolve_data(item)) for item in plan.items]
        if not values:
            return Written([], 0, None)
        # Writing uses the drafts up, after which they no longer say what they held.
        are_objects = list(map(holds_object, values))
        drafts = [
            value if isinstance(value, ItemDraft | TensorView) else ItemDraft(value, reducer)
            for value in values
        ]
        try:
            places = self._items.write(save := self._started(), self._rank, drafts, progress)
        except BaseException:
            self._close()
            raise
        if self._uses_collectives and not self._is_coordinator:
            save.hand_over()
        results = []
        for item, is_object, place in zip(plan.items, are_objects, places, strict=True):
            file, offset, length, applied = place
            is_usual = item.type == WriteItemType.BYTE_IO or not is_object
            info = filesystem._StorageInfo(file, offset, length, applied or None)
            results.append((WriteResult if is_usual else _SubclassResult)(item.index, length, info))
        stored = sum(length for _, _, length, applied in places if applied)
        return Written(results, progress.done, stored or None)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Commits the checkpoint by writing `.metadata`. torch calls this on the coordinator."""
        metadata.storage_data = {item.index: item.storage_data for rank in results for item in rank}
        metadata.storage_meta = metadata.storage_meta or self.storage_meta()
        metadata.version = "1.0.0"
        # A planner that does not flatten has no paths for the notes to refer to.
        notes = self._notes if isinstance(metadata.planner_data, dict) else Notes()
        wrapped = {i.index.fqn for rank in results for i in rank if type(i) is _SubclassResult}
        tables = notes.tables(wrapped)
        vars(metadata).pop(dcp_structure.ATTRIBUTE, None)
        if tables:
            setattr(metadata, dcp_structure.ATTRIBUTE, tables)
        files = {place.relative_path for place in metadata.storage_data.values()}
        try:
            with without_collection():
                pickled = pickle.dumps(metadata)
            if self._uses_collectives:
                self._started().commit(pickled, files)
            else:
                self._started().commit_own_share(self._rank, pickled)
        finally:
            self._close()


def _driving_frame() -> FrameType | None:
    """The frame in which torch runs this save from start to end, if `dcp.save` is the caller."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _DRIVER:
        frame = frame.f_back
    return frame


def _notes_of_this_save() -> bytes | None:
    """The pickled notes on the state dict that `dcp.save` was given, if that is the caller.

    torch's planner has made text of its keys before a writer is called, so only the calling frame
    still has them. Without that frame the folder is as torch's own.
    """
    frame = _driving_frame()
    state = frame.f_locals.get("state_dict") if frame else None
    if not isinstance(state, Mapping):
        return None
    try:
        dcp_structure.flatten(state, is_torch, notes := Notes())
    except LimitExceededError:
        return None
    return pickle.dumps(notes) if notes.keys or notes.counters or notes.empty_dicts else None


def holds_object(content: Any) -> bool:
    """Whether an item with this content is a pickled object, and not a dense tensor."""
    return not (content.is_dense if isinstance(content, ItemDraft) else type(content) is TensorView)


def _content(name: str, data: Any) -> Any:
    """What the item holds: a view, a wrapper subclass, or a finished draft."""
    if isinstance(data, TensorView | ItemDraft):
        return data
    if isinstance(data, io.BytesIO):
        return ItemDraft.of_zip(data.getvalue())
    if is_wrapper(data) and not data.is_meta:
        return data.detach().cpu()
    view = view_of(data.detach())
    if view is None or not view.has_data:
        raise UnsavableValueError(f"cannot save {name!r}: it is not a dense tensor with data")
    return view.on_cpu()
