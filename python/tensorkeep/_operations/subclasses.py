"""Tensors of wrapper subclasses, such as torchao's, whose values only their class understands."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tensorkeep._errors import MismatchError
from tensorkeep._frameworks.views import is_instance, is_torch, wraps_tensors
from tensorkeep._pickling import unbuilt
from tensorkeep._values import names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.parts import TensorParts

Offsets = tuple[int, ...]

# How a class may say that it cannot do an operation.
_REFUSALS = (RuntimeError, ValueError, TypeError, AttributeError, AssertionError, ArithmeticError)


def is_wrapper(value: Any) -> bool:
    """Whether it is a live tensor of such a class. Sharded and nested tensors do not count."""
    return (
        is_torch(value)
        and wraps_tensors(value)
        and not value.is_nested
        and not is_instance(value, "torch.distributed.tensor", "DTensor")
    )


def is_saved_wrapper(value: Any) -> bool:
    return isinstance(value, TensorParts) and value.kind == "subclass"


def unbuilt_in(saved: Any) -> list[str]:
    """The classes that would have to be trusted to build the wrapper subclasses in a tree."""

    def inside(node: Any) -> Iterable[Any]:
        return (value for _, value in names.children(node) or ())

    return unbuilt.unbuilt_in(list(filter(is_saved_wrapper, names.distinct(saved, inside))))


def shards_of(value: Any) -> dict[Offsets, Any] | None:
    """A saved one's shards by their offsets, which is how a sharded one opens. Else None."""
    if type(value) is LazyTensor:
        return None
    if is_saved_wrapper(value) or is_wrapper(value):
        return {(0,) * len(value.shape): value}
    is_sharded = type(value) is dict and all(
        (is_saved_wrapper(shard) or is_wrapper(shard))
        and type(offsets) is tuple
        and list(map(type, offsets)) == [int] * len(shard.shape)
        for offsets, shard in value.items()
    )
    return value if is_sharded and value else None


def whole_shape(shards: dict[Offsets, Any]) -> tuple[int, ...]:
    ends = (map(int.__add__, offsets, shard.shape) for offsets, shard in shards.items())
    return tuple(map(max, zip(*ends, strict=True)))


def part_of(tensor: Any, starts: Sequence[int], lengths: Sequence[int]) -> Any:
    """Cuts only where it must, since many classes can be cut along one dimension at most."""
    for dimension, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if length != tensor.shape[dimension]:
            tensor = tensor.narrow(dimension, start, length)
    return tensor


def region_of(shards: dict[Offsets, Any], region: Sequence[slice], name: str) -> Any:
    """Builds a region, or the whole for `()`, and loads only the shards that it touches."""
    shape = whole_shape(shards)
    spans = [range(size)[part] for size, part in zip(shape, region, strict=False)]
    spans += map(range, shape[len(spans) :])
    cuts = {}
    for offsets, shard in shards.items():
        overlap = [
            range(max(span.start - at, 0), min(span.stop - at, size))
            for span, at, size in zip(spans, offsets, shard.shape, strict=True)
        ]
        if all(overlap):
            cuts[offsets] = [span.start for span in overlap], list(map(len, overlap))
    cuts = cuts or {next(iter(shards)): ([0] * len(spans), list(map(len, spans)))}
    loaded = {at: shards[at] if is_torch(shards[at]) else shards[at].to_torch() for at in cuts}
    try:
        parts = [(at, part_of(loaded[at], *cuts[at])) for at in sorted(cuts)]
        return _joined(parts, 0, list(loaded.values()))
    except _REFUSALS as error:
        kind = type(next(iter(loaded.values()))).__name__
        raise MismatchError(
            f"{name!r} is a {kind}, which cannot be sharded otherwise than it was saved: {error}"
        ) from error


def _joined(parts: list[tuple[Offsets, Any]], dimension: int, samples: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0][1]
    rows = itertools.groupby(parts, lambda part: part[0][dimension])
    joined_rows = [_joined(list(row), dimension + 1, samples) for _, row in rows]
    return _concatenated(joined_rows, dimension, samples)


def _any_slice(samples: list[Any], dimension: int) -> tuple[Any, Any]:
    """A sample and a shorter slice of it. A class may allow only whole blocks, or no empty one."""
    for sample in samples:
        size = sample.shape[dimension]
        for length in (n for n in range(size // 2, -1, -1) if n == 0 or size % n == 0):
            with contextlib.suppress(*_REFUSALS):
                return sample, sample.narrow(dimension, 0, length)
    raise ValueError(f"it cannot be sliced along dimension {dimension}")


def _concatenated(tensors: list[Any], dimension: int, samples: list[Any]) -> Any:
    """Few classes implement `cat`, so this joins their inner tensors.

    A slice of a sample shows which inner tensors follow the dimension. The others must be equal.
    """
    import torch

    first = tensors[0]
    if len(tensors) == 1:
        return first
    if not wraps_tensors(first):
        return torch.cat(tensors, dimension)
    attributes, context = first.__tensor_flatten__()
    sample, shorter = _any_slice(samples, dimension)
    inner = {}
    for attribute in attributes:
        parts = [getattr(tensor, attribute) for tensor in tensors]
        whole_part, cut = getattr(sample, attribute), getattr(shorter, attribute, None)
        sizes = () if cut is None else zip(cut.shape, whole_part.shape, strict=True)
        along = [axis for axis, (after, before) in enumerate(sizes) if after != before]
        if len(along) == 1:
            inner[attribute] = _concatenated(parts, along[0], [whole_part])
        elif not along and all(torch.equal(part, parts[0]) for part in parts):
            inner[attribute] = parts[0]
        else:
            raise ValueError(f"its shards' {attribute!r} cannot be joined")
    shape = list(first.shape)
    shape[dimension] = sum(tensor.shape[dimension] for tensor in tensors)
    outline = torch.empty(shape, device="meta")
    whole = type(first).__tensor_unflatten__(inner, context, outline.shape, outline.stride())
    if whole.shape != outline.shape:
        raise ValueError("its shards cannot be joined")
    return whole
