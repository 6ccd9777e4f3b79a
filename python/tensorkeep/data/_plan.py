"""A loader's settings as an iterator sees them, and what is fixed when an epoch begins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Source:
    """What it takes to make batches. Each worker gets a copy."""

    dataset: Any
    iterable: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    has_own_collate: bool
    worker_init_fn: Callable[[int], None] | None
    num_workers: int
    world_size: int
    rank: int
    seeding: str
    replay: bool
    pin_memory: bool


@dataclass(frozen=True)
class Plan:
    """A loader's settings for its iterators.

    It holds no reference to the loader, so that no cycle keeps the workers alive.
    """

    source: Source
    index_sampler: Any
    generator: Any
    timeout: float
    context: Any
    prefetch_factor: int
    persistent: bool
    in_order: bool
    snapshot_interval: int
    max_worker_restarts: int
    # The settings that a loaded state must match, by their names in the error message.
    fit: dict[str, Any]


class Epoch(NamedTuple):
    number: int
    # None under seeding="worker".
    seed: int | None
    len_called: int | None
    base_seed: int | None = None
    shared_seed: int | None = None

    def key(self, *purpose: int | str) -> tuple[int | str, ...] | None:
        """What the randomness for `purpose` is derived from, if there is a seed."""
        return None if self.seed is None else (self.seed, self.number, *purpose)


class Places(NamedTuple):
    """Where a batch's samples are in the epoch's order, which seeding="sample" seeds them by."""

    epoch: int
    first: int
    step: int
