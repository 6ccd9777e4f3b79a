"""Writes a step as the folder that all ranks of a group share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep._distributed.writer import Writer
from tensorkeep._native import Location, SnapshotArena
from tensorkeep._training import capture, step_writing
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.snapshot import Snapshot


def take_snapshot(state: Mapping[Any, Any], arena: SnapshotArena | None) -> Snapshot:
    snapshot = Snapshot(state, {})
    snapshot.code = capture.TypeRecorder()
    return snapshot


def write(
    snapshot: Snapshot,
    folder: Location,
    ranks: Ranks,
    metadata: dict[str, str],
    transforms: Sequence[Any],
) -> tuple[int, int | None]:
    """Returns this rank's bytes before and after the transforms, once rank 0 has committed."""
    pieces = snapshot.pieces
    own = ranks.decide(
        "compare", lambda: step_writing.offers(pieces, ranks), step_writing.differing
    )
    writer = Writer(str(folder), transforms=transforms)
    writer._notes = snapshot.notes
    stored = step_writing.to_store(pieces, own, ranks, metadata)
    written = step_writing.write(stored, writer, ranks, lambda: None)
    size = sum(result.size_in_bytes for result in written.results)
    return written.nbytes, size if written.is_transformed else None
