"""Draws a checkpoint's tree for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkeep._cli.figures import MOMENTS, Measured, moments_of, sparkline
from tensorkeep._cli.table import Line, Table, Text, bar
from tensorkeep._operations import wording
from tensorkeep._operations.folding import Row

_COLUMNS = {"dtype": "<", "shape": "<", "params": ">", "size": ">", "share": "<"}
_COLUMNS |= dict.fromkeys(MOMENTS, ">") | {"histogram": "<", "NaNs": ">", "infs": ">"}


def tree_table(root: Row, measured: Measured) -> Table:
    """The fullest table that fits the terminal."""
    lines = list(_Lines(root, measured, 1))
    dtypes = {line.cells["dtype"].text for line in lines if "dtype" in line.cells}
    if measured:
        table = Table(lines, _COLUMNS, ("size", "params", "dtype"))
        if table.fits:
            return table
        return Table(
            list(_Lines(root, measured, 2)), _COLUMNS, ("size", "params", "dtype", "shape")
        )
    if len(dtypes) == 1 and not Table(lines, _COLUMNS, ()).fits:
        # The one dtype moves into the title of the shapes.
        title = f"shape, {dtypes.pop()}"
        for line in lines:
            if "shape" in line.cells:
                line.cells[title] = line.cells["shape"]
        return Table(lines, {title: "<", "params": ">", "size": ">", "share": "<"}, ["share"])
    return Table(lines, _COLUMNS, ["share"])


class _Lines:
    def __init__(self, root: Row, measured: Measured, bins_per_bar: int) -> None:
        self._root, self._measured, self._bins_per_bar = root, measured, bins_per_bar

    def __iter__(self) -> Iterator[Line]:
        root = self._root
        if root.children and not (root.summary() or root.members[0].is_tensor):
            for child in root.children:
                yield from self._lines(child, "", "")
            if root.left_out:
                yield Line("", Text(root.rest(), "faint"), {})
        else:
            yield from self._lines(root._replace(label="(all)"), "", "")

    def _lines(self, row: Row, branches: str, indent: str) -> Iterator[Line]:
        yield self._line(row, branches)
        for child in row.children:
            is_last = child is row.children[-1] and not row.left_out
            own, below = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
            yield from self._lines(child, indent + own, indent + below)
        if row.left_out:
            yield Line(indent + "└─ ", Text(row.rest(), "faint"), {})

    def _line(self, row: Row, branches: str) -> Line:
        node, remark = row.members[0], Text(row.remark(), "notable")
        is_holder = bool(node.children) and not node.is_tensor
        name = Text(row.label, "strong" if is_holder else "")
        if not (row.totals.tensors or node.is_tensor):
            return Line(branches, name, {}, Text(row.summary(), "good"), remark)
        cells = self._amounts(row, name.style if node.tied_to is None else "faint")
        if node.is_tensor:
            dtype, shape = row.dtype_and_shape()
            cells |= {"dtype": Text(dtype, "type"), "shape": Text(shape)}
        else:
            remark = Text(" ".join(filter(None, [row.summary(), row.remark()])), "faint")
            if not row.children:
                cells["shape"] = Text(wording.counted(row.totals.tensors, "tensor"), "faint")
        if found := self._measured.of(node, is_cut_off=not row.children):
            cells |= {title: Text(text) for title, text in moments_of(found).items()}
            cells["histogram"] = Text(sparkline(found.histogram, self._bins_per_bar), "bar")
            for title, count in ("NaNs", found.nans), ("infs", found.infinities):
                if count:
                    name, cells[title] = Text(row.label, "bad"), Text(f"{count:,}", "bad")
        return Line(branches, name, cells, remark=remark)

    def _amounts(self, row: Row, style: str) -> dict[str, Text]:
        totals = row.totals
        cells = {
            "params": Text(wording.count(totals.parameters), style),
            "size": Text(wording.size(totals.nbytes), style),
        }
        if not self._measured and row.members[0].tied_to is None:
            cells["share"] = Text(bar(totals.nbytes / max(self._root.totals.nbytes, 1)), "bar")
        return cells
