"""Which tensors a conversion keeps, what it calls them, and which of them it does not cast."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from tensorkeep._errors import MismatchError, first_few, printable, warn
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._native import TensorView
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._values import contents, flat, names
from tensorkeep._values.lazy import LazyTensor

Selection = str | Iterable[str] | Callable[[str], bool]
Pattern = str | re.Pattern[str]
Renaming = Mapping[Any, str] | Iterable[tuple[Pattern, str]] | Callable[[str], str]


def tensors_in(tree: Any) -> dict[str, Any]:
    """Every tensor by its dotted name. One that is made of several others counts as one."""

    def inside(node: Any, first_visit: bool) -> names.Children | None:
        return None if flat.is_composite(node) else contents.everything_in(node, first_visit)

    def is_tensor(node: Any) -> bool:
        return flat.is_composite(node) or flat.dense_view(node) is not None

    return names.unique(names.walk(tree, is_tensor, inside))


def stored_order(view: TensorView) -> list[int]:
    """The dimensions from the slowest in the storage to the fastest."""
    strides = view.strides
    dimensions = range(len(strides))
    return sorted(dimensions, key=lambda axis: -strides[axis]) if all(strides) else [*dimensions]


def place_of(view: TensorView) -> Hashable:
    """Equal for views that read the same values from the same bytes of a file."""
    storage = view.storage_id or object()
    return storage, view.offset, view.shape, view.strides, view.dtype, view.conj, view.neg


def _under(pattern: str, known: Collection[str]) -> set[str]:
    """The names that match the glob, or that start with a part that does."""
    matches = {*fnmatch.filter(known, pattern), *fnmatch.filter(known, pattern + ".*")}
    return matches | {name for name in known if f"{name}.".startswith(pattern + ".")}


class Filter:
    """An option that picks names. It remembers the patterns that have matched nothing so far."""

    def __init__(self, option: str, selection: Selection) -> None:
        self.option = option
        self._function = selection if callable(selection) else None
        given = [] if callable(selection) else selection
        is_one = isinstance(given, str) or not isinstance(given, Iterable)
        self.patterns: list[Any] = [given] if is_one else list(given)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"{option} takes a glob, several globs, or a function of the name")
        self.unmatched = dict.fromkeys(self.patterns)

    def among(self, known: Collection[str]) -> set[str]:
        if self._function:
            return set(filter(self._function, known))
        chosen: set[str] = set()
        for pattern in self.patterns:
            if matches := _under(pattern, known):
                self.unmatched.pop(pattern, None)
            chosen |= matches
        return chosen


class _Renamer:
    """The `rename` option. Each rule works on the result of the one before."""

    option = "rename"

    def __init__(self, rename: Renaming) -> None:
        self._function = rename if callable(rename) else None
        rules = () if callable(rename) else rename
        rules = rules.items() if isinstance(rules, Mapping) else rules
        self._rules = [self._checked(rule) for rule in rules]
        self.unmatched = dict.fromkeys(pattern.pattern for pattern, _ in self._rules)

    @staticmethod
    def _checked(rule: Any) -> tuple[re.Pattern[str], str]:
        if not isinstance(rule, tuple | list) or len(rule) != 2:
            raise TypeError("rename takes a dict of regular expressions to text, or a function")
        try:
            pattern = re.compile(rule[0])
            pattern.sub(rule[1], "")
        except (re.error, IndexError) as error:
            raise ValueError(f"cannot rename {rule[0]!r} to {rule[1]!r}: {error}") from None
        if not pattern.pattern:
            raise ValueError("an empty pattern matches between all letters; '^' adds a prefix")
        return pattern, rule[1]

    def __call__(self, old: str) -> str:
        new = self._function(old) if self._function else old
        for pattern, replacement in self._rules:
            new, count = pattern.subn(replacement, new)
            if count:
                self.unmatched.pop(pattern.pattern, None)
        if not isinstance(new, str):
            raise TypeError(f"rename must give text, and gave {new!r} for {old!r}")
        if not new:
            raise MismatchError(f"rename leaves {old!r} without a name")
        return new


class Edits:
    """The checked options of `convert` that are about names."""

    def __init__(
        self,
        prefix: str,
        select: Selection | None,
        exclude: Selection | None,
        rename: Renaming | None,
        keep_dtype: Selection | None,
        drop_non_tensors: bool,
    ) -> None:
        if not isinstance(prefix, str | None):
            raise TypeError(f"prefix must be text, not {type(prefix).__name__}")
        self._prefix = prefix.removesuffix(".") + "." if prefix else ""
        self._select = None if select is None else Filter("select", select)
        self._exclude = Filter("exclude", exclude) if exclude else None
        self._rename = _Renamer(rename) if rename else None
        self._keep_dtype = Filter("keep_dtype", keep_dtype) if keep_dtype else None
        self._flattens = bool(self._select or self._exclude or self._rename or drop_non_tensors)

    @property
    def spares_some(self) -> bool:
        return self._keep_dtype is not None

    def __bool__(self) -> bool:
        return bool(self._flattens or self._prefix or self._keep_dtype)

    def chosen_in(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The tensors to keep, by their names without the prefix."""
        with checkpoint._blaming():
            tensors = self._under_prefix(tensors_in(checkpoint.tree))
            excluded = self._exclude.among(tensors) if self._exclude else set()
            if self._select:
                tensors = self._selected(tensors, checkpoint, self._select)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in excluded}
            if not tensors and self._flattens:
                raise MismatchError("no tensor would be left to write")
        return tensors

    def _under_prefix(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if not (prefix := self._prefix):
            return tensors
        found = {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}
        if not found:
            starts = [*map(repr, dict.fromkeys(name.partition(".")[0] for name in tensors))]
            cause = f"no tensor lies under prefix={prefix[:-1]!r}"
            raise MismatchError(f"{cause}; the names start with {first_few(starts, ', ')}")
        return found

    def _selected(
        self, tensors: dict[str, Any], checkpoint: Checkpoint, select: Filter
    ) -> dict[str, Any]:
        select.unmatched = dict.fromkeys(select.patterns)
        chosen = select.among(tensors)
        found = {name: tensor for name, tensor in tensors.items() if name in chosen}
        for pattern in select.unmatched:
            # A part of a composite tensor, such as a shard, can be had by its exact name.
            if (part := checkpoint.tensors.get(self._prefix + pattern)) is None:
                raise MismatchError(
                    f"no tensor matches {pattern!r}; the names start with {list(tensors)[:3]}"
                )
            found[pattern] = part
        return found

    def new_names(self, old_names: Iterable[str]) -> dict[str, str]:
        """Maps each name to the one that it gets. Raises if two would get the same."""
        renamed = {old: self._rename(old) if self._rename else old for old in old_names}
        owners: dict[str, str] = {}
        collisions = [
            f"{owners[new]!r} and {old!r} would both be named {new!r}"
            for old, new in renamed.items()
            if owners.setdefault(new, old) != old
        ]
        if collisions:
            raise MismatchError(f"the new names collide: {first_few(collisions, '; ')}")
        return renamed

    def spare(self, tensors: dict[str, Any], new_names: dict[str, str]) -> set[int]:
        """Marks what `keep_dtype` matches, and what is tied to that, as not to be cast.

        Returns the ids of the pickled arrays among the matches, which cannot be marked.
        """
        if self._keep_dtype is None:
            return set()
        matches = self._keep_dtype.among({*new_names, *new_names.values()})
        kept = {name for name in tensors if name in matches or new_names[name] in matches}

        def elements_of(view: TensorView) -> Hashable:
            return place_of(view.arrange([*stored_order(view)]))

        def parts_of(tensor: Any) -> Iterable[Any]:
            is_one = not flat.is_composite(tensor)
            return [tensor] if is_one else contents.lazy_tensors(tensor).values()

        lazy = {
            name: [part for part in parts_of(tensor) if isinstance(part, LazyTensor)]
            for name, tensor in tensors.items()
        }
        spared = {elements_of(part._view) for name in kept for part in lazy[name]}
        for name, parts in lazy.items():
            for part in parts:
                if name in kept or elements_of(part._view) in spared:
                    part._view = part._view.spared()
        return {id(tensors[name]) for name in kept if is_numpy(tensors[name])}

    def result(self, tree: Any, tensors: dict[str, Any], is_flat_target: bool) -> Any:
        """What to write: the tree, the dict in it that the prefix names, or the tensors alone."""
        if self._flattens or (self._prefix and is_flat_target):
            return tensors
        if not self._prefix:
            return tree
        found = names.walk(tree, lambda _: False, whole={self._prefix[:-1]})
        part = next((node for _, node in found), None)
        # Keys with dots in them can put further tensors under the prefix.
        is_all = isinstance(part, dict) and len(tensors_in(part)) == len(tensors)
        return part if is_all else tensors

    def warn_of_unmatched(self) -> None:
        for option in (self._exclude, self._rename, self._keep_dtype):
            if option and option.unmatched:
                patterns = first_few([*map(repr, option.unmatched)], ", ")
                warn(printable(f"{option.option}: no tensor's name matches {patterns}"))

    def source_name(self, name: str) -> str:
        return self._prefix + name
