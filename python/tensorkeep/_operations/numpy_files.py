"""Lays a tree out as NumPy's `.npz` or `.npy`."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._dtypes import numpy_dtype
from tensorkeep._errors import UnsavableValueError, printable, warn
from tensorkeep._frameworks import views
from tensorkeep._native import Draft, TensorView
from tensorkeep._operations.formats import NUMPY_FORMATS, by_suffix, is_utf8
from tensorkeep._pickling.reducer import Reducer
from tensorkeep._values import contents, flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque

_CONTAINERS = (dict, OrderedDict, list, tuple)
# What `np.savez` calls an array that has no name.
_UNNAMED = "arr_0"

# An array of items that are no tensor's: its dtype as a header spells it, its shape and its bytes.
_RawArray = tuple[str, tuple[int, ...], TensorView]


class NumpyFile(NamedTuple):
    """A target in one of NumPy's formats. `is_demanded` is false if only its suffix says so."""

    format: str
    name: str
    is_demanded: bool

    @classmethod
    def of(cls, name: str, format: str | None) -> NumpyFile | None:
        """None for a target of any other format."""
        if format is not None:
            return cls(format, name, True) if format in NUMPY_FORMATS else None
        format = by_suffix(name.lower(), NUMPY_FORMATS)
        return None if format is None else cls(format, name, False)

    def draft(
        self, tree: Any, reducer: Reducer, metadata: dict[str, str], cast: _native.dtype | None
    ) -> Draft | None:
        """None, after a warning, if the tree needs a torch zip and that is allowed."""
        try:
            values = _values_in(tree)
            arrays = {name: self._array(name, value) for name, value in values.items()}
            stored = {name: array for name, array in arrays.items() if array is not None}
            if self.format == "npy":
                content = self._only_array(tree, stored, metadata)
            else:
                content = stored | _outline(tree, values, metadata)
                # The file would start with the outline, and not as a zip does.
                if content and not stored:
                    raise UnsavableValueError("npz cannot hold a tree with no array in it")
            draft = Draft(self.format, content, reducer, [], cast)
        except UnsavableValueError as error:
            if self.is_demanded:
                raise
            warn(printable(f"{self.name} is a torch zip, not a NumPy file: {error.cause}"))
            return None
        reducer.loaders.update(leaf._loader for leaf in values.values() if type(leaf) is LazyTensor)
        self._warn_of_ml_dtypes(stored, cast)
        return draft

    def _array(self, name: str, value: Any) -> TensorView | _RawArray | None:
        """None for a value that only the outline holds."""
        if not is_utf8(name):
            raise UnsavableValueError(f"{self.format} cannot hold the name {name!r}")
        if _is_plain(value):
            return _plain_as_array(value)
        view = flat.dense_view(value)
        if view is None:
            if (raw := _raw_array(value)) is not None:
                return raw
            kind = value.qualname if isinstance(value, Opaque) else type(value).__name__
            kind = "sparse, quantized or nested tensor" if flat.is_composite(value) else kind
            fault = f"has the dtype {value.dtype}" if kind == "ndarray" else f"is a {kind}"
        elif not view.has_data:
            fault = "is a meta tensor"
        elif numpy_dtype(view.dtype) is None:
            fault = f"has the dtype {view.dtype.name}"
        elif not self.is_demanded and _has_own_state(value):
            fault = "is a tensor with a class or attributes of its own"
        else:
            return view.named(name)
        raise UnsavableValueError(f"{self.format} cannot hold {name!r}: it {fault}")

    def _only_array(self, tree: Any, arrays: dict[str, Any], metadata: dict[str, str]) -> Any:
        if not self.is_demanded and metadata.keys() - {"format"}:
            raise UnsavableValueError("npy cannot hold metadata")
        is_bare = type(tree) not in _CONTAINERS and not _is_plain(tree)
        if len(arrays) != 1 or not (is_bare or self.is_demanded):
            raise UnsavableValueError("npy holds one array and nothing around it; use npz")
        return next(iter(arrays.values()))

    def _warn_of_ml_dtypes(self, arrays: dict[str, Any], cast: _native.dtype | None) -> None:
        used = {view.dtype_after(cast) for view in arrays.values() if type(view) is TensorView}
        twins = filter(None, (getattr(numpy_dtype(dtype), "type", None) for dtype in used))
        if added := sorted(twin.__name__ for twin in twins if twin.__module__ != "numpy"):
            cause = (
                f"has {', '.join(added)} arrays, which np.load reads only after `import ml_dtypes`"
            )
            warn(printable(f"{self.name} {cause}"))


def _is_plain(value: Any) -> bool:
    """Whether it is a scalar, or a list or tuple of scalars of one type."""
    if type(value) in (list, tuple):
        kinds = set(map(type, value))
        return len(kinds) <= 1 and names.SCALARS.issuperset(kinds)
    return type(value) in names.SCALARS or views.is_instance(value, "numpy", "generic")


def _has_own_state(tensor: Any) -> bool:
    if type(tensor) is LazyTensor:
        return contents.values_in(tensor) is not None
    if not views.is_torch(tensor):
        return False
    return bool(vars(tensor)) or not type(tensor).__module__.startswith("torch")


def _values_in(tree: Any) -> dict[str, Any]:
    """What plain containers hold, by dotted name."""

    def is_value(node: Any) -> bool:
        return type(node) not in _CONTAINERS or _is_plain(node) or bool(contents.unnamed_in(node))

    def inside(node: Any, first_visit: bool) -> names.Children | None:
        return None if is_value(node) else names.children(node, first_visit)

    return {_UNNAMED: tree} if is_value(tree) else names.unique(names.walk(tree, is_value, inside))


def _plain_as_array(value: Any) -> _RawArray | None:
    import numpy as np

    return _raw_array(np.asarray(value))


def _raw_array(array: Any) -> _RawArray | None:
    """None unless it is a NumPy array that `np.load` would give back as it is, without a pickle."""
    import numpy as np

    if type(array) is not np.ndarray or array.dtype.hasobject or array.dtype.isbuiltin == 2:
        return None
    try:
        descr = array.dtype.descr if array.dtype.names is not None else array.dtype.str
        if np.lib.format.descr_to_dtype(descr) != array.dtype:
            return None
    except (TypeError, ValueError):
        return None
    items = np.ascontiguousarray(array).reshape(-1) if array.nbytes else np.empty(0, np.uint8)
    return repr(descr), array.shape, views.view_of(items.view(np.uint8))


class _OutlinePickler(pickle.Pickler):
    """Writes the name of each array in its place."""

    def __init__(self, stream: io.BytesIO, arrays: dict[int, str]) -> None:
        super().__init__(stream, 4)
        self._arrays = arrays
        # With no memo, equal trees give equal bytes whichever of their strings are shared.
        self.fast = True

    def persistent_id(self, obj: Any) -> str | None:
        return self._arrays.get(id(obj))


def _outline(tree: Any, values: dict[str, Any], metadata: dict[str, str]) -> dict[None, bytes]:
    """What lets a load give back the tree as it was. A dict of arrays needs none."""
    import json

    arrays = {name: value for name, value in values.items() if not _is_plain(value)}
    if type(tree) is dict and list(tree) == list(arrays) == list(values) and not metadata:
        return {}
    stream = io.BytesIO()
    try:
        pickler = _OutlinePickler(stream, {id(array): name for name, array in arrays.items()})
        pickler.dump((json.dumps(metadata), tree))
    except (ValueError, RecursionError) as error:
        raise UnsavableValueError("npz cannot hold a tree that is circular or so deep") from error
    return {None: stream.getvalue()}
