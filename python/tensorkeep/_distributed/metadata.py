"""Reads `.metadata` as torch's own objects, building no other class."""

from __future__ import annotations

from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as classes
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tensorkeep import _native
from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._forks import without_collection
from tensorkeep._native import Location
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.trust import Trust
from tensorkeep.metrics._library import report_if_checksum

_DATA_CLASSES = (
    *(Metadata, TensorStorageMetadata, classes.BytesStorageMetadata, classes.ChunkStorageMetadata),
    *(classes.TensorProperties, classes._MEM_FORMAT_ENCODING, classes.MetadataIndex),
    *(classes.StorageMeta, filesystem._StorageInfo),
)


def read_metadata(folder: Location, rank: int, trust: Trust) -> tuple[Metadata, int]:
    """The metadata as `rank` should see it, and a fingerprint of the save that wrote it."""
    file, known = None, trust.with_listed(_DATA_CLASSES)
    try:
        pickled, file, fingerprint = _native.read_dcp_metadata(folder, rank)
        with without_collection(), Checkpoint(pickled, framework="torch", trusted=known) as opened:
            metadata = opened._load()
    except CheckpointError as error:
        error.file = file or error.file
        report_if_checksum(error)
        raise
    tables = (getattr(metadata, name, None) for name in ("state_dict_metadata", "storage_data"))
    if not isinstance(metadata, Metadata) or not all(isinstance(table, dict) for table in tables):
        raise CorruptCheckpointError("it is not the metadata of a distributed checkpoint", file)
    return metadata, fingerprint


def check_coverage(name: str, described: Any) -> None:
    """torch's planner would leave the values in a gap as they were, and say nothing."""
    if isinstance(described, TensorStorageMetadata):
        chunks = [(chunk.offsets, chunk.sizes) for chunk in described.chunks]
        _native.check_tiling(name, described.size, chunks)
