"""Turns one rank's state into the pieces that a step's folder is made of."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from tensorkeep._distributed.writer import holds_object
from tensorkeep._errors import UnsavableValueError
from tensorkeep._frameworks import views
from tensorkeep._native import Draft, ItemDraft, LateCopies, SnapshotArena, TensorView, dtype
from tensorkeep._operations.dcp_structure import KeyPath, Notes, dotted
from tensorkeep._operations.subclasses import is_wrapper
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._training import capture, live, step_folders
from tensorkeep._training.capture import OWN_ENTRY
from tensorkeep._training.copier import Copier
from tensorkeep._training.shard_regions import shard_region
from tensorkeep._values import names

# A named value costs a kilobyte and a millisecond, which a vocabulary, say, would multiply.
_MOST_NAMED_VALUES = 1024
# Within what the readers of `.metadata` accept, in characters of up to four bytes.
_LONGEST_NAME = 1000
_DEEPEST_PATH = 200
# The planner decides the order of the values, so an empty dict has no place among them.
_AFTER_ALL_VALUES = 1 << 62


class Chunk(NamedTuple):
    """A rank's part of a tensor: a view of dense values, or the item of a subclass or a file."""

    content: TensorView | ItemDraft
    shape: torch.Size
    dtype: torch.dtype


class Piece(NamedTuple):
    """A plain value, or this rank's `Chunk` of a tensor of `shape`.

    `offsets` is None if the rank has no part. With `is_unique`, no other rank has this part.
    """

    path: KeyPath
    data: Any
    shape: torch.Size | None = None
    offsets: torch.Size | None = None
    is_unique: bool = False
    is_buffer: bool = False

    def digest(self) -> bytes:
        if self.shape is None:
            return hashlib.sha256(repr(self.data).encode()).digest()
        if self.is_unique or self.offsets is None or not self.data.shape.numel():
            return b""
        self.data.content.stream((hasher := hashlib.sha256()).update)
        return hasher.digest()

    @property
    def is_subclass(self) -> bool:
        return isinstance(self.data, Chunk) and holds_object(self.data.content)


