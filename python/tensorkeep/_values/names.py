"""Walks a tree, and gives its leaves dotted names.

`walk`, `walk_paths` and `fold` share one set of limits. None of them recurses or follows a cycle.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import operator
import reprlib
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorkeep._errors import LimitExceededError
from tensorkeep._frameworks.views import is_module, is_numpy
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque, attributes_in
from tensorkeep._values.parts import TensorParts

Children = Iterable[tuple[Any, Any]]
Expand = Callable[[Any, bool], Children | None]

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# A shared container has a name for each path to it, which can grow exponentially.
_FREE_REPEATS = 1 << 20
_REPEATS_PER_VALUE = 16
_FREE_CHARACTERS = 1 << 28
_CHARACTERS_PER_VALUE = 64
# What a step of a path takes in memory, in characters.
_STEP_SIZE = 8


def is_record(value: Any) -> bool:
    """Whether the value is plain data in attributes: a dataclass or a namespace."""
    cls = type(value)
    return (
        dataclasses.is_dataclass(cls)
        or cls is types.SimpleNamespace
        or (cls.__module__, cls.__name__) == ("argparse", "Namespace")
    )


def _fields(record: Any) -> dict[str, Any]:
    declared = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    names = [field.name for field in declared if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def _attribute_children(attributes: dict[Any, Any], first_visit: bool) -> Iterator[tuple[Any, Any]]:
    """A module's are named as its `state_dict()` names them, at every path that leads to it."""
    is_a_module = all(isinstance(attributes.get(table), dict) for table in _MODULE_TABLES)
    if is_a_module:
        transient = attributes.get("_non_persistent_buffers_set")
        for table in _MODULE_TABLES:
            for name, value in attributes[table].items():
                hidden = table == "_buffers" and isinstance(transient, set) and name in transient
                if value is not None:
                    yield f"_buffers.{name}" if hidden else name, value
    if first_visit:
        skipped = _MODULE_TABLES if is_a_module else ()
        yield from ((name, value) for name, value in attributes.items() if name not in skipped)


def _opaque_children(record: Opaque, first_visit: bool) -> Iterator[tuple[Any, Any]]:
    state = record.state
    has_state = bool(state) if isinstance(state, dict | tuple | list) else state is not None
    if record._is_new and record.args and not (has_state or record.list_items or record.dict_items):
        # A named tuple, most likely, so it gets the names that it has when it is built.
        yield from enumerate(record.args)
        return
    yield from enumerate(record.list_items)
    yield from record.dict_items.items()
    attributes = attributes_in(record.state)
    if attributes is not None:
        yield from _attribute_children(attributes, first_visit)
    if first_visit:
        rest = {"args": record.args, "kwargs": record.kwargs}
        yield from ((name, value) for name, value in rest.items() if value)
        if attributes is None and record.state is not None:
            yield "state", record.state
        if isinstance(record._callable, Opaque) and record._callable.args is not None:
            yield "callable", record._callable


def children(node: Any, first_visit: bool = True) -> Children | None:
    """The keys and values inside a node, or None for a leaf.

    Objects often point back at one another, so their attributes count at the first visit only.
    """
    if isinstance(node, LazyTensor):
        return None
    if isinstance(node, Mapping):
        if type(node) is collections.OrderedDict and vars(node).keys() - {"_metadata"}:
            return [*node.items(), *((k, v) for k, v in vars(node).items() if k != "_metadata")]
        return node.items()
    if isinstance(node, list | tuple | collections.deque):
        return enumerate(node)
    if isinstance(node, TensorParts):
        return None if node._view is not None else node.parts.items()
    if isinstance(node, Opaque):
        return _opaque_children(node, first_visit)
    if is_record(node):
        return _fields(node).items()
    if is_module(node):
        return _attribute_children(vars(node), first_visit)
    if is_numpy(node) and node.dtype == object:
        return enumerate(node.flat)
    return None


def key_text(key: Any) -> str:
    try:
        return str(key)
    except (ValueError, RecursionError):
        return hex(key) if isinstance(key, int) else reprlib.repr(key)


class _Trail:
    """Where a walk has been, and how much further it may go."""

    __slots__ = ("_characters_left", "_repeats_left", "on_path", "seen")

    def __init__(self) -> None:
        self.on_path: set[int] = set()
        self.seen: dict[int, Any] = {}
        self._repeats_left, self._characters_left = _FREE_REPEATS, _FREE_CHARACTERS

    def count(self, is_first: bool, characters: int) -> None:
        """Counts a value. `is_first` says whether its container is entered for the first time."""
        if is_first:
            self._repeats_left += _REPEATS_PER_VALUE
            self._characters_left += _CHARACTERS_PER_VALUE - characters
        else:
            self._repeats_left -= 1
            self._characters_left -= characters
        if self._repeats_left < 0 or self._characters_left < 0:
            raise LimitExceededError("shared references exceed the limit on dotted names")

    def enter(self, node: Any) -> None:
        self.seen[id(node)] = node
        self.on_path.add(id(node))


