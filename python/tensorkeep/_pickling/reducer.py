"""Describes, when the pickle writer asks, the values that are not of built-in types."""

from __future__ import annotations

import copyreg
import pickle
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import CheckpointError, UnsavableValueError
from tensorkeep._frameworks import views
from tensorkeep._native import TensorView
from tensorkeep._pickling import sharded_tensors
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque, Size
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.tensor_loader import TensorLoader
from tensorkeep._values.wrappers import PARAMETER, RETYPE, Wrapper

Name = tuple[str, str]

_SIZE = Opaque._reference("torch", "Size")
_DEVICE = Opaque._reference("torch", "device")


class Recipe(NamedTuple):
    """How to rebuild an object, in the terms of the pickle protocol.

    `is_container` says that its items are the user's data rather than private state.
    `keeps_dtypes` says that a cast must spare the tensors in it.
    """

    callable: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None
    is_new: bool = False
    state: Any = None
    items: Sequence[Any] = ()
    entries: Sequence[tuple[Any, Any]] = ()
    is_container: bool = False
    setter: Any = None
    effects: Sequence[Any] = ()
    keeps_dtypes: bool = False


class Reducer:
    """Tells Rust how to save each value that is not a plain Python one.

    With `keep_numpy` or `keep_storages`, arrays or storages are not turned into tensors.
    """

    def __init__(self, *, keep_numpy: bool, keep_storages: bool) -> None:
        self._keep_numpy = keep_numpy
        self._keep_storages = keep_storages
        self.loaders: set[TensorLoader] = set()

    def reduce(self, value: Any, in_object: bool) -> TensorView | Name | Recipe:
        if isinstance(value, TensorView):
            return value
        if isinstance(value, LazyTensor):
            self.loaders.add(value._loader)
            return _wrapped(value._view.on_cpu(), value._wrapper)
        if isinstance(value, Opaque):
            return _reduce_opaque(value)
        if views.is_torch(value):
            return _reduce_torch(value)
        if (view := self._view(value, in_object)) is not None:
            return _wrapped(view, views.original_wrapper(value) if in_object else None)
        if isinstance(value, _native.dtype):
            return "torch", value.name
        if isinstance(value, _native.device):
            return Recipe(
                _DEVICE, (value.type,) if value.index is None else (value.type, value.index)
            )
        if isinstance(value, Size):
            return Recipe(_SIZE, (tuple(value),))
        return _reduce_object(value)

    def _view(self, value: Any, in_object: bool) -> Any:
        if views.is_numpy(value) and (
            self._keep_numpy or (in_object and not views.was_tensor(value))
        ):
            return None
        return views.view_of(value, keep_role=self._keep_storages or in_object)

    def keeps_as_numpy(self, value: Any) -> bool:
        return self._keep_numpy and views.is_numpy(value)

    def in_order(self, members: Iterable[Any]) -> list[Any]:
        """A set's members in a stable order, since its own differs between processes."""
        return sorted(members, key=_sort_key)

    def explain(self, error: Exception, path: list[Any]) -> Exception:
        if isinstance(error, MemoryError | OSError | Warning):
            return error
        name = repr(".".join(map(str, reversed(path[-20:])))) if path else "the object"
        cause = error.cause if isinstance(error, CheckpointError) else error
        explained = UnsavableValueError(f"cannot save {name}: {cause}")
        explained.__cause__ = error
        return explained


def _sort_key(member: Any) -> str:
    return repr(sorted(map(_sort_key, member)) if isinstance(member, frozenset) else member)


def _wrapped(view: TensorView, wrapper: Wrapper | None) -> TensorView | Recipe:
    return Recipe(wrapper.function, (view, *wrapper.args)) if wrapper else view


def _reduce_opaque(record: Opaque) -> TensorView | Name | Recipe:
    if isinstance(record, TensorParts) and record._view is not None:
        return record._view
    if record.args is None:
        name: Name = record._callable
        return name
    entries = list(record.dict_items.items())
    return Recipe(
        record._callable,
        tuple(record.args),
        record.kwargs,
        record._is_new,
        record.state,
        record.list_items,
        entries,
        setter=record._setter,
        effects=record._effects,
        keeps_dtypes=isinstance(record, TensorParts) and _is_encoded(record),
    )


def _is_encoded(tensor: TensorParts) -> bool:
    """A `ShardedTensor` is a subclass too, but its shards hold plain values."""
    is_sharded = tensor.qualname == f"{sharded_tensors.MODULE}.ShardedTensor"
    return tensor.kind in ("quantized", "subclass") and not is_sharded


def _reduce_torch(tensor: Any) -> TensorView | Name | Recipe:
    torch = sys.modules["torch"]
    cls = type(tensor)
    if cls is torch.nn.Parameter and not vars(tensor) and (view := views.view_of(tensor.data)):
        return Recipe(PARAMETER, (view, *Wrapper.parameter(tensor.requires_grad).args))
    plain_reduction = cls.__reduce_ex__ is torch.Tensor.__reduce_ex__
    view = views.view_of(tensor) if plain_reduction else None
    if view is None:
        reduced = _reduce_object(tensor)
        # Only such a tensor's class knows what its inner tensors mean.
        is_encoded = tensor.is_quantized or (views.wraps_tensors(tensor) and not tensor.is_nested)
        return reduced._replace(keeps_dtypes=is_encoded) if type(reduced) is Recipe else reduced
    state = None if cls is torch.Tensor and not vars(tensor) else tensor.__getstate__()
    return view if cls is torch.Tensor and not state else Recipe(RETYPE, (view, cls, state))


def _reduce_object(value: Any) -> Name | Recipe:
    """Follows the pickle protocol."""
    if value is type(None):
        return Recipe(type, (None,))
    if isinstance(value, type | types.FunctionType) and type(value) not in copyreg.dispatch_table:
        return _global_name(value, value.__qualname__)
    # Earlier protocols drop `fold`, which tells apart the two hours when clocks go back.
    protocol = 4 if type(value).__module__ == "datetime" else 2
    registered = copyreg.dispatch_table.get(type(value))
    reduced: Any = registered(value) if registered else value.__reduce_ex__(protocol)
    if isinstance(reduced, str):
        return _global_name(value, reduced)
    padded: list[Any] = [*reduced, *[None] * (6 - len(reduced))]
    function, args, state, items, entries, state_setter = padded
    is_new = getattr(function, "__name__", None) == "__newobj__"
    if is_new:
        function, args = args[0], args[1:]
    return Recipe(
        function,
        tuple(args),
        is_new=is_new,
        state=state,
        items=list(items or ()),
        entries=[(key, item) for key, item in entries or ()],
        is_container=isinstance(value, Mapping | Sequence),
        setter=state_setter,
    )


def _global_name(value: Any, name: str) -> Name:
    module = pickle.whichmodule(value, name)  # type: ignore[attr-defined]
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not value:
        raise UnsavableValueError(f"{value!r} cannot be imported again as {module}.{name}")
    return module, name
