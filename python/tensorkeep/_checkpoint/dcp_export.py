"""Saves a tree as a distributed checkpoint of one rank, which `dcp.load` can shard any way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep import _native
from tensorkeep._checkpoint import dcp_files, flat
from tensorkeep._checkpoint.dcp_files import ItemWriter, Location
from tensorkeep._checkpoint.lazy import LazyTensor
from tensorkeep._checkpoint.opaque import Opaque, Size
from tensorkeep._checkpoint.reducer import Reducer
from tensorkeep._errors import UnsavableValueError
from tensorkeep._native import Progress, TensorView

_CLASSES = "torch.distributed.checkpoint.metadata"
_DEEPEST = 256

KeyPath = tuple[str | int, ...]


def export(
    tree: Any, folder: str, writer: ItemWriter, reducer: Reducer, progress: Progress
) -> None:
    if not isinstance(tree, Mapping):
        raise UnsavableValueError(
            f"a distributed checkpoint holds a dict, not a {type(tree).__name__}"
        )
    paths: dict[str, KeyPath] = {}
    values = []
    for path, value in _leaves(tree, (), reducer):
        name = ".".join(map(str, path))
        if paths.setdefault(name, path) is not path:
            raise UnsavableValueError(f"two values would both be named {name!r}")
        values.append(value)
    locations = writer.write(folder, 0, values, reducer, progress)
    files = {location.file for location in locations}
    try:
        metadata = _native.pickle_tree(_metadata(paths, values, locations, writer.cast), reducer)
    except BaseException:
        dcp_files.remove(folder, files)
        raise
    writer.commit(folder, metadata, files)


def _view(value: Any, reducer: Reducer) -> TensorView | None:
    if isinstance(value, LazyTensor):
        reducer.loaders.add(value._loader)
    view = None if reducer.keeps_as_numpy(value) else flat.dense_view(value)
    return view if view is not None and view.has_data and view.role == "tensor" else None


def _is_entered(value: Any, reducer: Reducer, depth: int) -> bool:
    """torch's rule: every mapping, and each list with a tensor or a mapping somewhere in it."""
    if depth > _DEEPEST:
        raise UnsavableValueError("the tree has a cycle, or is nested too deeply")
    return isinstance(value, Mapping) or (
        isinstance(value, list)
        and any(_view(item, reducer) or _is_entered(item, reducer, depth + 1) for item in value)
    )


def _leaves(node: Any, path: KeyPath, reducer: Reducer) -> Iterator[tuple[KeyPath, Any]]:
    if not _is_entered(node, reducer, len(path)):
        yield path, _view(node, reducer) or node
    elif isinstance(node, Mapping):
        for key, value in node.items():
            yield from _leaves(value, (*path, str(key)), reducer)
    else:
        for position, value in enumerate(node):
            yield from _leaves(value, (*path, position), reducer)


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
