"""Makes the in-place operations on lists of tensors wait for a save's late copies.

Their CUDA kernels, such as that of `torch._foreach_lerp_` in an average of the weights, write
through addresses that they asked for as read-only. Copy-on-write does not see such a write.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_FAMILIES = ("_foreach_", "_fused_", "_amp_foreach_")
# Every call passes this key just before its device's kernel, and these operations leave it unused.
_KEY = "BackendSelect"
_installed: list[torch.library.Library] = []


def is_needed_for(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


@functools.cache
def _operations() -> list[Any]:
    found = []
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_list_write = name.startswith(_FAMILIES) and name.endswith("_")
        if is_list_write and not torch._C._dispatch_has_kernel_for_dispatch_key(full_name, _KEY):
            found.append(getattr(getattr(torch.ops.aten, name), overload or "default"))
    return found


def install(wait_for: Callable[[list[Any]], None]) -> None:
    """Has each operation first call `wait_for` with the tensors that it will write to."""
    if _installed:
        return
    later_keys = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

    def guarded(operation: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        for parameter, value in zip(operation._schema.arguments, args, strict=False):
            if isinstance(value, list) and parameter.alias_info and parameter.alias_info.is_write:
                wait_for(value)
        return operation.redispatch(keys & later_keys, *args, **kwargs)

    operations = _operations()
    _installed.append(library := torch.library.Library("aten", "IMPL"))
    for operation in operations:
        library.impl(operation, functools.partial(guarded, operation), _KEY, with_keyset=True)


def remove() -> None:
    while _installed:
        _installed.pop()._destroy()
