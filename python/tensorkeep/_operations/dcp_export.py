"""Saves a tree as a distributed checkpoint of one rank, which `dcp.load` can shard any way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import CorruptCheckpointError, UnsavableValueError
from tensorkeep._forks import without_collection
from tensorkeep._native import DcpSave, ItemDraft, Location, Progress, TensorView
from tensorkeep._operations import dcp_structure, subclasses
from tensorkeep._operations.dcp_saves import ItemPlace, ItemWriter
from tensorkeep._operations.dcp_structure import KeyPath, Notes, dotted
from tensorkeep._operations.subclasses import Offsets
from tensorkeep._pickling.reducer import Reducer
from tensorkeep._values import flat
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque, Size, qualified_name

_CLASSES = "torch.distributed.checkpoint.metadata"


class _Tensor(NamedTuple):
    """A value that the metadata describes as a tensor."""

    dtype: _native.dtype
    shape: tuple[int, ...]
    chunks: dict[Offsets, Any]
    is_subclass: bool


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
    values = {
        name: _as_tensor(name, value, cast, reducer) or value
        for name, (_, value) in zip(paths, leaves, strict=True)
    }
    items = [item for value in values.values() for item in _drafts(value, cast, reducer)]
    save = writer.start(folder, is_coordinator=True)
    try:
        places = writer.write(save, 0, items, progress)
        with without_collection():
            record = _metadata(paths, values, iter(places))
        wrapped = [n for n, value in values.items() if type(value) is _Tensor and value.is_subclass]
        if tables := notes.tables(wrapped):
            record.state[dcp_structure.ATTRIBUTE] = tables
        with without_collection():
            pickled = _native.pickle_tree(record, reducer)
        save.commit(pickled, {file for file, *_ in places})
    finally:
        save.close()


def _as_tensor(name: str, value: Any, cast: Any, reducer: Reducer) -> _Tensor | None:
    if (view := _view(value, reducer)) is not None:
        view = view.named(name)
        return _Tensor(view.dtype_after(cast), view.shape, {(0,) * len(view.shape): view}, False)
    if (chunks := _wrapped_chunks(value)) is None:
        return None
    dtype = _native._as_dtype(next(iter(chunks.values())).dtype)
    return _Tensor(dtype, subclasses.whole_shape(chunks), chunks, True)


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


def _drafts(value: Any, cast: Any, reducer: Reducer) -> list[ItemDraft]:
    if type(value) is not _Tensor:
        return [ItemDraft(value, reducer, cast)]
    # A subclass needs its inner tensors in the dtypes that they have.
    cast = None if value.is_subclass else cast
    return [ItemDraft(chunk, reducer, cast) for chunk in value.chunks.values()]


def _record(name: str, state: Any, module: str = _CLASSES) -> Opaque:
    record = Opaque._call(Opaque._reference(module, name), (), is_new=True)
    record.state = state
    return record


def _metadata(
    paths: dict[str, KeyPath], values: dict[str, Any], places: Iterator[ItemPlace]
) -> Opaque:
    strided = Opaque._call(
        Opaque._reference("torch.serialization", "_get_layout"), ("torch.strided",)
    )
    contiguous = Opaque._call(Opaque._reference(_CLASSES, "_MEM_FORMAT_ENCODING"), (0,))
    described, placed = {}, {}
    for name, value in values.items():
        indices: list[dict[str, Any]] = [{"fqn": name, "index": None}]
        if type(value) is _Tensor:
            boxes = [
                {"offsets": Size(offsets), "sizes": Size(chunk.shape)}
                for offsets, chunk in value.chunks.items()
            ]
            properties = (value.dtype, strided, False, contiguous, False)
            fields = {
                "properties": _record("TensorProperties", properties),
                "size": Size(value.shape),
                "chunks": [_record("ChunkStorageMetadata", box) for box in boxes],
            }
            described[name] = _record("TensorStorageMetadata", fields)
            indices = [
                {"fqn": name, "index": number, "offset": box["offsets"]}
                for number, box in enumerate(boxes)
            ]
        else:
            described[name] = _record("BytesStorageMetadata", None)
        for index in indices:
            file, offset, length, descriptors = next(places)
            place = {"relative_path": file, "offset": offset, "length": length}
            place |= {"transform_descriptors": descriptors} if descriptors else {}
            info = _record("_StorageInfo", place, "torch.distributed.checkpoint.filesystem")
            placed[_record("MetadataIndex", index)] = info
    tables = {"state_dict_metadata": described, "planner_data": paths, "storage_data": placed}
    return _record("Metadata", tables | {"storage_meta": None, "version": "1.0.0"})
