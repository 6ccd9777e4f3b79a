"""Gives a saved state the form that a live object's `load_state_dict` expects.

torch's distributed checkpoints turn every key into text and drop empty dicts. An optimizer or a
scheduler takes such a state without complaint, and then finds none of it.
"""

from __future__ import annotations

import copy
import itertools
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tensorkeep._errors import first_few, warn
from tensorkeep._frameworks.views import is_instance, is_module, is_numpy, is_torch, view_of
from tensorkeep._operations import subclasses
from tensorkeep._values import names
from tensorkeep._values.tensor_loader import TensorLoader

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
# What DistributedDataParallel, `torch.compile` and activation checkpointing add to names.
_WRAPPING = re.compile(r"^module\.|\b_orig_mod\.|\b_checkpoint_wrapped_module\.")
# How many attributes and containers may lie between a wrapper and its torch objects.
_DEEPEST_WRAPPING = 4


def is_of_torch(value: Any) -> bool:
    return any(cls.__module__.startswith("torch.") for cls in type(value).__mro__)


def is_optimizer(value: Any) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def is_scheduler(value: Any) -> bool:
    return is_instance(value, "torch.optim.lr_scheduler", "LRScheduler")


def loads_as_torch_does(value: Any) -> bool:
    """Whether it is an optimizer whose author has not changed what loading means."""
    return (
        is_optimizer(value)
        and type(value).load_state_dict is sys.modules["torch"].optim.Optimizer.load_state_dict
        and not getattr(value, "_optimizer_load_state_dict_pre_hooks", None)
    )


def current(owner: Any) -> Any:
    """The object's own state, or None if it can give none before it has loaded one."""
    try:
        return owner.state_dict()
    except Exception:
        return None


def _members(node: Any) -> Iterable[Any]:
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list | tuple) else ()


def within(state: Any) -> Iterable[Any]:
    return names.distinct(state, _members)


def works_with_torch(owner: Any, own_state: Any) -> bool:
    """Whether its state has torch tensors, or it wraps a module, an optimizer or a scheduler."""
    if "torch" not in sys.modules:
        return False
    if any(map(is_torch, within(own_state))):
        return True
    level = [owner]
    for _ in range(_DEEPEST_WRAPPING):
        level = list({id(held): held for node in level for held in _held_by(node)}.values())
        if any(is_module(n) or is_optimizer(n) or is_scheduler(n) or is_torch(n) for n in level):
            return True
    return False


def _held_by(node: Any) -> Iterable[Any]:
    if isinstance(node, type | type(sys)):
        return ()
    slots = [getattr(node, name, None) for name in getattr(type(node), "__slots__", ())]
    held = (*_members(node), *getattr(node, "__dict__", {}).values(), *slots)
    return (value for value in held if type(value) not in names.SCALARS)


def is_hollow(value: Any) -> bool:
    """Whether flattening leaves nothing of it: an empty dict, or containers of only those."""
    return all(
        isinstance(node, dict) or (isinstance(node, list) and node) for node in within(value)
    )


def parameter_groups(state: Any) -> list[list[Any]] | None:
    """The keys of each group's parameters, if this is the state of an optimizer."""
    groups = state.get("param_groups") if isinstance(state, dict) else None
    if not isinstance(groups, list) or not groups:
        return None
    keys: list[Any] = [group.get("params") if isinstance(group, dict) else None for group in groups]
    is_usual = all(isinstance(row, list) and {int, str}.issuperset(map(type, row)) for row in keys)
    return keys if is_usual else None


def with_parameter_keys(state: Any) -> Any:
    """An optimizer's groups still list its parameters' real keys. Any other state is unchanged."""
    groups = parameter_groups(state)
    if groups is None or not isinstance(saved := state.get("state", {}), dict):
        return state
    known = {key for group in groups for key in group}
    by_text = {names.key_text(key): key for key in known}
    keys = [key if key in known else by_text.get(key, key) for key in saved]
    if keys == list(saved) or len(set(keys)) < len(keys):
        return state
    return state | {"state": dict(zip(keys, saved.values(), strict=True))}


def fault_in(optimizer: Any, saved: Any) -> str | None:
    """Why an optimizer would refuse the state, found before anything is written."""
    if not loads_as_torch_does(optimizer):
        return None
    if not isinstance(saved, dict) or "param_groups" not in saved:
        return "is not the state of an optimizer in the checkpoint"
    theirs = list(map(len, parameter_groups(saved) or ()))
    ours = [len(group["params"]) for group in optimizer.param_groups]
    return (
        f"has groups of {theirs} parameters, not of {ours}" if theirs and theirs != ours else None
    )


