"""Walks a tree, and gives its leaves dotted names.

`walk`, `walk_paths` and `fold` visit a shared value once for each path to it, so they share one set
of limits. `distinct` and `bottom_up` visit each value once, and need none. No walk recurses or
follows a cycle. `containers` says what is inside a value.
"""

from __future__ import annotations

import collections
import operator
import reprlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from tensorkeep._errors import LimitExceededError
from tensorkeep._values.containers import SCALARS as SCALARS
from tensorkeep._values.containers import Children as Children
from tensorkeep._values.containers import children as children
from tensorkeep._values.containers import is_record as is_record
from tensorkeep._values.containers import with_members as with_members

Expand = Callable[[Any, bool], Children | None]

# A small file can share containers so that the number of paths grows exponentially. A walk may
# therefore repeat only so many values, and spend only so many characters on names. Each budget has
# a fixed part, and grows with every value that is met for the first time.
_FREE_REPEATS = 1 << 20
_REPEATS_PER_VALUE = 16
_FREE_CHARACTERS = 1 << 28
_CHARACTERS_PER_VALUE = 64
# A key in a path is charged as this many characters, for the memory that it takes.
_STEP_SIZE = 8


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
    # For each open container: its name or path, the size of that, its remaining children, its id,
    # and whether this is the first visit.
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
    """The tree and all that it holds, each once. `inside(node)` gives what a node holds."""
    seen, pending = {id(tree): tree}, [tree]
    while pending:
        yield (node := pending.pop())
        for member in inside(node):
            if id(member) not in seen:
                seen[id(member)] = member
                pending.append(member)


def bottom_up(
    tree: Any, inside: Callable[[Any], Iterable[Any]]
) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Each node by id, members before their holders, and the ids of each node's holders.

    Strings and numbers are left out.
    """
    nodes: dict[int, Any] = {}
    holders: dict[int, list[int]] = {id(tree): []}
    stack = [(tree, iter(inside(tree)))]
    while stack:
        holder, remaining = stack[-1]
        for node in remaining:
            if type(node) in (str, int, float):
                continue
            is_new = id(node) not in holders
            holders.setdefault(id(node), []).append(id(holder))
            if is_new:
                stack.append((node, iter(inside(node))))
                break
        else:
            nodes[id(holder)] = stack.pop()[0]
    return nodes, holders


class Branch(NamedTuple):
    """The members to visit, each with its context, and what to make of their results."""

    members: Iterable[tuple[Any, Any]]
    combine: Callable[[list[Any]], Any]


def fold(tree: Any, context: Any, visit: Callable[[Any, Any], Any]) -> Any:
    """Computes a result from the leaves up. `visit(node, context)` gives a result or a `Branch`.

    Where a cycle leads back to a node, the node itself is used as the result.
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


class PlainValues:
    """`value in PlainValues()` is true for numbers, strings and shallow lists or tuples of them.

    Answers are cached, so a walk can skip a shared list without using up its limits.
    """

    _LEAVES = SCALARS - {bytes}
    _MAX_DEPTH = 8
    _MAX_SIZE = 1 << 26

    def __init__(self) -> None:
        self._sizes: dict[tuple[int, int], tuple[Any, int]] = {}

    def __contains__(self, value: object) -> bool:
        return self._size(value, 0) <= self._MAX_SIZE

    def _size(self, value: Any, depth: int) -> int:
        """How many values it holds if nothing is shared; past the limit if it is not plain."""
        if type(value) in self._LEAVES:
            return 1
        if type(value) not in (list, tuple) or depth == self._MAX_DEPTH:
            return self._MAX_SIZE + 1
        if (id(value), depth) not in self._sizes:
            if self._LEAVES.issuperset(map(type, value)):
                size = min(len(value) + 1, self._MAX_SIZE)
            else:
                size = 1
                for member in value:
                    if (size := size + self._size(member, depth + 1)) > self._MAX_SIZE:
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
