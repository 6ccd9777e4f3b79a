"""Loads an optimizer without the cast that torch's `load_state_dict` gives its state."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from tensorkeep._frameworks.views import is_torch


def load(optimizer: Any, saved: dict[str, Any], recast: Collection[int]) -> None:
    """torch would round float32 state of bfloat16 parameters, and make integers floats.

    `recast` has the ids of parameters whose dtype is no longer the saved one. Their state follows.
    """
    optimizer.load_state_dict(saved)
    if (
        type(optimizer).load_state_dict is not sys.modules["torch"].optim.Optimizer.load_state_dict
        or getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        or getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    ):
        # Its author has decided what loading means.
        return
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            if index in saved["state"] and id(parameter) not in recast:
                _undo_casts(optimizer.state[parameter], saved["state"][index])


def _undo_casts(loaded: Any, saved: Any) -> Any:
    if is_torch(loaded) and is_torch(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        for key in loaded.keys() & saved.keys():
            loaded[key] = _undo_casts(loaded[key], saved[key])
    elif type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(map(_undo_casts, loaded, saved))
    return loaded
