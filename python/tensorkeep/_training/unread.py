"""Saved tensors that stay in their file until a restore knows where their values go."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._dtypes import numpy_dtype, torch_dtype
from tensorkeep._training.capture import members
from tensorkeep._values import names
from tensorkeep._values.tensor_loader import TensorLoader


class Sharding(NamedTuple):
    """What makes one rank's part a DTensor of `shape`."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]


class Unread:
    """A dense saved tensor, or this rank's part of one. It never reaches the user's code.

    `finishers` turn the loaded array into the saved value, such as a parameter or a DTensor.
    `is_part` says that a load should leave out the rest of its storage.
    `chunks` gives the deltas that make up a job's tensor, each with the box that it covers.
    """

    __slots__ = ("chunks", "finishers", "is_part", "loader", "sharding", "value", "view")

    def __init__(
        self, view: _native.TensorView, loader: TensorLoader, *, is_part: bool = False
    ) -> None:
        self.view, self.loader, self.is_part = view, loader, is_part
        self.finishers: tuple[Callable[[Any], Any], ...] = ()
        self.sharding: Sharding | None = None
        self.value: Any = None
        self.chunks: Callable[[], list[tuple[tuple[slice, ...], _native.TensorView]]] | None = None

    @property
    def kind(self) -> str:
        """The framework whose array it will be, or "storage"."""
        return self.loader.framework if self.view.role == "tensor" else "storage"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sharding.shape if self.sharding else self.view.shape

    @property
    def dtype(self) -> Any:
        return (torch_dtype if self.loader.framework == "torch" else numpy_dtype)(self.view.dtype)

    def is_same_as(self, other: Unread) -> bool:
        """Whether both are the same bytes of the file, as tied weights are."""
        ours, theirs = self.view, other.view
        if ours is theirs:
            return True
        layout = operator.attrgetter("storage_id", "shape", "conj", "neg")
        if layout(ours) != layout(theirs):
            return False
        _, (here, there) = _native.plan_views([ours, theirs], None, True)
        return here == there


def is_unread(value: Any, kind: str) -> bool:
    return type(value) is Unread and value.kind == kind


def nodes_in(tree: Any) -> list[Any]:
    """The tree and all that built-in containers hold within it, less numbers and strings."""
    return list(names.distinct(tree, lambda node: members(node).values()))


def load_within(trees: list[Any], filled_storages: Collection[int | None] = ()) -> None:
    """Reads every `Unread` in the trees into new memory, and puts the result in its place.

    Views of one storage still share it. Of `filled_storages`, only what they use is read.
    """
    nodes = nodes_in(trees)
    unread = [node for node in nodes if type(node) is Unread]
    batches: dict[tuple[str, bool], list[Unread]] = defaultdict(list)
    for tensor in unread:
        if tensor.value is None:
            is_whole = not tensor.is_part and tensor.view.storage_id not in filled_storages
            batches[tensor.loader.framework, is_whole].append(tensor)
    for (_, is_whole), batch in batches.items():
        arrays = batch[0].loader.load([tensor.view for tensor in batch], whole_storages=is_whole)
        for tensor, value in zip(batch, arrays, strict=True):
            for finish in tensor.finishers:
                value = finish(value)
            tensor.value = value
    replace_in(nodes, {id(tensor): tensor.value for tensor in unread})


def replace_in(nodes: Iterable[Any], replacements: dict[int, Any]) -> None:
    """Replaces members, given by id, in the lists and dicts among `nodes`.

    They change in place, so shared containers and cycles stay as they are. Tuples are made anew.
    """
    if not replacements:
        return

    def replaced(node: Any, _context: None) -> Any:
        if id(node) in replacements or type(node) is not tuple or not members(node):
            return replacements.get(id(node), node)

        def combine(results: list[Any]) -> Any:
            is_same = all(map(operator.is_, results, node))
            return replacements.setdefault(id(node), node if is_same else tuple(results))

        return names.Branch(((member, None) for member in node), combine)

    for node in nodes:
        if type(node) is not tuple:
            for key, member in members(node).items():
                if type(member) is tuple:
                    node[key] = names.fold(member, None, replaced)
                elif id(member) in replacements:
                    node[key] = replacements[id(member)]
