"""Saves a tree as a distributed checkpoint of one rank, which `dcp.load` can shard any way."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import CorruptCheckpointError, UnsavableValueError
from tensorkeep._forks import without_collection
from tensorkeep._native import DcpSave, ItemDraft, Location, Progress, TensorView
from tensorkeep._operations import dcp_structure, subclasses
from tensorkeep._operations.dcp_saves import ItemWriter
from tensorkeep._operations.dcp_structure import KeyPath, Notes, dotted
from tensorkeep._operations.subclasses import Offsets
from tensorkeep._pickling.reducer import Reducer
from tensorkeep._values import flat
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import qualified_name

# A wrapper subclass: its dtype, its shape, and the offsets, sizes and item of each chunk.
_Wrapped = tuple[_native.dtype, tuple[int, ...], list[tuple[Offsets, tuple[int, ...], ItemDraft]]]


def export(
    tree: Any,
    folder: Location,
    writer: ItemWriter,
    cast: _native.dtype | None,
    reducer: Reducer,
    progress: Progress,
) -> None:
    if not isinstance(tree, Mapping):
        raise UnsavableValueError(
            f"a distributed checkpoint holds a dict, not a {type(tree).__name__}"
        )
    DcpSave.check_not_shadowed(folder)

    with without_collection():
        paths, values, notes = _flattened(tree, reducer)
        stored = [_stored(*named, cast, reducer) for named in zip(paths, values, strict=True)]
    fields: dict[str, Any] = {"planner_data": paths, "storage_meta": None, "version": "1.0.0"}
    wrapped = (name for name, value in zip(paths, stored, strict=True) if type(value) is tuple)
    if tables := notes.tables(wrapped):
        fields[dcp_structure.ATTRIBUTE] = tables
    save = writer.start(folder, is_coordinator=True)
    try:
        save.commit_values(stored, cast, fields, reducer, writer.coding(), progress)
    finally:
        save.close()


def _flattened(
    tree: Mapping[Any, Any], reducer: Reducer
) -> tuple[dict[str, KeyPath], list[Any], Notes]:
    """The path of each value by its name, and the values in the same order."""

    def is_tensor(value: Any) -> bool:
        is_wrapped = value is not tree and _wrapped_chunks(value) is not None
        return is_wrapped or (type(value) is not dict and _view(value, reducer) is not None)

    notes = Notes()
    leaves = dcp_structure.flatten(tree, is_tensor, notes)
    notes.raise_faults()
    paths: dict[str, KeyPath] = {}
    for path, _ in leaves:
        if paths.setdefault(name := dotted(path), path) is not path:
            raise UnsavableValueError(f"two values would both be named {name!r}")
    notes.warn_of_changes()
    return paths, [value for _, value in leaves], notes


def _stored(
    name: str, value: Any, cast: _native.dtype | None, reducer: Reducer
) -> TensorView | ItemDraft | _Wrapped:
    if (view := _view(value, reducer)) is not None:
        return view if cast is None else view.named(name)
    if (chunks := _wrapped_chunks(value)) is None:
        return ItemDraft(value, reducer, cast)
    # A subclass needs its inner tensors in the dtypes that they have, so it is not cast.
    items = [(at, tuple(chunk.shape), ItemDraft(chunk, reducer)) for at, chunk in chunks.items()]
    dtype = _native._as_dtype(next(iter(chunks.values())).dtype)
    return dtype, subclasses.whole_shape(chunks), items


def _view(value: Any, reducer: Reducer) -> TensorView | None:
    if isinstance(value, LazyTensor):
        reducer.loaders.add(value._loader)
    view = None if reducer.keeps_as_numpy(value) else flat.dense_view(value)
    return view if view is not None and view.has_data and view.role == "tensor" else None


def _wrapped_chunks(value: Any) -> dict[Offsets, Any] | None:
    """The chunks of a wrapper subclass. A sharded one was opened as a dict of them."""
    chunks = subclasses.shards_of(value)
    if chunks is None or not all(map(_is_chunk, chunks.values())):
        return None
    if chunks is value:
        boxes = [(offsets, tuple(chunk.shape)) for offsets, chunk in chunks.items()]
        try:
            _native.check_tiling("", subclasses.whole_shape(chunks), boxes)
        except (CorruptCheckpointError, OverflowError, ValueError):
            return None
    # A dict of one shard would not come back as a dict.
    return None if chunks is value and len(chunks) == 1 else chunks


def _is_chunk(wrapper: Any) -> bool:
    """torch's distributed tensors have the shape of the whole, and hold only a part of it."""
    is_saved = subclasses.is_saved_wrapper(wrapper)
    kind = wrapper.qualname if is_saved else qualified_name(type(wrapper))
    if kind.startswith("torch.distributed.") or (not is_saved and wrapper.is_meta):
        return False
    return bool(math.prod(wrapper.shape))
