"""NumPy's basic indexing, on a view of a file."""

from __future__ import annotations

import operator
from typing import Any

from tensorkeep._native import TensorView


def is_basic(index: tuple[Any, ...]) -> bool:
    """Whether the index selects a view: integers, slices, `...` and None."""

    def is_integer(item: Any) -> bool:
        is_mask = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))
        return hasattr(item, "__index__") and not is_mask and not getattr(item, "ndim", 0)

    return all(
        item is None or item is ... or isinstance(item, slice) or is_integer(item) for item in index
    )


def select(view: TensorView, index: tuple[Any, ...]) -> tuple[TensorView, list[int]]:
    """The selected view, and the dimensions of it that a negative step wants reversed."""
    shape = view.shape
    order: list[int | None] = []
    reversed_dimensions = []
    dimension = 0
    for item in _without_ellipsis(index, len(shape)):
        if item is None:
            order.append(None)
            continue
        size = shape[dimension]
        if isinstance(item, slice):
            picked = range(size)[item]
            if picked.step < 0:
                picked = picked[::-1]
                reversed_dimensions.append(len(order))
            start, step = picked.start if picked else 0, picked.step if len(picked) > 1 else 1
            view = view.narrow(dimension, start, len(picked), step)
            order.append(dimension)
        else:
            position = operator.index(item)
            if not -size <= position < size:
                raise IndexError(
                    f"index {position} is outside dimension {dimension} of size {size}"
                )
            view = view.narrow(dimension, position % size, 1, 1)
        dimension += 1
    return view.arrange(order), reversed_dimensions


def _without_ellipsis(index: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    ellipses = [position for position, item in enumerate(index) if item is ...]
    missing = ndim - sum(item is not None and item is not ... for item in index)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if missing < 0:
        raise IndexError(f"too many indices for a tensor with {ndim} dimensions")
    at = ellipses[0] if ellipses else len(index)
    return (*index[:at], *[slice(None)] * missing, *index[at + 1 :])
