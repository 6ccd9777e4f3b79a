"""Pairs the tensors and objects of a destination with a checkpoint's values, by dotted name."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tensorkeep._errors import MismatchError, first_few, printable
from tensorkeep._frameworks.placing import request_for
from tensorkeep._frameworks.views import is_array, is_jax, is_module, is_storage, is_torch, view_of
from tensorkeep._operations import live_state, subclasses
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.state_loading import state_for
from tensorkeep._pickling import unbuilt
from tensorkeep._storage import cuda
from tensorkeep._values import flat, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.trees import is_stateful, to_torch_throughout


class _UnpairedNames(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadResult(_UnpairedNames):
    """The names that only the destination has, and those that only the checkpoint has.

    It unpacks as those two. `mismatched_keys` has the names that were skipped for their shape.
    """

    @property
    def mismatched_keys(self) -> list[str]:
        """The tensors that `skip_mismatched=True` left as they were."""
        skipped: list[str] = vars(self).get("skipped", [])
        return skipped

    def __repr__(self) -> str:
        more = f", mismatched_keys={self.mismatched_keys}" if self.mismatched_keys else ""
        return f"{super().__repr__()[:-1]}{more})"


class _OtherShape(str):
    """The fault of a tensor whose shape is not the saved one."""


class _Indirect(NamedTuple):
    """An entry of a module's state that is not its own memory, so the module has to load it."""

    module: Any
    key: str
    value: Any


class Stateful(NamedTuple):
    """An object that is not a module. Its state may be copies, so it loads the whole itself."""

    owner: Any


class Wrapped(NamedTuple):
    """A tensor of a wrapper subclass, which only its own `copy_` can fill."""

    value: Any


def loads_itself(target: Any) -> bool:
    return type(target) in (_Indirect, Stateful, Wrapped)


def tensor_of(target: Any) -> Any:
    holds_tensor = type(target) in (_Indirect, Wrapped) and is_torch(target.value)
    return target.value if holds_tensor else target


def own_state(target: Any) -> Any:
    return live_state.current(target.owner) if isinstance(target, Stateful) else target.value


def _modules_in(destination: Any) -> Iterator[Any]:
    return filter(is_module, live_state.within(destination))


def saved_values(checkpoint: Checkpoint, prefix: str, targets: dict[str, Any]) -> dict[str, Any]:
    def under_prefix(whole: Iterable[str]) -> dict[str, Any]:
        full = {prefix + name if name else prefix.removesuffix(".") for name in whole}
        found = flat.leaves(checkpoint.tree, full).items()
        return {name[len(prefix) :]: v for name, v in found if f"{name}.".startswith(prefix)}

    whole = [name for name, target in targets.items() if loads_itself(target)]
    saved = under_prefix(whole)
    absent = targets.keys() - saved.keys()
    if checkpoint.format != "dcp" or not absent or not saved:
        return saved
    # A sharded wrapper subclass opens as a dict, and an empty state has left no trace.
    entire = under_prefix(absent)
    if sharded := [name for name in absent if subclasses.shards_of(entire.get(name))]:
        saved = under_prefix(whole + sharded)
    for name in absent.intersection(whole):
        if live_state.is_hollow(own := own_state(targets[name])):
            saved[name] = own
    return saved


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


def targets_of(destination: Any) -> dict[str, Any]:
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
            return Wrapped(node) if subclasses.is_wrapper(node) else node
        return Stateful(node) if is_stateful(node) else node

    found = names.walk(destination, is_target, inside)
    return names.unique((name, as_target(node)) for name, node in found)


