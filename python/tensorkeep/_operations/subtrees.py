"""A checkpoint's tree with its dotted keys taken apart, and the totals of each subtree."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._frameworks.views import is_numpy, view_of
from tensorkeep._native import TensorView
from tensorkeep._operations import wording
from tensorkeep._values import contents, flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts

# Below this level, only the tensors are listed, each under the rest of its name.
_DEEPEST = 64
_DOTTED = re.compile(r"[^\s.]+(?:\.[^\s.]+)+")
_NO_TIES: dict[Hashable, tuple[int, int]] = {}
_GROUP = object()


class Totals(NamedTuple):
    """`tensors` counts names. The parameters and bytes of a tie count once.

    `ties` has the parameters and bytes of each tensor that has further names somewhere.
    """

    tensors: int = 0
    parameters: int = 0
    nbytes: int = 0
    ties: dict[Hashable, tuple[int, int]] = _NO_TIES

    def __str__(self) -> str:
        noun = "parameter" if self.parameters == 1 else "parameters"
        amounts = f"{wording.count(self.parameters)} {noun}, {wording.size(self.nbytes)}"
        return f"{wording.counted(self.tensors, 'tensor')}, {amounts}"


_NOTHING = Totals()


def total_of(parts: Iterable[Totals]) -> Totals:
    tensors = parameters = nbytes = 0
    ties: dict[Hashable, tuple[int, int]] = {}
    for part in parts:
        tensors += part.tensors
        parameters += part.parameters
        nbytes += part.nbytes
        for tie, amounts in part.ties.items():
            if tie in ties:
                parameters -= amounts[0]
                nbytes -= amounts[1]
            ties[tie] = amounts
    return Totals(tensors, parameters, nbytes, ties or _NO_TIES)


class Subtree:
    """A saved value, or a group of the dotted keys that start alike.

    `name` is the whole dotted name, `key` the part of it within the container, and `label` the
    part within the group. `view` is set for a dense tensor or array.
    """

    __slots__ = (
        "children",
        "is_repeat",
        "key",
        "label",
        "name",
        "tied_to",
        "totals",
        "value",
        "view",
    )

    def __init__(self, name: str, key: str, label: str, value: Any = _GROUP) -> None:
        self.name, self.key, self.label, self.value = name, key, label, value
        self.view = dense_view_in_file(value)
        self.children: list[Subtree] = []
        self.totals = _NOTHING
        # The first name of the same elements, if this is a later one.
        self.tied_to: str | None = None
        # Whether its content is left out, because it was listed before.
        self.is_repeat = False

    @property
    def is_group(self) -> bool:
        return self.value is _GROUP

    @property
    def is_tensor(self) -> bool:
        return self.view is not None or isinstance(self.value, TensorParts)

    @property
    def is_block_quantized(self) -> bool:
        """Whether its one part is bytes that mix scales and codes, as in a GGUF file."""
        return isinstance(self.value, TensorParts) and self.value.kind == "blocks"

    def walk(self, depth: int | None = None) -> Iterator[Subtree]:
        """This one and all below it, in order, down to `depth` levels."""
        pending = [(self, 0)]
        while pending:
            node, level = pending.pop()
            yield node
            if node.children and level != depth:
                pending += [(child, level + 1) for child in reversed(node.children)]

    def dtype_and_shape(self) -> tuple[str, str]:
        """Of a tensor."""
        if self.view is not None:
            origin = "" if type(self.value) is LazyTensor else "NumPy "
            return origin + self.view.dtype.name, str(list(self.view.shape))
        kind, dtype = self.value.kind, self.value.dtype.name
        what = str(self.value.parts["scheme"]) if self.is_block_quantized else f"{kind} {dtype}"
        return what, str(list(self.value.shape or ()))

    def summary(self) -> str:
        """What the value is, in a few words. They are not yet safe to print."""
        value = self.value
        if self.is_tensor:
            return " ".join(self.dtype_and_shape())
        if self.is_group:
            return ""
        if isinstance(value, Opaque):
            return f"<{value.qualname}>"
        if is_numpy(value):
            return f"NumPy {value.dtype} {list(value.shape)}"
        return type(value).__name__ if self.children or self.is_repeat else wording.brief(value)


def dense_view_in_file(value: Any) -> TensorView | None:
    """The view of a lazy tensor, or of a NumPy array that was pickled with its numbers."""
    if type(value) is LazyTensor:
        return value._view
    view: TensorView | None = view_of(value) if is_numpy(value) else None
    return view


def subtrees_of(tree: Any, choose: Callable[[list[str]], Container[str]] | None = None) -> Subtree:
    """`choose` is given all the dotted names, and answers with those of the subtrees to keep.

    The tree must be within the limits of `names.walk`, since a shared value is listed each time.
    """
    root = Subtree("", "", "", tree)
    _Grower().fill(root, "", 0)
    if choose is not None:
        _prune(root, choose([node.name for node in root.walk() if node is not root]))
    _add_up(root)
    return root


class _Grower:
    def __init__(self) -> None:
        self._plain = names.PlainValues()
        self._on_path: set[int] = set()
        # Each container that has been entered, and whether there were tensors in it.
        self._seen: dict[int, tuple[Any, bool]] = {}

    def fill(self, node: Subtree, prefix: str, level: int) -> bool:
        """Adds all that is below the node, and says whether it has any tensor."""
        value = node.value
        is_first = id(value) not in self._seen
        inside = self._inside(value, is_first)
        if inside is None:
            return node.view is not None
        if id(value) in self._on_path or not (is_first or self._seen[id(value)][1]):
            node.is_repeat = bool(inside)
            return node.view is not None
        if level >= _DEEPEST:
            for key, tensor in flat.lazy_tensors_among(inside):
                node.children.append(Subtree(prefix + key, key, key, tensor))
            return bool(node.children)
        self._seen.setdefault(id(value), (value, True))
        self._on_path.add(id(value))
        groups: dict[str, Subtree] = {}
        has_tensors = node.view is not None
        for key, member in inside:
            child, steps = _attach(node, groups, prefix, key, member, _DEEPEST - level)
            has_tensors |= self.fill(child, f"{child.name}.", level + steps)
        self._on_path.discard(id(value))
        if is_first:
            self._seen[id(value)] = value, has_tensors
        return has_tensors

    def _inside(self, value: Any, is_first: bool) -> list[tuple[Any, Any]] | None:
        if type(value) is not LazyTensor and value in self._plain:
            return None
        if isinstance(value, set | frozenset) and contents.lazy_tensors(value):
            return list(contents.everything_in(value) or ())
        inside = contents.values_in(value, is_first)
        if inside is None:
            return None
        return [*inside, *flat.lazy_tensors_among(contents.unnamed_in(value))]


def _attach(
    holder: Subtree, groups: dict[str, Subtree], prefix: str, key: Any, value: Any, most_dots: int
) -> tuple[Subtree, int]:
    """Adds a value below the groups that its key names. Also says how many levels down it is."""
    text = names.key_text(key)
    is_dotted = type(key) is str and len(key) < 1000 and _DOTTED.fullmatch(key)
    *outer, label = text.split(".", most_dots) if is_dotted else [text]
    start = ""
    for part in outer:
        start = f"{start}.{part}" if start else part
        if start not in groups:
            groups[start] = Subtree(prefix + start, start, part)
            holder.children.append(groups[start])
        holder = groups[start]
    holder.children.append(Subtree(prefix + text, text, label, value))
    return holder.children[-1], len(outer) + 1


def _prune(node: Subtree, chosen: Container[str]) -> bool:
    node.children = [c for c in node.children if c.name in chosen or _prune(c, chosen)]
    return bool(node.children)


def _add_up(root: Subtree) -> None:
    nodes = list(root.walk())
    dense = [(node, node.view) for node in nodes if node.view is not None]
    firsts = _native.first_of_ties([view for _, view in dense])
    tied = {first for position, first in enumerate(firsts) if first != position}
    for position, ((node, view), first) in enumerate(zip(dense, firsts, strict=True)):
        amounts = math.prod(view.shape), view.nbytes() if view.has_data else 0
        node.totals = Totals(1, *amounts, {first: amounts} if first in tied else _NO_TIES)
        node.tied_to = None if first == position else dense[first][0].name
    for node in reversed(nodes):
        if node.children:
            node.totals = total_of([node.totals, *(child.totals for child in node.children)])
            if isinstance(node.value, TensorParts):
                node.totals = _as_one_tensor(node.value.shape, node.totals)


def _as_one_tensor(shape: tuple[int, ...] | None, parts: Totals) -> Totals:
    """A quantized or sparse tensor has the parameters of its shape, and the bytes of its parts."""
    amounts = parts.parameters if shape is None else math.prod(shape), parts.nbytes
    is_tied = parts.ties and sum(nbytes for _, nbytes in parts.ties.values()) == parts.nbytes
    return Totals(
        parts.tensors, *amounts, {frozenset(parts.ties): amounts} if is_tied else _NO_TIES
    )
