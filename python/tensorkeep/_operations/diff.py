"""Compares two checkpoints."""

from __future__ import annotations

import bisect
import itertools
import math
import reprlib
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple, SupportsFloat

from tensorkeep import _native
from tensorkeep._errors import first_few, printable, warn
from tensorkeep._frameworks.views import is_instance, is_numpy
from tensorkeep._native import Progress, TensorView
from tensorkeep._operations import folders, wording
from tensorkeep._operations.changes import (
    Change,
    Diff,
    FolderDiff,
    TensorChange,
    largest_first,
    with_remark,
)
from tensorkeep._operations.essence import Essences, kind_of
from tensorkeep._operations.files import Source
from tensorkeep._operations.locations import OptionsOfTwo, Path, locate_both
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.selecting import Selection, Selector
from tensorkeep._pickling.trust import Trusted
from tensorkeep._values import contents, flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.tensor_loader import Framework, naming_errors

# These hold tensors under flat names and nothing else, so the form of a tree does not count.
_FLAT_FORMATS = frozenset({"safetensors", "sharded"})


# The relative and the absolute one.
Tolerances = tuple[float, float]


class Comparison(NamedTuple):
    """A `Diff`, with how many names are tensors on both sides, and how many of those changed."""

    diff: Diff
    tensors: int
    changed_tensors: int

    def summary(self) -> str:
        only_in_a, only_in_b, changed = self.diff
        parts = [f"{self.changed_tensors:,} of {wording.counted(self.tensors, 'tensor')} changed"]
        if others := len(changed) - self.changed_tensors:
            parts[0] += f", and {wording.counted(others, 'other value')}"
        for side, only in ("A", only_in_a), ("B", only_in_b):
            parts += [f"{len(only):,} only in {side}"] if only else []
        return "; ".join(parts)


def diff(
    a: Source,
    b: Source,
    *,
    rtol: float = 0,
    atol: float = 0,
    select: Selection | None = None,
    key: bytes | tuple[bytes | None, bytes | None] | None = None,
    storage_options: OptionsOfTwo = None,
    registry: Any = None,
    verify: bool | None = None,
    base: Path | None = None,
    trusted: Trusted = (),
    framework: Framework = "numpy",
) -> Diff:
    """Compares tensors and other values by dotted name, across formats and in bounded memory.

    Tensors of one dtype are compared bit by bit. With `rtol` or `atol`, elements and Python floats
    count as equal if `|a - b| <= atol + rtol * |b|`, or if both are NaN; another dtype is still a
    difference. `select` picks names as in `convert`, and must match some. The changes come by their
    `relative_change`, the largest first.

    Strides, ties, `requires_grad` and a file's metadata do not count. Modules' versions count where
    both sides have them, and nesting counts unless one side is a flat table of tensors.
    Objects are compared as they were saved, and none is built. Of a folder, only the
    checkpoint that `open` gives is compared, and a warning names the others. `key` may be a pair
    with one for each side, and `None` for a side that is not encrypted. So may `storage_options`.
    The other options are those of `open`; `trusted` and `framework` make no difference here.
    """
    a, b = locate_both(a, b, storage_options)
    options = {"registry": registry, "verify": verify, "base": base}
    found = compare(a, b, key, Progress(), options, (rtol, atol), select).diff
    if isinstance(found, FolderDiff):
        warn(printable(f"diff did not compare {first_few(list(found.left_out), ', ')}"))
    return found


def compare(
    a: Source,
    b: Source,
    key: Any,
    progress: Progress,
    options: dict[str, Any],
    tolerances: Tolerances,
    select: Selection | None,
) -> Comparison:
    tolerances = _checked("rtol", tolerances[0]), _checked("atol", tolerances[1])
    selector = Selector(select)
    key_a, key_b = key if isinstance(key, tuple) else (key, key)
    # Nothing is trusted: a built object may hide its content, where its record shows all of it.
    with (
        Checkpoint(a, key=key_a, **options) as first,
        Checkpoint(b, key=key_b, **options) as second,
    ):
        formats = {first.format, second.format}
        is_flat = bool(formats & _FLAT_FORMATS)
        is_whole = not is_flat and (len(formats) == 1 or "dcp" not in formats)
        left, right = _Side(first, is_whole), _Side(second, is_whole)
        chosen = selector.some_among(left.values | right.values)
        shared = [name for name in left.values if name in right.values and name in chosen]
        tensors = (left.values[name] for name in shared)
        progress.expect(sum(value.nbytes for value in tensors if isinstance(value, LazyTensor)))
        distant = (
            _views_to_compare(left, right, shared) if first._is_remote or second._is_remote else ()
        )
        with naming_errors([first._parts[1], second._parts[1]]), _native.ReadAhead(*distant):
            values = _Values(left, right, tolerances, progress)
            changes = {name: values.compare(name) for name in shared}
            notes = [] if is_flat else list(_changes_of_form(left, right, is_whole))
    noted = selector.among(dict(notes))
    for name, note in notes:
        if name in noted:
            changes[name] = with_remark(changes.get(name), note)
    found = Diff(
        [name for name in left.values if name not in right.values and name in chosen],
        [name for name in right.values if name not in left.values and name in chosen],
        largest_first({name: change for name, change in changes.items() if change}),
    )
    left_out = [str(member.path) for source in (a, b) for member in folders.left_out_of(source)]
    if left_out:
        found = FolderDiff(*found)
        found.left_out = list(dict.fromkeys(left_out))
    return Comparison(found, len(values.tensors), len(values.tensors & found.changed.keys()))