def match(
    targets: dict[str, Any],
    saved: dict[str, Any],
    tied: list[list[str]],
    strict: bool,
    prefix: str,
    skip_mismatched: bool = False,
) -> LoadResult:
    # A tied weight is often saved under only one of its names.
    covered = {name for group in tied if not saved.keys().isdisjoint(group) for name in group}
    missing = [name for name in targets if name not in saved and name not in covered]
    unexpected = [
        name
        for name, value in saved.items()
        if name not in targets and (isinstance(value, LazyTensor) or flat.is_composite(value))
    ]
    faults, skipped = [], []
    for name, target in targets.items():
        if name in saved and (fault := _fault(saved[name], target)):
            if skip_mismatched and isinstance(fault, _OtherShape):
                skipped.append(name)
            else:
                faults.append(f"{name!r} {fault}")
    for label, found in (("missing", missing), ("unexpected", unexpected)):
        if strict and found:
            faults.append(f"{len(found)} {label}: {first_few(list(map(repr, found)), ', ')}")
    if faults:
        if strict and (extra := _extra_prefix(unexpected, missing)):
            faults.insert(0, f"try prefix={prefix + extra!r}")
        elif strict and (extra := _extra_prefix(missing, unexpected)):
            faults.insert(0, f"try loading into its part {extra!r}")
        raise MismatchError(f"it does not fit the destination: {first_few(faults, '; ')}")
    result = LoadResult(missing, unexpected)
    vars(result)["skipped"] = skipped
    return result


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


def _other_shape(saved: tuple[int, ...], live: tuple[int, ...]) -> _OtherShape:
    return _OtherShape(f"has shape {saved} in the checkpoint and {live} in the destination")


def _fault(value: Any, target: Any) -> str | None:
    if type(value) is not LazyTensor and (classes := subclasses.unbuilt_in(value)):
        cause = f"holds {printable(first_few(classes, ', '))}; {unbuilt.advice(classes)}"
        if not isinstance(target, Stateful) or live_state.is_of_torch(target.owner):
            return cause
    if isinstance(target, Stateful):
        return live_state.fault_in(target.owner, value)
    shards = subclasses.shards_of(value)
    if isinstance(target, Wrapped) or (shards and is_torch(tensor_of(target))):
        return _subclass_fault(value, shards, tensor_of(target))
    if isinstance(target, _Indirect):
        may_resize = _is_uninitialized(target.value) or target.key.endswith("_extra_state")
        comparable = is_torch(target.value) and hasattr(value, "shape") and not may_resize
        differs = comparable and value.shape != target.value.shape
        return _OtherShape("has another shape") if differs else None
    view = flat.dense_view(value)
    if view is None or not view.has_data:
        return "is not a dense tensor with data in the checkpoint"
    is_foreign = not is_array(target) and not is_storage(target)
    shaped = view_of(target) if is_foreign else target
    shape = (len(target),) if is_storage(target) else tuple(shaped.shape)
    if view.shape != shape:
        return _other_shape(view.shape, shape)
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
        and 0 not in shape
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
        return _other_shape(shape, tuple(tensor.shape))
    return "is a meta tensor in the destination; call to_empty() first" if tensor.is_meta else None


def in_torch(value: Any, live: Any, was_flattened: bool) -> Any:
    loaded = to_torch_throughout(value)
    return live_state.fit(loaded, live, was_flattened=True) if was_flattened else loaded


def _load_indirect(pairs: list[tuple[Any, _Indirect]], was_flattened: bool) -> None:
    modules = {id(target.module): target.module for _, target in pairs}
    for module in modules.values():
        # The rest of the state goes along, since some modules read all of their keys.
        state: OrderedDict[str, Any] = module.state_dict()
        saved = {target.key: value for value, target in pairs if target.module is module}
        state.update(in_torch(saved, {key: state.get(key) for key in saved}, was_flattened))
        module.load_state_dict(state, strict=False)


def load_states(pairs: list[tuple[Any, Any]], destination: Any, *, was_flattened: bool) -> None:
    """Gives their saved values to those of the targets that load through `load_state_dict`."""
    _load_indirect([pair for pair in pairs if isinstance(pair[1], _Indirect)], was_flattened)
    for value, target in pairs:
        if isinstance(target, Stateful):
            state = state_for(target.owner, value, was_flattened=was_flattened)
            state = live_state.in_live_order(target.owner, state, _modules_in(destination))
            target.owner.load_state_dict(state)
