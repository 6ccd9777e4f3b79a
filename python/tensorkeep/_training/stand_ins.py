"""Lets `load_state_dict` run without a second copy of the state.

Saved values are read into the live tensors first. Those then stand in for the saved ones in the
state dict, so hooks and extra state still work, and torch's copy of a tensor onto itself does
nothing. Wherever loading may mean more than that copy, the object gets new tensors instead.
"""

from __future__ import annotations

import copy
import functools
import math
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorkeep._training import optimizers
from tensorkeep._training.capture import members
from tensorkeep._training.destinations import Fill, can_fill, is_ordinary, local_part
from tensorkeep._training.unread import Unread, load_within, nodes_in
from tensorkeep._values import names
from tensorkeep._values.containers import with_members

# Code of the user's own gets real copies up to this many bytes in all, whatever it does with them.
COPY_BUDGET = 64 << 20
# The load hooks and overrides of these modules leave the saved tensors as they are.
_HARMLESS_CODE = (
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.algorithms._checkpoint",
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
)
# Activation checkpointing leaves this step out of the names in a state dict.
_HIDDEN_STEP = "_checkpoint_wrapped_module"
# How far the search for an object's modules and optimizers goes.
_MAX_DEPTH = 5
_MAX_MEMBERS = 100_000


class Handover(NamedTuple):
    """What to fill, and the state dict to give to `load_state_dict` afterwards.

    `watched` has the filled tensors that the user's code runs on before torch loads them, once for
    each time that torch will write to them.
    """

    state: Any
    fills: list[Fill]
    watched: list[Any]


class Budget:
    """Counts whole tensors and not shards, so that all ranks decide alike."""

    def __init__(self) -> None:
        self._left = COPY_BUDGET

    def affords(self, saved: list[Unread]) -> bool:
        """Spends the bytes of copies of all the tensors, if that many are left."""
        size = sum(math.prod(tensor.shape) * tensor.view.dtype.itemsize for tensor in saved)
        if size > self._left:
            return False
        self._left -= size
        return True


def _is_harmless(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_HARMLESS_CODE)


def _copied_tensors(module: nn.Module) -> dict[str, tuple[Any, bool]]:
    """By key, the tensors that `load_state_dict` only copies into.

    Each comes with whether the `set_extra_state` of a module above it runs first.
    """
    found: dict[str, tuple[Any, bool]] = {}
    custom: set[int] = set()
    pending = [(module, "", not _is_harmless(module.load_state_dict), False)]
    while pending:
        part, prefix, is_custom, is_exposed = pending.pop()
        # torch keeps each hook inside an object of its own.
        hooks = (getattr(hook, "hook", hook) for hook in part._load_state_dict_pre_hooks.values())
        code = [part._load_from_state_dict, *hooks]
        is_custom = is_custom or not all(map(_is_harmless, code))
        for name, tensor in (*part._parameters.items(), *part._buffers.items()):
            if is_custom:
                custom.add(id(tensor))
            elif tensor is not None:
                found[prefix + name] = tensor, is_exposed
        is_exposed |= type(part).set_extra_state is not nn.Module.set_extra_state
        for name, child in part._modules.items():
            if child is not None:
                step = "" if name == _HIDDEN_STEP else f"{name}."
                pending.append((child, prefix + step, is_custom, is_exposed))
    return {key: pair for key, pair in found.items() if id(pair[0]) not in custom}


def for_module(
    module: nn.Module, own: dict[str, Any], saved: dict[str, Any], budget: Budget
) -> Handover:
    """`own` is the module's `state_dict(keep_vars=True)`."""
    copied = _copied_tensors(module)
    keys = [
        key
        for key, tensor in own.items()
        if key in copied
        and copied[key][0] is tensor
        and can_fill(tensor, saved.get(key), may_cast=True)
    ]
    exposed = [key for key in keys if copied[key][1]]
    if budget.affords([saved[key] for key in exposed]):
        keys, exposed = [key for key in keys if not copied[key][1]], []
    if not keys:
        return Handover(saved, [], [])
    state = copy.copy(saved)
    # Of several values for one tied weight, torch keeps the last.
    fills: dict[int, Fill] = {}
    for key in keys:
        state[key] = own[key].detach()
        fills[id(own[key])] = saved[key], state[key]
    tied = {id(own[key]) for key in exposed}
    watched = [own[key] for key in keys if id(own[key]) in tied]
    return Handover(state, list(fills.values()), watched)


