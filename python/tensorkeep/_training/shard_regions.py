"""Which part of a sharded tensor one rank holds.

torch answers this by listing every index, which for a long vector takes more memory than the shard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor.placement_types import Shard, _StridedShard


def shard_region(
    shape: Sequence[int], mesh_shape: Sequence[int], coordinate: Sequence[int], placements: Any
) -> tuple[slice, ...]:
    """The shard of the rank at `coordinate`: where it starts in each dimension, and its size."""
    held = [[range(size)] for size in shape]
    for placement, count, index in zip(placements, mesh_shape, coordinate, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            # A strided shard takes its chunk from each of several equal pieces.
            pieces = int(getattr(placement, "split_factor", 1))
            runs = held[placement.dim]
            chunks = (_chunk(_chunk(runs, pieces, piece), count, index) for piece in range(pieces))
            held[placement.dim] = [run for chunk in chunks for run in chunk]
    starts = [runs[0].start if runs else size for runs, size in zip(held, shape, strict=True)]
    return tuple(slice(at, at + sum(map(len, runs))) for at, runs in zip(starts, held, strict=True))


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """What `torch.chunk` gives of the indices in `runs`, taken one after another."""
    size = -(-sum(map(len, runs)) // count)
    start, parts = size * index, []
    for run in runs:
        parts.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [part for part in parts if part]
