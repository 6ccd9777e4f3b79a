"""Which values hold other values, and under which keys. The walks in `names` rely on this."""

from __future__ import annotations

import collections
import copy
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorkeep._frameworks.views import is_bare_torch, is_module, is_numpy
from tensorkeep._values.bases import LazyBase, PartsBase
from tensorkeep._values.opaque import Opaque, attributes_in

Children = Iterable[tuple[Any, Any]]

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def is_record(value: Any) -> bool:
    """Whether the value is plain data in attributes: a dataclass or a namespace."""
    cls = type(value)
    return (
        _is_dataclass(cls)
        or cls is types.SimpleNamespace
        or (cls.__module__, cls.__name__) == ("argparse", "Namespace")
    )


def _is_dataclass(cls: type) -> bool:
    """Spares the import of `dataclasses`, which is slow."""
    return hasattr(cls, "__dataclass_fields__")


def _fields(record: Any) -> dict[str, Any]:
    declared = sys.modules["dataclasses"].fields(record) if _is_dataclass(type(record)) else ()
    names = [field.name for field in declared if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def _attribute_children(attributes: dict[Any, Any], first_visit: bool) -> Iterator[tuple[Any, Any]]:
    """An object's attributes. A module's tensors get the names that its `state_dict()` uses.

    Those tensors count at every visit, so that a shared module appears under each of its paths.
    """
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
    if isinstance(node, LazyBase) or is_bare_torch(node):
        return None
    if isinstance(node, Mapping):
        if type(node) is collections.OrderedDict and vars(node).keys() - {"_metadata"}:
            return [*node.items(), *((k, v) for k, v in vars(node).items() if k != "_metadata")]
        return node.items()
    if isinstance(node, list | tuple | collections.deque):
        return enumerate(node)
    if isinstance(node, PartsBase):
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


def references(node: Any) -> list[Any]:
    """Everything that a deep copy of the node would copy: its children, keys and attributes."""
    if isinstance(node, LazyBase):
        return list(node._wrapper.args) if node._wrapper else []
    if isinstance(node, PartsBase) and node._view is not None:
        return []
    if isinstance(node, Opaque):
        return [getattr(node, slot) for slot in Opaque.__slots__]
    if isinstance(node, set | frozenset):
        return list(node)
    inside = children(node)
    if inside is None:
        return []
    found = [value for _, value in inside]
    found += node if isinstance(node, Mapping) else ()
    return found + list(getattr(node, "__dict__", {}).values())


def with_members(container: Any, members: list[Any]) -> Any:
    """A dict, list or tuple like `container` with these values; `container` if none changed.

    A dict keeps its class and its attributes, such as a state dict's `_metadata`.
    """
    old = container.values() if isinstance(container, dict) else container
    if all(new is member for new, member in zip(members, old, strict=True)):
        return container
    if not isinstance(container, dict):
        return type(container)(members)
    changed = copy.copy(container)
    for key, member in zip(container, members, strict=True):
        changed[key] = member
    return changed
