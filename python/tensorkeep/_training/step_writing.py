"""Writes every rank's snapshot into one folder, through torch's planner and our `Writer`."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from tensorkeep._distributed.writer import Writer, Written
from tensorkeep._native import ItemDraft, TensorView, dtype
from tensorkeep._operations.dcp_structure import dotted
from tensorkeep._pickling.reducer import Reducer
from tensorkeep._training import step_folders
from tensorkeep._training.job_deltas import Deltas
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.snapshot import Chunk, Piece


class Summary(NamedTuple):
    """What a rank says of a piece, so that rank 0 can tell whether the ranks agree on it."""

    kind: Any
    offsets: torch.Size | None
    digest: bytes


def summaries(pieces: dict[str, Piece], ranks: Ranks) -> dict[str, Summary]:
    if ranks.size == 1:
        return {}
    return {
        name: Summary(
            (piece.shape, getattr(piece.data, "dtype", None)), piece.offsets, piece.digest()
        )
        for name, piece in pieces.items()
    }


def differing(reported: list[dict[str, Summary]]) -> set[str]:
    """The names that some rank lacks, or of which two ranks hold the same part differently."""
    by_name = defaultdict(list)
    for of_rank in reported:
        for name, summary in of_rank.items():
            by_name[name].append(summary)
    return {
        name
        for name, found in by_name.items()
        if len(found) < len(reported)
        or len({summary.kind for summary in found}) > 1
        or len(set(found)) > len({summary.offsets for summary in found})
    }


def to_store(
    pieces: dict[str, Piece], own: set[str], ranks: Ranks, metadata: dict[str, str]
) -> list[Piece]:
    stored = []
    for name, piece in pieces.items():
        # Rank 0's buffers are the ones that DistributedDataParallel gives to all.
        if name not in own or (piece.is_buffer and ranks.rank == 0):
            stored.append(piece)
        if name in own and piece.shape is not None:
            shape, path = piece.data.shape, step_folders.own_path(ranks.rank, name)
            stored.append(Piece(path, piece.data, shape, torch.Size([0] * len(shape))))
    if ranks.rank == 0:
        manifest = {
            "layout": step_folders.LAYOUT,
            "metadata": metadata,
            "world_size": ranks.size,
            "own": sorted(own),
        }
        stored.append(Piece(step_folders.MANIFEST, manifest))
    return [piece for piece in stored if piece.shape is None or piece.offsets is not None]


class _Planner(DefaultSavePlanner):
    """torch's own chooses which rank writes each replicated piece, and checks the coverage."""

    def __init__(self, pieces: list[Piece], cast: dtype | None) -> None:
        super().__init__()
        self._cast = cast
        self._pieces = {dotted(piece.path): piece for piece in pieces}

    def create_local_plan(self) -> SavePlan:
        paths = {name: piece.path for name, piece in self._pieces.items()}
        return SavePlan([_item(*pair) for pair in self._pieces.items()], planner_data=paths)

    def can_be_delta(self, item: WriteItem) -> bool:
        data = self._pieces[item.index.fqn].data
        return type(data) is Chunk and type(data.content) is TensorView and data.shape.numel() > 0

    def resolve_data(self, write_item: WriteItem) -> Any:
        data = self._pieces[write_item.index.fqn].data
        if isinstance(data, Chunk):
            item = data.content
            return ItemDraft.of_view(item, self._cast) if isinstance(item, TensorView) else item
        return ItemDraft(data, Reducer(keep_numpy=False, keep_storages=False))


def _item(name: str, piece: Piece) -> WriteItem:
    if piece.shape is None or piece.offsets is None:
        return WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
    chunk = ChunkStorageMetadata(piece.offsets, piece.data.shape)
    described = TensorWriteData(chunk, TensorProperties(piece.data.dtype), piece.shape)
    kind = WriteItemType.TENSOR if piece.data.shape == piece.shape else WriteItemType.SHARD
    return WriteItem(MetadataIndex(name, piece.offsets), kind, tensor_data=described)


def write(
    pieces: list[Piece], writer: Writer, ranks: Ranks, cast: dtype | None, deltas: Deltas | None
) -> Written:
    """Returns once rank 0 has committed."""
    planner = _Planner(pieces, cast)
    written: list[Written] = []
    writer.set_up_storage_writer(ranks.rank == 0, rank=ranks.rank)

    def plan_for_all(plans: list[SavePlan]) -> list[SavePlan]:
        return planner.create_global_plan(plans)[0]

    def write_own() -> list[Any]:
        done = {result.index for part in written for result in part.results}
        rest = [item for item in plan.items if item.index not in done] if done else plan.items
        written.append(writer._write(dataclasses.replace(plan, items=rest), planner))
        if done and ranks.rank != 0:
            writer._started().hand_over()
        return [result for part in written for result in part.results]

    def commit(results: list[Any]) -> None:
        writer.finish(planner.metadata, results)

    plan = ranks.scatter("plan a save", planner.create_local_plan, plan_for_all)
    try:
        if deltas:
            dense = list(filter(planner.can_be_delta, plan.items))
            written.append(deltas.write(dense, planner.resolve_data, writer, ranks))
        ranks.decide("write", write_own, commit)
    except BaseException:
        writer._close(has_failed=True)
        raise
    finally:
        writer._close()
    is_encoded = any(part.stored for part in written)
    stored = sum(part.stored or part.nbytes for part in written) if is_encoded else None
    return Written([], sum(part.nbytes for part in written), stored)
