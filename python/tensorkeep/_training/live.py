"""What the objects in a job's live state mean for saving and restoring it across ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from tensorkeep._frameworks import generators
from tensorkeep._training.capture import as_stateful, members
from tensorkeep._training.optimizers import parameters_of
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


def follows_world_size(value: Any, read_saved: Callable[[], Any]) -> bool:
    """Whether it is a loader, or holds only loaders, that can resume from another world size."""
    loaders = [part for part in objects_in(value) if hasattr(type(part), "_can_take_over")]
    if not loaders or not all(loader._can_take_over() for loader in loaders):
        return False
    pending = [(value, read_saved())]
    for part, saved in pending:
        if hasattr(type(part), "_can_take_over"):
            if not isinstance(saved, dict) or not part._can_take_over(saved):
                return False
            continue
        inside, states = members(part), members(saved)
        if not inside or len(inside) != len(part) or inside.keys() != states.keys():
            return False
        pending += ((inside[key], states[key]) for key in inside)
    return True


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


class Templates(NamedTuple):
    """`entries` has the live tensors, at the keys where a checkpoint has theirs.

    `state_dicts` has what each stateful object gave, by the object's id.
    """

    entries: dict[Any, Any]
    state_dicts: dict[int, Any]


def templates_of(state: Mapping[Any, Any]) -> Templates:
    state_dicts: dict[int, Any] = {}
    entries = {key: names.fold(value, state_dicts, _template_of) for key, value in state.items()}
    return Templates(entries, state_dicts)


def _template_of(value: Any, state_dicts: dict[int, Any]) -> Any:
    if isinstance(value, torch.optim.Optimizer):
        # A fresh optimizer has no state, so each parameter stands for all of its own.
        return {"state": dict(enumerate(parameters_of(value)))}
    if (stateful := as_stateful(value)) is not None:
        # Asking a loader for its state would start it.
        if is_bound_to_rank(value):
            return None
        if isinstance(stateful, torch.nn.Module):
            state_dicts[id(stateful)] = stateful.state_dict(keep_vars=True)
        else:
            state_dicts[id(stateful)] = stateful.state_dict()
        return state_dicts[id(stateful)]
    if not (inside := members(value)):
        return value
    return names.Branch(
        ((member, state_dicts) for member in inside.values()),
        lambda templates: dict(zip(inside, templates, strict=True)),
    )
