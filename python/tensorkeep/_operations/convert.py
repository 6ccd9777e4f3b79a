"""Streams one checkpoint into another."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

from tensorkeep._errors import MismatchError
from tensorkeep._native import Progress
from tensorkeep._operations.files import Source, Target
from tensorkeep._operations.locations import OptionsOfTwo, Path, locate_with_bases
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling import sharded_tensors
from tensorkeep._pickling.trust import Trusted
from tensorkeep._values import contents, flat, names
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.tensor_loader import float_dtype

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
    trusted: Trusted = (),
    numpy_as: str = "numpy",
    storage_options: OptionsOfTwo = None,
    base: Path | None = None,
    source_base: Path | None = None,
    _progress: Progress | None = None,
    **save_options: Any,
) -> None:
    """Rewrites a checkpoint in bounded memory, and checks the source's checksums on the way.

    `select` keeps the tensors whose dotted name, or the start of it, matches a glob pattern; it may
    also be a function of the name. With `select` or `drop_non_tensors` the result is a flat dict of
    tensors. The other options are those of `open` and `save`: `key` opens the source, and only
    `transforms` encrypt the target. `storage_options` may be a pair, for the source and the target.
    With `base` the target is a delta. `source_base` says where the base of a source that is a delta
    is, if that has moved.
    """
    if numpy_as not in ("tensor", "numpy"):
        raise ValueError(f"numpy_as must be 'tensor' or 'numpy', not {numpy_as!r}")
    (source, source_base), (target, base) = locate_with_bases(
        (source, source_base), (target, base), storage_options
    )
    with Checkpoint(
        source, key=key, registry=registry, trusted=trusted, base=source_base
    ) as checkpoint:
        if save_options.get("metadata") is None:
            save_options["metadata"] = checkpoint.metadata
        tree = checkpoint.tree
        if dtype is not None:
            _record_cast(checkpoint, dtype)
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
            base=base,
            keep_storages=True,
            progress=_progress,
            **save_options,
        ).save(tree)


def _record_cast(checkpoint: Checkpoint, dtype: Any) -> None:
    """Gives each `ShardedTensor` the dtype that its shards are about to get."""
    if not any(name.startswith(sharded_tensors.MODULE) for name in checkpoint.classes):
        return
    cast = float_dtype(dtype)
    composites = names.walk(checkpoint.tree, flat.is_composite, contents.everything_in)
    for _, node in composites:
        if isinstance(node, TensorParts) and node.args and (wrapper := node._wrapper):
            sharded_tensors.follow_shards(
                node.args[0], wrapper, lambda shard: shard._view.dtype_after(cast)
            )


def _selected_tensors(checkpoint: Checkpoint, select: Selection | None) -> dict[str, Any]:
    def inside(node: Any, first_visit: bool) -> names.Children | None:
        return None if flat.is_composite(node) else contents.everything_in(node, first_visit)

    def is_tensor(node: Any) -> bool:
        return flat.is_composite(node) or flat.dense_view(node) is not None

    with checkpoint._blaming():
        tensors = names.unique(names.walk(checkpoint.tree, is_tensor, inside))
    if select is None:
        return tensors
    if callable(select):
        return {name: tensor for name, tensor in tensors.items() if select(name)}
    chosen: set[str] = set()
    for pattern in [select] if isinstance(select, str) else select:
        matches = {*fnmatch.filter(tensors, pattern), *fnmatch.filter(tensors, pattern + ".*")}
        matches |= {name for name in tensors if f"{name}.".startswith(pattern + ".")}
        if not matches and pattern in checkpoint.tensors:
            # A part of a composite tensor, such as a shard, can be had by its exact name.
            tensors[pattern], matches = checkpoint.tensors[pattern], {pattern}
        if not matches:
            cause = f"no tensor matches {pattern!r}; the names start with {list(tensors)[:3]}"
            raise MismatchError(cause, checkpoint._name)
        chosen |= matches
    return {name: tensor for name, tensor in tensors.items() if name in chosen}
