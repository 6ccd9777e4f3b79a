"""Keeps a copy-on-write storage usable through a resize.

In torch 2.13, resizing such a storage makes every later write to it fail. So while any storage is
copy-on-write because of a save, torch's resizing methods first make it an ordinary one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tensorkeep._storage.holding import address_of

_METHODS = (
    (torch.Tensor, "resize_"),
    (torch.Tensor, "resize_as_"),
    (torch.Tensor, "set_"),
    (torch.UntypedStorage, "resize_"),
)
_installed: dict[tuple[type, str], Any] = {}


def end_copy_on_write(storage: Any) -> None:
    """Asking for the address does it. The memory moves only if a clone still has it."""
    address_of(storage)


@functools.cache
def _is_needed() -> bool:
    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        torch._lazy_clone(tensor)
        tensor.untyped_storage().resize_(64)
    try:
        end_copy_on_write(tensor.untyped_storage())
    except RuntimeError:
        return True
    return False


def storage_of(value: Any) -> Any:
    if issubclass(type(value), torch.Tensor):
        is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return value.untyped_storage() if is_plain and torch._C._has_storage(value) else None
    if issubclass(type(value), torch.TypedStorage):
        return value._untyped_storage
    return value if issubclass(type(value), torch.UntypedStorage) else None


def _guarded(stock: Any, is_ours: Callable[[Any], bool]) -> Any:
    @functools.wraps(stock)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        for storage in map(storage_of, (*args, *kwargs.values())):
            if storage is not None and is_ours(storage):
                end_copy_on_write(storage)
        return stock(*args, **kwargs)

    return guarded


def install(is_ours: Callable[[Any], bool]) -> None:
    """Guards the storages for which `is_ours` holds, if this torch needs that."""
    if _installed or not _is_needed():
        return
    for cls, name in _METHODS:
        own, guarded = vars(cls).get(name), _guarded(getattr(cls, name), is_ours)
        _installed[cls, name] = own, guarded
        setattr(cls, name, guarded)


def remove() -> None:
    while _installed:
        (cls, name), (own, guarded) = _installed.popitem()
        if vars(cls).get(name) is not guarded:
            continue
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)
