"""A job's dense tensors as deltas of the step before: writing, finding and replacing them."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from tensorkeep._distributed.metadata import read_metadata
from tensorkeep._distributed.writer import Writer, Written
from tensorkeep._errors import CheckpointError
from tensorkeep._native import (
    DELTA_DESCRIPTOR,
    Chain,
    DeltaBase,
    ItemDraft,
    ItemReader,
    Location,
    Progress,
    TensorView,
    check_dcp_not_replaced,
)
from tensorkeep._operations.dcp_saves import ItemWriter
from tensorkeep._operations.reading import access_for
from tensorkeep._pickling.trust import NO_TRUST
from tensorkeep._training.damage import Finding, finding_of
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.resharding import Region


class Deltas:
    """One attempt at a delta step. `failure` says why it was given up, if it was."""

    def __init__(self, base_name: str, open_base: Callable[[], DeltaBase], chain: Chain) -> None:
        self._base_name, self._open_base, self._chain = base_name, open_base, chain
        self.failure: tuple[Finding, str] | None = None

    def write(
        self, items: list[WriteItem], draft: Callable[[Any], Any], writer: Writer, ranks: Ranks
    ) -> Written:
        """The items that are stored now: all of them, or none if any rank cannot read the base."""
        written = [Written([], 0, None)]

        def attempt() -> tuple[Finding, str] | None:
            try:
                if items:
                    written.append(self._write_own(items, draft, writer, ranks.rank))
            except (CheckpointError, OSError) as error:
                return finding_of(error), f"on rank {ranks.rank}: {error}"
            return None

        self.failure = ranks.decide(
            "write deltas", attempt, lambda of: next(filter(None, of), None)
        )
        return written[0 if self.failure else -1]

    def _write_own(
        self, items: list[WriteItem], draft: Callable[[Any], Any], writer: Writer, rank: int
    ) -> Written:
        chunks = [(item.index.fqn, list(item.index.offset or ()), draft(item)) for item in items]
        base, name, progress = self._open_base(), f"../{self._base_name}", Progress()
        place = writer._started().write_deltas(rank, chunks, self._chain, base, name, progress)
        results = [WriteResult(item.index, 0, _StorageInfo(*place)) for item in items]
        return Written(results, progress.done, place[2])


class DeltaChunks:
    """The chunks of a step's folder that are deltas.

    Without their base they can only be patched in. `options` has the `key` and the `registry`.
    """

    def __init__(self, folder: Location, options: dict[str, Any], *, opens_base: bool) -> None:
        self._folder = folder
        self.metadata, self._fingerprint = read_metadata(folder, 0, NO_TRUST)
        access = access_for(options.get("key"), options.get("registry"))
        self._reader = ItemReader(folder, access if opens_base else access.with_base(None))

    def check_not_replaced(self) -> None:
        check_dcp_not_replaced(self._folder, self._fingerprint)

    def view(self, index: MetadataIndex) -> TensorView | None:
        """None if the item is no delta."""
        info = self.metadata.storage_data.get(index)
        if info is None or list(info.transform_descriptors or ()) != [DELTA_DESCRIPTOR]:
            return None
        place = info.relative_path, info.offset, info.length, [DELTA_DESCRIPTOR]
        return self._reader.tensor(index.fqn, place, 0)

    def within(self, name: str, region: Region) -> list[tuple[Region, TensorView]]:
        """The deltas that make up a region exactly, each with its box in it, or else none."""
        described: Any = self.metadata.state_dict_metadata.get(name)
        if described is None:
            return []
        slices = itertools.chain(region, itertools.repeat(slice(None)))
        wanted = [range(size)[part] for size, part in zip(described.size, slices, strict=False)]
        found, count = [], 0
        for chunk in described.chunks:
            sides = list(zip(wanted, chunk.offsets, chunk.sizes, strict=True))
            if all(size and at in part and at + size - 1 in part for part, at, size in sides):
                view = self.view(MetadataIndex(name, chunk.offsets))
                if view is None or view.shape != tuple(chunk.sizes):
                    return []
                box = (slice(at - part.start, at - part.start + size) for part, at, size in sides)
                found.append((tuple(box), view))
                count += math.prod(chunk.sizes)
        return found if count == math.prod(map(len, wanted)) else []


def make_whole(folder: Location, transforms: Sequence[Any], access: dict[str, Any]) -> None:
    """Stores each chunk that is a delta as an ordinary item, in one commit. One process does it."""
    chunks = DeltaChunks(folder, access, opens_base=True)
    metadata, places = chunks.metadata, chunks.metadata.storage_data
    drafts = {index: ItemDraft.of_view(view) for index in places if (view := chunks.view(index))}
    writer = ItemWriter(transforms)
    save = writer.start(folder, is_coordinator=True)
    try:
        written = writer.write(save, 0, list(drafts.values()), Progress())
        for index, (file, offset, length, applied) in zip(drafts, written, strict=True):
            places[index] = _StorageInfo(file, offset, length, applied or None)
        save.commit(pickle.dumps(metadata), {info.relative_path for info in places.values()})
    finally:
        save.close()
