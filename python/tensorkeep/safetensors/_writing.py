"""Writes the bytes that the safetensors package would."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from tensorkeep._errors import UnsavableValueError
from tensorkeep._native import Draft, TensorView
from tensorkeep._operations.files import Target
from tensorkeep._operations.locations import StorageOptions
from tensorkeep._operations.saving import Saver
from tensorkeep._values.flat import dense_view
from tensorkeep.safetensors._header import CODES

Metadata = Mapping[str, str] | None

_RANKS = {name: rank for rank, name in enumerate(CODES)}


class _ExactSaver(Saver):
    """It adds nothing to the metadata, and orders the tensors by dtype and then by name."""

    lists_metadata = False

    def draft(self, tree: Mapping[str, Any]) -> Draft:
        views = {name: _view_of(name, value) for name, value in tree.items()}
        order = sorted(views, key=lambda name: (_RANKS.get(views[name].dtype.name, 0), name))
        metadata = list(self.metadata.items()) if self.lists_metadata else None
        return Draft.safetensors({name: views[name] for name in order}, self._reducer, metadata)


def _view_of(name: Any, value: Any) -> TensorView:
    if not isinstance(name, str):
        raise UnsavableValueError(f"a tensor's name must be a string, not {name!r}")
    try:
        view = dense_view(value)
    except UnsavableValueError as error:
        raise UnsavableValueError(f"cannot save {name!r}: {error.cause}") from error
    if view is None:
        kind = f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()
        raise UnsavableValueError(f"{name!r} is a {kind}, not a dense tensor of numbers")
    return view


def write(
    tensors: Mapping[str, Any],
    target: Target,
    metadata: Metadata,
    durable: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    if not isinstance(tensors, Mapping):
        raise UnsavableValueError(f"expected a dict of tensors, not a {type(tensors).__name__}")
    saver = _ExactSaver(
        target,
        format="safetensors",
        metadata=metadata,
        durable=durable,
        storage_options=storage_options,
    )
    saver.lists_metadata = metadata is not None
    saver.save(tensors)


def to_bytes(tensors: Mapping[str, Any], metadata: Metadata) -> bytes:
    write(tensors, file := io.BytesIO(), metadata)
    return file.getvalue()
