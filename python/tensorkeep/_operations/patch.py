"""Applies a delta to live tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import MismatchError, first_few
from tensorkeep._frameworks.views import is_array, is_jax, is_torch, view_of
from tensorkeep._native import TensorView
from tensorkeep._operations import matching, subclasses, ties
from tensorkeep._operations.files import Source
from tensorkeep._operations.filling import announce_writes, as_contiguous, with_held_memory
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._values import contents, flat
from tensorkeep._values.lazy import LazyTensor

# How much of a tensor on a device is on the host at a time. It is whole blocks of a delta.
_STAGE_SIZE = 64 << 20


class _Pair(NamedTuple):
    name: str
    view: TensorView
    live: Any


def patch(
    destination: Any, delta: Source, *, strict: bool = True, prefix: str = "", **options: Any
) -> None:
    """Changes a module's or a tree's tensors in place, from a delta's base to its result.

    It reads the delta and never the base. It first checks that the tensors hold the base's values,
    and raises `MismatchError` with nothing written if they do not. Tensors that hold the result
    already are left alone, so a patch that was cut short can be run again. `strict` and `prefix`
    are those of `load_into`, and the other options those of `open`.
    """
    with Checkpoint(delta, _opens_base=False, **options) as checkpoint, checkpoint._blaming():
        if checkpoint._parts[0].recorded_base is None:
            raise MismatchError("it is a whole checkpoint, not a delta; use load_into")
        prefix = prefix and prefix.removesuffix(".") + "."
        targets = matching.targets_of(destination)
        saved = matching.saved_values(checkpoint, prefix, targets)
        tied = ties.groups({name: matching.tensor_of(it) for name, it in targets.items()})
        matching.match(targets, saved, tied, strict, prefix)
        pairs, states = [], []
        for name, target in targets.items():
            if name in saved and matching.loads_itself(target):
                inner, state = _within(name, saved[name], target)
                pairs += inner
                states.append((state, target))
            elif name in saved:
                pairs.append(_pair(name, saved[name], target))
        patch_tensors(pairs)
        matching.load_states(states, destination, was_flattened=False)


def _within(name: str, saved: Any, target: Any) -> tuple[list[_Pair], Any]:
    """For an object that loads its own state: its tensors, and the saved state with those in it."""
    own = flat.leaves({name: matching.own_state(target)})
    lazy = contents.lazy_tensors({name: saved})
    pairs = [_pair(inner, tensor, own.get(inner)) for inner, tensor in lazy.items()]
    return pairs, copy.deepcopy(saved, {id(lazy[pair.name]): pair.live for pair in pairs})


def _pair(name: str, saved: Any, live: Any) -> _Pair:
    view = saved._view.on_cpu() if isinstance(saved, LazyTensor) else None
    is_plain = is_array(live) and not is_jax(live) and not subclasses.is_wrapper(live)
    own = view_of(live.new_empty(0, device="cpu") if is_torch(live) else live) if is_plain else None
    if view is None or own is None:
        raise MismatchError(f"{name!r} is not a dense tensor or array on both sides")
    if (view.dtype, view.shape) != (own.dtype, tuple(live.shape)):
        raise MismatchError(
            f"{name!r} is {view.dtype.name} of shape {view.shape} in the delta, "
            f"and {own.dtype.name} of shape {tuple(live.shape)} in the destination"
        )
    return _Pair(name, view, live)


def patch_tensors(pairs: list[_Pair]) -> None:
    """Checks all of the live tensors, and then changes those that hold the base."""
    with_held_memory((pair.live for pair in pairs), lambda: _patch(list(map(_Job, pairs))))


class _Job:
    """One tensor, with its dimensions in the order in which the delta stores them."""

    def __init__(self, pair: _Pair) -> None:
        self.name, self.live = pair.name, pair.live
        order = sorted(range(len(pair.view.shape)), key=lambda axis: -pair.view.strides[axis])
        self.stored = pair.view.arrange(list(order))
        is_tensor = is_torch(pair.live)
        self._ordered = (
            pair.live.detach().permute(order) if is_tensor else pair.live.transpose(order)
        )
        flags = getattr(self._ordered, "flags", None)
        self._is_contiguous = flags.c_contiguous if flags else self._ordered.is_contiguous()
        # Memory that can be changed where it is needs no copy on the host.
        is_direct = self._is_contiguous and as_contiguous(self.stored, self._ordered) is not None
        self.request = (self.stored, 0, self._ordered) if is_direct else None

    def staged(self) -> Iterator[tuple[Any, tuple[TensorView, int, Any]]]:
        """Each part of the tensor, with a request for a contiguous copy of it on the host."""
        whole = self._ordered
        if not is_torch(whole):
            yield whole, (self.stored, 0, whole.astype(whole.dtype.newbyteorder("="), order="C"))
            return
        step = _STAGE_SIZE // whole.element_size()
        parts = whole.view(-1).split(step) if self._is_contiguous else [whole]
        for number, part in enumerate(parts):
            on_host = part.new_empty(part.shape, device="cpu").copy_(part)
            yield part, (self.stored, number * _STAGE_SIZE, on_host)


def _patch(jobs: list[_Job]) -> None:
    direct = [(job, job.request) for job in jobs if job.request]
    verdicts = _native.check_patch([request for _, request in direct])
    holds = {job: {verdict} for (job, _), verdict in zip(direct, verdicts, strict=True)}
    for job in jobs:
        if not job.request:
            holds[job] = {_native.check_patch([request])[0] for _, request in job.staged()}
    _refuse_misfits(holds)
    stale = [job for job in jobs if "base" in holds[job]]
    announce_writes(job.live for job in stale)
    _native.apply_patch([job.request for job in stale if job.request])
    for job in stale:
        for part, request in () if job.request else job.staged():
            _native.apply_patch([request])
            part[...] = request[2]


def _refuse_misfits(holds: dict[_Job, set[str]]) -> None:
    if wrong := [repr(job.name) for job, found in holds.items() if "neither" in found]:
        raise MismatchError(
            f"the destination does not hold its base: {len(wrong)} of {len(holds)} tensors have "
            f"other values, such as {first_few(wrong, ', ')}"
        )
    if parts := [repr(job.name) for job, found in holds.items() if "unknown" in found]:
        raise MismatchError(
            f"it holds {first_few(parts, ', ')} as parts of other tensors, which cannot be patched "
            "by themselves; leave them out of the destination, with strict=False"
        )
    by_name = {job.name: job for job in holds}
    for group in ties.groups({name: job.live for name, job in by_name.items()}):
        ends = {_native.result_of(by_name[name].stored) for name in group}
        ties.refuse([ties.conflict(*group[:2])] * (len(ends) > 1))
