"""Aligned and coloured columns that fit a terminal."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import click

_GAP = "  "
# Neither names nor values get less room than this.
_NARROWEST = 20
_EIGHTHS = " ▏▎▍▌▋▊▉"
_STYLES: dict[str, dict[str, Any]] = {
    "strong": {"bold": True},
    "faint": {"dim": True},
    "type": {"fg": "cyan"},
    "bar": {"fg": "blue"},
    "good": {"fg": "green"},
    "gone": {"fg": "red"},
    "notable": {"fg": "yellow"},
    "bad": {"fg": "red", "bold": True},
}


def is_terminal() -> bool:
    return sys.stdout.isatty()


def terminal_width() -> int:
    return shutil.get_terminal_size((100, 24)).columns


def styled(text: str, style: str) -> str:
    """`click.echo` takes the colours out again unless it writes to a terminal."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return click.style(text, **_STYLES[style]) if text and style and not is_plain else text


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cropped(text: str, width: int) -> str:
    if width_of(text) <= width:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, max(width - 1, 0)) + "…"


def bar(fraction: float, width: int = 10) -> str:
    whole, eighths = divmod(round(8 * width * fraction), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip()


class Text(NamedTuple):
    """Text that is safe to print, with the name of its style."""

    text: str = ""
    style: str = ""


class Line(NamedTuple):
    """`branches` and `name` fill the first column, and `cells` the others, by their titles.

    `value` takes the place of the cells. `remark` follows them, and is never cut short.
    """

    branches: str
    name: Text
    cells: dict[str, Text]
    value: Text = Text()
    remark: Text = Text()


class Table:
    """`columns` maps titles to `"<"` or `">"`. Those in `spare` go, in order, until it fits.

    If it still does not, `fits` is false, and the longest names get lines of their own.
    """

    def __init__(self, lines: list[Line], columns: dict[str, str], spare: Sequence[str]) -> None:
        self._lines, self._sides, self._room = lines, columns, terminal_width()
        aligned = [line for line in lines if line.cells or line.value.text] or lines
        names = [width_of(line.branches + line.name.text) for line in aligned]
        self._first = min(max(names, default=0), self._room * 3 // 5)
        self._widths = {}
        for title in columns:
            texts = {line.cells[title].text for line in lines if title in line.cells}
            if any(texts):
                self._widths[title] = max(map(width_of, [title, *texts]))
        for title in spare:
            if self._room_for_names() < self._first:
                self._widths.pop(title, None)
        self.fits = self._room_for_names() >= self._first
        self._first = min(self._first, max(self._room_for_names(), _NARROWEST))

    def _room_for_names(self) -> int:
        return self._room - sum(len(_GAP) + width for width in self._widths.values())

    def __iter__(self) -> Iterator[str]:
        if self._widths:
            titles = {title: Text(title, "faint") for title in self._widths}
            yield from self._drawn(Line("", Text(), titles))
        for line in self._lines:
            yield from self._drawn(line)

    def _drawn(self, line: Line) -> Iterator[str]:
        """A name that is too long for its column gets a line to itself, and so does a remark."""
        start = styled(line.branches, "faint") + styled(*line.name)
        used = width_of(line.branches + line.name.text)
        if used > self._first and line.cells:
            yield start
            start, used = "", 0
        row = start + " " * (self._first - used) + self._cells(line)
        if line.value.text:
            room = max(self._room - width_of(click.unstyle(row)) - len(_GAP), _NARROWEST)
            row += _GAP + styled(cropped(line.value.text, room), line.value.style)
        if line.remark.text:
            if width_of(click.unstyle(row) + _GAP + line.remark.text) > self._room:
                yield row.rstrip()
                row = styled(line.branches.replace("├─", "│ ").replace("└─", "  "), "faint")
            row += _GAP + styled(*line.remark)
        yield row.rstrip()

    def _cells(self, line: Line) -> str:
        drawn = ""
        for title, width in self._widths.items():
            cell = line.cells.get(title, Text())
            padding = " " * (width - width_of(cell.text))
            before, after = (padding, "") if self._sides[title] == ">" else ("", padding)
            drawn += _GAP + before + styled(*cell) + after
        return drawn.rstrip()
