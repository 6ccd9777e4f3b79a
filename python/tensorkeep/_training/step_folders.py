"""Steps that a distributed job saved, each a folder of `torch.distributed.checkpoint`.

Tensors and plain values have their dotted names, as any reader of the format expects. The rest is
under `__tensorkeep__`:

    manifest      the version, step, score and world size, and the names that differ between ranks
    index         a description of each entry of the state
    entries.KEY   an entry, with references in place of its tensors
    generators    the global generators
    renamed.N     a value whose dotted name another one has
    ranks.R.NAME  rank R's value of a NAME that differs

The index, entries and generators are tensors of bytes, which only the ranks that need them read.
Each holds a file of the single-process format.
"""

from __future__ import annotations

from typing import Any

from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._operations.dcp_structure import KeyPath
from tensorkeep._operations.dcp_structure import dotted as dotted
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._training.capture import OWN_ENTRY
from tensorkeep._training.file_reading import ForeignFileError

LAYOUT = 1

MANIFEST = (OWN_ENTRY, "manifest")
INDEX = (OWN_ENTRY, "index")
GENERATORS = (OWN_ENTRY, "generators")


def own_path(rank: int, name: str) -> KeyPath:
    return OWN_ENTRY, "ranks", str(rank), name


def manifest_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if OWN_ENTRY not in checkpoint.tree:
        raise ForeignFileError("no Checkpointer wrote it")
    try:
        manifest: dict[str, Any] = checkpoint.tree[MANIFEST[0]][MANIFEST[1]]
    except (KeyError, TypeError):
        raise CorruptCheckpointError("it has no manifest of a Checkpointer") from None
    return manifest


def metadata_of(checkpoint: Checkpoint) -> dict[str, str]:
    """What a step's file has as its metadata."""
    metadata: dict[str, str] = manifest_of(checkpoint)["metadata"]
    return metadata
