"""Lets a restore patch the live tensors that hold a delta's base, instead of reading its chain."""

from __future__ import annotations

from typing import Any

from tensorkeep import _native
from tensorkeep._frameworks.views import is_torch, view_of
from tensorkeep._operations.filling import announce_writes, with_held_memory
from tensorkeep._operations.patch import PatchJob, PatchPair, patch_tensors
from tensorkeep._training.destinations import Fill, is_dtensor, local_part
from tensorkeep._training.unread import Unread


class Patches:
    """Those of a restore's fills that need only the delta. It has checked their codes."""

    def __init__(self, fills: list[Fill]) -> None:
        # The parts of each fill, by its id.
        self._pairs = {id(fill): pairs for fill in fills if (pairs := _pairs_of(*fill))}
        lives = (pair.live for pairs in self._pairs.values() for pair in pairs)
        with_held_memory(lives, self._drop_misfits)

    def _drop_misfits(self) -> None:
        jobs = {PatchJob(pair): key for key, pairs in self._pairs.items() for pair in pairs}
        direct = {job: job.request for job in jobs if job.request}
        verdicts = dict(zip(direct, _native.check_patch(list(direct.values())), strict=True))
        for job, key in jobs.items():
            holds = {verdicts[job]} if job in direct else job.check_copies()
            if not holds <= {"base", "result"}:
                self._pairs.pop(key, None)

    def __len__(self) -> int:
        return len(self._pairs)

    def others(self, fills: list[Fill]) -> list[Fill]:
        """The fills that must be read."""
        return [fill for fill in fills if id(fill) not in self._pairs]

    def apply(self, fills: list[Fill]) -> None:
        """Patches those of `fills` that are not `others`."""
        if own := [fill for fill in fills if id(fill) in self._pairs]:
            patch_tensors([pair for fill in own for pair in self._pairs[id(fill)]])
            announce_writes(live for _, live in own if is_dtensor(live))


def _pairs_of(saved: Unread, live: Any) -> list[PatchPair]:
    live = local_part(live)
    own = view_of(live)
    if own is None or (own.dtype, own.shape) != (saved.view.dtype, saved.view.shape):
        return []
    if saved.chunks is None:
        parts = [(saved.view.on_cpu(), live)]
    else:
        whole = live.detach() if is_torch(live) else live
        parts = [(view, whole[(*box, ...)]) for box, view in saved.chunks()]
    return [PatchPair(f"the tensor at {id(part):#x}", view, part) for view, part in parts]