def in_live_order(optimizer: Any, saved: Any, modules: Iterable[Any]) -> Any:
    """torch matches state to parameters by position, even where it is saved by their names."""
    groups = parameter_groups(saved)
    if not is_optimizer(optimizer) or not groups or len(groups) != len(optimizer.param_groups):
        return saved
    if not all(type(key) is str for group in groups for key in group):
        return saved
    pairs = list(zip(groups, optimizer.param_groups, strict=True))
    naming = [(ours.get("param_names", ()), ours["params"]) for _, ours in pairs]
    tables = [{name: value for row in naming for name, value in zip(*row, strict=False)}]
    for module in modules:
        named = module.named_parameters(remove_duplicate=False)
        tables.append({_WRAPPING.sub("", name): value for name, value in named})
    for table in tables:
        by_id = [{id(table.get(key)): key for key in keys} for keys, _ in pairs]
        orders = [
            [keys.get(id(parameter)) for parameter in ours["params"]]
            for keys, (_, ours) in zip(by_id, pairs, strict=True)
        ]
        if not any(None in order for order in orders):
            reordered = zip(saved["param_groups"], orders, strict=True)
            return saved | {"param_groups": [_reordered(*pair) for pair in reordered]}
    return saved


def _reordered(group: dict[str, Any], keys: list[Any]) -> dict[str, Any]:
    changed = group | {"params": keys}
    if len(labels := group.get("param_names", ())) == len(keys) > 0:
        by_key = dict(zip(group["params"], labels, strict=True))
        changed["param_names"] = [by_key[key] for key in keys]
    return changed


def fit(saved: Any, live: Any, *, was_flattened: bool) -> Any:
    """The loaded state with NumPy arrays where the live one has them, and with its keys."""
    plain = names.PlainValues()

    def visit(saved: Any, live: Any) -> Any:
        if is_torch(saved) and is_numpy(live) and (view := view_of(saved)) and view.has_data:
            return TensorLoader("numpy").load([view])[0]
        if isinstance(saved, dict):
            shards = subclasses.shards_of(saved) if was_flattened else None
            if shards and all(map(is_torch, shards.values())):
                return subclasses.region_of(shards, (), "a tensor of the state")
            return _dict_branch(saved, live, was_flattened)
        if type(saved) not in (list, tuple):
            return saved
        ours = live if isinstance(live, list | tuple) else ()
        if was_flattened and type(saved) is list and type(ours) is list:
            saved = _with_empty_dicts(saved, ours)
        if saved in plain:
            return saved
        pairs = zip(saved, itertools.chain(ours, itertools.repeat(None)), strict=False)
        return names.Branch(pairs, lambda values: names.with_members(saved, values))

    return names.fold(saved, live, visit)


def _with_empty_dicts(saved: list[Any], live: list[Any]) -> list[Any]:
    """Flattening leaves None in the place of an empty dict, and nothing at the end of a list."""
    gaps = [at for at in range(len(live)) if at >= len(saved) or saved[at] is None]
    gaps = [at for at in gaps if isinstance(live[at], dict | list) and is_hollow(live[at])]
    filled = list(saved) if gaps else saved
    for at in gaps:
        if at <= len(filled):
            filled[at : at + 1] = [copy.deepcopy(live[at])]
    return filled


def _dict_branch(saved: dict[Any, Any], live: Any, was_flattened: bool) -> names.Branch:
    ours = live if isinstance(live, Mapping) else {}
    saved = with_parameter_keys(saved)
    keys, dropped = list(saved), {}
    if was_flattened:
        keys = _live_keys(keys, ours)
        if live is ours and not ours and keys and all(map(_may_be_integer, keys)):
            warn(
                f"the keys {first_few(list(map(repr, keys)), ', ')} stay strings. If they were "
                "integers before torch flattened them, the live dict is empty and cannot show it"
            )
        absent = ours.keys() - set(keys)
        dropped = {key: copy.deepcopy(ours[key]) for key in absent if is_hollow(ours[key])}
        # Unless the state is partial, a missing Counter was empty.
        if saved and all(type(ours[key]) is Counter for key in absent - dropped.keys()):
            dropped |= {key: Counter() for key in absent - dropped.keys()}
        if "state" in absent and parameter_groups(saved):
            dropped["state"] = {}
    # A copy keeps the class, a default factory and a module's `_metadata`.
    takes_class = type(saved) is dict and type(ours) in (Counter, OrderedDict, defaultdict)
    model: Any = ours if was_flattened and takes_class else saved

    def combine(values: list[Any]) -> Any:
        if model is saved and not dropped and keys == list(saved):
            return names.with_members(saved, values)
        result = copy.copy(model)
        result.clear()
        for key, value in (*zip(keys, values, strict=True), *dropped.items()):
            result[key] = value
        return result

    return names.Branch(zip(saved.values(), map(ours.get, keys), strict=True), combine)


def _may_be_integer(key: Any) -> bool:
    return type(key) is str and bool(_INTEGER.fullmatch(key))


def _live_keys(keys: list[Any], live: Mapping[Any, Any]) -> list[Any]:
    """Among integer keys, one that the live dict does not have yet is an integer too."""
    by_text = {names.key_text(key): key for key in live}
    has_integers = bool(live) and all(hasattr(key, "__index__") for key in live)

    def live_key(key: Any) -> Any:
        if type(key) is not str or key in live:
            return key
        return by_text.get(key, int(key) if has_integers and _may_be_integer(key) else key)

    found = list(map(live_key, keys))
    return found if len(set(found)) == len(found) else keys
