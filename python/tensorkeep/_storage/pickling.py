"""Copying and pickling storages by value.

Pickles name the `rebuild_` functions, so their signatures are a stored format.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from typing import Any

from tensorkeep import _native
from tensorkeep._native import TypedStorage, UntypedStorage


def as_class(cls: type[UntypedStorage], untyped: UntypedStorage) -> UntypedStorage:
    """`untyped`'s memory in an instance of `cls`, whose own constructor does not run."""
    return untyped if cls is UntypedStorage else UntypedStorage.__new__(cls, _memory_of=untyped)


def rebuild_typed(cls: type[TypedStorage], untyped: UntypedStorage, dtype: str) -> TypedStorage:
    return TypedStorage.__new__(cls, wrap_storage=untyped, dtype=dtype)


def rebuild_untyped(cls: type[UntypedStorage], data: Any) -> UntypedStorage:
    """`data` is the little-endian bytes, or the size of a meta storage."""
    if isinstance(data, int):
        untyped = UntypedStorage(data, device="meta")
    elif type(data) is bytearray:
        untyped = _native._adopt(data)
    elif memoryview(data).readonly:
        untyped = UntypedStorage.from_buffer(data, dtype="uint8")
    else:
        untyped = _native.as_storage(data).untyped()
    return as_class(cls, untyped)


def rebuild_cuda(cls: type[UntypedStorage], host: UntypedStorage, index: int) -> UntypedStorage:
    return as_class(cls, host.cuda(index))


def reduce(storage: Any, protocol: int) -> tuple[object, ...]:
    cls, state = type(storage), state_of(storage)
    if isinstance(storage, TypedStorage):
        return rebuild_typed, (cls, storage.untyped(), storage.dtype.name), state
    if storage.device.type == "meta":
        return rebuild_untyped, (cls, len(storage)), state
    if storage.is_cuda:
        return rebuild_cuda, (cls, storage[:].cpu(), storage.get_device()), state
    view = memoryview(storage)
    data = pickle.PickleBuffer(view) if protocol >= 5 else view.tobytes()
    return rebuild_untyped, (cls, data), state


def state_of(storage: Any) -> object:
    """The attributes that a caller or a subclass has added."""
    return storage.__getstate__() or None


def _copy_attributes(source: Any, target: Any, duplicate: Callable[[Any], Any]) -> None:
    state: Any = duplicate(object.__getstate__(source))
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    target.__dict__.update(attributes or {})
    for name, value in slots.items():
        object.__setattr__(target, name, value)


def like(storage: Any, untyped: UntypedStorage) -> Any:
    """A storage with the class, dtype and attributes of `storage`, over `untyped`."""
    result: TypedStorage | UntypedStorage
    if isinstance(storage, TypedStorage):
        result = rebuild_typed(type(storage), untyped, storage.dtype.name)
    else:
        result = as_class(type(storage), untyped)
    _copy_attributes(storage, result, lambda state: state)
    return result


def deep_copy(storage: Any, memo: dict[int, object]) -> object:
    if isinstance(storage, TypedStorage):
        result = like(storage, copy.deepcopy(storage.untyped(), memo))
    else:
        result = UntypedStorage.clone(storage)
    memo[id(storage)] = result
    _copy_attributes(storage, result, lambda state: copy.deepcopy(state, memo))
    return result
