"""Compares two checkpoints."""

from __future__ import annotations

import reprlib
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._checkpoint import flat, names
from tensorkeep._checkpoint.files import Source
from tensorkeep._checkpoint.lazy import LazyTensor
from tensorkeep._checkpoint.loader import naming_errors
from tensorkeep._checkpoint.opaque import Opaque
from tensorkeep._checkpoint.parts import TensorParts
from tensorkeep._checkpoint.reading import Checkpoint
from tensorkeep._checkpoint.views import is_numpy
from tensorkeep._errors import printable
from tensorkeep._native import Progress, TensorView


class Change(NamedTuple):
    """How one value differs. The numbers are given for tensors whose elements were compared."""

    description: str
    differing_elements: int | None = None
    max_abs_difference: float | None = None


class Diff(NamedTuple):
    """The differences between two checkpoints, by dotted name. It is true if there are any."""

    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, Change]

    @property
    def identical(self) -> bool:
        return not self

    def __bool__(self) -> bool:
        return bool(self.only_in_a or self.only_in_b or self.changed)

    def __str__(self) -> str:
        lines = [f"- {name}" for name in self.only_in_a] + [f"+ {name}" for name in self.only_in_b]
        lines += [f"~ {name}: {change.description}" for name, change in self.changed.items()]
        return "\n".join(map(printable, lines)) or "no differences"


def diff(
    a: Source,
    b: Source,
    *,
    key: bytes | tuple[bytes | None, bytes | None] | None = None,
    _progress: Progress | None = None,
    **open_options: Any,
) -> Diff:
    """Compares tensors and other values by dotted name, across formats and in bounded memory.

    Tensors of one dtype are compared bit by bit. Strides, ties and metadata do not count. `key` may
    be a pair with one for each side, and `None` for a side that is not encrypted.
    """
    progress = _progress or Progress()
    key_a, key_b = key if isinstance(key, tuple) else (key, key)
    with (
        Checkpoint(a, key=key_a, **open_options) as first,
        Checkpoint(b, key=key_b, **open_options) as second,
    ):
        left, right = _values(first), _values(second)
        shared = [name for name in left if name in right]
        progress.expect(
            sum(left[name].nbytes for name in shared if isinstance(left[name], LazyTensor))
        )
        with naming_errors([first._parts[1], second._parts[1]]):
            verified: set[int | None] = set()
            changes = {
                name: _compare(left[name], right[name], verified, progress) for name in shared
            }
    return Diff(
        [name for name in left if name not in right],
        [name for name in right if name not in left],
        {name: change for name, change in changes.items() if change},
    )


def _values(checkpoint: Checkpoint) -> dict[str, Any]:
    def counts(node: Any) -> bool:
        is_empty = (
            isinstance(node, dict | list | tuple) and not node and node is not checkpoint.tree
        )
        return is_empty or isinstance(node, Opaque) or names.children(node) is None

    with checkpoint._blaming():
        return names.unique(names.walk(checkpoint.tree, counts)) | checkpoint.tensors


def _compare(a: Any, b: Any, verified: set[int | None], progress: Progress) -> Change | None:
    left, right = flat.dense_view(a), flat.dense_view(b)
    if left is not None and right is not None:
        return _compare_tensors(left, right, verified, progress)
    if left is None and right is None and _essence(a) == _essence(b):
        return None
    return Change(f"{reprlib.repr(a)} -> {reprlib.repr(b)}")


def _essence(value: Any) -> Any:
    """What must be equal. An object's contents are compared under names of their own."""
    if isinstance(value, TensorParts):
        return value.kind, value.shape
    if isinstance(value, Opaque):
        return value.qualname, value.args is None
    if is_numpy(value) or hasattr(value, "dtype"):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, str | bytes | int):
        return type(value), value
    # Unlike `==`, this finds a NaN equal to itself.
    return type(value), value.getvalue() if hasattr(value, "getvalue") else repr(value)


def _compare_tensors(
    a: TensorView, b: TensorView, verified: set[int | None], progress: Progress
) -> Change | None:
    if a.shape != b.shape:
        return Change(f"shape {a.shape} -> {b.shape}")
    notes = [] if a.dtype == b.dtype else [f"dtype {a.dtype.name} -> {b.dtype.name}"]
    if a.has_data != b.has_data:
        notes.append("only one has data")
    if not (a.has_data and b.has_data and (a.dtype == b.dtype or flat.has_casts(a.dtype, b.dtype))):
        return Change(", ".join(notes)) if notes else None
    # Checking a view reads all of its storage, which many views may share.
    storages = {a.storage_id, b.storage_id}
    count, largest = _native.compare_views(a, b, not storages <= verified, progress)
    if a.nbytes():
        verified |= storages
    if count:
        amount = "" if largest is None else f", by up to {largest:.6g}"
        notes.append(f"{count:,} of {a.nbytes() // a.dtype.itemsize:,} elements differ{amount}")
    return Change(", ".join(notes), count, largest) if notes else None
