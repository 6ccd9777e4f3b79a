"""Reads a checkpoint straight into tensors that exist."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep._errors import MismatchError, first_few, printable, warn
from tensorkeep._frameworks.placing import request_for
from tensorkeep._frameworks.views import is_array, is_jax, is_module, is_storage, is_torch, view_of
from tensorkeep._native import ReadAhead
from tensorkeep._operations import live_state, subclasses, ties
from tensorkeep._operations.files import Source
from tensorkeep._operations.filling import copy_into
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.state_loading import state_for
from tensorkeep._operations.verify import verify_opened
from tensorkeep._pickling import unbuilt
from tensorkeep._storage import cuda
from tensorkeep._values import contents, flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.trees import is_stateful, to_torch_throughout

if TYPE_CHECKING:
    from tensorkeep._pickling.trust import Trust


class LoadResult(NamedTuple):
    """The names that only the destination has, and those that only the checkpoint has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Indirect(NamedTuple):
    """An entry of a module's state that is not its own memory, so the module has to load it."""

    module: Any
    key: str
    value: Any


class _Stateful(NamedTuple):
    """An object that is not a module. Its state may be copies, so it loads the whole itself."""

    owner: Any


class _Wrapped(NamedTuple):
    """A tensor of a wrapper subclass, which only its own `copy_` can fill."""

    value: Any


def load_into(
    destination: Any, source: Source, *, strict: bool = True, prefix: str = "", **options: Any
) -> LoadResult:
    """Fills a module's or a tree's own tensors by dotted name, casting to their dtypes.

    Every name and shape is checked before anything is written; `strict=False` allows missing and
    unexpected names. Tied names must have equal values. `prefix`, such as `"state_dict."`, picks a
    part of the checkpoint. Damage is found while reading, so after the writes, unless
    `verify=True` asks for a pass beforehand.
    """
    with Checkpoint(source, **options) as checkpoint, checkpoint._blaming():
        loader = checkpoint._parts[1]
        prefix = prefix and prefix.removesuffix(".") + "."
        targets = _targets(destination)
        was_flattened = checkpoint.format == "dcp"
        saved = _saved_values(checkpoint, prefix, targets)
        if _unbuilt_subclasses(saved, targets):
            checkpoint._trusted = _with_subclasses_of(targets, checkpoint._trusted)
            del checkpoint.tree
            saved = _saved_values(checkpoint, prefix, targets)
        tied = ties.groups({name: _tensor_of(target) for name, target in targets.items()})
        result = _match(targets, saved, tied, strict, prefix)
        if prefix and not saved:
            warn(f"nothing was loaded: no name starts with prefix={printable(prefix[:-1])!r}")
        if loader.verify:
            verify_opened(checkpoint)
        repeated = _repeated_names(targets, saved, tied, bool(loader.verify))
        pairs = [
            (saved[name], target)
            for name, target in targets.items()
            if name in saved and name not in repeated
        ]
        direct: list[tuple[Any, Any]] = []
        by_torch: list[tuple[Any, Any]] = []
        for value, target in pairs:
            if type(target) is _Wrapped:
                by_torch.append((value, target))
            elif not _loads_itself(target):
                (by_torch if subclasses.shards_of(value) else direct).append((value, target))
        copy_into(direct, loader)
        inner = contents.lazy_tensors([value for value, _ in by_torch if checkpoint._is_remote])
        with ReadAhead([tensor._view for tensor in inner.values()]):
            for value, target in by_torch:
                _tensor_of(target).detach().copy_(_in_torch(value, None, True).detach())
        _warn_of_unbuilt(checkpoint, [value for value, target in pairs if _loads_itself(target)])
        _load_indirect([pair for pair in pairs if isinstance(pair[1], _Indirect)], was_flattened)
        for value, target in pairs:
            if isinstance(target, _Stateful):
                state = state_for(target.owner, value, was_flattened=was_flattened)
                state = live_state.in_live_order(target.owner, state, _modules_in(destination))
                target.owner.load_state_dict(state)
        return result


def _warn_of_unbuilt(checkpoint: Checkpoint, states: list[Any]) -> None:
    """The objects that are given these states would keep the records in them."""
    unbuilt.warn_of(checkpoint._name, unbuilt.unbuilt_in(states))


def _loads_itself(target: Any) -> bool:
    return type(target) in (_Indirect, _Stateful, _Wrapped)


def _tensor_of(target: Any) -> Any:
    holds_tensor = type(target) in (_Indirect, _Wrapped) and is_torch(target.value)
    return target.value if holds_tensor else target


