"""Reads a checkpoint straight into tensors that exist."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any, NamedTuple

from tensorkeep._checkpoint import flat, names
from tensorkeep._checkpoint.files import Source
from tensorkeep._checkpoint.filling import copy_into
from tensorkeep._checkpoint.lazy import LazyTensor
from tensorkeep._checkpoint.placing import request_for
from tensorkeep._checkpoint.reading import Checkpoint
from tensorkeep._checkpoint.trees import is_stateful, load_state, to_torch_throughout
from tensorkeep._checkpoint.verify import verify_opened
from tensorkeep._checkpoint.views import is_array, is_jax, is_module, is_storage, is_torch, view_of
from tensorkeep._errors import MismatchError, first_few
from tensorkeep._storage import cuda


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


def load_into(
    destination: Any, source: Source, *, strict: bool = True, prefix: str = "", **options: Any
) -> LoadResult:
    """Fills a module's or a tree's own tensors by dotted name, casting to their dtypes.

    Every name and shape is checked before anything is written; `strict=False` allows missing and
    unexpected names. `prefix`, such as `"state_dict."`, picks a part of the checkpoint. Damage is
    found while reading, so after the writes, unless `verify=True` asks for a pass beforehand.
    """
    with Checkpoint(source, **options) as checkpoint, checkpoint._blaming():
        loader = checkpoint._parts[1]
        prefix = prefix and prefix.removesuffix(".") + "."
        targets = _targets(destination)
        saved = _saved_values(checkpoint, prefix, targets)
        result = _match(targets, saved, strict, prefix)
        if loader.verify:
            verify_opened(checkpoint)
        pairs = [(saved[name], target) for name, target in targets.items() if name in saved]
        copy_into([pair for pair in pairs if not _loads_itself(pair[1])], loader)
        _load_indirect([pair for pair in pairs if isinstance(pair[1], _Indirect)])
        for value, target in pairs:
            if isinstance(target, _Stateful):
                load_state(target.owner, value)
        return result


def _loads_itself(target: Any) -> bool:
    return isinstance(target, _Indirect | _Stateful)


def _saved_values(checkpoint: Checkpoint, prefix: str, targets: dict[str, Any]) -> dict[str, Any]:
    def saved_name(name: str) -> str:
        return prefix + name if name else prefix.removesuffix(".")

    whole = {saved_name(name) for name, target in targets.items() if _loads_itself(target)}
    found = flat.leaves(checkpoint.tree, whole).items()
    return {name[len(prefix) :]: value for name, value in found if f"{name}.".startswith(prefix)}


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
        if is_stateful(node):
            return None
        return None if isinstance(node, _Indirect) else names.children(node, first_visit)

    def is_target(node: Any) -> bool:
        loads_itself = isinstance(node, _Indirect) or (is_stateful(node) and not is_module(node))
        return loads_itself or is_array(node) or is_storage(node) or cuda.is_foreign(node)

    found = names.walk(destination, is_target, inside)
    return names.unique(
        (name, _Stateful(node) if is_stateful(node) else node) for name, node in found
    )


def _match(targets: dict[str, Any], saved: dict[str, Any], strict: bool, prefix: str) -> LoadResult:
    # A tied weight is often saved under only one of its names.
    filled = {_identity(target) for name, target in targets.items() if name in saved}
    missing = [name for name, target in targets.items() if _identity(target) not in filled]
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


def _identity(target: Any) -> Any:
    if is_torch(target) and not target.is_sparse and target.data_ptr():
        return target.data_ptr(), target.shape, target.stride(), target.dtype
    return id(target)


def _fault(value: Any, target: Any) -> str | None:
    if isinstance(target, _Stateful):
        return None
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


def _load_indirect(pairs: list[tuple[Any, _Indirect]]) -> None:
    modules = {id(target.module): target.module for _, target in pairs}
    for module in modules.values():
        # The rest of the state goes along, since some modules read all of their keys.
        state: OrderedDict[str, Any] = module.state_dict()
        state.update(
            to_torch_throughout({t.key: value for value, t in pairs if t.module is module})
        )
        module.load_state_dict(state, strict=False)
