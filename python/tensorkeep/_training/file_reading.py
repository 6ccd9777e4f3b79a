"""Reads one step's file into memory, checked, with each leaf of the type that it was saved as."""

from __future__ import annotations

import errno
from typing import Any

from tensorkeep._errors import (
    CorruptCheckpointError,
    IncompatibleError,
    UnsupportedFormatError,
)
from tensorkeep._operations.reading import Checkpoint, build_tree
from tensorkeep._pickling import unbuilt
from tensorkeep._pickling.builder import Builder
from tensorkeep._pickling.trust import NO_TRUST
from tensorkeep._training.capture import OWN_ENTRY, VERSION, VERSION_KEY
from tensorkeep._values.lazy import LazyTensor


class ForeignFileError(UnsupportedFormatError):
    """It has the name of a step, but is not ours to remove."""


def is_damage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.EIO
    if isinstance(error, IncompatibleError):
        return False
    return isinstance(error, CorruptCheckpointError | UnsupportedFormatError)


def read(path: str | bytes, **options: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The user's entries, and the states of the global generators."""
    with Checkpoint(path, verify=True, **options) as checkpoint, checkpoint._blaming():
        version = checkpoint.metadata.get(VERSION_KEY)
        if version is None:
            raise ForeignFileError("no Checkpointer wrote it")
        if version != str(VERSION):
            raise IncompatibleError(f"it has version {version}; upgrade tensorkeep to resume it")
        tree, builder = _typed_tree(checkpoint)
        own = tree.pop(OWN_ENTRY)
        unbuilt.refuse(builder.unbuilt(tree, own["types"]["opaque"]))
        unbuilt.warn_of(checkpoint._name, [], builder.demoted)
    return tree, own["generators"]


def _typed_tree(checkpoint: Checkpoint) -> tuple[Any, Builder]:
    opened, loader = checkpoint._parts
    views = opened.views()
    lazy = [LazyTensor._of(view, loader) for view in views]
    notes = build_tree(opened, loader, NO_TRUST, lazy)[OWN_ENTRY]["types"]
    unusual = {id(leaf._view): name for name, found in notes["arrays"].items() for leaf in found}
    frameworks = [unusual.get(id(view), notes["framework"]) for view in views]

    loaded = {}
    for framework in set(frameworks):
        own = [view for view, name in zip(views, frameworks, strict=True) if name == framework]
        loaded[framework] = iter(loader.as_framework(framework).load(own, whole_storages=True))
    leaves = [next(loaded[framework]) for framework in frameworks]
    builder = Builder(opened, loader.as_framework(notes["framework"]), checkpoint._trusted)
    return builder.build(leaves), builder
