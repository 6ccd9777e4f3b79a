"""Reads `.metadata` as torch's own objects, building no other class."""

from __future__ import annotations

import os
import re
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as classes
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tensorkeep import _native
from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._operations.dcp_files import METADATA, RANK_METADATA, unsealed
from tensorkeep._operations.reading import Checkpoint, without_collection
from tensorkeep._pickling.trust import Trust
from tensorkeep.metrics._library import report_if_checksum

_DATA_CLASSES = (
    *(Metadata, TensorStorageMetadata, classes.BytesStorageMetadata, classes.ChunkStorageMetadata),
    *(classes.TensorProperties, classes._MEM_FORMAT_ENCODING, classes.MetadataIndex),
    *(classes.StorageMeta, filesystem._StorageInfo),
)
_WRITER = re.compile(r"__(\d+)_\w+\.distcp")


def read_metadata(folder: str, rank: int, trust: Trust) -> Metadata:
    """After a save without collectives it merges every rank's file, and this rank's wins."""
    names = os.listdir(folder)
    ranks = {int(found[1]): found[0] for found in map(RANK_METADATA.fullmatch, names) if found}
    files = [METADATA] if METADATA in names else [ranks[r] for r in sorted(ranks, key=rank.__ne__)]
    writers = {int(found[1]) for found in map(_WRITER.fullmatch, names) if found}
    unfinished = set() if METADATA in names else {*range(len(ranks)), *writers} - ranks.keys()
    if not files or unfinished:
        missing = f"__{min(unfinished)}.metadata" if files else METADATA
        cause = f"{missing} is missing, so its save may not have finished"
        raise CorruptCheckpointError(cause, folder)
    merged, *others = (_read(os.path.join(folder, file), trust) for file in files)
    for other in others:
        _merge(merged, other)
    return merged


def _read(path: str, trust: Trust) -> Metadata:
    try:
        with open(path, "rb") as file, without_collection():
            known = trust.with_listed(_DATA_CLASSES)
            with Checkpoint(unsealed(file.read()), framework="torch", trusted=known) as checkpoint:
                metadata = checkpoint._load()
    except CheckpointError as error:
        error.file = path
        report_if_checksum(error)
        raise
    tables = (getattr(metadata, name, None) for name in ("state_dict_metadata", "storage_data"))
    if not isinstance(metadata, Metadata) or not all(isinstance(table, dict) for table in tables):
        raise CorruptCheckpointError("it is not the metadata of a distributed checkpoint", path)
    return metadata


def _merge(merged: Metadata, other: Metadata) -> None:
    for name, described in other.state_dict_metadata.items():
        known: Any = merged.state_dict_metadata.setdefault(name, described)
        if isinstance(described, TensorStorageMetadata) and known.size == described.size:
            offsets = {chunk.offsets for chunk in known.chunks}
            known.chunks += [chunk for chunk in described.chunks if chunk.offsets not in offsets]
    for index, place in other.storage_data.items():
        merged.storage_data.setdefault(index, place)
    if isinstance(merged.planner_data, dict) and isinstance(other.planner_data, dict):
        merged.planner_data = other.planner_data | merged.planner_data


def check_coverage(name: str, described: Any) -> None:
    """torch's planner would leave the values in a gap as they were, and say nothing."""
    if isinstance(described, TensorStorageMetadata):
        chunks = [(chunk.offsets, chunk.sizes) for chunk in described.chunks]
        _native.check_tiling(name, described.size, chunks)