def _own_state(target: Any) -> Any:
    return live_state.current(target.owner) if isinstance(target, _Stateful) else target.value


def _modules_in(destination: Any) -> Iterator[Any]:
    return filter(is_module, live_state.within(destination))


def _saved_values(checkpoint: Checkpoint, prefix: str, targets: dict[str, Any]) -> dict[str, Any]:
    def under_prefix(whole: Iterable[str]) -> dict[str, Any]:
        full = {prefix + name if name else prefix.removesuffix(".") for name in whole}
        found = flat.leaves(checkpoint.tree, full).items()
        return {name[len(prefix) :]: v for name, v in found if f"{name}.".startswith(prefix)}

    whole = [name for name, target in targets.items() if _loads_itself(target)]
    saved = under_prefix(whole)
    absent = targets.keys() - saved.keys()
    if checkpoint.format != "dcp" or not absent or not saved:
        return saved
    # A sharded wrapper subclass opens as a dict, and an empty state has left no trace.
    entire = under_prefix(absent)
    if sharded := [name for name in absent if subclasses.shards_of(entire.get(name))]:
        saved = under_prefix(whole + sharded)
    for name in absent.intersection(whole):
        if live_state.is_hollow(own := _own_state(targets[name])):
            saved[name] = own
    return saved


def _unbuilt_subclasses(saved: dict[str, Any], targets: dict[str, Any]) -> list[str]:
    values = (saved[name] for name in targets if name in saved)
    return subclasses.unbuilt_in([value for value in values if type(value) is not LazyTensor])


def _with_subclasses_of(targets: dict[str, Any], trust: Trust) -> Trust:
    """A fresh optimizer has no state yet, but its library lists the classes as safe for torch."""
    states = [_own_state(target) for target in targets.values() if _loads_itself(target)]
    live = list(filter(subclasses.is_wrapper, live_state.within(states)))
    return trust.with_live(live).with_safe_globals()


def _repeated_names(
    targets: dict[str, Any], saved: dict[str, Any], tied: list[list[str]], verify: bool
) -> set[str]:
    """The names whose memory another name fills. Raises if they would fill it differently."""
    repeated, faults = set(), []
    for group in tied:
        present = [n for n in group if n in saved and not isinstance(targets[n], _Stateful)]
        pairs = [(saved[name], _tensor_of(targets[name])) for name in present]
        for name, pair in zip(present[1:], pairs[1:], strict=True):
            if not ties.agree(pairs[0], pair, verify):
                faults.append(ties.conflict(present[0], name))
            elif not _loads_itself(targets[name]):
                repeated.add(name)
    ties.refuse(faults)
    return repeated


def _is_uninitialized(tensor: Any) -> bool:
    return type(tensor).__name__.startswith("Uninitialized")


def _module_entries(module: Any) -> names.Children:
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for key, value in module.state_dict(keep_vars=True).items():
        is_direct = (
            id(value) in own
            and not _is_uninitialized(value)
            and (value.device.type != "cpu" or view_of(value) is not None)
        )
        yield key, value if is_direct else _Indirect(module, key, value)


def _targets(destination: Any) -> dict[str, Any]:
    def inside(node: Any, first_visit: bool) -> names.Children | None:
        if is_module(node):
            return _module_entries(node)
        if is_torch(node) or is_stateful(node):
            return None
        return None if isinstance(node, _Indirect) else names.children(node, first_visit)

    def is_target(node: Any) -> bool:
        if is_torch(node):
            return True
        loads_itself = isinstance(node, _Indirect) or (is_stateful(node) and not is_module(node))
        return loads_itself or is_array(node) or is_storage(node) or cuda.is_foreign(node)

    def as_target(node: Any) -> Any:
        if is_torch(node):
            return _Wrapped(node) if subclasses.is_wrapper(node) else node
        return _Stateful(node) if is_stateful(node) else node

    found = names.walk(destination, is_target, inside)
    return names.unique((name, as_target(node)) for name, node in found)


def _match(
    targets: dict[str, Any], saved: dict[str, Any], tied: list[list[str]], strict: bool, prefix: str
) -> LoadResult:
    # A tied weight is often saved under only one of its names.
    covered = {name for group in tied if not saved.keys().isdisjoint(group) for name in group}
    missing = [name for name in targets if name not in saved and name not in covered]
    unexpected = [
        name
        for name, value in saved.items()
        if name not in targets and (isinstance(value, LazyTensor) or flat.is_composite(value))
    ]
    faults = [
        f"{name!r} {fault}"
        for name, target in targets.items()
        if name in saved and (fault := _fault(saved[name], target))
    ]
    for label, found in (("missing", missing), ("unexpected", unexpected)):
        if strict and found:
            faults.append(f"{len(found)} {label}: {first_few(list(map(repr, found)), ', ')}")
    if faults:
        if strict and (extra := _extra_prefix(unexpected, missing)):
            faults.insert(0, f"try prefix={prefix + extra!r}")
        elif strict and (extra := _extra_prefix(missing, unexpected)):
            faults.insert(0, f"try loading into its part {extra!r}")
        raise MismatchError(f"it does not fit the destination: {first_few(faults, '; ')}")
    return LoadResult(missing, unexpected)


