"""What the objects in a job's live state mean for saving and restoring it across ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from tensorkeep._frameworks import generators
from tensorkeep._training.capture import as_stateful, members
from tensorkeep._values import names


def objects_in(value: Any) -> Iterator[Any]:
    """The value, and all that built-in containers hold within it."""
    return names.distinct(value, lambda node: members(node).values())


def is_bound_to_rank(value: Any) -> bool:
    """Such state belongs to one world size, even if it is equal on all ranks."""
    return any(
        isinstance(part, DataLoader | Sampler | IterableDataset)
        or generators.accessor_of(part) is not None
        for part in objects_in(value)
    )


def is_trained(value: Any) -> bool:
    return any(
        isinstance(part, torch.nn.Module | torch.optim.Optimizer | DTensor)
        for part in objects_in(value)
    )


def buffer_addresses(value: Any) -> set[int]:
    """A stateful object may be a wrapper, with its model in an attribute."""
    parts = list(objects_in(value))
    wrappers = [
        getattr(part, "__dict__", None)
        for part in parts
        if as_stateful(part) is not None
        and not isinstance(part, torch.nn.Module | torch.optim.Optimizer | DataLoader)
    ]
    parts += [held for attributes in wrappers for held in members(attributes).values()]
    modules = (part for part in parts if isinstance(part, torch.nn.Module))
    buffers = (buffer for module in modules for buffer in module.buffers())
    dense = (b for b in buffers if type(b) is torch.Tensor and b.layout == torch.strided)
    return {buffer.data_ptr() for buffer in dense}


def templates_of(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: names.fold(value, None, _template_of) for key, value in state.items()}


def _template_of(value: Any, _context: None) -> Any:
    """The live tensors, at the keys where a checkpoint has theirs.

    A fresh optimizer has no state, so each parameter stands for all of its own.
    """
    if isinstance(value, torch.optim.Optimizer):
        parameters = [parameter for group in value.param_groups for parameter in group["params"]]
        return {"state": dict(enumerate(parameters))}
    if (stateful := as_stateful(value)) is not None:
        # Asking a loader for its state would start it.
        return None if is_bound_to_rank(value) else stateful.state_dict()
    if not (inside := members(value)):
        return value
    return names.Branch(
        ((member, None) for member in inside.values()),
        lambda templates: dict(zip(inside, templates, strict=True)),
    )
