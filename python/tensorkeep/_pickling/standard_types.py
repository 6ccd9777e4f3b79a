"""The standard library's data types, built from checked arguments.

A maker raises TypeError or ValueError for arguments that it does not expect, and the value then
stays an `Opaque`. No maker turns a small argument into a large value.
"""

from __future__ import annotations

import collections
import importlib
import io
import pathlib
import re
import types
from collections.abc import Callable
from typing import Any

from tensorkeep._values.opaque import Opaque, attributes_in

Maker = Callable[..., Any]

# How a maker may refuse its arguments.
UNEXPECTED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)

DILL_MODULES = ("dill._dill", "dill.dill")

# These may also stand alone as values, as the factory of a defaultdict does.
PLAIN_CLASSES: dict[str, type] = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (
        *(bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, set, frozenset),
        *(collections.OrderedDict, collections.Counter, collections.deque),
    )
}


def expect(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"unexpected {type(value).__name__}")
    return value


def raw_bytes(value: Any) -> bytes | bytearray:
    """Binary data. A Python 2 string that happened to be UTF-8 was read as text."""
    return value.encode() if isinstance(value, str) else expect(value, bytes, bytearray)


def _standard(qualname: str) -> Any:
    """Imports late, to keep `import tensorkeep` quick. The name is always one written here."""
    module, _, name = qualname.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _taking(qualname: str, *kinds: type) -> Maker:
    return lambda *args: _standard(qualname)(*(expect(arg, *kinds) for arg in args))


def _binary(cls: type) -> Maker:
    def make(data: Any = b"", encoding: Any = None) -> Any:
        return cls(raw_bytes(data) if encoding is None else expect(data, str).encode("latin-1"))

    return make


def _moment(qualname: str) -> Maker:
    def make(packed: Any, *zone: Any) -> Any:
        # `replace` checks the fields, which unpacking does not.
        return _standard(qualname)(bytes(raw_bytes(packed)), *zone).replace()

    return make


def _deque(items: Any = (), maxlen: Any = None) -> collections.deque[Any]:
    return collections.deque(expect(items, tuple, list), expect(maxlen, int, type(None)))


def _no_factory(factory: None = None) -> collections.defaultdict[Any, Any]:
    """Handles a defaultdict with no factory. `Builder` handles those that have one."""
    return collections.defaultdict(expect(factory, type(None)))


def _none_type(argument: Any, spelling: Any = None) -> type:
    if type(argument) is not type(spelling) or argument != spelling:
        raise ValueError("it is another type")
    return type(None)


def _dill_repr(text: Any) -> Any:
    """dill spells these few values as text for `eval`."""
    if bounds := re.fullmatch(r"range\((-?\d+), (-?\d+)(?:, (-?\d+))?\)", expect(text, str)):
        return range(*map(int, filter(None, bounds.groups())))
    return {"Ellipsis": ..., "NotImplemented": NotImplemented}[text]


def _fraction(*parts: Any) -> Any:
    if len(parts) == 1 and re.fullmatch(r"-?\d+(/\d+)?", expect(parts[0], str)):
        parts = tuple(map(int, parts[0].split("/")))
    if any(expect(part, int).bit_length() > 1 << 14 for part in parts):
        raise ValueError("reducing it would take too long")
    return _standard("fractions.Fraction")(*parts)


def _time_zone(key: Any, is_cached: Any) -> Any:
    if not re.fullmatch(r"[\w+-]{1,32}(/[\w+-]{1,32}){0,3}", expect(key, str), re.ASCII):
        raise ValueError("it is not the name of a time zone")
    zone = _standard("zoneinfo.ZoneInfo")
    try:
        return zone(key) if expect(is_cached, int) else zone.no_cache(key)
    except OSError as error:
        raise ValueError("the time zone cannot be read") from error


def _path(cls: type) -> Maker:
    return lambda *parts: cls(*(expect(part, str) for part in parts))


MAKERS: dict[str, Maker] = {
    "builtins.bytes": _binary(bytes),
    "builtins.bytearray": _binary(bytearray),
    "builtins.complex": _taking("builtins.complex", int, float),
    "builtins.range": _taking("builtins.range", int),
    "builtins.slice": _taking("builtins.slice", int, float, str, type(None)),
    "builtins.type": lambda value: _none_type(value),
    "builtins.set": lambda: set(),
    "builtins.frozenset": lambda: frozenset(),
    "collections.OrderedDict": lambda: collections.OrderedDict(),
    "collections.Counter": _taking("collections.Counter", dict),
    "collections.defaultdict": _no_factory,
    "collections.deque": _deque,
    "datetime.date": _moment("datetime.date"),
    "datetime.datetime": _moment("datetime.datetime"),
    "datetime.time": _moment("datetime.time"),
    "datetime.timedelta": _taking("datetime.timedelta", int),
    "datetime.timezone": lambda *args: _standard("datetime.timezone")(*args),
    "zoneinfo.ZoneInfo._unpickle": _time_zone,
    "decimal.Decimal": _taking("decimal.Decimal", str),
    "fractions.Fraction": _fraction,
    "argparse.Namespace": lambda: _standard("argparse.Namespace")(),
    "types.SimpleNamespace": lambda: types.SimpleNamespace(),
    **{f"{dill}._eval_repr": _dill_repr for dill in DILL_MODULES},
    **{f"{dill}._load_type": lambda name: _none_type(name, "NoneType") for dill in DILL_MODULES},
    **{
        f"{module}.{name}": _path(cls)
        for module in ("pathlib", "pathlib._local")
        for name, cls in {
            "PosixPath": pathlib.PosixPath,
            "PurePosixPath": pathlib.PurePosixPath,
            "WindowsPath": pathlib.PureWindowsPath,
            "PureWindowsPath": pathlib.PureWindowsPath,
        }.items()
    },
}


def _bytes_io(record: Opaque) -> io.BytesIO:
    data, position, _attributes = record.state
    stream = io.BytesIO(raw_bytes(data))
    stream.seek(position)
    return stream


# These are made from a complete record, since their state is their value.
FINISHERS: dict[str, Callable[[Opaque], Any]] = {
    "_io.BytesIO": _bytes_io,
    "uuid.UUID": lambda record: _standard("uuid.UUID")(int=expect(record.state["int"], int)),
}


def set_plain_attributes(target: Any, state: Any) -> None:
    """Sets the attributes of a namespace or an OrderedDict, without shadowing its methods."""
    attributes = attributes_in(state)
    if attributes is None or not hasattr(target, "__dict__"):
        raise TypeError(f"a {type(target).__name__} cannot take this state")
    for name, value in attributes.items():
        if hasattr(type(target), expect(name, str)):
            raise TypeError(f"an attribute would replace {type(target).__name__}.{name}")
        vars(target)[name] = value
