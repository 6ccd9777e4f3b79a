"""Warns when `dtype=` turns finite values into infinite ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import first_few, printable, warn
from tensorkeep._values import flat


@contextlib.contextmanager
def watching_overflow(
    cast: _native.dtype | None, named_values: Callable[[], Mapping[str, Any]]
) -> Iterator[None]:
    """The tensors are read a second time, to find their names, only if a cast has overflowed."""
    before = _native.overflow_count()
    yield
    if cast is None or _native.overflow_count() == before:
        return
    names = [
        printable(repr(name))
        for name, value in named_values().items()
        if (view := flat.dense_view(value)) is not None and view.named(name).overflows(cast)
    ]
    if names:
        warn(f"the cast to {cast.name} made finite values infinite in {first_few(names, ', ')}")
