"""Turns live training state into a tree of values, and names the parts of the stored format."""

from __future__ import annotations

import contextlib
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from tensorkeep._frameworks import generators, jax_arrays, views
from tensorkeep._native import TensorView
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._pickling.reducer import Name, Recipe
from tensorkeep._training import pytree_saving
from tensorkeep._values import names
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.trees import is_stateful

VERSION = 1
# The entry of the tree that is ours, and the keys of the file's metadata.
OWN_ENTRY = "__tensorkeep__"
VERSION_KEY = "checkpointer.version"
STEP_KEY = "checkpointer.step"
SCORE_KEY = "checkpointer.score"

_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)


def as_stateful(value: Any) -> Any:
    """The object whose `state_dict` and `load_state_dict` stand for the value, if there is one."""
    if type(value) in _PLAIN or type(value) in _CONTAINERS or isinstance(value, type):
        return None
    if views.is_torch(value):
        return None
    if views.is_instance(value, "torch.nn.parallel", "DistributedDataParallel"):
        # Without the wrapper's prefix, the names also fit a plain or a sharded model.
        return value.module
    return value if is_stateful(value) else generators.accessor_of(value)


def members(value: Any) -> dict[Any, Any]:
    """What a built-in container holds, by key or index, less its numbers and strings."""
    if type(value) not in _CONTAINERS:
        return {}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: member for key, member in pairs if type(member) not in _PLAIN}


def _captured(value: Any, _context: None) -> Any:
    """The value itself, unless it is or holds something stateful."""
    if (stateful := as_stateful(value)) is not None:
        return stateful.state_dict()
    if not (inside := members(value)):
        return value

    def combine(results: list[Any]) -> Any:
        changed = {
            key: new for key, new in zip(inside, results, strict=True) if new is not inside[key]
        }
        if not changed:
            return value
        if isinstance(value, dict):
            return value | changed
        return type(value)(changed.get(index, member) for index, member in enumerate(value))

    return names.Branch(((member, None) for member in inside.values()), combine)


def split(state: Mapping[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The stateful objects in the state, and the other values beside them."""
    values: list[Any] = []
    objects, seen, pending = [], set(), [dict(state)]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if (stateful := as_stateful(value)) is not None:
            objects.append(stateful)
        elif type(value) in _CONTAINERS:
            pending += members(value).values()
            values += value if isinstance(value, dict) else ()
            values.append(getattr(value, "default_factory", None))
        else:
            values.append(value)
    return objects, values


def objects_in(state: Mapping[Any, Any]) -> list[Any]:
    """The stateful objects in the state."""
    return split(state)[0]


def states_of(objects: list[Any]) -> list[Any]:
    """What the objects would save, as far as asking them changes nothing."""
    states = []
    for owner in objects:
        # Asking a loader for its state would start it.
        is_loader = hasattr(owner, "dataset") and hasattr(owner, "batch_sampler")
        parts = (owner.dataset, owner.sampler, owner.batch_sampler) if is_loader else (owner,)
        for part in filter(is_stateful, parts):
            # An object that has not run yet may have no state to give.
            with contextlib.suppress(Exception):
                states.append(part.state_dict())
    return states


def capture(state: Mapping[Any, Any], reducer: TypeRecorder) -> dict[Any, Any]:
    """The tree to save with `reducer`. It still refers to the live tensors."""
    if OWN_ENTRY in state:
        raise ValueError(f"the key {OWN_ENTRY!r} is reserved")
    tree = {key: names.fold(value, None, _captured) for key, value in state.items()}
    if sys.modules.get("jax"):
        tree = pytree_saving.by_leaves(tree)
    # Last, since a loader's `state_dict` may draw a seed, and the reducer must have seen all else.
    tree[OWN_ENTRY] = {"generators": generators.capture_globals(), "types": reducer}
    return tree


class TypeRecorder(CodeRecorder):
    """Notes which library each array is from, since all are stored as tensors.

    Met in the tree, it saves its notes: the framework to build the tree for, the arrays that are
    from another one (as references to the same objects), the `Opaque` records' names, and what
    JAX's arrays have beyond their values.
    """

    def __init__(self) -> None:
        super().__init__(keep_numpy=False, keep_storages=True)
        self._arrays: dict[str, list[Any]] = {"numpy": [], "jax": []}
        self._jax_traits: list[tuple[Any, jax_arrays.Trait]] = []
        self._has_torch_values = False
        self._opaque: set[str] = set()

    def reduce(self, value: Any, in_object: bool) -> TensorView | Name | Recipe:
        # Most values are such tensors, and training waits while they are described.
        if views.is_bare_torch(value) and (view := views.view_of(value)) is not None:
            self._has_torch_values = True
            return view  # type: ignore[no-any-return]
        if value is self:
            return Recipe(OrderedDict, (), entries=list(self._notes().items()), is_container=True)
        if views.is_jax(value):
            self._arrays["jax"].append(value)
            plain, trait = jax_arrays.split(value)
            if trait:
                self._jax_traits.append((value, trait))
            return super().reduce(plain, in_object=False)
        if views.is_numpy(value) and not value.dtype.isnative:
            # A tensor has no byte order to remember.
            in_object = True
        reduced = super().reduce(value, in_object)
        if views.is_torch(value) or type(value).__module__.partition(".")[0] == "torch":
            self._has_torch_values = True
        elif isinstance(value, Opaque):
            self._opaque.add(value._maker)
        elif isinstance(reduced, TensorView) and not isinstance(value, TensorView):
            self._arrays["numpy"].append(value)
        return reduced

    def _notes(self) -> dict[str, Any]:
        usual = "torch" if self._has_torch_values else "jax" if self._arrays["jax"] else "numpy"
        others = {name: found for name, found in self._arrays.items() if found and name != usual}
        notes = {"framework": usual, "arrays": others, "opaque": sorted(self._opaque)}
        return notes | ({"jax": self._jax_traits} if self._jax_traits else {})
