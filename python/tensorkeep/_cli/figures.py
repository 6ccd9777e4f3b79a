"""The figures of `inspect --stats`, as text and as JSON."""

from __future__ import annotations

import math
from typing import Any

from tensorkeep._cli.display import finite
from tensorkeep._native import Progress
from tensorkeep._operations.statistics import Histogram, Moments, Statistics, measure, pooled
from tensorkeep._operations.subtrees import Subtree
from tensorkeep._values.parts import TensorParts

MOMENTS = Moments._fields[1:]
_BARS = " ▁▂▃▄▅▆▇█"


class Measured(dict[Subtree, Statistics]):
    """The statistics of each dense tensor that has data, except the bytes of quantized blocks."""

    @classmethod
    def below(cls, root: Subtree, progress: Progress) -> Measured:
        blocks = {part for node in root.walk() if node.is_block_quantized for part in node.children}
        nodes = (node for node in root.walk() if node not in blocks)
        views = {node: node.view for node in nodes if node.view and node.view.has_data}
        return cls(zip(views, measure(list(views.values()), progress), strict=True))

    def of(self, node: Subtree, is_cut_off: bool) -> Statistics | None:
        """A subtree whose tensors are not shown has those of all of them together."""
        if not (self and node.children and is_cut_off):
            return self.get(node)
        distinct = {id(self[below]): self[below] for below in node.walk() if below in self}
        found = pooled(distinct.values()) if distinct else None
        # The mean of indices and values, or of codes and scales, would say nothing.
        has_parts = any(isinstance(below.value, TensorParts) for below in node.walk())
        return found._replace(moments=None) if found and has_parts else found


def moments_of(found: Statistics) -> dict[str, str]:
    if found.moments is None:
        return {}
    return dict(zip(MOMENTS, map(number, found.moments[1:]), strict=True))


def number(value: float) -> str:
    """Three digits, or all of them for an integer such as a count of steps."""
    if math.isnan(value):
        return "NaN"
    if value.is_integer() and abs(value) < 1e7:
        return str(int(value))
    if 999.5 <= abs(value) < 1e6:
        return f"{value:.0f}"
    text = f"{value:.1e}" if abs(value) < 1e-3 else f"{value:#.3g}".rstrip(".")
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def sparkline(histogram: Histogram | None, bins_per_bar: int = 1) -> str:
    """A bin with any value at all has a bar. A single bin is not drawn."""
    counts = histogram.counts if histogram else ()
    if len(counts) < 2:
        return ""
    step = bins_per_bar if len(counts) > 8 else 1
    bars = [sum(counts[start : start + step]) for start in range(0, len(counts), step)]
    highest = max(bars)
    return "".join(_BARS[-(-8 * bar // highest)] for bar in bars)


def as_json(found: Statistics) -> dict[str, Any]:
    moments = found.moments[1:] if found.moments else [None] * len(MOMENTS)
    facts: dict[str, Any] = dict(zip(MOMENTS, map(finite, moments), strict=True))
    start, width, counts = found.histogram or (0.0, 0.0, ())
    edges = [finite(start + bin * width) for bin in range(len(counts) + 1) if counts]
    histogram = {"edges": edges, "counts": counts}
    return facts | {"nans": found.nans, "infinities": found.infinities, "histogram": histogram}
