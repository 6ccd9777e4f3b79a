"""Pairs the tensors of several checkpoints by name, and puts their means in the last one's tree."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import CheckpointError, MismatchError, first_few, printable, warn
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._native import Averaging, TensorView
from tensorkeep._operations.editing import place_of, stored_order
from tensorkeep._values import flat
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.tensor_loader import TensorLoader
from tensorkeep._values.trees import replace_members

_AVERAGED = ("floating-point", "complex")
_ENCODED = "sparse or packed"
# The names that quantizers give to scales, after that of the module.
_SCALE = re.compile(r"(.*)\.(?:scales|weight_scale(?:_inv)?|weight\.absmax|SCB)")


def _kind_of(tensor: Any) -> str:
    """Only tensors of one kind fit together."""
    view = flat.dense_view(tensor)
    if view is not None and (not view.has_data or view.role != "tensor"):
        return "a storage" if view.has_data else "a meta tensor"
    return _kind_of_dtype((view or tensor).dtype, is_dense=view is not None)


@functools.cache
def _kind_of_dtype(dtype: _native.dtype, is_dense: bool) -> str:
    if not (dtype.is_floating_point or dtype.is_complex):
        return "not floating-point"
    if not is_dense or not flat.has_casts(dtype):
        return _ENCODED
    return "complex" if dtype.is_complex else "floating-point"


def _codes_beside_scales(tensors: dict[str, Any]) -> list[str]:
    """The integer or float8 matrices in modules that also have scales, as in GPTQ or FP8 models."""
    scaled = {found[1] for name in tensors if (found := _SCALE.fullmatch(name))}
    beside = ((name, tensors[name]) for name in tensors if name.rpartition(".")[0] in scaled)
    return [
        name
        for name, tensor in beside
        if "weight" in name.rpartition(".")[2]
        and (view := flat.dense_view(tensor))
        and len(view.shape) > 1
        and (
            view.dtype.itemsize == 1 or not (view.dtype.is_floating_point or view.dtype.is_complex)
        )
    ]


class Means:
    """`begin` takes the last source's tensors, and `add_source` those of the others, in order."""

    def __init__(self, weights: list[float], cast: _native.dtype | None) -> None:
        self._weights, self._cast = weights, cast
        self._averaging = Averaging()
        self._last_name = ""
        self._last: dict[str, Any] = {}
        self._kinds: dict[str, str] = {}
        # For each name that is averaged, its views in the sources before the last.
        self._terms: dict[str, list[TensorView]] = {}
        self._made: dict[Hashable, TensorView] = {}
        self._names_of_storages: dict[int | None, str] = {}

    def begin(self, source_name: str, tensors: dict[str, Any]) -> None:
        self._last_name, self._last = source_name, tensors
        self._kinds = {name: _kind_of(tensor) for name, tensor in tensors.items()}
        self._terms = {name: [] for name, kind in self._kinds.items() if kind in _AVERAGED}
        if encoded := [repr(name) for name, kind in self._kinds.items() if kind == _ENCODED]:
            raise MismatchError(
                f"sparse, packed, nested and wrapper tensors cannot be averaged: "
                f"{first_few(encoded, ', ')}; leave them out with --exclude (exclude=)",
                source_name,
            )
        if quantized := [repr(name) for name, it in tensors.items() if not flat.dense_view(it)]:
            listed = printable(first_few(quantized, ", "))
            warn(f"quantized tensors are not averaged, but taken from the last source: {listed}")
        if codes := [*map(repr, _codes_beside_scales(tensors))]:
            listed = printable(first_few(codes, ", "))
            warn(f"the mean of quantized weights is not that of their codes and scales: {listed}")

    def add_source(self, tensors: dict[str, Any]) -> None:
        faults = [f"{name!r} is missing" for name in self._last if name not in tensors]
        for name, tensor in tensors.items():
            if fault := self._misfit(name, tensor):
                faults.append(f"{name!r} {fault}")
            elif name in self._terms and (view := flat.dense_view(tensor)):
                self._terms[name].append(view)
        if faults:
            raise MismatchError(f"it does not fit {self._last_name}: {first_few(faults, '; ')}")

    def _misfit(self, name: str, tensor: Any) -> str | None:
        if name not in self._last:
            return "is not in the other"
        shape, wanted = ((flat.dense_view(it) or it).shape for it in (tensor, self._last[name]))
        if shape != wanted:
            return f"has shape {shape}, and {wanted} in the other"
        kind = _kind_of(tensor)
        return (
            None
            if kind == self._kinds[name]
            else f"is {kind}, and {self._kinds[name]} in the other"
        )

    def _untied(self, tensors: dict[str, Any]) -> list[str]:
        """The names of one object in the last source that are not tied in all the others."""
        first_names: dict[int, str] = {}

        def places(name: str) -> list[Hashable]:
            return list(map(place_of, self._terms[name]))

        pairs = ((first_names.setdefault(id(tensors[name]), name), name) for name in self._terms)
        return [name for first, name in pairs if first != name and places(first) != places(name)]

    def untie_in(self, tree: Any) -> bool:
        """Gives each such name an object, and so a mean, of its own. Says if there was any."""
        if shared := {id(self._last[name]) for name in self._untied(self._last)}:
            replace_members(tree, shared, lambda it: it.copy() if is_numpy(it) else it._copy())
        return bool(shared)

    def replace(self, tensors: dict[str, Any]) -> None:
        """Changes the tensors in place, so that the tree that holds them has the means."""
        if untied := [*map(repr, self._untied(tensors))]:
            raise MismatchError(
                f"only some of the sources have a tie for {first_few(untied, ', ')}"
            )
        done = set()
        for name, tensor in tensors.items():
            view = flat.dense_view(tensor)
            if view is None or id(tensor) in done or not view.has_data or view.role != "tensor":
                continue
            done.add(id(tensor))
            if isinstance(tensor, LazyTensor):
                tensor._view = self._mean(name, view, self._dtype_of(name, view))
            elif name in self._terms:
                # A pickled array is in memory already.
                mean = self._mean(name, view, view.dtype)
                tensor[...] = LazyTensor._of(mean, TensorLoader("numpy")).numpy()

    def _dtype_of(self, name: str, last: TensorView) -> _native.dtype:
        """A mean that is to be cast stays wide until then, so that it is rounded once."""
        dtypes = {last.dtype, *(view.dtype for view in self._terms.get(name, ()))}
        if len(dtypes) == 1 and last.dtype_after(self._cast) == last.dtype:
            return last.dtype
        found = {dtype.name for dtype in dtypes} | {last.dtype_after(self._cast).name}
        narrow, wide = (
            ("complex64", "complex128") if last.dtype.is_complex else ("float32", "float64")
        )
        return _native._as_dtype(wide if wide in found else narrow)

    def _mean(self, name: str, last: TensorView, dtype: _native.dtype) -> TensorView:
        """A tensor that is not averaged is the mean of itself, so that all is downloaded as one."""
        if name in self._terms:
            weighted = list(zip([*self._terms[name], last], self._weights, strict=True))
        else:
            weighted = [(last, 1.0)]
        # In the order of the stored values, reads are quick, and a transposed tie is still a tie.
        order = stored_order(last)
        weighted = [(view.arrange([*order]), weight) for view, weight in weighted if weight]
        key = (dtype, last.dtype_after(self._cast), *(place_of(view) for view, _ in weighted))
        if key not in self._made:
            self._made[key] = self._averaging.mean(weighted, dtype, last)
            for view in (self._made[key], *(view for view, _ in weighted)):
                self._names_of_storages.setdefault(view.storage_id, name)
        return self._made[key].arrange([order.index(axis) for axis in range(len(order))])

    def name_blamed_by(self, error: CheckpointError) -> str | None:
        storage = self._averaging.damaged_storage or error._storage
        return self._names_of_storages.get(storage) if storage else None
