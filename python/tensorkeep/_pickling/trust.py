"""Which classes and functions a file may use, as the caller has named them."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from tensorkeep._pickling import built_in_names
from tensorkeep._pickling.code_survey import code_in
from tensorkeep._values.opaque import qualified_name

_Code: TypeAlias = Callable[..., Any] | ModuleType
Trusted: TypeAlias = "Literal['all'] | _Code | Iterable[_Code] | Trust"


class Permit(NamedTuple):
    """What a name in a file stands for. Without `may_call`, the file can only refer to it."""

    value: Any
    may_call: bool


class Trust:
    """The meaning of a `trusted=` argument. It is false if it lets a file use nothing."""

    def __init__(self) -> None:
        self.is_total = False
        self._listed: dict[str, Any] = {}
        self._packages: list[str] = []
        # Each is asked only when a file names something that is not listed.
        self._live: list[Callable[[], dict[str, Permit]]] = []

    @staticmethod
    def of(trusted: Trusted) -> Trust:
        if isinstance(trusted, Trust):
            return trusted
        trust = Trust()
        if isinstance(trusted, str) and trusted == "all":
            trust.is_total = True
            return trust
        is_single = isinstance(trusted, str | type) or not isinstance(trusted, Iterable)
        items: Any = [trusted] if is_single else trusted
        for item in items:
            if isinstance(item, ModuleType):
                trust._packages.append(item.__name__)
            elif callable(item) and hasattr(item, "__name__"):
                trust._listed[qualified_name(item)] = item
            else:
                raise TypeError(
                    f"trusted= takes a list of classes, functions and modules, or 'all', "
                    f"not {item!r}"
                )
        return trust

    def __bool__(self) -> bool:
        return bool(self.is_total or self._listed or self._packages or self._live)

    def with_listed(self, code: Iterable[Any]) -> Self:
        return self._with_named({qualified_name(item): item for item in code})

    def _with_named(self, named: dict[str, Any]) -> Self:
        wider = copy.copy(self)
        wider._listed = named | self._listed
        return wider

    def with_safe_globals(self) -> Self:
        """Adds what the program has given to `torch.serialization.add_safe_globals` by now."""
        torch = sys.modules.get("torch")
        named = {}
        for item in torch.serialization.get_safe_globals() if torch else ():
            code, name = item if isinstance(item, tuple) else (item, qualified_name(item))
            # Our own builders check more than the constructor would, so they keep these types.
            if not built_in_names.has(name):
                named[name] = code
        return self._with_named(named)

    def with_live(self, value: Any, contents: Callable[[], Any] = tuple) -> Self:
        """Adds the classes that saving `value` would name, and references to its functions.

        `contents` gives further live values. Neither is looked at until a file needs it.
        """

        @functools.cache
        def permits() -> dict[str, Permit]:
            found = code_in([value, contents()]).items()
            return {
                name: Permit(code, isinstance(code, type) and not name.startswith("builtins."))
                for name, code in found
                if not built_in_names.has(name)
            }

        wider = copy.copy(self)
        wider._live = [*self._live, permits]
        return wider

    def find(self, module: str, name: str) -> Permit | None:
        qualname = f"{module}.{name}"
        if qualname in self._listed:
            return Permit(self._listed[qualname], True)
        if name.startswith("<"):
            return None
        if self.is_total:
            return Permit(_imported(module, name), True)
        found = self._find_in_packages(module, name)
        if found is None and not built_in_names.has(qualname):
            found = next((live()[qualname] for live in self._live if qualname in live()), None)
        return found

    def _find_in_packages(self, module: str, name: str) -> Permit | None:
        # Importing a package's `__main__` would start its program.
        if self._covers(module) and (module in sys.modules or "__main__" not in module):
            try:
                value = _imported(module, name, through=type)
            except ImportError:
                return None
            if isinstance(value, type):
                # A class that the module has merely imported, such as `Popen`, is not its own.
                return Permit(value, True) if self._covers(value.__module__) else None
            import inspect

            is_constant = self._covers(type(value).__module__)
            return Permit(value, False) if inspect.isroutine(value) or is_constant else None
        if self._packages and not built_in_names.has(f"{module}.{name}"):
            held = (code for code in self._held_functions() if code[0] == f"{module}.{name}")
            return next((Permit(function, False) for _, function in held), None)
        return None

    def _covers(self, module: Any) -> bool:
        return any(f"{module}.".startswith(package + ".") for package in self._packages)

    def _held_functions(self) -> Iterator[tuple[str, Any]]:
        """The functions in a module, with those defined elsewhere, such as `functional.gelu`."""
        for name, module in list(sys.modules.items()):
            if self._covers(name):
                for value in list(getattr(module, "__dict__", {}).values()):
                    if type(value).__name__ in ("function", "builtin_function_or_method", "ufunc"):
                        yield qualified_name(value), value


def is_referable_method(cls: type, name: str) -> bool:
    """Whether a file that may build the class may also refer to this attribute of it."""
    kinds = (types.FunctionType, types.BuiltinFunctionType, staticmethod, classmethod)
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return not name.startswith("__") and isinstance(found, (*kinds, types.MethodDescriptorType))


def _imported(module: str, name: str, through: type = object) -> Any:
    """A dotted `name` may pass only through instances of `through`."""
    *outer, last = name.split(".")
    try:
        holder: Any = importlib.import_module(module)
        for part in outer:
            if not isinstance(holder := getattr(holder, part), through):
                raise AttributeError(f"{part} is not a class")
        return getattr(holder, last)
    except (AttributeError, ValueError, TypeError) as error:
        raise ImportError(f"cannot import {name!r} from {module!r}: {error}") from error


NO_TRUST = Trust()
