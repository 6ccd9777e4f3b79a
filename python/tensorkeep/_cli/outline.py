"""Draws a checkpoint's tree as text."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

from tensorkeep._cli.display import size
from tensorkeep._errors import printable
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._values import contents, flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts

_MOST_PLAIN_ITEMS = 50
_DEEPEST = 64


def _summary(node: Any) -> str:
    if isinstance(node, LazyTensor):
        amount = size(node.nbytes) if node.has_data else "meta"
        return f"{node.dtype.name} {list(node.shape)}  {amount}"
    if isinstance(node, TensorParts):
        return f"{node.kind} {node.dtype.name} {list(node.shape or ())}"
    if isinstance(node, Opaque):
        return f"<{node.qualname}>"
    if is_numpy(node):
        return f"NumPy {node.dtype} {list(node.shape)}"
    if names.children(node) is not None and not _is_plain_sequence(node):
        return type(node).__name__
    return (
        f"an int of {node.bit_length()} bits"
        if type(node) is int and node.bit_length() > 4096
        else reprlib.repr(node)
    )


def _is_plain_sequence(node: Any) -> bool:
    plain = (int, float, str, type(None))
    return isinstance(node, list | tuple) and all(isinstance(item, plain) for item in node)


def outline(tree: Any) -> Iterator[str]:
    yield printable(_summary(tree))
    yield from _branches(tree, "", {})


def _branches(node: Any, indent: str, seen: dict[int, Any]) -> Iterator[str]:
    inside = None if _is_plain_sequence(node) else contents.values_in(node)
    if isinstance(node, set | frozenset) and contents.lazy_tensors(node):
        inside = contents.everything_in(node)
    if inside is None:
        return
    if id(node) in seen or len(indent) > 3 * _DEEPEST:
        yield f"{indent}└─ ({'as above' if id(node) in seen else 'deeper levels are left out'})"
        return
    seen[id(node)] = node
    entries = [*inside, *flat.lazy_tensors_among(contents.unnamed_in(node))]
    plain_count = itertools.count(1)
    shown = [
        (key, value)
        for key, value in entries
        if not isinstance(value, int | float | str) or next(plain_count) <= _MOST_PLAIN_ITEMS
    ]
    hidden = len(entries) - len(shown)
    for position, (key, value) in enumerate(shown, 1):
        is_last = position == len(shown) and not hidden
        yield (
            indent
            + ("└─ " if is_last else "├─ ")
            + printable(f"{names.key_text(key)}: {_summary(value)}")
        )
        yield from _branches(value, indent + ("   " if is_last else "│  "), seen)
    if hidden:
        yield f"{indent}└─ ({hidden} more plain values)"
