"""Puts saved values into live training state: first every check, then every change."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Container, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import MismatchError, first_few
from tensorkeep._forks import cached_property
from tensorkeep._frameworks import generators
from tensorkeep._frameworks.placing import request_for
from tensorkeep._frameworks.views import is_instance, is_module, is_numpy, is_torch, view_of
from tensorkeep._operations import ties
from tensorkeep._storage import cuda
from tensorkeep._training import destinations
from tensorkeep._training.capture import as_stateful, members
from tensorkeep._training.destinations import Fill, can_fill, is_writable, memory_of
from tensorkeep._training.unread import Unread, is_unread, load_within
from tensorkeep._values import names
from tensorkeep._values.tensor_loader import naming_errors

if TYPE_CHECKING:
    from tensorkeep._training.patching import Patches
    from tensorkeep._training.stand_ins import Budget, Handover


class _Change:
    """Reads `fills` into live memory, and then calls `function` with `arguments`."""

    def __init__(self, function: Callable[..., object], *arguments: Any) -> None:
        self.function = function
        self.arguments = list(arguments)
        self.fills: list[Fill] = []


class _Pair(NamedTuple):
    live: Any
    saved: Any


class Restoration:
    """The changes that make `state` equal `saved`. Raises `MismatchError` if it cannot be done.

    Of the `Unread` tensors in `saved`, it loads those that become new values and verifies those
    that `apply` will read into live memory. `own_states` has the state dicts that are known, by
    their owners' ids. Entries in `left_out` stay as they are. With `patches`, live memory that
    holds the base of a delta is patched, and the base is not read for it. With `in_torch_memory`,
    torch allocates an optimizer's new state, so that a save can overlap its copy.
    """

    def __init__(
        self,
        state: MutableMapping[Any, Any],
        saved: dict[Any, Any],
        strict: bool,
        own_states: Mapping[int, Any] | None = None,
        left_out: Container[Any] = (),
        patches: bool = False,
        in_torch_memory: bool = False,
    ) -> None:
        self._in_torch_memory = in_torch_memory
        self._changes: list[_Change] = []
        self._faults: list[str] = []
        self._strict = strict
        self._own_states = own_states or {}
        # The saved value that each live container, by id, and each address is to hold.
        self._containers: dict[int, Any] = {}
        self._memory: dict[int, Any] = {}
        self._tuples: dict[tuple[int, int], Any] = {}
        self._live_tensors: list[Any] = []
        self._recast: set[int] = set()
        # Each module's name, a key in it, and the live and saved tensors. Ties need a closer look
        # only if some memory is claimed for two saved tensors.
        self._is_contested = False
        self._module_tensors: list[tuple[str, str, Any, Any]] = []
        # Plain arrays are read together, as long as no object loads between them.
        self._batch: list[Fill] | None = None
        # These choose stand-ins once the whole state has been seen.
        self._choices: list[tuple[_Change, Callable[[], Handover]]] = []

        for key in state:
            if strict and key not in saved and key not in left_out:
                self._faults.append(f"{key!r} is not in the checkpoint")
        # A plain entry may be a view of a module's weights now, and have been a copy when saved.
        for key in sorted(saved, key=lambda key: not _stateful_within(state.get(key))):
            pair = _Pair(state.get(key), saved[key])
            value = names.fold(pair, names.key_text(key), self._merge)
            if key not in state or value is not state[key]:
                self._changes.append(_Change(functools.partial(state.__setitem__, key), value))
        if self._is_contested:
            self._check_ties()
        if self._faults:
            raise MismatchError(f"it does not fit the state: {first_few(self._faults, '; ')}")
        for change, choose in self._choices:
            change.arguments[0], change.fills, _ = choose()
        self._choices = []
        self._patches: Patches | None = None
        if patches:
            from tensorkeep._training import patching

            self._patches = patching.Patches([f for change in self._changes for f in change.fills])
        self.is_patch = bool(self._patches)
        self._read()

    def _check_ties(self) -> None:
        pairs = {
            f"{name}.{key}": (saved.view if type(saved) is Unread else saved, live)
            for name, key, live, saved in self._module_tensors
        }
        for first, *others in ties.groups({name: live for name, (_, live) in pairs.items()}):
            differing = (at for at in others if not ties.agree(pairs[first], pairs[at], True))
            self._faults += (ties.conflict(first, name) for name in differing)

    def _read(self) -> None:
        filled = [saved for change in self._changes for saved, _ in change.fills]
        if read := [saved for change in self._changes for saved, _ in self._to_read(change)]:
            with naming_errors([read[0].loader]):
                _native.verify_views([saved.view for saved in read])
        arguments = [change.arguments for change in self._changes]
        load_within(arguments, {saved.view.storage_id for saved in filled})

    def _to_read(self, change: _Change) -> list[Fill]:
        return self._patches.others(change.fills) if self._patches else change.fills

    def apply(self) -> None:
        for change in self._changes:
            if self._patches:
                self._patches.apply(change.fills)
            destinations.fill(self._to_read(change))
            change.function(*change.arguments)

    def _merge(self, pair: _Pair, name: str) -> Any:
        """What is to stand in the live value's place: itself wherever it can change in place."""
        live, saved = pair
        if (stateful := as_stateful(live)) is not None:
            self._load(stateful, saved, name)
            return live
        if (is_torch(live) and _is_torch(saved)) or (is_numpy(live) and _is_numpy(saved)):
            return self._fill(live, saved, name)
        if not is_torch(live) and cuda.locate(live) and (view := _view_of(saved)):
            self._fill_on_cuda(live, saved, view, name)
            return live
        if type(live) is type(saved) and isinstance(live, dict | list | tuple):
            return self._merge_container(live, saved, name)
        if _stateful_within(live):
            self._faults.append(f"{name!r} is a {_type_name(saved)} in the checkpoint")
        return saved

    def _merge_container(self, live: Any, saved: Any, name: str) -> Any:
        if isinstance(live, tuple):
            if (id(live), id(saved)) in self._tuples:
                return self._tuples[id(live), id(saved)]
        elif id(live) in self._containers:
            return live if self._containers[id(live)] is saved else saved
        self._containers[id(live)] = saved
        is_dict = isinstance(live, dict)
        merged = dict(saved if is_dict else enumerate(saved))
        matched = {}
        for key, member in members(live).items():
            if key in merged and (is_dict or len(live) == len(saved)):
                matched[key] = _Pair(member, merged[key]), f"{name}.{names.key_text(key)}"
            elif _stateful_within(member) and is_dict and not self._strict:
                merged[key] = member
            elif _stateful_within(member):
                self._faults.append(f"'{name}.{key}' has no counterpart in the checkpoint")

        def combine(results: list[Any]) -> Any:
            merged.update(zip(matched, results, strict=True))
            if isinstance(live, tuple):
                result = tuple(merged.values()) if type(live) is tuple else saved
                return self._tuples.setdefault((id(live), id(saved)), result)
            if type(live).__module__ not in ("builtins", "collections"):
                return saved
            self._changes.append(_Change(functools.partial(_refill, live), merged))
            return live

        return names.Branch(matched.values(), combine)

    def _fill(self, live: Any, saved: Any, name: str) -> Any:
        if 0 in live.shape or not is_writable(live) or not self._claim(live, saved):
            return saved
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            self._faults.append(
                f"{name!r} is {saved.dtype} {tuple(saved.shape)} in the checkpoint "
                f"and {live.dtype} {tuple(live.shape)} here"
            )
        elif can_fill(live, saved):
            self._add_to_batch(saved, live)
        else:
            self._changes.append(_Change(functools.partial(_copy, live), saved))
        return live

    def _add_to_batch(self, saved: Unread, live: Any) -> None:
        if self._batch is None:
            self._changes.append(_Change(lambda: None))
            self._batch = self._changes[-1].fills
        self._batch.append((saved, live))

    def _fill_on_cuda(self, live: Any, saved: Any, view: _native.TensorView, name: str) -> None:
        own = view_of(live)
        if (own.shape, own.dtype) != (view.shape, view.dtype):
            self._faults.append(
                f"{name!r} is {view.dtype} {view.shape} in the checkpoint "
                f"and {own.dtype} {own.shape} here"
            )
        elif not (request := request_for(view, live)):
            self._faults.append(f"{name!r} has gaps between its elements here")
        elif type(saved) is Unread:
            self._add_to_batch(saved, live)
        else:
            self._changes.append(
                _Change(functools.partial(_native.read_views_onto, [request], None))
            )

    def _claim(self, live: Any, saved: Any) -> bool:
        """False if the live memory is to hold other values already."""
        if not is_numpy(live):
            self._live_tensors.append(live)
        first = self._memory.setdefault(memory_of(live), saved)
        if first is saved:
            return True
        if Unread in (type(first), type(saved)):
            return type(first) is type(saved) and first.is_same_as(saved)
        return memory_of(first) == memory_of(saved)

    def _load(self, stateful: Any, saved: Any, name: str) -> None:
        self._batch = None
        is_optimizer = is_instance(stateful, "torch.optim", "Optimizer")
        if (is_module(stateful) or is_optimizer) and not isinstance(saved, dict):
            self._faults.append(f"{name!r} is a {_type_name(saved)} in the checkpoint")
            return
        if is_optimizer and "param_groups" in saved:
            self._load_optimizer(stateful, saved, name)
            return
        change = _Change(stateful.load_state_dict, saved)
        self._changes += change, _Change(functools.partial(generators.shield_from, stateful))
        if is_module(stateful):
            own = self._own_states.get(id(stateful))
            own = stateful.state_dict(keep_vars=True) if own is None else own
            self._check_module(stateful, own, saved, name)
            choose = functools.partial(self._module_stand_ins, change, stateful, own, saved)
            self._choices.append((change, choose))
        elif "torch" in sys.modules and not is_optimizer:
            choose = functools.partial(self._wrapper_stand_ins, change, stateful, saved)
            self._choices.append((change, choose))

    def _load_optimizer(self, optimizer: Any, saved: dict[str, Any], name: str) -> None:
        from tensorkeep._training import optimizers, stand_ins

        ours, theirs = (
            [len(group["params"]) for group in groups]
            for groups in (optimizer.param_groups, saved["param_groups"])
        )
        if ours != theirs:
            self._faults.append(f"{name!r} has groups of {theirs} parameters, not of {ours}")

        def choose() -> Handover:
            return stand_ins.for_optimizer(
                optimizer, saved, self._recast, self._taken_storages, self._in_torch_memory
            )

        self._changes.append(
            _Change(functools.partial(optimizers.load, optimizer, self._recast), saved)
        )
        self._choices.append((self._changes[-1], choose))

    @cached_property
    def _taken_storages(self) -> set[int | None]:
        from tensorkeep._training import stand_ins

        return {*self._memory, *map(stand_ins.storage_of, self._live_tensors)}

    @cached_property
    def _budget(self) -> Budget:
        from tensorkeep._training import stand_ins

        return stand_ins.Budget()

    def _module_stand_ins(self, change: _Change, module: Any, own: Any, saved: Any) -> Handover:
        from tensorkeep._training import stand_ins

        handover = stand_ins.for_module(module, own, saved, self._budget)
        if handover.watched:
            change.function = functools.partial(stand_ins.load_watching, module, handover, saved)
        return handover

    def _wrapper_stand_ins(self, change: _Change, wrapper: Any, saved: Any) -> Handover:
        from tensorkeep._training import stand_ins

        def own_state() -> Any:
            if self._own_states:
                return self._own_states.get(id(wrapper))
            # An object that has not run yet may have no state to give.
            with contextlib.suppress(Exception):
                return wrapper.state_dict()

        taken = self._taken_storages
        handover = stand_ins.for_wrapper(wrapper, own_state, saved, self._budget, taken)
        if handover.watched:
            change.function = functools.partial(stand_ins.load_watching, wrapper, handover, saved)
        return handover

    def _check_module(
        self, module: Any, own: dict[str, Any], saved: dict[str, Any], name: str
    ) -> None:
        nn = sys.modules["torch"].nn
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
            if not (is_torch(tensor) and _is_torch(other)) or nn.parameter.is_lazy(tensor):
                continue
            if tensor.dtype != other.dtype:
                self._recast.add(id(tensor))
            if tensor.is_meta and (type(other) is Unread or not other.is_meta):
                self._faults.append(f"'{name}.{key}' is a meta tensor; call to_empty() first")
            elif tensor.shape == other.shape and is_writable(tensor):
                self._is_contested |= not self._claim(tensor, other)
                self._module_tensors.append((name, key, tensor, other))
            elif tensor.shape != other.shape and not (
                id(tensor) in resizable or key.endswith("_extra_state")
            ):
                self._faults.append(
                    f"'{name}.{key}' has shape {tuple(other.shape)} in the checkpoint "
                    f"and {tuple(tensor.shape)} here"
                )


def _stateful_within(value: Any) -> bool:
    nodes = names.distinct(value, lambda node: members(node).values())
    return any(as_stateful(node) is not None for node in nodes)


def _is_torch(saved: Any) -> bool:
    return is_unread(saved, "torch") or is_torch(saved)


def _is_numpy(saved: Any) -> bool:
    return is_unread(saved, "numpy") or is_numpy(saved)


def _view_of(saved: Any) -> Any:
    if type(saved) is not Unread:
        return view_of(saved)
    return None if saved.sharding else saved.view


def _type_name(saved: Any) -> str:
    if type(saved) is not Unread:
        return type(saved).__name__
    return {"torch": "Tensor", "numpy": "ndarray", "jax": "JAX array"}.get(saved.kind, saved.kind)


def _refill(container: Any, merged: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(merged)
    else:
        container.extend(merged.values())


def _copy(live: Any, saved: Any) -> None:
    if is_numpy(live):
        live[...] = saved
        return
    from tensorkeep._storage.holding import write_held

    write_held([live], lambda: live.detach().copy_(saved.detach()))
