"""Draws a checkpoint's tree as plain text, with each tensor under its whole key."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from tensorkeep._cli.figures import Measured, moments_of, sparkline
from tensorkeep._errors import printable
from tensorkeep._operations import wording
from tensorkeep._operations.subtrees import Subtree, subtrees_of
from tensorkeep._values import names

_MOST_PLAIN_ITEMS = 50


def outline(tree: Any) -> Iterator[str]:
    return lines_of(subtrees_of(tree), None, Measured())


def lines_of(root: Subtree, depth: int | None, measured: Measured) -> Iterator[str]:
    yield _description(root, depth, measured)
    yield from _branches(root, "", depth, measured)


def _description(node: Subtree, depth: int | None, measured: Measured) -> str:
    words = [printable(node.summary())]
    if node.view is not None:
        words.append(wording.size(node.view.nbytes()) if node.view.has_data else "meta")
    elif node.totals.tensors:
        words.append(f"({node.totals})")
    if node.tied_to is not None:
        words.append(f"tied to {printable(node.tied_to)}")
    if found := measured.of(node, is_cut_off=depth == 0):
        words += [f"{title} {text}" for title, text in moments_of(found).items()]
        words += [sparkline(found.histogram), wording.non_finite(found.nans, found.infinities)]
    return "  ".join(filter(None, words))


def _branches(node: Subtree, indent: str, depth: int | None, measured: Measured) -> Iterator[str]:
    if depth == 0:
        return
    if node.is_repeat:
        yield f"{indent}└─ (as above)"
    plain_count = itertools.count(1)
    shown = [
        child
        for child in node.children
        if type(child.value) not in names.SCALARS or next(plain_count) <= _MOST_PLAIN_ITEMS
    ]
    hidden = len(node.children) - len(shown)
    for position, child in enumerate(shown, 1):
        is_last = position == len(shown) and not hidden
        child, below = _past_groups_of_one(child, depth)
        line = f"{printable(child.key)}: {_description(child, below, measured)}"
        yield indent + ("└─ " if is_last else "├─ ") + line
        yield from _branches(child, indent + ("   " if is_last else "│  "), below, measured)
    if hidden:
        yield f"{indent}└─ ({hidden} more plain values)"


def _past_groups_of_one(node: Subtree, depth: int | None) -> tuple[Subtree, int | None]:
    """The node to draw for a child, and the levels that are left below that."""
    below = None if depth is None else depth - 1
    if node.is_group and len(node.children) == 1 and below != 0:
        return _past_groups_of_one(node.children[0], below)
    return node, below
