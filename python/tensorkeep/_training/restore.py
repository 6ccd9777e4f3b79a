"""Puts saved values into live training state: first every check, then every change."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import MismatchError, first_few
from tensorkeep._frameworks import generators
from tensorkeep._frameworks.placing import request_for
from tensorkeep._frameworks.views import (
    address_of,
    is_instance,
    is_module,
    is_numpy,
    is_torch,
    view_of,
)
from tensorkeep._storage import cuda
from tensorkeep._training import optimizers
from tensorkeep._training.capture import as_stateful, members


class Restoration:
    """The changes that make `state` equal `saved`. Raises `MismatchError` if it cannot be done."""

    def __init__(self, state: MutableMapping[Any, Any], saved: dict[Any, Any], strict: bool):
        self._changes: list[Callable[[], object]] = []
        self._faults: list[str] = []
        # Which saved value each live container or piece of memory is to hold.
        self._claims: dict[Any, Any] = {}
        self._recast: set[int] = set()
        self._strict = strict
        for key in state:
            if strict and key not in saved:
                self._faults.append(f"{key!r} is not in the checkpoint")
        # A plain entry may be a view of a module's weights now, and have been a copy when saved.
        for key in sorted(saved, key=lambda key: not _stateful_within(state.get(key))):
            value = self._merge(state.get(key), saved[key], str(key))
            if key not in state or value is not state[key]:
                self._changes.append(functools.partial(state.__setitem__, key, value))
        if self._faults:
            raise MismatchError(f"it does not fit the state: {first_few(self._faults, '; ')}")

    def apply(self) -> None:
        for change in self._changes:
            change()

    def _merge(self, live: Any, saved: Any, name: str) -> Any:
        """What is to stand in `live`'s place: itself wherever it can be changed in place."""
        if (stateful := as_stateful(live)) is not None:
            self._load(stateful, saved, name)
            return live
        if (is_torch(live) and is_torch(saved)) or (is_numpy(live) and is_numpy(saved)):
            return self._fill(live, saved, name)
        if not is_torch(live) and cuda.locate(live) and (view := view_of(saved)):
            self._fill_on_cuda(live, view, name)
            return live
        if type(live) is type(saved) and isinstance(live, dict | list | tuple):
            return self._merge_container(live, saved, name)
        if _stateful_within(live):
            self._faults.append(f"{name!r} is a {type(saved).__name__} in the checkpoint")
        return saved

    def _merge_container(self, live: Any, saved: Any, name: str) -> Any:
        if id(live) in self._claims and not isinstance(live, tuple):
            return live if self._claims[id(live)] is saved else saved
        self._claims[id(live)] = saved
        is_dict = isinstance(live, dict)
        merged = dict(saved if is_dict else enumerate(saved))
        for key, member in members(live).items():
            if key in merged and (is_dict or len(live) == len(saved)):
                merged[key] = self._merge(member, merged[key], f"{name}.{key}")
            elif _stateful_within(member) and is_dict and not self._strict:
                merged[key] = member
            elif _stateful_within(member):
                self._faults.append(f"'{name}.{key}' has no counterpart in the checkpoint")
        if isinstance(live, tuple):
            return tuple(merged.values()) if type(live) is tuple else saved
        if type(live).__module__ not in ("builtins", "collections"):
            return saved
        refill, items = (live.update, merged) if is_dict else (live.extend, merged.values())
        self._changes += [live.clear, functools.partial(refill, items)]
        return live

    def _fill(self, live: Any, saved: Any, name: str) -> Any:
        if 0 in live.shape or not _is_writable(live) or not self._claim(live, saved):
            return saved
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            self._faults.append(
                f"{name!r} is {saved.dtype} {tuple(saved.shape)} in the checkpoint "
                f"and {live.dtype} {tuple(live.shape)} here"
            )
        elif is_torch(live):
            self._changes.append(functools.partial(live.detach().copy_, saved.detach()))
        else:
            self._changes.append(functools.partial(live.__setitem__, ..., saved))
        return live

    def _fill_on_cuda(self, live: Any, saved: _native.TensorView, name: str) -> None:
        own = view_of(live)
        if (own.shape, own.dtype) != (saved.shape, saved.dtype):
            self._faults.append(
                f"{name!r} is {saved.dtype} {saved.shape} in the checkpoint "
                f"and {own.dtype} {own.shape} here"
            )
        elif request := request_for(saved, live):
            self._changes.append(functools.partial(_native.read_views_onto, [request], None))
        else:
            self._faults.append(f"{name!r} has gaps between its elements here")

    def _claim(self, live: Any, saved: Any) -> bool:
        """False if the live memory is to hold other values already."""
        wanted = _memory_of(saved)
        return bool(self._claims.setdefault(("memory", _memory_of(live)), wanted) == wanted)

    def _load(self, stateful: Any, saved: Any, name: str) -> None:
        is_optimizer = is_instance(stateful, "torch.optim", "Optimizer")
        if (is_module(stateful) or is_optimizer) and not isinstance(saved, dict):
            self._faults.append(f"{name!r} is a {type(saved).__name__} in the checkpoint")
        elif is_module(stateful):
            self._check_module(stateful, saved, name)
        elif is_optimizer and "param_groups" in saved:
            ours, theirs = (
                [len(group["params"]) for group in groups]
                for groups in (stateful.param_groups, saved["param_groups"])
            )
            if ours != theirs:
                self._faults.append(f"{name!r} has groups of {theirs} parameters, not of {ours}")
            self._changes.append(functools.partial(optimizers.load, stateful, saved, self._recast))
            return
        self._changes.append(functools.partial(stateful.load_state_dict, saved))
        self._changes.append(functools.partial(generators.shield_from, stateful))

    def _check_module(self, module: Any, saved: dict[str, Any], name: str) -> None:
        nn = sys.modules["torch"].nn
        own = module.state_dict(keep_vars=True)
        # A module with hooks, or with its own way of loading, may rename and resize as it likes.
        parts = list(module.modules())
        if type(module).load_state_dict is nn.Module.load_state_dict and not any(
            not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully")
            for part in parts
            for hook in part._load_state_dict_pre_hooks.values()
        ):
            for key in sorted(own.keys() ^ saved.keys()):
                self._faults.append(
                    f"'{name}.{key}' is {'missing' if key in own else 'unexpected'}"
                )
        resizable = {
            id(buffer)
            for part in parts
            if type(part)._load_from_state_dict is not nn.Module._load_from_state_dict
            for buffer in part.buffers(recurse=False)
        }
        for key, tensor in own.items():
            other: Any = saved.get(key)
            if not (is_torch(tensor) and is_torch(other)) or nn.parameter.is_lazy(tensor):
                continue
            if tensor.dtype != other.dtype:
                self._recast.add(id(tensor))
            if tensor.is_meta and not other.is_meta:
                self._faults.append(f"'{name}.{key}' is a meta tensor; call to_empty() first")
            elif tensor.shape == other.shape and _is_writable(tensor):
                self._claim(tensor, other)
            elif tensor.shape != other.shape and not (
                id(tensor) in resizable or key.endswith("_extra_state")
            ):
                self._faults.append(
                    f"'{name}.{key}' has shape {tuple(other.shape)} in the checkpoint "
                    f"and {tuple(tensor.shape)} here"
                )


def _stateful_within(value: Any, on_path: frozenset[int] = frozenset()) -> bool:
    if id(value) in on_path:
        return False
    return as_stateful(value) is not None or any(
        _stateful_within(member, on_path | {id(value)}) for member in members(value).values()
    )


def _is_writable(array: Any) -> bool:
    """Whether it is dense, with memory of its own for every element."""
    if is_numpy(array):
        writable, strides = array.flags.writeable, array.strides
    elif array.layout != sys.modules["torch"].strided or array.is_nested or array.is_quantized:
        return False
    else:
        writable, strides = not (array.is_meta or array.is_inference()), array.stride()
    steps = zip(array.shape, strides, strict=True)
    return writable and all(step or size <= 1 for size, step in steps)


def _memory_of(array: Any) -> int:
    if is_numpy(array):
        return address_of(array)
    return array.data_ptr() or id(array) if _is_writable(array) else id(array)
