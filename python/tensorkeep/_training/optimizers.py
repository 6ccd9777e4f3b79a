"""Loads an optimizer without the cast that torch's `load_state_dict` gives its state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Iterator
from typing import Any

import torch

from tensorkeep._training.capture import members
from tensorkeep._values import names
from tensorkeep._values.containers import with_members


def loads_as_torch_does(optimizer: Any) -> bool:
    """False if its author has decided what loading means."""
    return (
        type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        and "load_state_dict" not in vars(optimizer)
        and not getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        and not getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    )


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def indexed_parameters(optimizer: Any, saved: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each parameter, with the key of its state in `saved`."""
    indices = (index for group in saved["param_groups"] for index in group["params"])
    return zip(parameters_of(optimizer), indices, strict=True)


class _Uncast(torch.Tensor):
    """Answers torch's cast with the tensor that it holds, so that no rounded copy is made."""

    held: torch.Tensor

    def to(self, *_: Any, device: Any = None, **__: Any) -> torch.Tensor:
        return self.held.to(device=device)


def load(optimizer: Any, recast: Container[int], saved: dict[str, Any]) -> None:
    """torch would round float32 state of bfloat16 parameters, and make integers floats.

    `recast` has the ids of parameters whose dtype is no longer the saved one. Their state follows.
    """
    if not loads_as_torch_does(optimizer):
        optimizer.load_state_dict(saved)
        return
    state = dict(saved["state"])
    kept = [
        (parameter, index)
        for parameter, index in indexed_parameters(optimizer, saved)
        if index in state and id(parameter) not in recast and _may_be_cast(state[index], parameter)
    ]
    for parameter, index in kept:
        state[index] = names.fold(state[index], None, functools.partial(_shielded, parameter.dtype))
    # Unless it is told to cast, torch 2.16 takes a shield for a cast that it should warn of.
    policy = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
    with policy(False):
        optimizer.load_state_dict({**saved, "state": state})
    for parameter, index in kept:
        names.fold(saved["state"][index], optimizer.state[parameter], _without_casts)


def _may_be_cast(state: Any, parameter: Any) -> bool:
    """False for the usual state, whose tensors all have their parameter's dtype."""
    return type(state) is not dict or any(
        getattr(value, "dtype", None) != (torch.float32 if key == "step" else parameter.dtype)
        for key, value in members(state).items()
    )


def _shielded(dtype: torch.dtype, value: Any, key: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # torch has rules of its own for the step.
        if value.dtype == dtype or key == "step":
            return value
        shield = torch.empty(0, device="cpu").as_subclass(_Uncast)
        shield.held = value
        return shield
    if not members(value):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    places = ((member, key) for key, member in pairs)
    return names.Branch(places, functools.partial(with_members, value))


def _without_casts(saved: Any, loaded: Any) -> Any:
    """Undoes the casts that no shield has prevented. Dicts change in place."""
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        keys = [key for key in loaded if key in saved]

        def update(results: list[Any]) -> Any:
            loaded.update(zip(keys, results, strict=True))
            return loaded

        return names.Branch([(saved[key], loaded[key]) for key in keys], update)
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return names.Branch(zip(saved, loaded, strict=True), type(saved))
    return loaded
