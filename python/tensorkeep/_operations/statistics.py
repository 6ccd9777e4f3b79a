"""What the values of each tensor are like."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorkeep import _native
from tensorkeep._native import Progress, TensorView


class Moments(NamedTuple):
    """Of the finite values. `std` is the root of their mean squared distance from the mean."""

    finite: int
    min: float
    max: float
    mean: float
    std: float


class Histogram(NamedTuple):
    """Bin `i` counts the values from `start + i * width` up to, but without, the next bin's."""

    start: float
    width: float
    counts: Sequence[int]


class Statistics(NamedTuple):
    nans: int
    infinities: int
    moments: Moments | None
    histogram: Histogram | None


def measure(views: Sequence[TensorView], progress: Progress) -> list[Statistics]:
    """Reads views that have data in one parallel pass, and each tie once."""
    firsts = _native.first_of_ties(views)
    distinct = list(dict.fromkeys(firsts))
    described = _native.describe_views([views[position] for position in distinct], progress)
    found = {
        position: Statistics(nans, infinities, Moments(*moments), Histogram(*bins))
        if moments
        else Statistics(nans, infinities, None, None)
        for position, ((nans, infinities), moments, bins) in zip(distinct, described, strict=True)
    }
    return [found[first] for first in firsts]


def pooled(parts: Iterable[Statistics]) -> Statistics:
    """Of several tensors' values taken together. It has no histogram."""
    parts = list(parts)
    counts = sum(part.nans for part in parts), sum(part.infinities for part in parts)
    each = [part.moments for part in parts if part.moments]
    if not each:
        return Statistics(*counts, None, None)
    finite = sum(part.finite for part in each)
    low, high = min(part.min for part in each), max(part.max for part in each)
    mean = min(max(sum(part.finite / finite * part.mean for part in each), low), high)
    spreads = (math.sqrt(p.finite / finite) * math.hypot(p.std, p.mean - mean) for p in each)
    return Statistics(*counts, Moments(finite, low, high, mean, math.hypot(*spreads)), None)