def storage_of(tensor: Any) -> int | None:
    """The address of an ordinary tensor's whole storage."""
    local = local_part(tensor)
    return local.untyped_storage().data_ptr() if is_ordinary(local) else None


def _tensors_at_each_place(tree: Any, cls: type) -> Iterator[Any]:
    """A tensor that stands at two places is given twice."""
    found = (member for node in nodes_in(tree) for member in members(node).values())
    return (member for member in found if isinstance(member, cls))


def _unshared_state(optimizer: Any, taken: Container[int | None]) -> list[Any]:
    """The state tensors whose memory nothing else uses, as far as a restore can see."""
    state = list(_tensors_at_each_place(list(optimizer.state.values()), torch.Tensor))
    parameters = optimizers.parameters_of(optimizer)
    gradients = [p.grad for p in parameters if p.is_leaf and p.grad is not None]
    storages = list(map(storage_of, state))
    users = Counter([*storages, *map(storage_of, parameters + gradients)])
    pairs = zip(state, storages, strict=True)
    return [tensor for tensor, at in pairs if at and users[at] == 1 and at not in taken]


def _storage_users(saved: Any) -> Counter[int | None]:
    return Counter(tensor.view.storage_id for tensor in _tensors_at_each_place(saved, Unread))


def _substituted(saved: Any, template: Any, choose: Callable[[Unread, Any], Any]) -> Any:
    """`saved` with `choose(tensor, the template's value at its place)` for each unread tensor."""

    def visit(node: Any, counterpart: Any) -> Any:
        if type(node) is Unread:
            return choose(node, counterpart)
        if not members(node):
            return node
        inside = members(counterpart)
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        places = ((member, inside.get(key)) for key, member in pairs)
        return names.Branch(places, functools.partial(with_members, node))

    return names.fold(saved, template, visit)


def for_optimizer(
    optimizer: Any,
    saved: dict[str, Any],
    recast: Container[int],
    taken: Container[int | None],
    in_torch_memory: bool,
) -> Handover:
    """Reuses the optimizer's state tensors. State that is shared, here or in the file, is new.

    `recast` is as for `optimizers.load`, and `taken` has the storages of the other live tensors.
    With `in_torch_memory`, torch allocates the new tensors that have their parameter's shape.
    """
    if not optimizers.loads_as_torch_does(optimizer) or not members(saved.get("state")):
        return Handover(saved, [], [])
    reusable = set(map(id, _unshared_state(optimizer, taken)))
    users = _storage_users(saved["state"])
    fills: list[Fill] = []

    def choose(parameter: Any, tensor: Unread, live: Any) -> Any:
        # Where a step counter lives is torch's choice.
        if users[tensor.view.storage_id] > 1 or tensor.kind != "torch" or not tensor.shape:
            return tensor
        follows = id(parameter) in recast and parameter.is_floating_point()
        dtype, device = parameter.dtype if follows else tensor.dtype, parameter.device
        is_reusable = id(live) in reusable and (live.dtype, live.device) == (dtype, device)
        if not (is_reusable and can_fill(live, tensor, may_cast=True)):
            is_ready_as_loaded = (
                device.type == "cpu" and dtype == tensor.dtype and not in_torch_memory
            )
            if is_ready_as_loaded or not can_fill(parameter, tensor, may_cast=True):
                return tensor
            live = torch.empty_like(parameter, dtype=dtype)
        fills.append((tensor, live))
        return live

    state = dict(saved["state"])
    for parameter, index in optimizers.indexed_parameters(optimizer, saved):
        if index in state:
            live = optimizer.state.get(parameter)
            state[index] = _substituted(state[index], live, functools.partial(choose, parameter))
    return Handover(saved | {"state": state}, fills, [])


