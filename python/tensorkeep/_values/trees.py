"""Operations on trees that hold lazy tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container
from typing import Any

from tensorkeep._errors import LimitExceededError
from tensorkeep._forks import without_collection
from tensorkeep._frameworks.views import is_torch, remember_origin, view_of, was_tensor
from tensorkeep._native import TensorView, TypedStorage
from tensorkeep._values.bases import LazyBase, PartsBase
from tensorkeep._values.containers import references
from tensorkeep._values.names import bottom_up, distinct
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.torch_loader import TorchLoader


def materialize_tensors(tree: Any) -> Any:
    """A copy of the tree with every lazy tensor loaded, in one parallel pass.

    Ties, shared storage and cycles are kept. Whatever holds no lazy tensor is not copied.
    """
    return _Materializer(to_torch=False).run(tree)


def to_torch_throughout(tree: Any) -> Any:
    """As `materialize_tensors`, but into torch tensors, and for loaded arrays too."""
    return _Materializer(to_torch=True).run(tree)


class _Materializer:
    """Copies a tree with its tensors loaded, each by its own loader or else all for torch."""

    def __init__(self, *, to_torch: bool) -> None:
        self._to_torch = to_torch
        self._in_memory = TorchLoader()

    def _source(self, node: Any) -> tuple[TorchLoader, TensorView] | None:
        if isinstance(node, LazyBase):
            return node._loader, node._view
        if not self._to_torch or is_torch(node):
            return None
        if isinstance(node, TensorView):
            return self._in_memory, node
        if was_tensor(node) or isinstance(node, TypedStorage):
            return self._in_memory, view_of(node, keep_role=True)
        return None

    def run(self, tree: Any) -> Any:
        try:
            with without_collection():
                return self._rebuild(tree)
        except RecursionError:
            raise LimitExceededError("a cycle or a tensor's state is nested too deeply") from None

    def _rebuild(self, tree: Any) -> Any:
        nodes, holders = bottom_up(tree, references)
        batches: dict[TorchLoader, dict[int, TensorView]] = {}
        for node in nodes.values():
            if source := self._source(node):
                batches.setdefault(source[0], {})[id(node)] = source[1]

        # `deepcopy` rebuilds the tree, and returns whatever its memo has for an id. So the memo
        # maps each node that holds no tensor to itself, and each tensor to its loaded value.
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
            loader = loader.for_torch() if self._to_torch else loader
            frameworks.add(loader.framework)
            memo.update(zip(batch, loader.load(list(batch.values())), strict=True))

        for node in changed:
            if isinstance(node, LazyBase) and node._wrapper:
                wrapper = node._wrapper._replace(args=copy.deepcopy(node._wrapper.args, memo))
                if is_torch(memo[id(node)]):
                    memo[id(node)] = wrapper.apply(memo[id(node)])
                elif was_tensor(memo[id(node)]):
                    remember_origin(memo[id(node)], wrapper)
            elif isinstance(node, PartsBase) and frameworks == {"torch"} and node._buildable:
                memo[id(node)] = copy.deepcopy(node, memo).to_torch()
        # With children copied before their holders, `deepcopy` has no need to recurse.
        for node in changed:
            if id(node) not in memo:
                copy.deepcopy(node, memo)
        return copy.deepcopy(tree, memo)


def replace_members(tree: Any, ids: Container[int], replace: Callable[[Any], Any]) -> None:
    """In each dict and list of the tree, replaces the values that have these ids, in place."""
    for node in list(distinct(tree, references)):
        if isinstance(node, dict | list):
            for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
                if id(value) in ids:
                    node[key] = replace(value)


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type | Opaque | LazyBase) and all(map(callable, methods))
