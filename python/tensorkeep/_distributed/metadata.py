"""Reads `.metadata` as torch's own objects, building no other class."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as classes
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tensorkeep import _native
from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._forks import without_collection
from tensorkeep._native import Location
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.builder import Builder
from tensorkeep._pickling.trust import Trust
from tensorkeep.metrics._library import report_if_checksum

_DATA_CLASSES = (
    *(Metadata, TensorStorageMetadata, classes.BytesStorageMetadata, classes.ChunkStorageMetadata),
    *(classes.TensorProperties, classes._MEM_FORMAT_ENCODING, classes.MetadataIndex),
    *(classes.StorageMeta, filesystem._StorageInfo),
)


class MetadataBuilder(Builder):
    def plain_records(self) -> tuple[type, list[tuple[type, list[str]]]]:
        """What native code builds by itself, since each chunk has several: sizes, and the classes
        that only hold fields, with the names of those.
        """
        return torch.Size, [
            (cls, [field.name for field in dataclasses.fields(cls)])
            for cls in _DATA_CLASSES
            if dataclasses.is_dataclass(cls) and not hasattr(cls, "__setstate__")
        ]


def _build(pickled: bytes, trust: Trust) -> Any:
    with without_collection(), Checkpoint(pickled, framework="torch") as checkpoint:
        opened, loader = checkpoint._parts
        tensors = loader.load(opened.views(), whole_storages=True)
        return MetadataBuilder(opened, loader, trust).build(tensors)


def read_metadata(folder: Location, rank: int, trust: Trust) -> tuple[Metadata, int]:
    """The metadata as `rank` should see it, and a fingerprint of the save that wrote it."""
    file, known = None, trust.with_listed(_DATA_CLASSES)
    try:
        pickled, file, fingerprint = _native.read_dcp_metadata(folder, rank)
        metadata = _build(pickled, known)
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
        _native.check_chunks(name, described.size, described.chunks)
