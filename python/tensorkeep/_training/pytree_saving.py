"""Turns JAX's pytrees into dicts of their leaves, so that a step needs none of their classes."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

from tensorkeep._frameworks import pytrees
from tensorkeep._frameworks.views import is_instance, is_jax
from tensorkeep._values import names

CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)


def pairs_in(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def is_jax_like(value: Any) -> bool:
    """Whether it is a JAX array, or what `jax.eval_shape` gives for one."""
    return is_jax(value) or is_instance(value, "jax", "ShapeDtypeStruct")


def is_custom_node(value: Any) -> bool:
    return type(value) not in CONTAINERS and pytrees.is_node(value)


def parts_of(tree: Any) -> Iterable[Any]:
    """The tree, and every node and leaf within it."""

    def inside(value: Any) -> Iterable[Any]:
        if type(value) in CONTAINERS:
            return pairs_in(value).values()
        return pytrees.node_of(value).children.values() if pytrees.is_node(value) else ()

    return names.distinct(tree, inside)


def is_jax_node(value: Any) -> bool:
    """JAX takes every named tuple for a node, but most have nothing to do with it."""

    def shows_jax(part: Any) -> bool:
        if isinstance(part, tuple) and hasattr(part, "_fields"):
            return type(part).__module__.partition(".")[0] == "optax"
        return is_jax_like(part) or is_custom_node(part)

    return is_custom_node(value) and any(map(shows_jax, parts_of(value)))


def by_leaves(tree: Any) -> Any:
    """The tree with a dict in place of each node. Whatever holds no node is not copied."""
    plain_values = names.PlainValues()
    # By id, so that what is shared stays shared. Keeping the original keeps its id unique.
    done: dict[int, tuple[Any, Any]] = {}
    descriptions: dict[Any, Any] = {}

    def visit(value: Any, _context: None) -> Any:
        if id(value) in done:
            return done[id(value)][1]
        if value in plain_values:
            return value
        if type(value) in CONTAINERS:
            node, inside = None, pairs_in(value)
        elif is_jax_node(value):
            inside = (node := pytrees.node_of(value)).children
        else:
            return value

        def combine(results: list[Any]) -> Any:
            if node is None:
                result = names.with_members(value, results)
            else:
                description = node.description()
                result = dict(zip(inside, results, strict=True))
                result[pytrees.MARK] = descriptions.setdefault(description, description)
            done[id(value)] = value, result
            return result

        return names.Branch(((member, None) for member in inside.values()), combine)

    return names.fold(tree, None, visit)
