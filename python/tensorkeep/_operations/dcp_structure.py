"""Flattens a tree by torch's rule for distributed checkpoints, and notes what that would lose.

torch turns every key into text and drops empty dicts. The notes are an extra attribute of the
pickled metadata, which torch ignores and from which our reader puts both back.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorkeep._errors import UnsavableValueError, first_few, printable, warn
from tensorkeep._frameworks.views import is_bare_torch, is_instance
from tensorkeep._values import names
from tensorkeep._values.lazy import LazyTensor

ATTRIBUTE = "tensorkeep"

_DEEPEST_PATH = 256
_LONGEST_NAME = 4096
_DEEPEST_KEY = 8

_ORDINARY = (dict, OrderedDict, defaultdict, Counter, list)
_TEXT = frozenset({str})
_NOT_PLAIN = object()

KeyPath = tuple[str | int, ...]


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _plain_key(key: Any, depth: int = 0) -> Any:
    """An equal key of built-in types, since reading the metadata must need no other class."""
    if type(key) in names.SCALARS:
        return key
    if isinstance(key, tuple) and depth < _DEEPEST_KEY:
        members = tuple(_plain_key(member, depth + 1) for member in key)
        return _NOT_PLAIN if any(member is _NOT_PLAIN for member in members) else members
    if is_instance(key, "numpy", "generic"):
        return key.item() if type(key.item()) in names.SCALARS else _NOT_PLAIN
    if isinstance(key, str):
        return str.__str__(key)
    return int(key) if isinstance(key, int) else _NOT_PLAIN


def _fits(path: KeyPath) -> bool:
    """Whether our reader of the metadata accepts it."""
    try:
        return len(dotted(path).encode()) <= _LONGEST_NAME and len(path) <= _DEEPEST_PATH
    except UnicodeEncodeError:
        return False


class Notes:
    """What it takes, beside the values and their paths, to give the tree back as it was."""

    def __init__(self) -> None:
        # The key that the last step of each path is the text of.
        self.keys: dict[KeyPath, Any] = {}
        self.counters: dict[KeyPath, None] = {}
        # How many values come before each.
        self.empty_dicts: dict[KeyPath, int] = {}
        self.changes: list[str] = []
        self.faults: list[str] = []

    def add(
        self, path: KeyPath, mapping: Mapping[Any, Any], steps: Iterable[Any], values_before: int
    ) -> None:
        """Notes a mapping, whose keys become `steps`."""
        if path and not mapping:
            self.empty_dicts[path] = values_before
        if type(mapping) is Counter:
            self.counters[path] = None
        for key, step in zip(mapping, steps, strict=True):
            if type(key) is str:
                continue
            plain = _plain_key(key)
            # A value's dotted name must be the same in the metadata and in the tree.
            if plain is _NOT_PLAIN or names.key_text(plain) != step:
                place = dotted((*path, step))
                self.changes.append(f"the {type(key).__name__} key of {place!r} becomes a string")
            else:
                self.keys[(*path, step)] = plain

    def update(self, other: Notes) -> None:
        self.keys |= other.keys
        self.counters |= other.counters
        self.empty_dicts |= other.empty_dicts

    def keep_only_above(self, paths: Iterable[KeyPath]) -> None:
        """Drops the notes that none of these values needs."""
        needed = {path[:end] for path in paths for end in range(len(path) + 1)}
        self.keys = {path: key for path, key in self.keys.items() if path in needed}
        self.counters, self.empty_dicts = {}, {}

    def tables(self, subclasses: Iterable[str] = ()) -> dict[str, list[Any]]:
        """The stored form, with the names of the tensors that are wrapper subclasses."""
        tables: dict[str, list[Any]] = {
            "keys": [row for row in self.keys.items() if _fits(row[0])],
            "counters": list(filter(_fits, self.counters)),
            "empty_dicts": [row for row in self.empty_dicts.items() if _fits(row[0])],
            "subclasses": sorted(subclasses),
        }
        return {name: rows for name, rows in tables.items() if rows}

    def raise_faults(self) -> None:
        if self.faults:
            raise UnsavableValueError(self.faults[0])

    def warn_of_changes(self) -> None:
        if self.changes:
            changes = first_few([printable(change) for change in self.changes[:1000]], "; ")
            warn(f"in a distributed checkpoint, {changes}")


class _Lists:
    """torch's rule enters each list with a tensor or a mapping in it, however deep in lists."""

    def __init__(self, is_tensor: Callable[[Any], bool]) -> None:
        self._is_tensor = is_tensor
        self._known: dict[int, tuple[list[Any], bool]] = {}

    def is_entered(self, value: list[Any]) -> bool:
        if id(value) not in self._known:
            self._survey(value)
        return self._known[id(value)][1]

    def _survey(self, top: list[Any]) -> None:
        """Decides for every list below too, so that each is looked at once."""
        holders: dict[int, list[list[Any]]] = defaultdict(list)
        entered = []

        def unknown_lists(value: list[Any]) -> Iterable[list[Any]]:
            self._known[id(value)] = value, False
            for member in value:
                if type(member) in names.SCALARS:
                    continue
                if not isinstance(member, list):
                    if isinstance(member, Mapping) or self._is_tensor(member):
                        entered.append(value)
                        return
                elif self._known.get(id(member), (None, False))[1]:
                    entered.append(value)
                else:
                    holders[id(member)].append(value)
                    if id(member) not in self._known:
                        yield member

        for _ in names.distinct(top, unknown_lists):
            pass
        while entered:
            value = entered.pop()
            self._known[id(value)] = value, True
            entered += holders.pop(id(value), ())