def _checked(option: str, tolerance: Any) -> float:
    if isinstance(tolerance, str) or not isinstance(tolerance, SupportsFloat):
        raise TypeError(f"{option} must be a number, not {type(tolerance).__name__}")
    if not 0 <= float(tolerance) < math.inf:
        raise ValueError(f"{option} must be finite and not negative, not {tolerance}")
    return float(tolerance)


class _Side:
    """One checkpoint by dotted name: its `values`, and the `holders` that may have others inside.

    `is_whole` says whether both formats can keep a tensor's attributes.
    """

    def __init__(self, checkpoint: Checkpoint, is_whole: bool) -> None:
        self._is_whole = is_whole
        self._first_names: dict[int, str] = {}
        self.essences = Essences(self._first_names)
        # For each name of an object that was not entered again, the name that it has already.
        self.repeats: dict[str, str] = {}
        values, holders, tree = [], [], checkpoint.tree
        self.is_table = isinstance(tree, dict) and all(
            isinstance(value, LazyTensor | TensorParts) for value in tree.values()
        )
        with checkpoint._blaming():
            for name, node in names.walk(tree, lambda _: True, self._inside):
                is_leaf = type(node) in names.SCALARS or names.children(node) is None
                is_empty = not is_leaf and _is_empty(node) and node is not tree
                if is_leaf or is_empty or isinstance(node, Opaque):
                    values.append((name, node))
                if not is_leaf or type(node) is LazyTensor:
                    holders.append((name, node))
                if not is_leaf:
                    self._note_visit(name, node)
        self.values, self.holders = names.unique(values), names.unique(holders)

    def _inside(self, node: Any, first_visit: bool) -> names.Children | None:
        inside = contents.values_in(node, first_visit)
        if inside is None:
            return None
        if type(node) is LazyTensor and not self._is_whole:
            return flat.lazy_tensors_among(inside, node)
        return itertools.chain(inside, flat.lazy_tensors_among(contents.unnamed_in(node)))

    def _note_visit(self, name: str, node: Any) -> None:
        if id(node) not in self._first_names:
            self._first_names[id(node)] = name
            return
        first = self._first_names[id(node)]
        is_object = type(node) is Opaque and node.args is not None
        if is_object or not first or name.startswith(f"{first}."):
            self.repeats[name] = first

    def keys(self, node: Any) -> dict[str, dict[str, Any]]:
        """For each text that keys have in a name, those keys by their digests."""
        found: dict[str, dict[str, Any]] = {}
        for key in contents.keys_of(node):
            found.setdefault(names.key_text(key), {})[self.essences.digest(key)] = key
        return found


def _views_to_compare(left: _Side, right: _Side, shared: list[str]) -> list[Sequence[TensorView]]:
    """Each side's views, in the order in which they will be read."""
    views = ((flat.dense_view(left.values[n]), flat.dense_view(right.values[n])) for n in shared)
    pairs = [(a, b) for a, b in views if a is not None and b is not None and a.shape == b.shape]
    return list(zip(*pairs, strict=True))


def _is_empty(node: Any) -> bool:
    return isinstance(node, Sized) and not isinstance(node, Opaque) and _length(node) == 0


def _length(node: Any) -> int:
    return int(node.size) if is_numpy(node) else len(node)


def _changes_of_form(left: _Side, right: _Side, is_whole: bool) -> Iterator[tuple[str, str]]:
    """What dotted names do not show: the types of containers and of keys, and what is shared."""
    if is_whole and not (left.is_table or right.is_table):
        yield from ((name, f"{kind} -> dotted keys") for name, kind in _nested_only_in(left, right))
        yield from ((name, f"dotted keys -> {kind}") for name, kind in _nested_only_in(right, left))
    for name, a in left.holders.items():
        if name not in right.holders:
            continue
        b = right.holders[name]
        for note in _changes_of_version(a, b):
            yield f"{name}._metadata" if name else "_metadata", note
        is_compared = name in left.values and not (type(a) is type(b) is LazyTensor)
        if is_whole and not is_compared and kind_of(a) != kind_of(b):
            yield name, f"{kind_of(a)} -> {kind_of(b)}"
        targets = left.repeats.get(name), right.repeats.get(name)
        if targets[0] != targets[1]:
            old, new = ("its own" if at is None else f"the same as {at!r}" for at in targets)
            yield name, f"{old} -> {new}"
        if {*map(type, contents.keys_of(a)), *map(type, contents.keys_of(b))} <= {str}:
            continue
        new_keys = right.keys(b)
        for text, old_keys in left.keys(a).items():
            if list(old_keys) != list(new_keys.get(text, old_keys)):
                old, new = (
                    ", ".join(map(_shown, at.values())) for at in (old_keys, new_keys[text])
                )
                yield f"{name}.{text}" if name else text, f"key {old} -> {new}"