def _held_by(owner: Any) -> list[Any]:
    """What the object's attributes lead to. Modules and optimizers are not entered."""
    closed = (nn.Module, torch.optim.Optimizer, torch.Tensor, type, types.ModuleType)
    seen, level = {id(owner): owner}, [owner]
    for _ in range(_MAX_DEPTH):
        holders = (getattr(node, "__dict__", None) or node for node in level)
        inside = [members(node) for node in (*level, *holders)]
        found = {id(x): x for held in inside if len(held) <= _MAX_MEMBERS for x in held.values()}
        level = [x for key, x in found.items() if key not in seen and not isinstance(x, closed)]
        seen |= found
        if len(level) > _MAX_MEMBERS:
            break
    return list(seen.values())


def _place_of(tensor: Any) -> Any:
    """Equal for tensors that are the same elements of the same memory."""
    if not isinstance(tensor, torch.Tensor) or not is_ordinary(local := local_part(tensor)):
        return None
    return local.data_ptr() or None, local.device, local.dtype, local.shape, local.stride()


def for_wrapper(
    wrapper: Any,
    own_state: Callable[[], Any],
    saved: Any,
    budget: Budget,
    taken: Container[int | None],
) -> Handover:
    """For an object of the user's class that passes its state on to modules and optimizers."""
    unread = [node for node in nodes_in(saved) if type(node) is Unread]
    if budget.affords(unread):
        return Handover(saved, [], [])
    weights: dict[Any, Any] = {}
    moments: set[Any] = set()
    held = _held_by(wrapper)
    for module in (part for part in held if isinstance(part, nn.Module)):
        weights |= {_place_of(tensor): tensor for tensor, _ in _copied_tensors(module).values()}
    for part in held:
        if isinstance(part, torch.optim.Optimizer) and optimizers.loads_as_torch_does(part):
            moments.update(map(_place_of, _unshared_state(part, taken)))
    if not (weights or moments):
        return Handover(saved, [], [])

    template, users = own_state(), _storage_users([saved])
    sources: dict[Any, list[Any]] = defaultdict(list)

    def note(tensor: Unread, live: Any) -> Any:
        sources[_place_of(live)].append(tensor)
        return tensor

    _substituted(saved, template, note)
    fills: dict[Any, Fill] = {}
    watched = []

    def choose(tensor: Unread, live: Any) -> Any:
        place = _place_of(live)
        is_known = place in weights or (place in moments and users[tensor.view.storage_id] == 1)
        if not (place and place[0] and is_known and can_fill(live, tensor, may_cast=True)):
            return tensor
        if not all(map(tensor.is_same_as, sources[place])):
            return tensor
        if place in moments and live.dtype != tensor.dtype:
            return tensor
        stand_in = fills.setdefault(place, (tensor, live.detach()))[1]
        if place in weights:
            watched.append(weights[place])
        return stand_in

    state = _substituted(saved, template, choose)
    return Handover(state, list(fills.values()), watched)


def load_watching(owner: Any, handover: Handover, saved: Any, state: Any) -> None:
    """Gives `state` to an object whose own code might change or keep the stand-ins.

    If it does, as by resetting its weights first, it loads once more from real copies.
    """
    writes = Counter(map(id, handover.watched))
    limits = [(tensor, tensor._version + writes[id(tensor)]) for tensor in handover.watched]
    owner.load_state_dict(state)
    stand_ins = {id(live) for _, live in handover.fills}
    if any(tensor._version > limit for tensor, limit in limits) or not stand_ins.isdisjoint(
        map(id, _held_by(owner))
    ):
        load_within(copies := [saved])
        owner.load_state_dict(copies[0])
