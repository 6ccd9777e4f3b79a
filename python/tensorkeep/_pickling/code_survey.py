"""Finds the classes and functions that saving a value names."""

from __future__ import annotations

import contextlib
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import UnsavableValueError
from tensorkeep._frameworks import views
from tensorkeep._native import TensorView
from tensorkeep._pickling import numpy_types, standard_types, typing_names
from tensorkeep._pickling.reducer import Name, Recipe, Reducer
from tensorkeep._values.opaque import Opaque, qualified_name

# Our own builders that can be tried on live values. A defaultdict's factory is judged by its name.
_MAKERS = standard_types.MAKERS | numpy_types.MAKERS | typing_names.MAKERS
del _MAKERS["collections.defaultdict"]


class CodeRecorder(Reducer):
    """A reducer that notes the code that the file will name, and the objects that it pickles."""

    def __init__(self, *, keep_numpy: bool, keep_storages: bool) -> None:
        super().__init__(keep_numpy=keep_numpy, keep_storages=keep_storages)
        self.named: dict[Name, Any] = {}
        # The names among them that a load has to call.
        self.called: set[str] = set()
        # One object of each class.
        self.pickled: dict[type, Any] = {}
        # What is spelt as an attribute of a class or of its object, and whether a load calls it.
        self.attributes: dict[tuple[type, str], bool] = {}
        # The names that our own builders know, but would decline with the arguments they get here.
        self.declined: set[str] = set()
        self._called_methods: dict[int, Any] = {}
        self._tried: set[tuple[type, Any]] = set()

    def reduce(self, value: Any, in_object: bool) -> TensorView | Name | Recipe:
        reduced = super().reduce(value, in_object)
        if isinstance(value, Opaque) or isinstance(reduced, TensorView):
            return reduced
        if not isinstance(reduced, Recipe):
            self.named[reduced] = value
            return reduced
        self.pickled[type(value)] = value
        for code in (reduced.callable, reduced.setter):
            if callable(code) and hasattr(code, "__name__"):
                self.called.add(qualified_name(code))
                if hasattr(code, "__self__"):
                    self._called_methods[id(code)] = code
        if reduced.callable is getattr and len(reduced.args) == 2:
            owner, name = reduced.args
            key = owner if isinstance(owner, type) else type(owner), name
            self.attributes[key] = self.attributes.get(key) or id(value) in self._called_methods
        elif callable(reduced.callable) and hasattr(reduced.callable, "__name__"):
            self._try_builder(value, reduced)
        return reduced

    def _try_builder(self, value: Any, recipe: Recipe) -> None:
        if views.is_numpy(value) or views.is_instance(value, "numpy", "generic"):
            # Building copies the data, so each kind of array is tried once, and the usual never.
            is_usual = type(value).__name__ == "ndarray" and not value.dtype.names
            if is_usual or (type(value), value.dtype) in self._tried:
                return
            self._tried.add((type(value), value.dtype))
        name = qualified_name(recipe.callable)
        try:
            if name in numpy_types.FINISHERS:
                record = Opaque._call(recipe.callable, recipe.args)
                record.state = recipe.state
                numpy_types.FINISHERS[name](record)
            elif name in _MAKERS:
                _MAKERS[name](*recipe.args)
        except standard_types.UNEXPECTED:
            self.declined.add(name)


class _Surveyor(CodeRecorder):
    """Passes over tensor data, and over whatever cannot be saved."""

    def reduce(self, value: Any, in_object: bool) -> TensorView | Name | Recipe:
        if views.is_jax(value):
            return "builtins", "None"
        is_dense = views.is_array(value) and type(value).__name__ in ("Tensor", "ndarray")
        if not is_dense or getattr(value, "__dict__", None) or value.dtype == object:
            with contextlib.suppress(Exception):
                return super().reduce(value, in_object)
        return "builtins", "None"

    def _try_builder(self, value: Any, recipe: Recipe) -> None:
        pass


def code_in(value: Any) -> dict[str, Any]:
    """The classes and functions that a file of this value would name, by their names there."""
    surveyor = _Surveyor(keep_numpy=True, keep_storages=True)
    with contextlib.suppress(UnsavableValueError):
        _native.Draft("torch", value, surveyor)
    return {".".join(name): code for name, code in surveyor.named.items()}
