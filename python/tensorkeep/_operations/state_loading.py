"""Hands a saved state, which may be lazy, to an object with `load_state_dict`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from tensorkeep._frameworks.views import is_module
from tensorkeep._operations import live_state
from tensorkeep._values.containers import references
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.names import distinct
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.trees import is_stateful, materialize_tensors, to_torch_throughout


def move_state_into(
    source: MutableMapping[Any, Any],
    destination: MutableMapping[Any, Any],
    keys: Iterable[Any] | None = None,
) -> None:
    """Moves entries, all or those of `keys` that exist, out of `source` into `destination`.

    An entry of `destination` with `state_dict` and `load_state_dict` loads the value; any other is
    replaced by it. An entry that fails to load stays in `source`.
    """
    wanted = None if keys is None else {keys} if isinstance(keys, str) else set(keys)
    for key in [key for key in source if wanted is None or key in wanted]:
        target: Any = destination.get(key)
        if is_stateful(target):
            load_state(target, source[key])
        else:
            destination[key] = source[key]
        del source[key]


def load_state(target: Any, state: Any) -> None:
    """Calls `load_state_dict` with a state that may be lazy."""
    is_plain = isinstance(state, Mapping) and all(
        type(item) is LazyTensor for item in state.values()
    )
    # A module copies each tensor, so it can take lazy ones. Other objects keep what they are given.
    target.load_state_dict(state if is_module(target) and is_plain else state_for(target, state))


def state_for(target: Any, saved: Any, *, was_flattened: bool = False) -> Any:
    """The saved state, loaded as the kind of arrays that the target works with.

    `was_flattened` says that it may have lost its keys' types and its empty dicts.
    """
    is_torch_class = live_state.is_of_torch(target)
    # A scheduler's state is small, and it may have come by way of a flattened file.
    was_flattened = was_flattened or live_state.is_scheduler(target)
    has_tensors = not is_torch_class and any(
        isinstance(node, LazyTensor | TensorParts) for node in distinct(saved, references)
    )
    own = live_state.current(target) if was_flattened or has_tensors else None
    with_torch = is_torch_class or (has_tensors and live_state.works_with_torch(target, own))
    loaded = to_torch_throughout(saved) if with_torch else materialize_tensors(saved)
    if was_flattened or (with_torch and own is not None):
        return live_state.fit(loaded, own, was_flattened=was_flattened)
    return live_state.with_parameter_keys(loaded)
