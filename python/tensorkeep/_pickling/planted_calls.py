"""Finds attributes through which a file could get a function called that it may only refer to.

Python and our own code look some methods up on an object, where an attribute takes their place.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep._frameworks.views import is_numpy, is_torch
from tensorkeep._values.opaque import attributes_in

# These name where an object came from, and nothing calls them.
_ORIGINS = frozenset({"__wrapped__", "__orig_class__", "__objclass__"})


def in_state_of(target: Any, state: Any) -> Iterator[tuple[str, Any]]:
    """The callable attributes that would act as special methods, or as a container's."""
    if is_torch(target):
        return in_tensor_state(state)
    if is_numpy(target):
        return _in_state(state, sys.modules["numpy"].ndarray)
    return _in_state(state, dict if isinstance(target, Mapping) else None)


def in_tensor_state(state: Any) -> Iterator[tuple[str, Any]]:
    return _in_state(state, getattr(sys.modules.get("torch"), "Tensor", None))


def _in_state(state: Any, base: type | None) -> Iterator[tuple[str, Any]]:
    attributes = attributes_in(state) or {}
    for name, value in dict.items(attributes):
        if callable(value) and isinstance(name, str):
            is_special = name.startswith("__") and name.endswith("__") and name not in _ORIGINS
            if is_special or callable(getattr(base, name, None)):
                yield name, value
