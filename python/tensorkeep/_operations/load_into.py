"""Reads a checkpoint straight into tensors that exist."""

from __future__ import annotations

from typing import Any

from tensorkeep._errors import printable, warn
from tensorkeep._native import ReadAhead
from tensorkeep._operations import live_state, subclasses, ties
from tensorkeep._operations.files import Source
from tensorkeep._operations.filling import copy_into
from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep._operations.matching import (
    LoadResult,
    Stateful,
    Wrapped,
    in_torch,
    load_states,
    loads_itself,
    match,
    own_state,
    saved_values,
    targets_of,
    tensor_of,
)
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.verify import verify_opened
from tensorkeep._pickling import unbuilt
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._values import contents
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.tensor_loader import Framework


def load_into(
    destination: Any,
    source: Source,
    *,
    strict: bool = True,
    prefix: str = "",
    skip_mismatched: bool = False,
    framework: Framework = "numpy",
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> LoadResult:
    """Fills a module's or a tree's own tensors by dotted name, casting to their dtypes.

    Every name and shape is checked before anything is written; `strict=False` allows missing and
    unexpected names. Tied names must have equal values. `prefix`, such as `"state_dict."`, picks a
    part of the checkpoint. Damage is found while reading, so after the writes, unless
    `verify=True` asks for a pass beforehand.

    `skip_mismatched=True` leaves a tensor of another shape, such as a new head, as it is, and lists
    it in the result's `mismatched_keys`. The other options are those of `open`.
    """
    checkpoint = Checkpoint(
        source,
        framework=framework,
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
        storage_options=storage_options,
        base=base,
    )
    with checkpoint, checkpoint._blaming():
        loader = checkpoint._parts[1]
        prefix = prefix and prefix.removesuffix(".") + "."
        targets = targets_of(destination)
        was_flattened = checkpoint.format == "dcp"
        saved = saved_values(checkpoint, prefix, targets)
        if _unbuilt_subclasses(saved, targets):
            checkpoint._trusted = _with_subclasses_of(targets, checkpoint._trusted)
            del checkpoint.tree
            saved = saved_values(checkpoint, prefix, targets)
        tied = ties.groups({name: tensor_of(target) for name, target in targets.items()})
        result = match(targets, saved, tied, strict, prefix, skip_mismatched)
        if prefix and not saved:
            warn(f"nothing was loaded: no name starts with prefix={printable(prefix[:-1])!r}")
        for name in result.mismatched_keys:
            del saved[name]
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
            if type(target) is Wrapped:
                by_torch.append((value, target))
            elif not loads_itself(target):
                (by_torch if subclasses.shards_of(value) else direct).append((value, target))
        copy_into(direct, loader)
        inner = contents.lazy_tensors([value for value, _ in by_torch if checkpoint._is_remote])
        with ReadAhead([tensor._view for tensor in inner.values()]):
            for value, target in by_torch:
                tensor_of(target).detach().copy_(in_torch(value, None, True).detach())
        _warn_of_unbuilt(checkpoint, [value for value, target in pairs if loads_itself(target)])
        load_states(pairs, destination, was_flattened=was_flattened)
        return result


def _warn_of_unbuilt(checkpoint: Checkpoint, states: list[Any]) -> None:
    """The objects that are given these states would keep the records in them."""
    unbuilt.warn_of(checkpoint._name, unbuilt.unbuilt_in(states))


def _unbuilt_subclasses(saved: dict[str, Any], targets: dict[str, Any]) -> list[str]:
    values = (saved[name] for name in targets if name in saved)
    return subclasses.unbuilt_in([value for value in values if type(value) is not LazyTensor])


def _with_subclasses_of(targets: dict[str, Any], trust: Trust) -> Trust:
    """A fresh optimizer has no state yet, but its library lists the classes as safe for torch."""
    states = [own_state(target) for target in targets.values() if loads_itself(target)]
    live = list(filter(subclasses.is_wrapper, live_state.within(states)))
    return trust.with_live(live).with_safe_globals()


def _repeated_names(
    targets: dict[str, Any], saved: dict[str, Any], tied: list[list[str]], verify: bool
) -> set[str]:
    """The names whose memory another name fills. Raises if they would fill it differently."""
    repeated, faults = set(), []
    for group in tied:
        present = [n for n in group if n in saved and not isinstance(targets[n], Stateful)]
        pairs = [(saved[name], tensor_of(targets[name])) for name in present]
        for name, pair in zip(present[1:], pairs[1:], strict=True):
            if not ties.agree(pairs[0], pair, verify):
                faults.append(ties.conflict(present[0], name))
            elif not loads_itself(targets[name]):
                repeated.add(name)
    ties.refuse(faults)
    return repeated