def _is_table_of_tensors(tree: Mapping[Any, Any]) -> bool:
    """Whether it is a usual state dict, which needs neither a walk nor a note."""
    return (
        type(tree) in (dict, OrderedDict)
        and not _has_attributes(tree)
        and _TEXT.issuperset(map(type, tree))
        and all(map(str.isascii, tree))
        and max(map(len, tree), default=0) <= _LONGEST_NAME
        and all(type(value) is LazyTensor or is_bare_torch(value) for value in tree.values())
    )


def _has_attributes(container: Any) -> bool:
    return bool(getattr(container, "__dict__", {}).keys() - {"_metadata"})


def flatten(
    tree: Mapping[Any, Any], is_tensor: Callable[[Any], bool], notes: Notes
) -> list[tuple[KeyPath, Any]]:
    """Each value that is stored under a name of its own, with its path."""
    if _is_table_of_tensors(tree):
        return [((name,), tensor) for name, tensor in tree.items()]
    lists = _Lists(is_tensor)
    leaves: list[tuple[KeyPath, Any]] = []
    ancestors: list[int] = []

    def is_entered(node: Any) -> bool:
        if isinstance(node, Mapping):
            # A sharded wrapper subclass is opened as a dict of its shards.
            return not is_tensor(node)
        return isinstance(node, list) and lists.is_entered(node)

    def inside(node: Any, _first_visit: bool) -> names.Children | None:
        if not is_entered(node):
            return None
        if isinstance(node, Mapping):
            return ((names.key_text(key), value) for key, value in node.items())
        return enumerate(node)

    for path, node in names.walk_paths(tree, lambda _: True, inside):
        if not is_entered(node):
            leaves.append((path, node))
            continue
        ancestors[len(path) :] = [id(node)]
        if len(path) > _DEEPEST_PATH or id(node) in ancestors[:-1]:
            notes.faults.append("the tree has a cycle, or is nested too deeply")
            break
        if type(node) not in _ORDINARY or _has_attributes(node):
            kind = "dict" if isinstance(node, Mapping) else "list"
            place = repr(dotted(path)) if path else "the top"
            notes.changes.append(f"the {type(node).__name__} at {place} becomes a plain {kind}")
        is_usual = type(node) is dict and node and _TEXT.issuperset(map(type, node))
        if not is_usual and isinstance(node, Mapping):
            steps = list(map(names.key_text, node))
            if len(set(steps)) < len(steps):
                name = dotted((*path, Counter(steps).most_common(1)[0][0]))
                notes.faults.append(f"two values would both be named {name!r}")
            else:
                notes.add(path, node, steps, len(leaves))
    notes.changes += [
        f"the name {dotted(path)[:80]!r} is one that only torch can read back"
        for path, _ in leaves
        if not _fits(path)
    ]
    return leaves
