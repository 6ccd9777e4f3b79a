"""Takes apart and builds the nodes of JAX's pytrees. Nothing here is used until JAX is imported."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorkeep._frameworks.views import is_instance

# A node is stored as a dict of its children, with a `Node.description` under this key.
MARK = "__pytree__"

_SETTING_TYPES = (bool, int, float, str)


class Node(NamedTuple):
    """One level of a pytree: the children by name or position, and JAX's `PyTreeDef` for them."""

    children: dict[Any, Any]
    structure: Any

    def with_children(self, children: Iterable[Any]) -> Any:
        return self.structure.unflatten(children)

    def settings(self) -> str:
        """The numbers and strings among its static fields, as text."""
        found, pending = [], [self.structure.node_data()[1]]
        while pending:
            if type(value := pending.pop()) in _SETTING_TYPES:
                found.append(repr(value))
            elif type(value) is tuple:
                pending += reversed(value)
        return ", ".join(found)

    def description(self) -> tuple[str, str, bytes | None]:
        """The name of its class, its settings, and a pickle of its class and static fields.

        Only a restore that has no live node needs the pickle. A closure, for one, has none.
        """
        cls, _ = node_data = self.structure.node_data()
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(node_data, protocol=4)
        return f"{cls.__module__}.{cls.__qualname__}", self.settings(), pickled


def is_node(value: Any) -> bool:
    """Whether it is a named tuple or of a registered class. Built-in containers count too."""
    import jax

    return value is not None and not jax.tree_util.all_leaves([value])


def node_of(value: Any) -> Node:
    import jax

    pairs, structure = jax.tree_util.tree_flatten_with_path(value, lambda part: part is not value)
    children = {_name_of(path[0]): child for path, child in pairs}
    if len(children) < len(pairs) or MARK in children:
        children = {index: child for index, (_, child) in enumerate(pairs)}
    return Node(children, structure)


def _name_of(key: Any) -> str | int:
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            key = getattr(key, attribute)
            break
    return key if type(key) in (str, int) else str(key)


def build(node_data: tuple[type, Any], children: list[Any]) -> Any:
    """The node of a class and static fields, as `Node.description` pickled them."""
    from jax import tree_util

    leaves = [tree_util.tree_structure(0)] * len(children)
    make = tree_util.PyTreeDef.from_node_data_and_children
    return make(tree_util.default_registry, node_data, leaves).unflatten(children)


def is_mutable(value: Any) -> bool:
    """Flax NNX's variables and modules are held by reference, so they must change in place."""
    return is_instance(value, "flax.nnx", "Variable") or is_instance(value, "flax.nnx", "Pytree")


def set_child(node: Any, name: Any, child: Any) -> None:
    """Changes a mutable node, without running a variable's hooks."""
    if is_instance(node, "flax.nnx", "Variable"):
        node.set_raw_value(child)
    else:
        setattr(node, str(name), child)
