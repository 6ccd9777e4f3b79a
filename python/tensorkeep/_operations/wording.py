"""Sizes, counts and values in a few characters each."""

from __future__ import annotations

import reprlib
from typing import Any

from tensorkeep._frameworks.views import is_numpy

_ITEMS_SHOWN = reprlib.aRepr.maxlist


def size(nbytes: int) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def count(number: int) -> str:
    """As models' sizes are given: `768`, `2.4M`, `7.2B`."""
    return _scaled(number, ("", "k", "M", "B", "T"))


def _scaled(number: int, units: tuple[str, ...]) -> str:
    if number < 1000:
        return f"{number}{units[0]}"
    power = 1
    while power < len(units) - 1 and number >= 999.95 * 1000**power:
        power += 1
    return f"{number / 1000**power:.1f}{units[power]}"


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def percent(fraction: float) -> str:
    """A small fraction keeps its digits, and only the whole is `100%`."""
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return f"{100 * fraction:,.0f}%" if 9.99 < fraction < 1e4 else f"{100 * fraction:.3g}%"


def non_finite(nans: int, infinities: int) -> str:
    """Empty if there are none."""
    found = [counted(nans, "NaN")] if nans else []
    found += [counted(infinities, "infinity", "infinities")] if infinities else []
    return " and ".join(found)


def brief(value: Any) -> str:
    """A short `repr`, which says how long a long sequence is."""
    if type(value) is int and value.bit_length() > 4096:
        return f"an int of {value.bit_length()} bits"
    if is_numpy(value) and value.ndim == 1:
        start, length = value[: _ITEMS_SHOWN + 1].tolist(), len(value)
    else:
        start, length = value, len(value) if isinstance(value, list | tuple) else 0
    try:
        text = reprlib.repr(start)
    except ValueError:
        text = f"<{type(value).__name__} with too many digits to show>"
    return f"{length:,} items: {text}" if length > _ITEMS_SHOWN else text
