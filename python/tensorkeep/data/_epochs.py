"""The `epoch` of a sampler or iterable dataset, which its own state may not cover."""

from __future__ import annotations

from typing import Any

from tensorkeep.data._sampling import innermost
from tensorkeep.data.sampler import StatefulDistributedSampler

# A key in the sampler's recorded draws: the `epoch` at each recorded point of a pass.
EPOCHS = "epochs"
# Two more entries under that key. NEXT is the epoch that follows a finished pass, and LABEL is the
# number that the pass goes by.
NEXT, LABEL = "next", "label"


def holder_of_epoch(index_sampler: Any, stream: Any) -> Any:
    """The object whose `epoch` decides the order, or None. `stream` is an iterable dataset."""
    for holder in (innermost(index_sampler), index_sampler, stream):
        can_be_set = hasattr(holder, "set_epoch") or "epoch" in getattr(holder, "__dict__", ())
        if can_be_set and type(getattr(holder, "epoch", None)) is int:
            return holder
    return None


def epoch_of(holder: Any) -> int | None:
    return None if holder is None else int(holder.epoch)


def set_epoch(holder: Any, epoch: int | None) -> None:
    if holder is None or epoch is None or holder.epoch == epoch:
        return
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
    else:
        holder.epoch = epoch


def was_set(holder: Any) -> bool:
    """Whether `set_epoch` is known to have been called, even with 0."""
    return isinstance(holder, StatefulDistributedSampler) and holder._epoch_was_set


def label_of(holder: Any, passes_before: int) -> int:
    """The number that a pass goes by: the holder's epoch if that is in use, or else a count."""
    epoch = epoch_of(holder)
    return epoch if epoch is not None and (epoch or was_set(holder)) else passes_before
