"""Finds what a load has left unbuilt, and words the advice on how to build it."""

from __future__ import annotations

import gc
import types
from collections.abc import Collection, Iterable
from typing import Any

from tensorkeep._errors import IncompatibleError, UntrustedWarning, printable, warn
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._pickling import built_in_names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.names import distinct
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts

# These are not searched, since what they refer to cannot come from the file.
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, LazyTensor)


def unbuilt_in(tree: Any, saved_as_opaque: Collection[str] = ()) -> list[str]:
    """The names of the classes and functions that came back as records, in whatever holds them."""
    records = (node for node in distinct(tree, _held_by) if isinstance(node, Opaque))
    wanted = (record for record in records if record._maker not in saved_as_opaque)
    return sorted({record.qualname for record in wanted if _lacks_trust(record)})


def _held_by(value: Any) -> list[Any]:
    """Looks inside objects of any class, since a trusted one may hold a record."""
    held: Iterable[Any]
    if isinstance(value, Opaque):
        held = _parts_of(value)
    elif is_numpy(value):
        held = value.flat if value.dtype == object else ()
    else:
        held = () if issubclass(type(value), _NOT_ENTERED) else gc.get_referents(value)
    return [member for member in held if type(member) not in (int, float, str)]


def _lacks_trust(record: Opaque) -> bool:
    """Whether `trusted=` would build it. That does not help a sparse or meta tensor."""
    if isinstance(record, TensorParts):
        return record.kind == "subclass" and not record._buildable
    return record.args is not None or not built_in_names.is_torch_spelling(record.qualname)


def _parts_of(record: Opaque) -> list[Any]:
    if isinstance(record, TensorParts):
        return list(record.parts.values())
    if record.args is None:
        return []
    parts = [getattr(record, slot) for slot in Opaque.__slots__ if slot != "_callable"]
    is_made_by_call = isinstance(record._callable, Opaque) and record._callable.args is not None
    return [*parts, record._callable] if is_made_by_call else parts


def advice(names: Iterable[str]) -> str:
    """The advice to pass `trusted=`, with the names as a program would write them."""
    spelt = (printable(name).removeprefix("__main__.").removeprefix("builtins.") for name in names)
    return f"pass trusted=[{', '.join(spelt)}], or trusted='all' if the file is your own"


def refuse(unbuilt: list[str]) -> None:
    """Raises if anything is unbuilt, for loads that are useless in that case."""
    if unbuilt:
        cause = f"it names {', '.join(unbuilt)}, which a file cannot build by itself"
        raise IncompatibleError(f"{cause}; {advice(unbuilt)}")


def warn_of(file: str, unbuilt: list[str], demoted: Collection[str] = ()) -> None:
    """`demoted` are the tensor subclasses that came back as plain tensors."""
    demoted = sorted(set(demoted).difference(unbuilt))
    notes = [
        f"{outcome}: {', '.join(map(printable, names))}"
        for outcome, names in (("left as Opaque", unbuilt), ("loaded as plain tensors", demoted))
        if names
    ]
    if notes:
        how = advice([*unbuilt, *demoted])
        warn(f"{printable(file)}: {'; '.join(notes)}. To build them, {how}", UntrustedWarning)
