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

import os
import re
import shutil
from collections.abc import Iterable
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._operations import dcp_files
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._training.capture import OWN_ENTRY
from tensorkeep._training.file_reading import ForeignFileError

LAYOUT = 1

KeyPath = tuple[str | int, ...]

MANIFEST = (OWN_ENTRY, "manifest")
INDEX = (OWN_ENTRY, "index")
GENERATORS = (OWN_ENTRY, "generators")

_UNFINISHED = re.compile(r"\.step-[0-9]+\.unfinished")


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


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


def unfinished(path: str) -> str:
    """Where a step is while it is written or removed, so that a visible one is always whole."""
    parent, name = os.path.split(path)
    return os.path.join(parent, f".{name}.unfinished")


def may_be_step(path: str) -> bool:
    """A folder of other files may share a step's name. An empty one may have been a step."""
    try:
        names = os.listdir(path)
    except OSError:
        return os.path.isdir(path)
    return not names or any(map(dcp_files.is_part, names))


def remove(paths: Iterable[str]) -> list[OSError]:
    """Removes steps, be they folders or files. Returns the errors."""
    errors = []
    for path in paths:
        try:
            if os.path.isdir(path) and not os.path.islink(path):
                _remove_folder(path)
            else:
                os.unlink(path)
        except OSError as error:
            errors.append(error)
    return errors


def _remove_folder(path: str) -> None:
    names = os.listdir(path)
    ours = list(filter(dcp_files.is_part, names))
    if len(ours) < len(names):
        # What the user has put beside the step stays. `.metadata` sorts first.
        for name in sorted(ours):
            os.unlink(os.path.join(path, name))
        return
    shutil.rmtree(unfinished(path), ignore_errors=True)
    os.rename(path, unfinished(path))
    _native.sync_folder(os.path.dirname(path))
    shutil.rmtree(unfinished(path))


def sweep(folder: str) -> None:
    """Removes what killed jobs left. No save into the folder may be running."""
    for name in filter(_UNFINISHED.fullmatch, os.listdir(folder)):
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
