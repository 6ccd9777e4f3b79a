"""A checkpoint's tree as HTML, which needs no script and takes its colours from the page."""

from __future__ import annotations

import html
from collections.abc import Iterator
from typing import Any

from tensorkeep._errors import printable
from tensorkeep._operations import wording
from tensorkeep._operations.folding import Row, rows_of
from tensorkeep._operations.subtrees import subtrees_of

_MOST_ROWS = 2000
# Levels start unfolded for as long as they fit in so many rows.
_MOST_OPEN_ROWS = 40
_FRAME = "font-family:monospace;line-height:1.6;max-width:110ch"
_FAINT = "opacity:.65"
_NUMBER = "float:right;width:11ch;text-align:right"


def as_html(name: str, format: str, tree: Any) -> str:
    root = rows_of(subtrees_of(tree))
    title = f"<b>{html.escape(printable(name))}</b> {_faint(f'{format}, {root.totals}')}"
    page = _Page(_levels_that_fit(root))
    is_one_value = not root.children or root.summary()
    body = "".join(page.row(root, 0) if is_one_value else page.children(root, 0))
    # The classes keep Jupyter from setting the text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME}">{title}{body}</div>'


def _faint(text: str) -> str:
    return f'<span style="{_FAINT}">{html.escape(text)}</span>'


def _levels_that_fit(root: Row) -> int:
    levels, rows, shown = 0, root.children, len(root.children)
    while rows := [child for row in rows for child in row.children]:
        if (shown := shown + len(rows)) > _MOST_OPEN_ROWS:
            break
        levels += 1
    return levels + 1


class _Page:
    def __init__(self, open_levels: int) -> None:
        self._open_levels = open_levels
        self._rows_left = _MOST_ROWS

    def children(self, row: Row, level: int) -> Iterator[str]:
        for position, child in enumerate(row.children):
            if self._rows_left <= 0:
                yield f"<div>{_faint(f'… {len(row.children) - position:,} more rows')}</div>"
                break
            yield from self.row(child, level + 1)
        if row.left_out:
            yield f"<div>{_faint(row.rest())}</div>"

    def row(self, row: Row, level: int) -> Iterator[str]:
        self._rows_left -= 1
        what = " ".join(row.dtype_and_shape()) if row.members[0].is_tensor else row.summary()
        line = f"{html.escape(row.label)} {_faint(' '.join(filter(None, [what, row.remark()])))}"
        if row.totals.tensors:
            amounts = wording.size(row.totals.nbytes), wording.count(row.totals.parameters)
            line = "".join(f'<span style="{_NUMBER}">{text}</span>' for text in amounts) + line
        if not row.children:
            yield f'<div style="padding-left:2ch">{line}</div>'
            return
        yield "<details open>" if level < self._open_levels else "<details>"
        yield f'<summary style="cursor:pointer">{line}</summary><div style="margin-left:2ch">'
        yield from self.children(row, level)
        yield "</div></details>"
