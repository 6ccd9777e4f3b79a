"""torch's weak references to storages, as checked numbers in place of raw addresses."""

from __future__ import annotations

import weakref
from typing import Any

from tensorkeep._native import UntypedStorage

# One entry for each `_weak_ref()` not yet freed. List operations are atomic, so no lock is needed.
_references: dict[int, list[weakref.ref[UntypedStorage]]] = {}


def acquire(storage: Any) -> int:
    handle: int = storage._cdata
    _references.setdefault(handle, []).append(weakref.ref(storage.untyped()))
    return handle


def resolve(handle: int) -> UntypedStorage | None:
    return _held(handle)[0]()


def release(handle: int | None) -> None:
    if handle is not None:
        held = _held(handle)
        held.pop()
        if not held:
            _references.pop(handle, None)


def _held(handle: int) -> list[weakref.ref[UntypedStorage]]:
    if not isinstance(handle, int) or not (held := _references.get(handle)):
        raise RuntimeError(f"{handle!r} is not a weak reference from _weak_ref(), or was freed")
    return held
