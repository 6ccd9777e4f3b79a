"""Streams one checkpoint into another."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

from tensorkeep._checkpoint import flat
from tensorkeep._checkpoint.files import Source, Target
from tensorkeep._checkpoint.reading import Checkpoint
from tensorkeep._checkpoint.saving import Saver
from tensorkeep._errors import MismatchError
from tensorkeep._native import Progress

Selection = str | Iterable[str] | Callable[[str], bool]


def convert(
    source: Source,
    target: Target,
    *,
    dtype: Any = None,
    select: Selection | None = None,
    max_shard_size: int | str | None = None,
    drop_non_tensors: bool = False,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Iterable[type] = (),
    numpy_as: str = "numpy",
    _progress: Progress | None = None,
    **save_options: Any,
) -> None:
    """Rewrites a checkpoint in bounded memory, and checks the source's checksums on the way.

    `select` keeps the tensors whose dotted name, or the start of it, matches a glob pattern; it may
    also be a function of the name. With `select` or `drop_non_tensors` the result is a flat dict of
    tensors. The other options are those of `open` and `save`: `key` opens the source, and only
    `transforms` encrypt the target.
    """
    if numpy_as not in ("tensor", "numpy"):
        raise ValueError(f"numpy_as must be 'tensor' or 'numpy', not {numpy_as!r}")
    with Checkpoint(source, key=key, registry=registry, trusted=trusted) as checkpoint:
        if save_options.get("metadata") is None:
            save_options["metadata"] = checkpoint.metadata
        tree = checkpoint.tree
        # A TorchScript module cannot be rebuilt without its code.
        if select is not None or drop_non_tensors or checkpoint.format == "torchscript":
            tree = _selected_tensors(checkpoint, select)
            if not tree and (select is not None or drop_non_tensors):
                raise MismatchError("no tensor would be left to write", checkpoint._name)
        Saver(
            target,
            dtype=dtype,
            max_shard_size=max_shard_size,
            keep_numpy=numpy_as == "numpy",
            keep_storages=True,
            progress=_progress,
            **save_options,
        ).save(tree)


def _selected_tensors(checkpoint: Checkpoint, select: Selection | None) -> dict[str, Any]:
    with checkpoint._blaming():
        values = flat.leaves(checkpoint.tree)
    tensors = {
        name: value
        for name, value in values.items()
        if flat.is_composite(value) or flat.dense_view(value) is not None
    }
    if select is None:
        return tensors
    if callable(select):
        return {name: tensor for name, tensor in tensors.items() if select(name)}
    chosen: set[str] = set()
    for pattern in [select] if isinstance(select, str) else select:
        matches = {*fnmatch.filter(tensors, pattern), *fnmatch.filter(tensors, pattern + ".*")}
        matches |= {name for name in tensors if f"{name}.".startswith(pattern + ".")}
        if not matches:
            cause = f"no tensor matches {pattern!r}; the names start with {list(tensors)[:3]}"
            raise MismatchError(cause, checkpoint._name)
        chosen |= matches
    return {name: tensor for name, tensor in tensors.items() if name in chosen}
