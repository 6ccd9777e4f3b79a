"""Operations on trees that hold lazy tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from tensorkeep._errors import LimitExceededError
from tensorkeep._frameworks.views import is_module, is_torch, remember_origin, view_of, was_tensor
from tensorkeep._native import TensorView, TypedStorage
from tensorkeep._operations import live_state
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.names import children, distinct
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.tensor_loader import TensorLoader


def materialize_tensors(tree: Any) -> Any:
    """A copy of the tree with every lazy tensor loaded, in one parallel pass.

    Ties, shared storage and cycles are kept. Whatever holds no lazy tensor is not copied.
    """
    return _Materializer(None).run(tree)


def to_torch_throughout(tree: Any) -> Any:
    """As `materialize_tensors`, but into torch tensors, and for loaded arrays too."""
    return _Materializer("torch").run(tree)


def _references(node: Any) -> list[Any]:
    """All that a copy of the node would copy too."""
    if isinstance(node, LazyTensor):
        return list(node._wrapper.args) if node._wrapper else []
    if isinstance(node, TensorParts) and node._view is not None:
        return []
    if isinstance(node, Opaque):
        return [getattr(node, slot) for slot in Opaque.__slots__]
    if isinstance(node, set | frozenset):
        return list(node)
    inside = children(node)
    if inside is None:
        return []
    found = [value for _, value in inside]
    found += node if isinstance(node, Mapping) else ()
    return found + list(getattr(node, "__dict__", {}).values())


class _Materializer:
    def __init__(self, framework: str | None) -> None:
        self._framework = framework
        self._in_memory = TensorLoader(framework or "numpy")

    def _source(self, node: Any) -> tuple[TensorLoader, TensorView] | None:
        if isinstance(node, LazyTensor):
            return node._loader, node._view
        if self._framework is None or is_torch(node):
            return None
        if isinstance(node, TensorView):
            return self._in_memory, node
        if was_tensor(node) or isinstance(node, TypedStorage):
            return self._in_memory, view_of(node, keep_role=True)
        return None

    def run(self, tree: Any) -> Any:
        try:
            return self._rebuild(tree)
        except RecursionError:
            raise LimitExceededError("a cycle or a tensor's state is nested too deeply") from None

    def _rebuild(self, tree: Any) -> Any:
        nodes, holders = _survey(tree)
        batches: dict[TensorLoader, dict[int, TensorView]] = {}
        for node in nodes.values():
            if source := self._source(node):
                batches.setdefault(source[0], {})[id(node)] = source[1]

        # `deepcopy` does the rebuilding. Its memo says what to keep and what to put in.
        memo = dict(nodes)
        stale = [identity for batch in batches.values() for identity in batch]
        while stale:
            identity = stale.pop()
            if identity in memo:
                del memo[identity]
                stale += holders[identity]
        changed = [node for identity, node in nodes.items() if identity not in memo]
        frameworks = set()
        for loader, batch in batches.items():
            loader = loader.as_framework(self._framework or loader.framework)
            frameworks.add(loader.framework)
            memo.update(zip(batch, loader.load(list(batch.values())), strict=True))

        for node in changed:
            if isinstance(node, LazyTensor) and node._wrapper:
                wrapper = node._wrapper._replace(args=copy.deepcopy(node._wrapper.args, memo))
                if is_torch(memo[id(node)]):
                    memo[id(node)] = wrapper.apply(memo[id(node)])
                elif was_tensor(memo[id(node)]):
                    remember_origin(memo[id(node)], wrapper)
            elif isinstance(node, TensorParts) and frameworks == {"torch"} and node._buildable:
                memo[id(node)] = copy.deepcopy(node, memo).to_torch()
        # With children copied before their holders, `deepcopy` has no need to recurse.
        for node in changed:
            if id(node) not in memo:
                copy.deepcopy(node, memo)
        return copy.deepcopy(tree, memo)


def _survey(tree: Any) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """Each node by id, children before their holders, and the ids of each one's holders."""
    nodes: dict[int, Any] = {}
    holders: dict[int, list[int]] = {id(tree): []}
    stack = [(tree, iter(_references(tree)))]
    while stack:
        holder, remaining = stack[-1]
        for node in remaining:
            if type(node) in (str, int, float):
                continue
            is_new = id(node) not in holders
            holders.setdefault(id(node), []).append(id(holder))
            if is_new:
                stack.append((node, iter(_references(node))))
                break
        else:
            nodes[id(holder)] = stack.pop()[0]
    return nodes, holders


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
    # A module copies one tensor at a time, where others keep what they are given.
    target.load_state_dict(state if is_module(target) and is_plain else state_for(target, state))


def state_for(target: Any, saved: Any, *, was_flattened: bool = False) -> Any:
    """The saved state, loaded as the kind of arrays that the target works with.

    `was_flattened` says that it may have lost its keys' types and its empty dicts.
    """
    is_torch_class = live_state.is_of_torch(target)
    # A scheduler's state is small, and it may have come by way of a flattened file.
    was_flattened = was_flattened or live_state.is_scheduler(target)
    has_tensors = not is_torch_class and any(
        isinstance(node, LazyTensor | TensorParts) for node in distinct(saved, _references)
    )
    own = live_state.current(target) if was_flattened or has_tensors else None
    with_torch = is_torch_class or (has_tensors and live_state.works_with_torch(target, own))
    loaded = to_torch_throughout(saved) if with_torch else materialize_tensors(saved)
    if was_flattened or (with_torch and own is not None):
        return live_state.fit(loaded, own, was_flattened=was_flattened)
    return live_state.with_parameter_keys(loaded)


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type | Opaque | LazyTensor) and all(map(callable, methods))