class Snapshot:
    """Its pieces refer to the live tensors until they are copied."""

    def __init__(self, state: Mapping[Any, Any], cast: dtype | None = None) -> None:
        self.cast = cast
        self.code = CodeRecorder(keep_numpy=True, keep_storages=True)
        self.pieces: dict[str, Piece] = {}
        self.notes = Notes()
        self._plain_values = names.PlainValues()
        self._first_names: dict[Any, str] = {}
        self._tensor_names: list[str] = []
        self._buffers = live.buffer_addresses(list(state.values()))
        tree = capture.capture(state, capture.TypeRecorder())
        self._add_file(step_folders.GENERATORS, tree.pop(OWN_ENTRY)["generators"])
        self.notes.add((), tree, _steps(tree), _AFTER_ALL_VALUES)
        index = {
            key: self._add_entry(step, value, state[key])
            for (key, value), step in zip(tree.items(), _steps(tree), strict=True)
        }
        self._add_file(step_folders.INDEX, index)
        self._live: Any = tree, functools.partial(capture.objects_in, state)

    def views(self) -> dict[str, TensorView]:
        """The dense tensors, by name."""
        chunks = ((name, it.data) for name, it in self.pieces.items() if type(it.data) is Chunk)
        return {name: it.content for name, it in chunks if type(it.content) is TensorView}

    def copy_with(self, copier: Copier) -> None:
        """Copies the tensors, after which the live state may change."""
        tensors = {name: it for name, it in self.pieces.items() if isinstance(it.data, Chunk)}
        dense = self.views()
        items = [piece.data.content for name, piece in tensors.items() if name not in dense]
        copier.arenas["items"].snapshot_items(items)

        def take(arena: SnapshotArena, kept: list[Any]) -> LateCopies | None:
            copies, late = arena.snapshot_views(list(dense.values()), self.cast, kept)
            for name, view in zip(dense, copies, strict=True):
                piece = tensors[name]
                self.pieces[name] = piece._replace(data=piece.data._replace(content=view))
            return late

        (tree, owners), self._live = self._live, None
        copier.copy(take, tree, owners, self.cast)

    def _add_entry(self, step: str | int, value: Any, source: Any) -> dict[str, Any]:
        tensors_before = len(self._tensor_names)
        is_bound = live.is_bound_to_rank(source)
        plain: list[Piece] = []
        notes = Notes()
        outline = names.fold(value, (step,), functools.partial(self._outline, plain, notes))
        tensor_names = self._tensor_names[tensors_before:]
        pieces = [self.pieces[name] for name in tensor_names]
        # These are for other readers. A restore takes plain values from the outline.
        if not is_bound and len(plain) <= _MOST_NAMED_VALUES:
            for piece in plain:
                self._add(piece._replace(data=copy.deepcopy(piece.data)))
        else:
            notes.keep_only_above(piece.path for piece in pieces)
        self.notes.update(notes)
        return {
            "name": self._add_file((OWN_ENTRY, "entries", step), outline),
            "tensors": tensor_names,
            "buffers": [dotted(piece.path) for piece in pieces if piece.is_buffer],
            "subclasses": [dotted(piece.path) for piece in pieces if piece.is_subclass],
            "is_bound": is_bound,
            "is_trained": live.is_trained(source),
        }

    def _add(self, piece: Piece) -> str:
        """Keys with dots in them can spell another path's name, and a key can be any text."""
        name, path = dotted(piece.path), piece.path
        is_readable = len(name) <= _LONGEST_NAME and len(path) <= _DEEPEST_PATH
        if name in self.pieces or not (is_readable and name.isprintable()):
            path = OWN_ENTRY, "renamed", str(len(self.pieces))
        self.pieces[dotted(path)] = piece._replace(path=path)
        return dotted(path)

    def _add_file(self, path: KeyPath, value: Any) -> str:
        reducer = capture.TypeRecorder()
        tree = {"value": value, OWN_ENTRY: {"generators": {}, "types": reducer}}
        try:
            metadata = [(capture.VERSION_KEY, str(capture.VERSION))]
            file = Draft("torch", tree, reducer, metadata, self.cast)
        except UnsavableValueError as error:
            raise UnsavableValueError(f"in the entry {path[-1]!r}, {error.cause}") from error
        self.code.named |= reducer.named
        self.code.called |= reducer.called
        self.code.pickled |= reducer.pickled
        item, size = ItemDraft.of_file(file)
        chunk = Chunk(item, torch.Size([size]), torch.uint8)
        return self._add(Piece(path, chunk, chunk.shape, torch.Size([0])))

    def _outline(self, plain: list[Piece], notes: Notes, value: Any, path: KeyPath) -> Any:
        """The value with references in place of its tensors. `plain` collects plain values."""
        if isinstance(value, ShardedTensor):
            raise UnsavableValueError(f"{dotted(path)!r} is a ShardedTensor; save it as a DTensor")
        if isinstance(value, DTensor) or _has_a_name(value):
            return OWN_ENTRY, self._add_tensor(value, path)
        if value in self._plain_values:
            plain.append(Piece(path, value))
            return value
        if not is_container(value):
            return value
        steps = _steps(value)
        if isinstance(value, dict):
            notes.add(path, value, steps, _AFTER_ALL_VALUES)
        members = value.values() if isinstance(value, dict) else value
        paths = ((*path, step) for step in steps)
        return names.Branch(
            zip(members, paths, strict=True), functools.partial(names.with_members, value)
        )

    def _add_tensor(self, value: Any, path: KeyPath) -> dict[str, Any]:
        is_numpy = views.is_numpy(value)
        # A wrapper's own pickle says whether it is a parameter.
        is_ordinary = not is_numpy and not is_wrapper(value)
        shape = torch.Size(value.shape)
        note: dict[str, Any] = {
            "shape": tuple(shape),
            "is_numpy": is_numpy,
            "is_parameter": is_ordinary and isinstance(value, torch.nn.Parameter),
            "requires_grad": is_ordinary and value.requires_grad,
        }
        if isinstance(value, DTensor):
            piece = _shard(value, path)
            note["mesh"] = value.device_mesh.mesh_dim_names
            note["split"] = [kind.dim if type(kind) is Shard else None for kind in value.placements]
        else:
            is_buffer = is_ordinary and value.data_ptr() in self._buffers
            piece = Piece(path, value, shape, torch.Size([0] * len(shape)), is_buffer=is_buffer)
        name = self._add(piece._replace(data=self._chunk(piece.data, path)))
        self._tensor_names.append(name)
        return note | {"name": name, "alias": self._first_names.setdefault(_identity(value), name)}

    def _chunk(self, array: Any, path: KeyPath) -> Chunk:
        if is_wrapper(array):
            try:
                return Chunk(ItemDraft(array, self.code), array.shape, array.dtype)
            except UnsavableValueError as error:
                raise UnsavableValueError(f"in {dotted(path)!r}, {error.cause}") from error
        view = views.view_of(array if views.is_numpy(array) else array.detach()).on_cpu()
        view = view.named(dotted(path)) if self.cast else view
        return Chunk(view, torch.Size(view.shape), getattr(torch, view.dtype_after(self.cast).name))


