"""Decides what each class and call in a pickle becomes. The interpreter calls these methods."""

from __future__ import annotations

import _compat_pickle
import collections
import enum
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorkeep._errors import (
    CheckpointError,
    CorruptCheckpointError,
    IncompatibleError,
    LimitExceededError,
)
from tensorkeep._frameworks.views import is_storage
from tensorkeep._pickling import built_in_names, numpy_types, planted_calls, standard_types, unbuilt
from tensorkeep._pickling.built_in_names import FINISHERS, MAKERS
from tensorkeep._pickling.standard_types import UNEXPECTED
from tensorkeep._pickling.torch_types import TorchTypes
from tensorkeep._pickling.trust import is_referable_method
from tensorkeep._values import wrappers
from tensorkeep._values.opaque import Opaque, method_of, qualified_name, set_state
from tensorkeep._values.wrappers import RETYPE

if TYPE_CHECKING:
    from tensorkeep._native import OpenedFile
    from tensorkeep._pickling.trust import Trust
    from tensorkeep._values.tensor_loader import TensorLoader

_PLAIN_NAMES = {id(cls): name for name, cls in standard_types.PLAIN_CLASSES.items()}


class Builder:
    """Data types are built by our own code first. Trusted code gets what that cannot build."""

    def __init__(self, opened: OpenedFile, loader: TensorLoader, trust: Trust) -> None:
        self._opened = opened
        self._torch = TorchTypes(loader)
        self._trust = trust
        self._symbols: dict[tuple[str, str], Any] = {}
        # The ids of the classes and functions that the file may call.
        self._callable: set[int] = set()
        # The objects that trusted code has returned, by id. The file may go on to fill them.
        self._products: dict[int, Any] = {}
        # For trusted code that our own builders also know, by id: the `Opaque` that names it.
        self._references: dict[int, Opaque] = {}
        self._late_factories: list[tuple[collections.defaultdict[Any, Any], Any]] = []
        self._size_class: Any = NotImplemented
        self._may_have_unbuilt = False
        # What the file has put inside objects that were built.
        self._contents_of_objects: list[Any] = []
        self.demoted: set[str] = set()
        # Calls copy their arguments, and a pickle can pass one large argument to many calls.
        self._copies_left = (16 << 20) + 8 * opened.pickled_size

    def build(self, leaves: list[Any]) -> Any:
        """The saved tree, with one of `leaves` for each of the file's tensors."""
        try:
            tree = self._opened.build(self, leaves)
        except (CheckpointError, MemoryError, ImportError, OSError, Warning):
            raise
        except Exception as error:
            cause = f"the saved objects cannot be built: {type(error).__name__}: {error}"
            raise CorruptCheckpointError(cause) from error
        for table, factory in self._late_factories:
            table.default_factory = factory
        return tree

    def symbol(self, module: str, name: str) -> Any:
        if (module, name) not in self._symbols:
            self._symbols[module, name] = self._resolve(*_python3_name(module, name))
            self._size_class = self._symbols.get(("torch", "Size"), NotImplemented)
        return self._symbols[module, name]

    def _resolve(self, module: str, name: str) -> Any:
        qualname = f"{module}.{name}"
        if qualname == "builtins.Ellipsis":
            return ...
        known = (
            standard_types.PLAIN_CLASSES.get(qualname)
            or self._torch.symbol(module, name)
            or numpy_types.scalar_type(module, name)
        )
        if known is not None:
            return known
        reference = Opaque._reference(module, name)
        if self._trust and (permit := self._trust.find(module, name)):
            code = permit.value
            if permit.may_call:
                self._callable.add(id(code))
        elif not self._trust or (code := built_in_names.referable(module, name)) is None:
            self._may_have_unbuilt |= not built_in_names.is_torch_spelling(qualname)
            return reference
        if built_in_names.has(qualname):
            self._references[id(code)] = reference
        return code

    def create(self, callable_: Any, args: tuple[Any, ...], kwargs: Any, is_new: bool) -> Any:
        # DCP's metadata has three of these for each chunk, so they skip the rest.
        is_size = callable_ is self._size_class and len(args) == 1 and not kwargs
        if is_size and (size := self._torch.size(args[0])) is not None:
            return size
        if id(callable_) in self._callable and id(callable_) not in self._references:
            return self._call(callable_, args, kwargs, is_new)
        record = Opaque._call(self._references.get(id(callable_), callable_), args, kwargs, is_new)
        name = _PLAIN_NAMES.get(id(callable_))
        if isinstance(record._callable, Opaque) and record._callable.args is None:
            name = record._maker
        value = record if name is None or kwargs else self._make(name, record, args)
        if value is not record or name in FINISHERS:
            self._may_have_unbuilt |= isinstance(value, Opaque) and name not in FINISHERS
            return value
        if self._may_call(callable_):
            return self._call(callable_, args, kwargs, is_new)
        self._may_have_unbuilt = True
        return record

    def _may_call(self, code: Any) -> bool:
        is_built = self._trust.is_total and not isinstance(code, Opaque)
        return is_built or id(code) in self._callable

    def _call(self, code: Any, args: tuple[Any, ...], kwargs: Any, is_new: bool) -> Any:
        if kwargs is not None and type(kwargs) is not dict:
            raise TypeError(f"keyword arguments are a {type(kwargs).__name__}, not a dict")
        if args or kwargs:
            self._contents_of_objects += args, kwargs
        value = code.__new__(code, *args, **(kwargs or {})) if is_new else code(*args)
        self._products[id(value)] = value
        return value

    def _make(self, name: str, record: Opaque, args: tuple[Any, ...]) -> Any:
        """Builds the value with our own builders, or returns the record if none can."""
        if name == "collections.defaultdict" and len(args) == 1 and callable(args[0]):
            return self._defaultdict(args[0])
        if name in MAKERS:
            self._spend(args)
            try:
                return MAKERS[name](*args)
            except UNEXPECTED:
                return record
        if name == "copyreg._reconstructor" and len(args) == 3:
            return self._reconstruct(record, *args)
        if name == "copyreg.__newobj_ex__" and len(args) == 3 and id(args[0]) in self._callable:
            return self.create(args[0], args[1], args[2], is_new=True)
        if name == "builtins.getattr" and len(args) == 2:
            return self._attribute(record, *args)
        if self._trust and name in wrappers.NAMES and args:
            self._refuse_calls(planted_calls.in_tensor_state(args[-1]))
        if record._callable == RETYPE and len(args) == 3:
            self._note_subclass(*args[1:])
        return self._torch.create(record) if name.startswith("torch.") else record

    def _refuse_calls(self, attributes: Iterable[tuple[str, Any]]) -> None:
        for name, code in attributes:
            if id(code) not in _PLAIN_NAMES and not self._may_call(code):
                raise IncompatibleError(
                    f"it sets the method {name!r} of an object to code that it may not call; "
                    "list that code in trusted=, or pass trusted='all' if the file is your own"
                )

    def _note_subclass(self, cls: Any, state: Any) -> None:
        self._contents_of_objects.append(state)
        if isinstance(cls, Opaque) and not built_in_names.is_torch_spelling(cls.qualname):
            self.demoted.add(cls.qualname)

    def _defaultdict(self, factory: Any) -> collections.defaultdict[Any, Any]:
        """Builds a defaultdict.

        Any lookup would call its factory, so one that the file may not call is set after the load.
        """
        if id(factory) in _PLAIN_NAMES or self._may_call(factory):
            return collections.defaultdict(factory)
        self._late_factories.append((table := collections.defaultdict[Any, Any](), factory))
        return table

    def _reconstruct(self, record: Opaque, cls: Any, base: Any, content: Any) -> Any:
        """Protocols 0 and 1 create every object through this function."""
        is_object = base is object or getattr(base, "qualname", None) == "builtins.object"
        if content is None and is_object:
            return self.create(cls, (), None, is_new=True)
        if base is dict or base is list:
            self._spend([standard_types.expect(content, base)])
            filling = ([], list(content.items())) if base is dict else (content, [])
            return self.fill(self.create(cls, (), None, is_new=True), *filling, None, None)
        if id(base) in _PLAIN_NAMES and id(cls) in self._callable:
            return base.__new__(cls, standard_types.expect(content, base))
        return record

    def _attribute(self, record: Opaque, owner: Any, name: Any) -> Any:
        """Pickles spell nested classes, methods and some enum members as a call of getattr."""
        if not isinstance(name, str) or len(name) > 256:
            return record
        if isinstance(owner, Opaque):
            is_code = owner.args is None
            return (
                self.symbol(owner._callable[0], f"{owner._callable[1]}.{name}")
                if is_code
                else record
            )
        cls = owner if isinstance(owner, type) else type(owner)
        if id(cls) not in self._callable or self._trust.is_total:
            return record
        if owner is cls:
            if issubclass(cls, enum.Enum) and name in cls.__members__:
                return cls[name]
            found = self.symbol(cls.__module__, f"{cls.__qualname__}.{name}")
            if not isinstance(found, Opaque):
                return found
        # The file may refer to a method of a trusted class, but not call it.
        if is_referable_method(cls, name):
            return getattr(owner, name)
        return found if owner is cls else record

    def fill(
        self, target: Any, items: list[Any], entries: list[tuple[Any, Any]], state: Any, setter: Any
    ) -> Any:
        if isinstance(target, Opaque) and target.args is not None:
            target.list_items += items
            target.dict_items.update(entries)
            target.state, target._setter = state, setter
            return target if setter else self._finish(target)
        if self._trust and state is not None and setter is None:
            self._refuse_calls(planted_calls.in_state_of(target, state))
        if setter is not None or self._is_made_by_trusted_code(target):
            self._contents_of_objects += items, entries, state
            _add(target, items, entries)
            if setter is not None:
                self.note_effect(target, self.create(setter, (target, state), None, is_new=False))
            elif state is not None:
                set_state(target, state)
            return target
        if (restored := self._torch.fill(target, state)) is not None:
            return restored
        holds_items = isinstance(target, dict | collections.deque)
        is_code = callable(target) or isinstance(target, Opaque)
        if is_code or is_storage(target) or ((items or entries) and not holds_items):
            raise TypeError(f"a {type(target).__name__} cannot be filled")
        _add(target, items, entries)
        if state is not None:
            self._spend([state])
            self._contents_of_objects.append(state)
            standard_types.set_plain_attributes(target, state)
        return target

    def _is_made_by_trusted_code(self, value: Any) -> bool:
        return id(type(value)) in self._callable or id(value) in self._products

    def note_effect(self, target: Any, outcome: Any) -> None:
        """Takes the outcome of a call that the pickle makes only to complete `target`."""
        if not isinstance(outcome, Opaque) or outcome is target:
            return
        if not isinstance(target, Opaque):
            raise IncompatibleError(
                f"a {qualified_name(type(target))} in it is completed by a call of "
                f"{outcome.qualname}; {unbuilt.advice([outcome.qualname])}"
            )
        target._effects += (outcome,)

    def _finish(self, record: Opaque) -> Any:
        finish = FINISHERS.get(record._maker)
        if finish is None:
            return record
        self._spend(record.state if isinstance(record.state, tuple) else ())
        try:
            return finish(record)
        except UNEXPECTED:
            code = self._symbols.get(record._callable._callable)
            if id(code) not in self._callable:
                self._may_have_unbuilt = True
                return record
        made = self._call(code, record.args or (), record.kwargs, record._is_new)
        return self.fill(made, record.list_items, [*record.dict_items.items()], record.state, None)

    def _spend(self, values: Iterable[Any]) -> None:
        for value in values:
            copied = isinstance(value, str | bytes | bytearray | tuple | list | dict)
            self._copies_left -= len(value) if copied else 1
        if self._copies_left < 0:
            raise LimitExceededError("the pickle exceeds the limit on shared references")

    def unbuilt(self, tree: Any = None, saved_as_opaque: Iterable[str] = ()) -> list[str]:
        """What stayed a record inside a built object, or anywhere in `tree`."""
        if not self._may_have_unbuilt:
            return []
        return unbuilt.unbuilt_in([tree, self._contents_of_objects], set(saved_as_opaque))


def _add(target: Any, items: list[Any], entries: list[tuple[Any, Any]]) -> None:
    if items:
        if (append := method_of(target, "append")) is not None:
            for item in items:
                append(item)
        elif (extend := method_of(target, "extend")) is not None:
            extend(items)
        else:
            raise TypeError(f"a {type(target).__name__} takes no items")
    for key, value in entries:
        target[key] = value


def _python3_name(module: str, name: str) -> tuple[str, str]:
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