def _nested_only_in(side: _Side, other: _Side) -> Iterator[tuple[str, str]]:
    """The name and kind of each container whose values the other side has under dotted keys."""
    own = [name for name in side.holders if name not in other.holders and name not in side.values]
    shared = sorted(side.values.keys() & other.values.keys()) if own else []
    for name in own:
        position = bisect.bisect_left(shared, f"{name}.")
        if position < len(shared) and shared[position].startswith(f"{name}."):
            yield name, kind_of(side.holders[name])


def _changes_of_version(a: Any, b: Any) -> Iterator[str]:
    """A module loads its state according to the version that the state dict has for it."""
    old, new = _versions_in(a), _versions_in(b)
    for module, version in old.items():
        if new.get(module, version) != version:
            yield f"version of {_shown(module)} {_shown(version)} -> {_shown(new[module])}"


def _versions_in(node: Any) -> dict[Any, Any]:
    metadata = getattr(node, "_metadata", None) if isinstance(node, dict) else None
    entries = metadata.items() if isinstance(metadata, dict) else ()
    found = ((name, entry.get("version")) for name, entry in entries if isinstance(entry, dict))
    return {name: version for name, version in found if type(version) in names.SCALARS}


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return f"<{type(value).__name__} with too many digits to show>"


class _Values:
    """Compares the values that both sides have. `tensors` collects the names of the dense ones."""

    def __init__(
        self, left: _Side, right: _Side, tolerances: Tolerances, progress: Progress
    ) -> None:
        self._left, self._right = left, right
        self._tolerances, self._progress = tolerances, progress
        self._verified: set[int | None] = set()
        self.tensors: set[str] = set()

    def compare(self, name: str) -> Change | None:
        a, b = self._left.values[name], self._right.values[name]
        view_a, view_b = flat.dense_view(a), flat.dense_view(b)
        if view_a is not None and view_b is not None:
            self.tensors.add(name)
            return self._compare_tensors(view_a, view_b)
        if view_a is None and view_b is None and self._are_same(a, b):
            return None
        old, new = _shown(a), _shown(b)
        return Change(f"{old} -> {new}" if old != new else f"{old} has other content")

    def _are_same(self, a: Any, b: Any) -> bool:
        rtol, atol = self._tolerances
        is_float = isinstance(a, float | complex) or is_instance(a, "numpy", "inexact")
        if (rtol or atol) and is_float and type(a) is type(b):
            x, y = complex(a), complex(b)
            distance = math.hypot(x.real - y.real, x.imag - y.imag)
            if math.isfinite(distance) and distance <= atol + rtol * math.hypot(y.real, y.imag):
                return True
        return bool(self._left.essences.of(a) == self._right.essences.of(b))

    def _compare_tensors(self, a: TensorView, b: TensorView) -> Change | None:
        if a.shape != b.shape:
            return Change(f"shape {a.shape} -> {b.shape}")
        notes = [] if a.dtype == b.dtype else [f"dtype {a.dtype.name} -> {b.dtype.name}"]
        if a.has_data != b.has_data:
            notes.append("only one has data")
        remarks = ", ".join(notes)
        is_comparable = a.dtype == b.dtype or flat.has_casts(a.dtype, b.dtype)
        if not (a.has_data and b.has_data and is_comparable):
            return Change(remarks) if notes else None
        count, largest, relative = self._measure(a, b)
        if not count:
            return Change(remarks, 0, largest) if notes else None
        elements, amount = (
            math.prod(a.shape),
            "" if largest is None else f", by up to {largest:.6g}",
        )
        description = ", ".join([*notes, f"{count:,} of {elements:,} elements differ{amount}"])
        if relative is None:
            return Change(description, count, largest)
        change = TensorChange(description, count, largest)
        change._relative_change, change.elements, change.remarks = relative, elements, remarks
        return change

    def _measure(self, a: TensorView, b: TensorView) -> tuple[int, float | None, float | None]:
        # Checking a view reads all of its storage, which many views may share.
        storages = {a.storage_id, b.storage_id}
        verify = not storages <= self._verified
        found = _native.measure_change(a, b, self._tolerances, verify, self._progress)
        if a.nbytes():
            self._verified |= storages
        return found
