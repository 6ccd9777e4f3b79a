"""Decides what each class and call in a pickle becomes. The interpreter calls these methods."""

from __future__ import annotations

import _compat_pickle
import collections
import enum
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorkeep._checkpoint import numpy_types, standard_types
from tensorkeep._checkpoint.opaque import Opaque, set_state
from tensorkeep._checkpoint.torch_types import TorchTypes
from tensorkeep._errors import LimitExceededError

if TYPE_CHECKING:
    from tensorkeep._checkpoint.loader import Loader

_MAKERS = standard_types.MAKERS | numpy_types.MAKERS
_FINISHERS = standard_types.FINISHERS | numpy_types.FINISHERS
_PLAIN_NAMES = {id(cls): name for name, cls in standard_types.PLAIN_CLASSES.items()}
_UNEXPECTED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)


def index_trusted(classes: Iterable[type]) -> dict[str, type]:
    index = {}
    for cls in [classes] if isinstance(classes, type) else classes:
        if not isinstance(cls, type):
            raise TypeError(f"trusted= takes classes, not {cls!r}")
        index[f"{cls.__module__}.{cls.__qualname__}"] = cls
    return index


class Builder:
    def __init__(self, loader: Loader, trusted: dict[str, type], pickled_size: int) -> None:
        self._torch = TorchTypes(loader)
        self._trusted = trusted
        self._trusted_ids = set(map(id, trusted.values()))
        self._symbols: dict[tuple[str, str], Any] = {}
        self._size_class = self.symbol("torch", "Size")
        # Calls copy their arguments, and a pickle can pass one large argument to many calls.
        self._copies_left = (16 << 20) + 8 * pickled_size

    def symbol(self, module: str, name: str) -> Any:
        if (module, name) not in self._symbols:
            self._symbols[module, name] = self._resolve(*_python3_name(module, name))
        return self._symbols[module, name]

    def _resolve(self, module: str, name: str) -> Any:
        qualname = f"{module}.{name}"
        if qualname == "builtins.Ellipsis":
            return ...
        known = (
            standard_types.PLAIN_CLASSES.get(qualname)
            or self._trusted.get(qualname)
            or self._torch.symbol(module, name)
            or numpy_types.scalar_type(module, name)
        )
        return Opaque._reference(module, name) if known is None else known

    def create(self, callable_: Any, args: tuple[Any, ...], kwargs: Any, is_new: bool) -> Any:
        # DCP's metadata has three of these for each chunk, so they skip the rest.
        is_size = callable_ is self._size_class and len(args) == 1 and not kwargs
        if is_size and (size := self._torch.size(args[0])) is not None:
            return size
        name = _PLAIN_NAMES.get(id(callable_))
        if name is None and id(callable_) in self._trusted_ids:
            if is_new:
                return callable_.__new__(callable_, *args, **(kwargs or {}))
            return callable_(*args)
        if isinstance(callable_, Opaque) and callable_.args is None:
            name = callable_.qualname
        record = Opaque._call(callable_, args, kwargs, is_new)
        if name is None or kwargs:
            return record
        if name in _MAKERS:
            self._spend(args)
            try:
                return _MAKERS[name](*args)
            except _UNEXPECTED:
                return record
        if name == "copyreg._reconstructor" and len(args) == 3:
            return self._reconstruct(record, *args)
        if name == "copyreg.__newobj_ex__" and len(args) == 3 and id(args[0]) in self._trusted_ids:
            return self.create(args[0], args[1], args[2], is_new=True)
        if name == "builtins.getattr" and len(args) == 2:
            return self._attribute(record, *args)
        return self._torch.create(record) if name.startswith("torch.") else record

    def _reconstruct(self, record: Opaque, cls: Any, base: Any, content: Any) -> Any:
        """Protocols 0 and 1 create every object through this function."""
        if content is None and getattr(base, "qualname", None) == "builtins.object":
            return self.create(cls, (), None, is_new=True)
        if base is dict or base is list:
            self._spend([standard_types.expect(content, base)])
            filling = ([], list(content.items())) if base is dict else (content, [])
            return self.fill(self.create(cls, (), None, is_new=True), *filling, None)
        if id(base) in _PLAIN_NAMES and id(cls) in self._trusted_ids:
            return base.__new__(cls, standard_types.expect(content, base))
        return record

    def _attribute(self, record: Opaque, owner: Any, name: Any) -> Any:
        """Early protocols spell nested classes, and some enum members, as a call of getattr."""
        if not isinstance(name, str) or len(name) > 256:
            return record
        if id(owner) in self._trusted_ids:
            if issubclass(owner, enum.Enum) and name in owner.__members__:
                return owner[name]
            return self.symbol(owner.__module__, f"{owner.__qualname__}.{name}")
        if isinstance(owner, Opaque) and owner.args is None:
            return self.symbol(owner._callable[0], f"{owner._callable[1]}.{name}")
        return record

    def fill(
        self, target: Any, items: list[Any], entries: list[tuple[Any, Any]], state: Any
    ) -> Any:
        if id(type(target)) in self._trusted_ids:
            _add(target, items, entries)
            if state is not None:
                set_state(target, state)
            return target
        if isinstance(target, Opaque) and target.args is not None:
            target.list_items += items
            target.dict_items.update(entries)
            target.state = state
            return self._finish(target)
        if (restored := self._torch.fill(target, state)) is not None:
            return restored
        holds_items = isinstance(target, dict | collections.deque)
        if isinstance(target, type | Opaque) or ((items or entries) and not holds_items):
            raise TypeError(f"a {type(target).__name__} cannot be filled")
        _add(target, items, entries)
        if state is not None:
            self._spend([state])
            standard_types.set_plain_attributes(target, state)
        return target

    def _finish(self, record: Opaque) -> Any:
        finish = _FINISHERS.get(record.qualname)
        if finish is None:
            return record
        self._spend(record.state if isinstance(record.state, tuple) else ())
        try:
            return finish(record)
        except _UNEXPECTED:
            return record

    def _spend(self, values: Iterable[Any]) -> None:
        for value in values:
            copied = isinstance(value, str | bytes | bytearray | tuple | list | dict)
            self._copies_left -= len(value) if copied else 1
        if self._copies_left < 0:
            raise LimitExceededError("the pickle exceeds the limit on shared references")


def _add(target: Any, items: list[Any], entries: list[tuple[Any, Any]]) -> None:
    for item in items:
        target.append(item)
    for key, value in entries:
        target[key] = value


def _python3_name(module: str, name: str) -> tuple[str, str]:
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
