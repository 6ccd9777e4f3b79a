"""Looks inside datasets, for states that a resume would miss and for Hugging Face's streams."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from inspect import GEN_SUSPENDED, getgeneratorstate, isgenerator
from typing import Any

from tensorkeep.data._stateful import is_stateful
from tensorkeep.data._torch import HAS_TORCH, torch

# A longer list in a dataset holds samples, and is not searched.
_MOST_MEMBERS = 1000
_DEEPEST_WRAPPER = 8


def is_stream(dataset: object) -> bool:
    """Whether it is an `IterableDataset` of the `datasets` package."""
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(dataset, module.IterableDataset)


def _is_dataset(value: object) -> bool:
    kind = type(value)
    return (
        (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"))
        and kind.__dictoffset__ != 0
        and not (HAS_TORCH and isinstance(value, torch.nn.Module | torch.Tensor))
    )


def _held_by(owner: object) -> Iterator[Any]:
    for value in list(getattr(owner, "__dict__", {}).values()):
        if type(value) in (list, tuple, dict):
            if len(value) <= _MOST_MEMBERS:
                yield from value.values() if type(value) is dict else value
        else:
            yield value


def _within(dataset: object) -> list[Any]:
    """The dataset, and the datasets that it wraps."""
    found, level = {id(dataset): dataset}, [dataset]
    for _ in range(_DEEPEST_WRAPPER):
        held = (value for owner in level if not is_stream(owner) for value in _held_by(owner))
        new = {id(value): value for value in held if _is_dataset(value) and id(value) not in found}
        found |= new
        level = list(new.values())
    return list(found.values())


def streams_in(dataset: object) -> list[Any]:
    return list(filter(is_stream, _within(dataset))) if "datasets" in sys.modules else []


def stream_share(dataset: object) -> tuple[int, int] | None:
    """The world size and rank that `split_dataset_by_node` was given."""
    for stream in streams_in(dataset):
        if (share := getattr(stream, "_distributed", None)) is not None:
            return int(share.world_size), int(share.rank)
    return None


class _LoadedByUs(dict[str, Any]):
    """A stream's starting state that came from a loader's state, and so is for one epoch."""


def begin_epoch(dataset: object, streams: list[Any]) -> None:
    """A stream would apply a loaded state again, and report the last epoch's until it has run."""
    forget_loaded(streams)
    if not streams:
        return
    held = (value for owner in _within(dataset) for value in _held_by(owner))
    if any(isgenerator(value) and getgeneratorstate(value) == GEN_SUSPENDED for value in held):
        # A wrapper may go on with one iteration through many epochs.
        return
    for stream in streams:
        with suppress(AttributeError):
            stream._prepare_ex_iterable_for_iteration()


def starting_states(streams: list[Any]) -> list[Any]:
    return [getattr(stream, "_starting_state_dict", None) for stream in streams]


def mark_loaded(streams: list[Any], before: list[Any]) -> None:
    """Marks the starting states that are not the ones in `before`."""
    for stream, old, new in zip(streams, before, starting_states(streams), strict=True):
        if new is not old and type(new) is dict:
            stream._starting_state_dict = _LoadedByUs(new)


def forget_loaded(streams: list[Any]) -> None:
    for stream, state in zip(streams, starting_states(streams), strict=True):
        if isinstance(state, _LoadedByUs):
            stream._starting_state_dict = None


def _has_shuffle_buffer(stream: Any) -> bool:
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)]
    for stage in stages:
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += getattr(stage, "ex_iterables", ())
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
    return False


def flaw_of_state(dataset: object, *, iterable: bool, has_state: bool) -> str | None:
    """What a user should know before relying on a state of this dataset, if anything."""
    if has_state:
        if any(map(_has_shuffle_buffer, streams_in(dataset))):
            return (
                "the dataset's state leaves out the samples in its shuffle buffer, so a resume "
                "will lose them. Pass replay=True to the loader to resume exactly"
            )
        return None
    hidden = next((inner for inner in _within(dataset)[1:] if is_stateful(type(inner))), None)
    if hidden is None or is_stateful(dataset):
        return None
    outcome = (
        "reads the epoch again up to the saved position (pass replay=True to choose that)"
        if iterable
        else "does not restore it (pass replay=True to read the epoch again)"
    )
    return (
        f"{type(dataset).__name__} hides the state of the {type(hidden).__name__} inside it, so a "
        f"resume {outcome}. Give the wrapper a state_dict and a load_state_dict that pass it on"
    )
