"""Writes a step as the folder that all ranks of a group share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep._distributed.writer import Writer
from tensorkeep._forks import without_collection
from tensorkeep._native import Location, TensorView, dtype
from tensorkeep._training import step_writing
from tensorkeep._training.copier import Copier
from tensorkeep._training.job_deltas import Deltas
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.snapshot import Snapshot


def take_snapshot(
    state: Mapping[Any, Any], copier: Copier | None, cast: dtype | None = None
) -> tuple[Snapshot, dict[str, TensorView]]:
    """Copies the state's tensors. Without a copier, they are read as they are written.

    It also gives the live dense tensors, by name.
    """
    with without_collection():
        snapshot = Snapshot(state, cast)
        live_views = snapshot.views()
        if copier is not None:
            snapshot.copy_with(copier)
    return snapshot, live_views


def write(
    snapshot: Snapshot,
    folder: Location,
    ranks: Ranks,
    metadata: dict[str, str],
    transforms: Sequence[Any],
    deltas: Deltas | None = None,
) -> tuple[int, int | None]:
    """Returns this rank's bytes before and after the transforms, once rank 0 has committed."""
    pieces = snapshot.pieces
    writer = Writer(folder, transforms=transforms)
    writer._notes = snapshot.notes
    try:
        own = ranks.decide(
            "compare", lambda: step_writing.summaries(pieces, ranks), step_writing.differing
        )
        stored = step_writing.to_store(pieces, own, ranks, metadata)
        written = step_writing.write(stored, writer, ranks, snapshot.cast, deltas)
    finally:
        # The next snapshot uses the arena's memory again only if nothing refers to it.
        pieces.clear()
    return written.nbytes, written.stored
