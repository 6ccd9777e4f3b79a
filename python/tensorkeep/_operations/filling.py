"""Reads saved tensors into the memory of live ones."""

from __future__ import annotations

import sys
import time
from typing import Any

from tensorkeep import _native
from tensorkeep._frameworks.placing import request_for
from tensorkeep._frameworks.views import is_storage, is_torch
from tensorkeep._native import TensorView
from tensorkeep._values import flat
from tensorkeep._values.tensor_loader import TensorLoader, naming_errors
from tensorkeep.metrics._library import is_wanted, report_transfer


def _as_contiguous(view: TensorView, target: Any) -> tuple[TensorView, Any, Any] | None:
    """The same copy with dimensions ordered so that the destination is one run, if it can be."""
    if is_storage(target):
        return view, getattr(target, "dtype", "uint8"), target
    if is_torch(target):
        if target.device.type != "cpu" or target.is_conj() or target.is_neg():
            return None
        order = sorted(range(target.ndim), key=target.stride, reverse=True)
        ordered = target.detach().permute(order)
        usable = ordered.is_contiguous()
    else:
        order = sorted(range(target.ndim), key=target.strides.__getitem__, reverse=True)
        ordered = target.transpose(order)
        usable = ordered.flags.c_contiguous and target.dtype.isnative
    return (view.arrange(list(order)), target.dtype, ordered) if usable else None


def copy_into(pairs: list[tuple[Any, Any]], loader: TensorLoader) -> None:
    if sys.modules.get("torch") is None:
        return _copy_into(pairs, loader)
    from tensorkeep._storage.holding import write_held

    return write_held((target for _, target in pairs), lambda: _copy_into(pairs, loader))


def _copy_into(pairs: list[tuple[Any, Any]], loader: TensorLoader) -> None:
    direct, on_cuda = [], []
    for value, target in pairs:
        view: Any = flat.dense_view(value)
        if streamed := request_for(view, target):
            on_cuda.append(streamed)
        elif request := _as_contiguous(view, target):
            direct.append(request)
        elif is_torch(target):
            target.detach().copy_(
                loader.as_framework("torch").load([view.arrange(list(range(target.ndim)))])[0]
            )
        else:
            target[...] = loader.as_framework("numpy").load(
                [view.arrange(list(range(target.ndim)))]
            )[0]
    if tensors := [target for _, target in pairs if is_torch(target) and not target.is_inference()]:
        import torch

        # Autograd must learn that the values it saved are gone.
        torch.autograd.graph.increment_version(tensors)
    start = time.monotonic()
    with naming_errors([loader]):
        _native.read_views_into(direct, loader.verify)
        _native.read_views_onto(on_cuda, loader.verify)
    direct += on_cuda
    if direct and is_wanted():
        report_transfer("load", sum(view.nbytes() for view, _, _ in direct), start)
