"""What must be equal for two saved values to be the same."""

from __future__ import annotations

import collections
import hashlib
import io
import pickle
from typing import Any

from tensorkeep._errors import LimitExceededError
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._values import contents, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque, qualified_name
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.wrappers import RETYPE

_MUTABLE = (Opaque, dict, list, set)


def kind_of(node: Any) -> str:
    """What a container or a tensor is, apart from what it holds."""
    if isinstance(node, LazyTensor | TensorParts):
        wrapper = node._wrapper
        cls = wrapper.args[0] if wrapper and wrapper.function == RETYPE else "torch.Tensor"
        return qualified_name(cls) if isinstance(cls, type) else str(cls)
    if isinstance(node, collections.defaultdict):
        return f"defaultdict({getattr(node.default_factory, '__name__', None)})"
    if isinstance(node, collections.deque):
        return f"deque(maxlen={node.maxlen})"
    if is_numpy(node):
        return f"array of shape {node.shape}" if node.dtype == object else "torch.Tensor"
    return "dict" if type(node) is collections.OrderedDict else type(node).__name__


class Essences:
    """For the values of one tree. `named` gives the name of each that is compared on its own."""

    def __init__(self, named: dict[int, str]) -> None:
        self._named = named
        self._digests: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> Any:
        """Leaves out what `contents.values_in` gives, which has names of its own."""
        if type(value) in (str, bytes, bytearray, bool, type(None)):
            return type(value), value
        if type(value) is int:
            return int, hex(value)
        if type(value) in (float, complex):
            # Unlike `==`, this finds a NaN equal to itself.
            return type(value), repr(value)
        if isinstance(value, TensorParts):
            return value.kind, value.shape, value.dtype.name, kind_of(value)
        if isinstance(value, Opaque):
            return value.qualname, _calls_of(value)
        if isinstance(value, set | frozenset):
            return type(value), sorted(map(self.digest, value))
        if isinstance(value, LazyTensor):
            values = value.has_data and hashlib.sha256(value.tobytes()).digest()
            return kind_of(value), value._view.dtype.name, value._view.shape, values
        if names.children(value) is not None:
            return kind_of(value)
        return type(value), _content_of(value)

    def digest(self, value: Any) -> str:
        """Stands for all of a key or of a member of a set, which have no names to be matched by."""
        if type(value) in names.SCALARS:
            return repr(self.of(value))
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "a cycle"
            try:
                self._digests[id(value)] = value, self._hash(value)
            except RecursionError:
                raise LimitExceededError("sets and keys are nested too deeply to compare") from None
        return self._digests[id(value)][1]

    def _hash(self, value: Any) -> str:
        def name_of(node: Any) -> str | None:
            return self._named.get(id(node)) if isinstance(node, _MUTABLE) else None

        def inside(node: Any, first_visit: bool) -> names.Children | None:
            return contents.values_in(node, first_visit) if name_of(node) is None else None

        total = hashlib.sha256()
        for name, node in names.walk(value, lambda _: True, inside):
            facts: Any = name_of(node)
            if facts is None:
                facts = self.of(node), [self.digest(key) for key in contents.keys_of(node)]
            total.update(ascii((name, facts)).encode())
        return total.hexdigest()


def _calls_of(record: Any) -> list[bool]:
    """For each call on the way from the class or function, whether it is of `__new__`."""
    calls = []
    while isinstance(record, Opaque) and record.args is not None:
        calls.append(record._is_new)
        record = record._callable
    # Pickle's protocols differ in how they create an object that takes no arguments.
    return calls if len(calls) > 1 else [False] * len(calls)


def _content_of(value: Any) -> Any:
    """A `repr` may leave things out, and a pickle does not."""
    if isinstance(value, type):
        return qualified_name(value)
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if type(value).__module__.partition(".")[0] == "tensorkeep":
        return repr(value)
    if hasattr(value, "__array_interface__") and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 4)
    # With no memo, equal values give equal bytes whichever of their parts are shared.
    pickler.fast = True
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, ValueError):
        # What cannot be compared is never called equal.
        return id(value)
    return stream.getvalue()
