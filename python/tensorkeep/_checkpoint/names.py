"""Walks a tree, and gives its leaves dotted names."""

from __future__ import annotations

import collections
import dataclasses
import operator
import reprlib
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from tensorkeep._checkpoint.lazy import LazyTensor
from tensorkeep._checkpoint.opaque import Opaque, attributes_in
from tensorkeep._checkpoint.parts import TensorParts
from tensorkeep._checkpoint.views import is_module, is_numpy
from tensorkeep._errors import LimitExceededError

Children = Iterable[tuple[Any, Any]]

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# A shared container has a name for each path to it, which can grow exponentially.
_FREE_REPEATS = 1 << 20
_REPEATS_PER_VALUE = 16
_MOST_CHARACTERS = 1 << 28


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
    if (
        record._is_new
        and record.args
        and not (record.state or record.list_items or record.dict_items)
    ):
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


def walk(
    tree: Any,
    wanted: Callable[[Any], bool],
    expand: Callable[[Any, bool], Children | None] = children,
    whole: Container[str] = (),
) -> Iterator[tuple[str, Any]]:
    """Every node that is `wanted`, in order, with the keys that lead to it joined by dots.

    A node whose name is in `whole` is given as it is, and not entered.
    """
    stack: list[tuple[str | None, Iterator[tuple[Any, Any]], int, bool]] = []
    stack.append((None, iter([("", tree)]), 0, True))
    on_path: set[int] = set()
    seen: dict[int, Any] = {}
    repeats_left, characters_left = _FREE_REPEATS, _MOST_CHARACTERS
    while stack:
        prefix, remaining, identity, is_first = stack[-1]
        for key, node in remaining:
            repeats_left += _REPEATS_PER_VALUE if is_first else -1
            if repeats_left < 0 or characters_left < 0:
                raise LimitExceededError("shared references exceed the limit on dotted names")
            is_wanted = wanted(node)
            if not is_wanted and not whole and type(node) in _SCALARS:
                continue
            name = (prefix or "") + (key if type(key) is str else key_text(key))
            characters_left -= len(name)
            if name in whole:
                yield name, node
                continue
            if is_wanted:
                yield name, node
            first_visit = id(node) not in seen
            inside = expand(node, first_visit) if id(node) not in on_path else None
            if inside is not None:
                seen[id(node)] = node
                on_path.add(id(node))
                stack.append(
                    ("" if prefix is None else name + ".", iter(inside), id(node), first_visit)
                )
                break
        else:
            on_path.discard(identity)
            stack.pop()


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


def _with_tensor_attributes(node: Any, first_visit: bool) -> Children | None:
    if type(node) is LazyTensor:
        state = node._wrapper and node._wrapper.state
        return (attributes_in(state) or {"state": state}).items() if state else None
    return enumerate(node) if isinstance(node, set | frozenset) else children(node, first_visit)


def _is_flat(tree: Any) -> bool:
    """Whether the tree is its own table of names, as most state dicts are."""
    return (
        isinstance(tree, dict)
        and not getattr(tree, "__dict__", {}).keys() - {"_metadata"}
        and set(map(type, tree)) == {str}
        and set(map(type, tree.values())) == {LazyTensor}
        and not any(map(operator.attrgetter("_wrapper"), tree.values()))
    )


def lazy_tensors(tree: Any) -> dict[str, LazyTensor]:
    if _is_flat(tree):
        return dict(tree)
    return unique(walk(tree, lambda node: type(node) is LazyTensor, _with_tensor_attributes))