def _walk(
    tree: Any,
    wanted: Callable[[Any], bool],
    expand: Expand,
    whole: Container[Any],
    as_paths: bool,
) -> Iterator[tuple[Any, Any]]:
    # Each container's label, what that cost, its remaining children, its id and whether it is new.
    stack: list[tuple[Any, int, Iterator[tuple[Any, Any]], int, bool]] = []
    stack.append((None, 0, iter([("", tree)]), 0, True))
    trail = _Trail()
    count, on_path, seen = trail.count, trail.on_path, trail.seen
    label: Any
    while stack:
        prefix, prefix_size, remaining, identity, is_first = stack[-1]
        for key, node in remaining:
            is_wanted = wanted(node)
            if not is_wanted and not whole and type(node) in SCALARS:
                count(is_first, 0)
                continue
            if as_paths:
                label = () if prefix is None else (*prefix, key)
                size = prefix_size + _STEP_SIZE + (len(key) if type(key) is str else 0)
            else:
                label = (prefix or "") + (key if type(key) is str else key_text(key))
                size = len(label)
            count(is_first, size)
            if label in whole:
                yield label, node
                continue
            if is_wanted:
                yield label, node
            first_visit = id(node) not in seen
            inside = expand(node, first_visit) if id(node) not in on_path else None
            if inside is not None:
                trail.enter(node)
                label = label if as_paths or prefix is None else label + "."
                stack.append((label, size, iter(inside), id(node), first_visit))
                break
        else:
            on_path.discard(identity)
            stack.pop()


def walk(
    tree: Any, wanted: Callable[[Any], bool], expand: Expand = children, whole: Container[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Every node that is `wanted`, in order, with the keys that lead to it joined by dots.

    A node whose name is in `whole` is given as it is, and not entered.
    """
    return _walk(tree, wanted, expand, whole, as_paths=False)


def walk_paths(
    tree: Any, wanted: Callable[[Any], bool], expand: Expand = children
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """As `walk`, with the keys themselves in place of a dotted name."""
    return _walk(tree, wanted, expand, (), as_paths=True)


def distinct(tree: Any, inside: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """The tree and all that it holds, each once. That takes linear time, so it needs no limit."""
    seen, pending = {id(tree): tree}, [tree]
    while pending:
        yield (node := pending.pop())
        for member in inside(node):
            if id(member) not in seen:
                seen[id(member)] = member
                pending.append(member)


class Branch(NamedTuple):
    """The members to visit, each with its context, and what to make of their results."""

    members: Iterable[tuple[Any, Any]]
    combine: Callable[[list[Any]], Any]


def fold(tree: Any, context: Any, visit: Callable[[Any, Any], Any]) -> Any:
    """Computes a result from the leaves up. `visit(node, context)` gives a result or a `Branch`.

    A node that is met inside itself is its own result there.
    """
    trail = _Trail()
    stack: list[tuple[Iterator[tuple[Any, Any]], Callable[[list[Any]], Any], list[Any], int, bool]]
    stack = [(iter([(tree, context)]), operator.itemgetter(0), [], 0, True)]
    while True:
        remaining, combine, results, identity, is_first = stack[-1]
        for node, context in remaining:
            trail.count(is_first, _STEP_SIZE * len(stack))
            result = node if id(node) in trail.on_path else visit(node, context)
            if type(result) is Branch:
                first_visit = id(node) not in trail.seen
                trail.enter(node)
                stack.append((iter(result.members), result.combine, [], id(node), first_visit))
                break
            results.append(result)
        else:
            trail.on_path.discard(identity)
            stack.pop()
            if not stack:
                return combine(results)
            stack[-1][2].append(combine(results))


def with_members(container: Any, members: list[Any]) -> Any:
    """A copy keeps a dict's class and its attributes, such as a module's `_metadata`."""
    old = container.values() if isinstance(container, dict) else container
    if all(new is member for new, member in zip(members, old, strict=True)):
        return container
    if not isinstance(container, dict):
        return type(container)(members)
    changed = copy.copy(container)
    for key, member in zip(container, members, strict=True):
        changed[key] = member
    return changed


class PlainValues:
    """Tells numbers and strings, and shallow lists and tuples of them, from all else.

    It looks at a shared list once, so a walk can pass over such values at no cost to its limits.
    """

    _LEAVES = SCALARS - {bytes}
    _DEEPEST = 8
    _LARGEST = 1 << 26

    def __init__(self) -> None:
        self._sizes: dict[tuple[int, int], tuple[Any, int]] = {}

    def __contains__(self, value: object) -> bool:
        return self._size(value, 0) <= self._LARGEST

    def _size(self, value: Any, depth: int) -> int:
        """How many values it holds if nothing is shared; past the limit if it is not plain."""
        if type(value) in self._LEAVES:
            return 1
        if type(value) not in (list, tuple) or depth == self._DEEPEST:
            return self._LARGEST + 1
        if (id(value), depth) not in self._sizes:
            if self._LEAVES.issuperset(map(type, value)):
                size = min(len(value) + 1, self._LARGEST)
            else:
                size = 1
                for member in value:
                    if (size := size + self._size(member, depth + 1)) > self._LARGEST:
                        break
            self._sizes[id(value), depth] = value, size
        return self._sizes[id(value), depth][1]


def unique(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The first value with a name keeps it. Later ones get `#2`, `#3` and so on."""
    pairs = list(named)
    result = dict(pairs)
    if len(result) == len(pairs):
        return result
    natural, result, counts = set(result), {}, collections.Counter[str]()
    for name, value in pairs:
        free = name
        while free in result or (free != name and free in natural):
            counts[name] += 1
            free = f"{name}#{counts[name] + 1}"
        result[free] = value
    return result
