"""Type annotations as values, which configuration objects keep beside their fields."""

from __future__ import annotations

import functools
import operator
import types
import typing
from typing import Any

from tensorkeep._pickling.standard_types import Maker, expect
from tensorkeep._values.opaque import Opaque

# Hashing an annotation visits every part, and shared parts can make that take exponential time.
_MAX_PARTS = 256


def _checked(arguments: Any, takes_values: bool = False) -> Any:
    pending = [arguments]
    for _ in range(_MAX_PARTS):
        if not pending:
            return arguments
        part = pending.pop()
        # Strings are refused, because `typing` would compile them as code.
        if isinstance(part, Opaque) or (isinstance(part, str) and not takes_values):
            raise TypeError("an argument is not a type")
        is_literal = typing.get_origin(part) is typing.Literal
        pending += (
            part if type(part) in (tuple, list) else [] if is_literal else typing.get_args(part)
        )
    raise ValueError("the annotation has too many parts")


def _subscripted(form: Any, arguments: Any) -> Any:
    # From Python 3.14, `Union` is a class.
    is_form = form is typing.Union or type(form).__module__ == "typing"
    if not is_form or typing.get_args(form):
        raise TypeError("only typing's own forms are subscripted")
    return form[_checked(arguments, takes_values=form is typing.Literal)]


def _union(function: Any, members: Any) -> Any:
    if function is not operator.or_ and getattr(function, "qualname", "") != "_operator.or_":
        raise TypeError("it is not a union")
    kinds = (type, types.GenericAlias)
    return functools.reduce(operator.or_, (expect(kind, *kinds) for kind in _checked(members)))


MAKERS: dict[str, Maker] = {
    "_operator.getitem": _subscripted,
    "functools.reduce": _union,
    "types.GenericAlias": lambda cls, args: types.GenericAlias(expect(cls, type), _checked(args)),
}
