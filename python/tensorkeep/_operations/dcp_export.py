"""Saves a tree as a distributed checkpoint of one rank, which `dcp.load` can shard any way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import UnsavableValueError
from tensorkeep._native import Progress, TensorView
from tensorkeep._operations import dcp_files, dcp_structure
from tensorkeep._operations.dcp_files import ItemWriter, Location
from tensorkeep._operations.dcp_structure import KeyPath, Notes, dotted
from tensorkeep._pickling.reducer import Reducer
from tensorkeep._values import flat
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque, Size

_CLASSES = "torch.distributed.checkpoint.metadata"


def export(
    tree: Any, folder: str, writer: ItemWriter, reducer: Reducer, progress: Progress
) -> None:
    if not isinstance(tree, Mapping):
        raise UnsavableValueError(
            f"a distributed checkpoint holds a dict, not a {type(tree).__name__}"
        )
    notes = Notes()
    leaves = dcp_structure.flatten(tree, lambda value: _view(value, reducer) is not None, notes)
    notes.raise_faults()
    paths: dict[str, KeyPath] = {}
    for path, _ in leaves:
        if paths.setdefault(name := dotted(path), path) is not path:
            raise UnsavableValueError(f"two values would both be named {name!r}")
    notes.warn_of_changes()
    values = [_view(value, reducer) or value for _, value in leaves]
    values = [
        value.named(name) if isinstance(value, TensorView) else value
        for name, value in zip(paths, values, strict=True)
    ]
    locations = writer.write(folder, 0, values, reducer, progress)
    files = {location.file for location in locations}
    try:
        record = _metadata(paths, values, locations, writer.cast)
        if tables := notes.tables():
            record.state[dcp_structure.ATTRIBUTE] = tables
        metadata = _native.pickle_tree(record, reducer)
    except BaseException:
        dcp_files.remove(folder, files)
        raise
    writer.commit(folder, metadata, files)


def _view(value: Any, reducer: Reducer) -> TensorView | None:
    if isinstance(value, LazyTensor):
        reducer.loaders.add(value._loader)
    view = None if reducer.keeps_as_numpy(value) else flat.dense_view(value)
    return view if view is not None and view.has_data and view.role == "tensor" else None


def _record(name: str, state: Any, module: str = _CLASSES) -> Opaque:
    record = Opaque._call(Opaque._reference(module, name), (), is_new=True)
    record.state = state
    return record


def _metadata(
    paths: dict[str, KeyPath], values: list[Any], locations: list[Location], cast: Any
) -> Opaque:
    strided = Opaque._call(
        Opaque._reference("torch.serialization", "_get_layout"), ("torch.strided",)
    )
    contiguous = Opaque._call(Opaque._reference(_CLASSES, "_MEM_FORMAT_ENCODING"), (0,))
    described, placed = {}, {}
    for name, value, (file, offset, length, descriptors) in zip(
        paths, values, locations, strict=True
    ):
        index: dict[str, Any] = {"fqn": name, "index": None}
        if isinstance(value, TensorView):
            size, origin = Size(value.shape), Size([0] * len(value.shape))
            properties = (value.dtype_after(cast), strided, False, contiguous, False)
            fields = {
                "properties": _record("TensorProperties", properties),
                "size": size,
                "chunks": [_record("ChunkStorageMetadata", {"offsets": origin, "sizes": size})],
            }
            described[name] = _record("TensorStorageMetadata", fields)
            index |= {"index": 0, "offset": origin}
        else:
            described[name] = _record("BytesStorageMetadata", None)
        place = {"relative_path": file, "offset": offset, "length": length}
        place |= {"transform_descriptors": descriptors} if descriptors else {}
        info = _record("_StorageInfo", place, "torch.distributed.checkpoint.filesystem")
        placed[_record("MetadataIndex", index)] = info
    tables = {"state_dict_metadata": described, "planner_data": paths, "storage_data": placed}
    return _record("Metadata", tables | {"storage_meta": None, "version": "1.0.0"})
