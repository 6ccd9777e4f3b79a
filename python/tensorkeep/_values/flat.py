"""Flattens a tree into named tensors, for the formats that hold nothing else."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Container
from typing import Any

from tensorkeep._errors import UnsavableValueError
from tensorkeep._frameworks.views import is_array, is_bare_torch, is_torch, view_of, wraps_tensors
from tensorkeep._native import TensorView, dtype
from tensorkeep._values import contents, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts


def _holds_values(node: Any) -> bool:
    """Whether to flatten the node further. Composite tensors and empty objects are leaves."""
    if isinstance(node, Opaque):
        # An array has no truth value.
        has_state = isinstance(node.state, LazyTensor) or is_array(node.state) or node.state
        filled = has_state or node.args or node.kwargs or node.list_items or node.dict_items
        return bool(filled) and not isinstance(node, TensorParts)
    return names.children(node) is not None


def _inside(node: Any, first_visit: bool) -> names.Children | None:
    if _holds_values(node):
        inside = names.children(node, first_visit) or ()
        return itertools.chain(inside, lazy_tensors_among(contents.unnamed_in(node)))
    if isinstance(node, LazyTensor):
        attributes = contents.values_in(node)
        return None if attributes is None else lazy_tensors_among(attributes, node)
    if not is_torch(node) or wraps_tensors(node):
        return None
    owned = vars(node).items()
    return [pair for pair in owned if isinstance(pair[1], LazyTensor) or is_torch(pair[1])] or None


def lazy_tensors_among(values: names.Children, owner: Any = None) -> names.Children:
    """The lazy tensors in `values` other than `owner`, by name, without looking inside them."""

    def inside(node: Any, first_visit: bool) -> names.Children | None:
        return None if type(node) is LazyTensor else contents.everything_in(node, first_visit)

    if not values:
        return ()
    found = names.walk(dict(values), lambda node: type(node) is LazyTensor, inside)
    return [pair for pair in found if pair[1] is not owner]


def _is_table_of_tensors(table: dict[Any, Any]) -> bool:
    """Whether it is a usual state dict, which needs no walk."""
    return (
        set(map(type, table)) == {str}
        and all(map(is_bare_torch, table.values()))
        and not getattr(table, "__dict__", {}).keys() - {"_metadata"}
        and not contents.unnamed_in(table)
    )


def leaves(tree: Any, whole: Container[str] = ()) -> dict[str, Any]:
    """Every value that holds no others, and each one named in `whole`, by its dotted name."""
    if type(tree) in (dict, OrderedDict) and not whole and _is_table_of_tensors(tree):
        return dict(tree)
    return names.unique(names.walk(tree, lambda node: not _holds_values(node), _inside, whole))


def dense_view(value: Any) -> TensorView | None:
    if isinstance(value, TensorView):
        return value
    if isinstance(value, LazyTensor):
        return value._view.on_cpu()
    view: TensorView | None = value._view if isinstance(value, TensorParts) else view_of(value)
    return view


def has_casts(*dtypes: dtype) -> bool:
    return not any(kind.name.startswith(("q", "bits", "float4")) for kind in dtypes)


def is_composite(value: Any) -> bool:
    """Whether a value that has no dense view is a tensor all the same."""
    return isinstance(value, TensorParts) or is_torch(value)


def require_views(values: dict[str, Any], holder: str) -> dict[str, TensorView]:
    """The view of each value, or an error that the format `holder` takes only dense tensors."""
    found = {}
    for name, value in values.items():
        if (view := dense_view(value)) is None:
            kind = value.qualname if isinstance(value, Opaque) else type(value).__name__
            advice = (
                "it is a sparse, quantized, nested or wrapper tensor; "
                "leave it out with --exclude or --select"
                if is_composite(value)
                else f"it is a {kind}, not a tensor; `convert` gets past such values with "
                "--select or --drop-non-tensors (select= or drop_non_tensors=True)"
            )
            raise UnsavableValueError(f"{holder} cannot hold {name!r}: {advice}")
        found[name] = view
    return found
