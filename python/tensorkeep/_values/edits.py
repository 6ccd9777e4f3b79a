"""Warns of edits in place to a lazy tensor, which change only a copy of it."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from tensorkeep._errors import warn
from tensorkeep._values import names
from tensorkeep._values.bases import LazyBase, PartsBase

# On a loaded tensor these give another tensor of the same memory.
_ALIASES = frozenset(
    {"data", "detach", "T", "mT", "t", "transpose", "permute", "view", "view_as", "reshape"}
    | {"flatten", "squeeze", "unsqueeze", "narrow", "select", "diagonal", "real", "imag"}
)


def warn_of_edit(what: str) -> None:
    warn(
        f"{what} does not edit a lazy tensor, which is read anew each time; "
        "load() it first, or use materialize_tensors()"
    )


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def call_with_loaded(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function with real tensors in place of lazy ones and `TensorParts`."""

    def load(value: Any, _context: None) -> Any:
        if type(value) in (list, tuple):
            return names.Branch(((member, None) for member in value), type(value))
        return value.to_torch() if isinstance(value, LazyBase | PartsBase) else value

    edited = _edited_by(function, args, kwargs)
    if any(isinstance(target, LazyBase | PartsBase) for target in edited):
        warn_of_edit(f"{getattr(function, '__name__', function)}()")
    loaded_args, loaded_values = names.fold((args, list(kwargs.values())), None, load)
    return function(*loaded_args, **dict(zip(kwargs, loaded_values, strict=True)))


def _edited_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch function writes to."""
    name = getattr(function, "__name__", "").partition(".")[0]
    targets = [kwargs.get("out")]
    if _is_in_place(name) or kwargs.get("inplace"):
        # `torch.nn.init` passes its tensor by keyword.
        targets += args[:1] or [kwargs.get("tensor"), kwargs.get("input")]
    groups = (target if isinstance(target, list | tuple) else [target] for target in targets)
    return [target for group in groups for target in group]


def watched(name: str, attribute: Any) -> Any:
    """An attribute of a lazy tensor's loaded copy, made to warn if it is used for an edit."""
    if name in _ALIASES and not callable(attribute):
        return _watch_alias(name, attribute, sys._getframe(2))
    if not callable(attribute) or not (name in _ALIASES or _is_in_place(name)):
        return attribute

    @functools.wraps(attribute)
    def method(*args: Any, **kwargs: Any) -> Any:
        if name in _ALIASES:
            return _watch_alias(name, attribute(*args, **kwargs), sys._getframe(1))
        warn_of_edit(f"{name}()")
        return attribute(*args, **kwargs)

    return method


def _watch_alias(name: str, tensor: Any, caller: FrameType) -> Any:
    """Warns if the line that made the tensor also edits and drops it, as `x.data.zero_()` does.

    The tensor itself is not changed. A second alias shares its version counter, and is checked
    when the tensor is dropped.
    """
    if tensor.is_inference():
        return tensor
    twin, line = tensor.detach(), (caller.f_code, caller.f_lineno)
    version = twin._version

    def check() -> None:
        if twin._version != version and _is_running(lambda at: (at.f_code, at.f_lineno) == line):
            warn_of_edit(f"writing to .{name}")

    _on_drop(tensor, check)
    return tensor


def _is_running(matches: Callable[[FrameType], bool]) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not matches(frame):
        frame = frame.f_back
    return frame is not None


_watchers: dict[int, weakref.ref[Any]] = {}


def _on_drop(value: Any, action: Callable[[], None]) -> None:
    """Unlike `weakref.finalize`, this puts no frame between the action and the user's line."""
    key, watchers = id(value), _watchers

    def dropped(_reference: Any) -> None:
        watchers.pop(key, None)
        action()

    watchers[key] = weakref.ref(value, dropped)
