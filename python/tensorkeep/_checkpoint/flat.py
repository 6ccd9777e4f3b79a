"""Flattens a tree into named tensors, for the formats that hold nothing else."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from tensorkeep._checkpoint import names
from tensorkeep._checkpoint.lazy import LazyTensor
from tensorkeep._checkpoint.opaque import Opaque, attributes_in
from tensorkeep._checkpoint.parts import TensorParts
from tensorkeep._checkpoint.views import is_torch, view_of, wraps_tensors
from tensorkeep._errors import UnsavableValueError
from tensorkeep._native import TensorView, dtype


def _holds_values(node: Any) -> bool:
    """Composite tensors stay whole, and an object with nothing inside is a value in itself."""
    if isinstance(node, Opaque):
        filled = node.state or node.args or node.list_items or node.dict_items
        return bool(filled) and not isinstance(node, TensorParts)
    return names.children(node) is not None


def _inside(node: Any, first_visit: bool) -> names.Children | None:
    if _holds_values(node):
        return names.children(node, first_visit)
    if isinstance(node, LazyTensor):
        attributes = attributes_in(node._wrapper.state) if node._wrapper else None
    else:
        attributes = vars(node) if is_torch(node) and not wraps_tensors(node) else None
    tensors = [
        pair
        for pair in (attributes or {}).items()
        if isinstance(pair[1], LazyTensor) or is_torch(pair[1])
    ]
    return tensors or None


def leaves(tree: Any, whole: Container[str] = ()) -> dict[str, Any]:
    """Every value that holds no others, and each one named in `whole`, by its dotted name."""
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
    """`holder` names the format in the error for a value that is no dense tensor."""
    found = {}
    for name, value in values.items():
        if (view := dense_view(value)) is None:
            kind = value.qualname if isinstance(value, Opaque) else type(value).__name__
            advice = (
                "it is a sparse, quantized, nested or wrapper tensor; leave it out with --select"
                if is_composite(value)
                else f"it is a {kind}, not a tensor; `convert` gets past such values with "
                "--select or --drop-non-tensors (select= or drop_non_tensors=True)"
            )
            raise UnsavableValueError(f"{holder} cannot hold {name!r}: {advice}")
        found[name] = view
    return found
