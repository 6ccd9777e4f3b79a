"""Finds the classes and functions that saving a value names."""

from __future__ import annotations

import contextlib
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import UnsavableValueError
from tensorkeep._frameworks import views
from tensorkeep._native import TensorView
from tensorkeep._pickling.reducer import Name, Recipe, Reducer
from tensorkeep._values.opaque import Opaque, qualified_name


class CodeRecorder(Reducer):
    """A reducer that notes the code that the file will name, and the objects that it pickles."""

    def __init__(self, *, keep_numpy: bool, keep_storages: bool) -> None:
        super().__init__(keep_numpy=keep_numpy, keep_storages=keep_storages)
        self.named: dict[Name, Any] = {}
        # The names among them that a load has to call.
        self.called: set[str] = set()
        # One object of each class.
        self.pickled: dict[type, Any] = {}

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
        return reduced


class _Surveyor(CodeRecorder):
    """Passes over tensor data, and over whatever cannot be saved."""

    def reduce(self, value: Any, in_object: bool) -> TensorView | Name | Recipe:
        is_dense = views.is_array(value) and type(value).__name__ in ("Tensor", "ndarray")
        if not is_dense or getattr(value, "__dict__", None) or value.dtype == object:
            with contextlib.suppress(Exception):
                return super().reduce(value, in_object)
        return "builtins", "None"


def code_in(value: Any) -> dict[str, Any]:
    """The classes and functions that a file of this value would name, by their names there."""
    surveyor = _Surveyor(keep_numpy=True, keep_storages=True)
    with contextlib.suppress(UnsavableValueError):
        _native.Draft("torch", value, surveyor)
    return {".".join(name): code for name, code in surveyor.named.items()}
