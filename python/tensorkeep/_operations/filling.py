"""Reads saved tensors into the memory of live ones."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorkeep import _native
from tensorkeep._frameworks.placing import request_for
from tensorkeep._frameworks.views import is_numpy, is_storage, is_torch
from tensorkeep._native import TensorView
from tensorkeep._values import flat
from tensorkeep._values.tensor_loader import TensorLoader, naming_errors
from tensorkeep.metrics._library import is_wanted, report_transfer

_BLOCK_SIZE = 32 << 20


def as_contiguous(view: TensorView, target: Any) -> tuple[TensorView, Any, Any] | None:
    """The same copy with dimensions ordered so that the destination is one run, if it can be."""
    if is_torch(target):
        if not target.is_cpu or target.is_conj() or target.is_neg():
            return None
        order = sorted(range(target.ndim), key=target.stride, reverse=True)
        ordered = target.detach().permute(order)
        usable = ordered.is_contiguous()
    elif not is_numpy(target) and is_storage(target):
        return view, getattr(target, "dtype", "uint8"), target
    else:
        order = sorted(range(target.ndim), key=target.strides.__getitem__, reverse=True)
        ordered = target.transpose(order)
        usable = ordered.flags.c_contiguous and target.dtype.isnative
    return (view.arrange(list(order)), target.dtype, ordered) if usable else None


def copy_into(pairs: list[tuple[Any, Any]], loader: TensorLoader) -> None:
    with_held_memory((target for _, target in pairs), lambda: _copy_into(pairs, loader))


def with_held_memory(targets: Iterable[Any], write: Callable[[], None]) -> None:
    """Keeps torch from moving the targets' memory during `write`."""
    if sys.modules.get("torch") is None:
        return write()
    from tensorkeep._storage.holding import write_held

    return write_held(targets, write)


def announce_writes(targets: Iterable[Any]) -> None:
    """Autograd must learn that the values it saved are gone."""
    if tensors := [target for target in targets if is_torch(target) and not target.is_inference()]:
        import torch

        torch.autograd.graph.increment_version(tensors)


def _blocks(view: TensorView, target: Any) -> Iterator[tuple[TensorView, Any]]:
    """Cuts both alike, along the dimensions that take the longest steps through the file."""
    if view.nbytes() <= _BLOCK_SIZE:
        yield view, target
        return
    divisible = (dimension for dimension, size in enumerate(view.shape) if size > 1)
    dimension = max(divisible, key=view.strides.__getitem__)
    size = view.shape[dimension]
    step = max(size * _BLOCK_SIZE // view.nbytes(), 1)
    for start in range(0, size, step):
        part = target[(*[slice(None)] * dimension, slice(start, start + step))]
        yield from _blocks(view.narrow(dimension, start, min(step, size - start), 1), part)


def _copy_in_blocks(view: TensorView, target: Any, loader: TensorLoader) -> None:
    """For a destination that cannot be read into directly, such as one with gaps."""
    with_torch = is_torch(target)
    loader = loader.as_framework("torch" if with_torch else "numpy")
    blocks = list(_blocks(view, target.detach() if with_torch else target))
    if len(blocks) > 1 and loader.verify is not False:
        # No block is a whole record, so its checksum needs a pass of its own.
        with naming_errors([loader]):
            _native.verify_views([view])
        loader.verify = False
    for part, destination in blocks:
        if with_torch:
            destination.copy_(loader.load([part])[0].detach())
        else:
            destination[...] = loader.load([part])[0]


def _copy_into(pairs: list[tuple[Any, Any]], loader: TensorLoader) -> None:
    direct, on_cuda, gapped = [], [], []
    for value, target in pairs:
        view: Any = flat.dense_view(value)
        is_on_host = target.is_cpu if is_torch(target) else is_numpy(target)
        if not is_on_host and (streamed := request_for(view, target)):
            on_cuda.append(streamed)
        elif request := as_contiguous(view, target):
            direct.append(request)
        else:
            gapped.append((view.arrange(list(range(target.ndim))), target))
    # A larger one is read twice, and each of its reads fetches ahead for itself.
    small = [(view, target) for view, target in gapped if view.nbytes() <= _BLOCK_SIZE]
    with _native.ReadAhead([view for view, _ in small]):
        for view, target in small:
            _copy_in_blocks(view, target, loader)
    for view, target in gapped:
        if view.nbytes() > _BLOCK_SIZE:
            _copy_in_blocks(view, target, loader)
    announce_writes(target for _, target in pairs)
    start = time.monotonic()
    with naming_errors([loader]):
        _native.read_views_into(direct, loader.verify)
        _native.read_views_onto(on_cuda, loader.verify)
    direct += on_cuda
    if direct and is_wanted():
        report_transfer("load", sum(view.nbytes() for view, _, _ in direct), start)