def _extra_prefix(longer: list[str], shorter: list[str]) -> str | None:
    """What turns most of the shorter names into longer ones, if anything does."""
    known = set(shorter)
    counts = Counter(
        name[:dot]
        for name in longer
        for dot, character in enumerate(name[:200])
        if character == "." and name[dot + 1 :] in known
    )
    return next((extra for extra, count in counts.most_common(1) if 2 * count > len(known)), None)


def _fault(value: Any, target: Any) -> str | None:
    if type(value) is not LazyTensor and (classes := subclasses.unbuilt_in(value)):
        cause = f"holds {printable(first_few(classes, ', '))}; {unbuilt.advice(classes)}"
        if not isinstance(target, _Stateful) or live_state.is_of_torch(target.owner):
            return cause
    if isinstance(target, _Stateful):
        return live_state.fault_in(target.owner, value)
    shards = subclasses.shards_of(value)
    if isinstance(target, _Wrapped) or (shards and is_torch(_tensor_of(target))):
        return _subclass_fault(value, shards, _tensor_of(target))
    if isinstance(target, _Indirect):
        may_resize = _is_uninitialized(target.value) or target.key.endswith("_extra_state")
        comparable = is_torch(target.value) and hasattr(value, "shape") and not may_resize
        return "has another shape" if comparable and value.shape != target.value.shape else None
    view = flat.dense_view(value)
    if view is None or not view.has_data:
        return "is not a dense tensor with data in the checkpoint"
    is_foreign = not is_array(target) and not is_storage(target)
    shaped = view_of(target) if is_foreign else target
    shape = (len(target),) if is_storage(target) else tuple(shaped.shape)
    if view.shape != shape:
        return f"has shape {view.shape} in the checkpoint and {shape} in the destination"
    if is_jax(target) or not getattr(getattr(target, "flags", None), "writeable", True):
        return "is read-only in the destination"
    if getattr(target, "is_meta", False):
        return "is a meta tensor in the destination; call to_empty() first"
    if is_foreign and request_for(view, target) is None:
        return "has gaps between its elements in the destination"
    on_host = not is_torch(target) or target.device.type == "cpu" or bool(cuda.locate(target))
    own = view_of(target) if on_host else view
    if own is None:
        return "is not a dense array of numbers in the destination"
    if (
        any(size > 1 and not step for size, step in zip(shape, own.strides, strict=True))
        and on_host
    ):
        return "is an expanded view in the destination"
    loses_part = view.dtype.is_complex and not own.dtype.is_complex
    if loses_part or (own.dtype != view.dtype and not flat.has_casts(own.dtype, view.dtype)):
        return f"cannot be cast from {view.dtype.name} to {own.dtype.name}"
    return None


def _subclass_fault(value: Any, shards: Any, tensor: Any) -> str | None:
    view = flat.dense_view(value)
    if not shards and (view is None or not view.has_data):
        return "is not a tensor with data in the checkpoint"
    if _is_uninitialized(tensor):
        return None
    shape = subclasses.whole_shape(shards) if view is None else view.shape
    if shape != tuple(tensor.shape):
        return f"has shape {shape} in the checkpoint and {tuple(tensor.shape)} in the destination"
    return "is a meta tensor in the destination; call to_empty() first" if tensor.is_meta else None


def _in_torch(value: Any, live: Any, was_flattened: bool) -> Any:
    loaded = to_torch_throughout(value)
    return live_state.fit(loaded, live, was_flattened=True) if was_flattened else loaded


def _load_indirect(pairs: list[tuple[Any, _Indirect]], was_flattened: bool) -> None:
    modules = {id(target.module): target.module for _, target in pairs}
    for module in modules.values():
        # The rest of the state goes along, since some modules read all of their keys.
        state: OrderedDict[str, Any] = module.state_dict()
        saved = {target.key: value for value, target in pairs if target.module is module}
        state.update(_in_torch(saved, {key: state.get(key) for key in saved}, was_flattened))
        module.load_state_dict(state, strict=False)