def _shard(tensor: DTensor, path: KeyPath) -> Piece:
    local = tensor.to_local().detach()
    is_storable = _is_dense(local) or (is_wrapper(local) and not local.is_meta)
    if any(kind.is_partial() for kind in tensor.placements) or not is_storable:
        raise UnsavableValueError(
            f"{dotted(path)!r} is a DTensor that is partial, or whose shard is not dense with data"
        )
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None or (tensor.numel() and not local.numel()):
        return Piece(path, local, tensor.shape)
    is_unique = mesh.size() == dist.get_world_size() and Replicate() not in tensor.placements
    return Piece(path, local, tensor.shape, _offsets(tensor, local), is_unique)


def _offsets(tensor: DTensor, local: torch.Tensor) -> torch.Size:
    """Where the rank's shard starts. A shard's own class may say so."""
    if hasattr(local, "__create_chunk_list__") or not tensor.numel():
        (chunk,) = tensor.__create_chunk_list__()
        return torch.Size(chunk.offsets)
    mesh: Any = tensor.device_mesh
    region = shard_region(tensor.shape, mesh.shape, mesh.get_coordinate(), tensor.placements)
    return torch.Size(part.start for part in region)


def _identity(value: Any) -> Any:
    if views.is_numpy(value) or views.wraps_tensors(value) or not value.numel():
        return id(value)
    view = value.data_ptr(), value.shape, value.stride(), value.is_conj(), value.is_neg()
    return *view, value.dtype, value.device, type(value), value.requires_grad


def _has_a_name(value: Any) -> bool:
    """Whether it is stored as a tensor of the folder, where any reader finds it."""
    return _is_dense(value) or (is_wrapper(value) and value.numel() > 0 and not value.is_meta)


def _is_dense(value: Any) -> bool:
    """Any other array stays in its entry's file."""
    if views.is_numpy(value):
        is_exact = type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"
        return is_exact and value.dtype.isnative and value.dtype.char in "?bBhHiIlLefdFD"
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta or vars(value))
    )


def _steps(container: Any) -> list[str | int]:
    """Each member's step in a path. The keys 0 and "0" get different ones."""
    if not isinstance(container, dict):
        return list(range(len(container)))
    steps: dict[str | int, None] = {}
    for step in map(names.key_text, container):
        while step in steps:
            step += "#"
        steps[step] = None
    return list(steps)


def is_container(value: Any) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple)
