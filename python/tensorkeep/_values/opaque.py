"""Inert stand-ins for the objects and classes that a file names."""

from __future__ import annotations

import pickle
import reprlib
import types
from collections.abc import Iterator
from typing import Any, Self

from tensorkeep._errors import printable

# The formats crate rewrites `_rebuild_from_type_v2` as this, with (tensor, class, state).
RETYPE_NAME = ("torch._tensor", "<retype>")
_RETYPE = ".".join(RETYPE_NAME)


class Opaque:
    """An object, class or function that was not built or imported. Saving writes it as it came.

    `args` is None for a class or a function itself. What the object was filled with is in
    `list_items` and `dict_items`, which indexing and iteration also read. Attributes that it does
    not have itself are looked up in `state`.
    """

    __module__ = "tensorkeep"
    __slots__ = (
        "_callable",
        "_effects",
        "_is_new",
        "_setter",
        "args",
        "dict_items",
        "kwargs",
        "list_items",
        "state",
    )

    _callable: Any
    _is_new: bool
    # The function that takes the state in place of `__setstate__`, if there is one.
    _setter: Any
    # Further calls that the pickle makes to complete the object.
    _effects: tuple[Any, ...]
    args: tuple[Any, ...] | None
    kwargs: dict[str, Any] | None
    state: Any
    list_items: list[Any]
    dict_items: dict[Any, Any]

    @classmethod
    def _call(
        cls, callable_: Any, args: Any, kwargs: dict[str, Any] | None = None, is_new: bool = False
    ) -> Self:
        self = object.__new__(cls)
        self._callable, self._is_new, self.args, self.kwargs = callable_, is_new, args, kwargs
        self.state, self.list_items, self.dict_items = None, [], {}
        self._setter, self._effects = None, ()
        return self

    @classmethod
    def _reference(cls, module: str, name: str) -> Self:
        return cls._call((module, name), None)

    @property
    def qualname(self) -> str:
        """The module and name of the class, or of the function that makes the object."""
        if self._maker == _RETYPE and self.args and len(self.args) == 3:
            cls = self.args[1]
            if isinstance(cls, type | Opaque):
                return cls._maker if isinstance(cls, Opaque) else qualified_name(cls)
        return self._maker

    @property
    def _maker(self) -> str:
        """The name of what the pickle calls."""
        target: Any = self
        while isinstance(target, Opaque) and target.args is not None:
            target = target._callable
        if isinstance(target, Opaque):
            return ".".join(target._callable)
        return qualified_name(target if hasattr(target, "__name__") else type(target))

    def _attributes(self) -> dict[Any, Any]:
        return attributes_in(self.state) or {}

    def __getattr__(self, name: str) -> Any:
        if name in ("_setter", "_effects"):
            # The pickles of earlier releases have neither.
            return None if name == "_setter" else ()
        if name.startswith("__") or name in Opaque.__slots__:
            raise AttributeError(name)
        try:
            return self._attributes()[name]
        except KeyError:
            cause = f"the saved {self.qualname} has no attribute {name!r}"
            raise AttributeError(f"{cause}; to build it, pass its class in trusted=") from None

    def _content(self) -> Any:
        """Its list or dict items. Raises if there are none, but `args` or `state` may hold them."""
        if not (self.list_items or self.dict_items) and (self.args or self.state):
            raise TypeError(
                f"the saved {self.qualname} has no items; read its .args and .state, "
                "or pass its class in trusted="
            )
        return self.list_items or self.dict_items

    def __getitem__(self, key: Any) -> Any:
        return self._content()[key]

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._content())
        return items

    def __contains__(self, key: object) -> bool:
        return key in self._content()

    def __len__(self) -> int:
        return len(self._content())

    def __bool__(self) -> bool:
        return True

    def items(self) -> list[tuple[Any, Any]]:
        """The entries of an object that was saved as a dict, or as a list with their indices."""
        return list(enumerate(self.list_items) if self.list_items else self._content().items())

    def keys(self) -> list[Any]:
        """The keys of `items()`."""
        return [key for key, _ in self.items()]

    def values(self) -> list[Any]:
        """The values of `items()`."""
        return [value for _, value in self.items()]

    def __eq__(self, other: object) -> bool:
        if self.args is None and isinstance(other, Opaque) and other.args is None:
            return bool(self._callable == other._callable)
        return self is other

    def __hash__(self) -> int:
        # A cycle can hash a copy before its slots are set.
        return hash(self._callable) if getattr(self, "args", ()) is None else id(self)

    def __repr__(self) -> str:
        return printable(f"<Opaque {self}>")

    def __str__(self) -> str:
        if self.args is None:
            return self.qualname
        plain = (str, int, float, type(None))
        shown = (reprlib.repr(arg) if isinstance(arg, plain) else "..." for arg in self.args[:4])
        return f"{self.qualname}({', '.join(shown)})"


class Size(tuple[int, ...]):
    """A `torch.Size` without torch: a tuple that is saved as one."""

    __slots__ = ()


def qualified_name(code: Any) -> str:
    """The name by which a pickle refers to a class or a function."""
    name = getattr(code, "__qualname__", None) or code.__name__
    if isinstance(code, types.BuiltinFunctionType) and "." in name:
        # `torch.relu` is pickled as an attribute of a class in another module.
        owner = code.__reduce__()[1][0]
        return f"{getattr(owner, '__module__', 'builtins')}.{name}"
    return f"{getattr(code, '__module__', None) or pickle.whichmodule(code, name)}.{name}"  # type: ignore[attr-defined]


def attributes_in(state: Any) -> dict[Any, Any] | None:
    """The attributes in pickle's usual states, a dict or a dict with slots; else None."""
    if isinstance(state, dict):
        return state
    if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):
        attributes, slots = state
        if attributes is None or isinstance(attributes, dict):
            return {**(attributes or {}), **slots}
    return None


def method_of(target: Any, name: str) -> Any:
    """The method that its class defines, or None. Its own attributes may have come from a file."""
    for cls in type(target).__mro__:
        if name in vars(cls):
            method = vars(cls)[name]
            return method.__get__(target, type(target)) if hasattr(method, "__get__") else method
    return None


def set_state(target: Any, state: Any) -> None:
    """Gives an object of a trusted class its state, as pickle does."""
    if setter := method_of(target, "__setstate__"):
        setter(state)
    else:
        set_attributes(target, state)


def set_attributes(target: Any, state: Any) -> None:
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if attributes:
        vars(target).update(_entries_of(attributes))
    for name, value in _entries_of(slots or {}):
        setattr(target, name, value)


def _entries_of(attributes: Any) -> Any:
    if not isinstance(attributes, dict):
        raise TypeError(f"an object's attributes are a {type(attributes).__name__}, not a dict")
    return method_of(attributes, "items")()
