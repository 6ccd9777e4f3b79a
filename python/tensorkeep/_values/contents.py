"""Finds everything in a file, even in places that have no name in a state dict."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep._values import names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts, named_state


def values_in(node: Any, first_visit: bool = True) -> names.Children | None:
    """`names.children`, a tensor's attributes, and the calls that make and complete an object."""
    if type(node) is LazyTensor:
        return (named_state(node._wrapper.state).items() or None) if node._wrapper else None
    inside = names.children(node, first_visit)
    if inside is None or not isinstance(node, Opaque) or not first_visit:
        return inside
    return _with_calls(node, inside)


def _with_calls(record: Opaque, inside: names.Children) -> Iterator[tuple[Any, Any]]:
    calls = {"setter": record._setter, "effects": record._effects or None}
    calls["kwargs"] = record.kwargs or None
    if type(record._callable) is LazyTensor or isinstance(record._callable, TensorParts):
        calls["callable"] = record._callable
    for key, value in inside:
        if type(key) is str and calls.get(key) is value:
            calls.pop(key, None)
        yield key, value
    yield from ((name, value) for name, value in calls.items() if value is not None)


def keys_of(node: Any) -> Mapping[Any, Any]:
    """What a mapping holds, whether it was built or not."""
    if isinstance(node, Opaque):
        return node.dict_items
    return node if isinstance(node, Mapping) else {}


def unnamed_in(node: Any) -> list[tuple[str, Any]]:
    """The keys that may hold tensors, and a state dict's `_metadata`."""
    entries = keys_of(node)
    found = []
    if not names.SCALARS.issuperset(map(type, entries)):
        found += [(f"<key {position}>", key) for position, key in enumerate(entries)]
    metadata = getattr(node, "_metadata", None) if isinstance(node, dict) else None
    if metadata is not None and not _holds_only_versions(metadata):
        found.append(("_metadata", metadata))
    return found


def _holds_only_versions(metadata: Any) -> bool:
    """Whether `_metadata` has only a dict of plain values per module, and so holds no tensor."""
    if not isinstance(metadata, dict) or set(map(type, metadata.values())) - {dict}:
        return False
    values = itertools.chain.from_iterable(map(dict.values, metadata.values()))
    return names.SCALARS.issuperset(map(type, values))


def everything_in(node: Any, first_visit: bool = True) -> names.Children | None:
    if isinstance(node, set | frozenset):
        return enumerate(sorted(node, key=_place_in_file))
    inside = values_in(node, first_visit)
    return None if inside is None else itertools.chain(inside, unnamed_in(node))


def _place_in_file(member: Any) -> int:
    """A sort key that orders a set's tensors in the same way at each opening."""
    return (member._view.storage_id or 0) if type(member) is LazyTensor else 0


def _is_flat(tree: Any) -> bool:
    """Whether the tree maps strings straight to plain lazy tensors, as most state dicts do."""
    return (
        isinstance(tree, dict)
        and not getattr(tree, "__dict__", {}).keys() - {"_metadata"}
        and set(map(type, tree)) == {str}
        and set(map(type, tree.values())) == {LazyTensor}
        and not any(map(operator.attrgetter("_wrapper"), tree.values()))
    )


def lazy_tensors(tree: Any) -> dict[str, LazyTensor]:
    """Every tensor by its dotted name."""
    if _is_flat(tree):
        return dict(tree)
    return names.unique(names.walk(tree, lambda node: type(node) is LazyTensor, everything_in))
