"""Applies a delta to live tensors."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import MismatchError, first_few, warn
from tensorkeep._frameworks.views import is_jax, is_numpy, is_torch, view_of
from tensorkeep._native import TensorView, UntypedStorage
from tensorkeep._operations import matching, subclasses, ties
from tensorkeep._operations.files import Source
from tensorkeep._operations.filling import announce_writes, copy_into, with_held_memory
from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.trust import Trusted
from tensorkeep._storage import cuda
from tensorkeep._values import contents, flat
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.tensor_loader import Framework, TensorLoader

# How much of a tensor on a GPU is on the host at a time. It is whole blocks of a delta.
_STAGE_SIZE = 64 << 20


class PatchPair(NamedTuple):
    name: str
    view: TensorView
    live: Any


def patch(
    destination: Any,
    delta: Source,
    *,
    strict: bool = True,
    prefix: str = "",
    framework: Framework = "numpy",
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> None:
    """Changes a module's or a tree's tensors in place, from a delta's base to its result.

    It reads the delta and never the base. It first checks that the tensors hold the base's values,
    and raises `MismatchError` with nothing written if they do not. Tensors that hold the result
    already are left alone, so a patch that was cut short can be run again. `strict` and `prefix`
    are those of `load_into`, and the other options those of `open`.
    """
    checkpoint = Checkpoint(
        delta,
        framework=framework,
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
        storage_options=storage_options,
        base=base,
        _opens_base=False,
    )
    with checkpoint, checkpoint._blaming():
        if checkpoint._parts[0].recorded_base is None:
            raise MismatchError("it is a whole checkpoint, not a delta; use load_into")
        prefix = prefix and prefix.removesuffix(".") + "."
        targets = matching.targets_of(destination)
        saved = matching.saved_values(checkpoint, prefix, targets)
        tied = ties.groups({name: matching.tensor_of(it) for name, it in targets.items()})
        matching.match(targets, saved, tied, strict, prefix)
        if not saved.keys() & targets.keys():
            warn("nothing was patched: the delta has none of the destination's names")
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


def _within(name: str, saved: Any, target: Any) -> tuple[list[PatchPair], Any]:
    """For an object that loads its own state: its tensors, and the saved state with those in it."""
    own = flat.leaves({name: matching.own_state(target)})
    pairs, in_place_of = [], {}
    for inner, tensor in contents.lazy_tensors({name: saved}).items():
        live = own.get(inner)
        # An optimizer has no moments before its first step, so a delta may bring them whole.
        if live is None:
            live = _load_new(inner, tensor)
        else:
            pairs.append(_pair(inner, tensor, live))
        in_place_of[id(tensor)] = live
    return pairs, copy.deepcopy(saved, in_place_of)


def _load_new(name: str, tensor: LazyTensor) -> Any:
    try:
        return tensor.load()
    except ValueError as error:
        raise MismatchError(f"the destination lacks {name!r}, which its base has") from error


def _pair(name: str, saved: Any, live: Any) -> PatchPair:
    view = saved._view.on_cpu() if isinstance(saved, LazyTensor) else None
    own = _dtype_and_shape(live)
    if view is None or own is None:
        raise MismatchError(f"{name!r} is not a dense tensor or array on both sides")
    if (view.dtype, view.shape) != own:
        raise MismatchError(
            f"{name!r} is {view.dtype.name} of shape {view.shape} in the delta, "
            f"and {own[0].name} of shape {own[1]} in the destination"
        )
    return PatchPair(name, view, live)


def _dtype_and_shape(live: Any) -> tuple[_native.dtype, tuple[int, ...]] | None:
    """None for whatever has no dense memory of its own that could be changed."""
    if is_jax(live) or (is_torch(live) and subclasses.is_wrapper(live)):
        return None
    view = view_of(live)
    return None if view is None else (view.dtype, view.shape)


def patch_tensors(pairs: list[PatchPair]) -> None:
    """Checks all of the live tensors, and then changes those that hold the base."""
    with_held_memory((pair.live for pair in pairs), lambda: _patch(list(map(PatchJob, pairs))))


class PatchJob:
    """One tensor, with its dimensions in the order in which the delta stores them."""

    def __init__(self, pair: PatchPair) -> None:
        self.name, self.live = pair.name, pair.live
        strides = pair.view.strides
        self.order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        self.stored = pair.view.arrange(list(self.order))
        self.stage_size = _STAGE_SIZE
        memory = _run_on_host(pair.live, self.order)
        self.request = None if memory is None else (self.stored, 0, memory)

    def _parts(self) -> Iterator[tuple[int, Any, list[int]]]:
        """Where each part starts, the part, and the order of its dimensions."""
        found = cuda.locate(self.live)
        run = found.run(self.order) if found and cuda.holds_its_values(self.live) else None
        if run is None:
            yield 0, self.live, self.order
            return
        for start in range(0, len(run), self.stage_size):
            yield start, run[start : start + self.stage_size], [0]

    def _copy_of(self, part: Any, order: list[int]) -> tuple[TensorView, UntypedStorage]:
        view = view_of(part).arrange(list(order))
        memory = UntypedStorage(view.nbytes())
        _native.read_views_into([(view, view.dtype, memory)], False)
        return view, memory

    def check_copies(self) -> set[str]:
        """What the tensor holds, for one that cannot be looked at where it is."""
        requests = ((self.stored, at, self._copy_of(*part)[1]) for at, *part in self._parts())
        holds = {_native.check_patch([request])[0] for request in requests}
        # In a tensor that has grown, the blocks of the new rows start anywhere.
        if "unknown" in holds and self.stage_size < self.stored.nbytes():
            self.stage_size = self.stored.nbytes()
            return self.check_copies()
        return holds

    def patch_copies(self) -> None:
        for start, part, order in self._parts():
            view, memory = self._copy_of(part, order)
            _native.apply_patch([(self.stored, start, memory)])
            steps = [math.prod(view.shape[axis + 1 :]) for axis in range(len(order))]
            patched = TensorView(memory, view.dtype, view.shape, steps, 0)
            in_live_order = patched.arrange([order.index(axis) for axis in range(len(order))])
            copy_into([(in_live_order, part)], TensorLoader("numpy"))


def _run_on_host(live: Any, order: list[int]) -> Any:
    """The tensor with its dimensions in that order, if its values are then one run of memory."""
    if is_numpy(live):
        ordered = live.transpose(order)
        return ordered if ordered.flags.c_contiguous and live.dtype.isnative else None
    if is_torch(live) and live.is_cpu and not (live.is_conj() or live.is_neg()):
        ordered = live.detach().permute(order)
        return ordered if ordered.is_contiguous() else None
    return None


def _patch(jobs: list[PatchJob]) -> None:
    direct = {job: job.request for job in jobs if job.request}
    verdicts = dict(zip(direct, _native.check_patch(list(direct.values())), strict=True))
    holds = {job: {verdicts[job]} if job in direct else job.check_copies() for job in jobs}
    _drop_inner_views(holds)
    _refuse_misfits(holds)
    stale = [job for job, found in holds.items() if "base" in found]
    announce_writes(job.live for job in stale)
    _native.apply_patch([direct[job] for job in stale if job in direct])
    for job in stale:
        if job not in direct:
            job.patch_copies()


def _drop_inner_views(holds: dict[PatchJob, set[str]]) -> None:
    """A view into a buffer has no blocks of its own. It changes when the buffer does."""
    wholes = defaultdict(list)
    for job, found in holds.items():
        if job.request and "unknown" not in found:
            wholes[job.stored.storage_id].append(job)
    for job in [job for job, found in holds.items() if "unknown" in found]:
        if any(_changes_with(job, whole) for whole in wholes[job.stored.storage_id]):
            del holds[job]


def _changes_with(part: PatchJob, whole: PatchJob) -> bool:
    """Whether one tensor is a view into another, in the same way here as in the delta."""
    view = view_of(part.live).arrange(list(part.order))
    places: Any = _native.plan_views([part.stored, whole.stored], None, True)[1]
    (*_, offset, strides), (*_, start, _) = places
    width = view.dtype.itemsize
    skipped = offset * width - start * whole.stored.dtype.itemsize
    last = sum((size - 1) * step for size, step in zip(view.shape, strides, strict=True))
    return (
        0 <= skipped <= whole.stored.nbytes() - (last + 1) * width
        and ties.memory_address(part.live) == ties.memory_address(whole.live) + skipped
        and (view.strides, view.conj, view.neg)
        == (tuple(strides), part.stored.conj, part.stored.neg)
    )


def _refuse_misfits(holds: dict[PatchJob, set[str]]) -> None:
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
        first, *others = group
        end = _native.result_of(by_name[first].stored)
        differing = [name for name in others if _native.result_of(by_name[name].stored) != end]
        ties.refuse([ties.conflict(first, name) for name in differing])
