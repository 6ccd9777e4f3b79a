"""The iterator of a loader without workers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorkeep.data import _datapipes
from tensorkeep.data._fetcher import open_fetcher
from tensorkeep.data._generator import draw_seed
from tensorkeep.data._indices import END, Indices, innermost
from tensorkeep.data._iterator import LoaderIterator
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._randomness import States
from tensorkeep.data._stacking import without_workers
from tensorkeep.data._state import FetcherState, Position, SamplerState
from tensorkeep.data.sampler import RandomSampler


class LocalIterator(LoaderIterator):
    def __init__(self, plan: Plan, epoch: Epoch, indices: Indices, saved: Position | None) -> None:
        super().__init__(plan, epoch, indices)
        source = replace(plan.source, collate_fn=without_workers(plan.source.collate_fn))
        _datapipes.shard(source.dataset, source.world_size, source.rank)
        self._fetcher = open_fetcher(source, epoch, 0, saved.fetchers[0] if saved else None)
        # Set from the start of a fetch until a batch is delivered: where the sampler was, unless
        # its state is the user's, and how many fetches there had been.
        self._undelivered: tuple[SamplerState | None, int] | None = None
        if saved is None:
            return
        self._num_yielded = saved.step
        sampler = innermost(plan.index_sampler)
        shares = isinstance(sampler, RandomSampler) and sampler.generator is plan.generator
        if saved.from_torchdata and shares and not sampler.replacement:
            # The generator is now just past the permutation, which the epoch's seed followed.
            draw_seed(plan.generator)

    def _next_batch(self) -> Any:
        indices = self._indices
        if self._undelivered is None:
            sampler = None if indices.has_users_state else indices.state()
            self._undelivered = sampler, self._fetcher.fetched
        index = indices.next()
        batch = END if index is END else self._fetcher.fetch(index, indices.drawn)
        if batch is not END:
            batch = self._pinned(batch)
            self._num_yielded += 1
        self._undelivered = None
        return batch

    def _is_known_to_be_spent(self) -> bool:
        return self._indices.is_known_to_be_spent()

    def _position(self) -> Position:
        indices = self._indices
        sampler, moments = indices.state(), indices.moments()
        fetcher = independent_copy(self._fetcher.state())
        if self._undelivered is not None:
            before, fetched = self._undelivered
            if before is not None:
                sampler, moments = independent_copy(before), _as_of(moments, before.drawn)
            if fetcher.is_stateless:
                fetcher = FetcherState(fetched=fetched, moments=_as_of(fetcher.moments, fetched))
            if before is None or not fetcher.is_stateless:
                warnings.warn(
                    "the last fetch failed or was interrupted, and without workers a Stateful "
                    "dataset or sampler cannot be taken back to before it. A resume from this "
                    "state can skip that batch's samples",
                    stacklevel=4,
                )
        return Position(
            self._epoch,
            num_workers=0,
            iterable=self._plan.source.iterable,
            sampler=sampler,
            fetchers=[fetcher],
            step=self._num_yielded,
            finished=self._finished,
            ahead=frozenset(number for number in indices.ahead if number > sampler.drawn),
            sampler_moments=moments,
        )


def _as_of(moments: Mapping[str, States], batches: int) -> dict[str, States]:
    """Outside a resume, going through "first" again would set the caller's generators."""
    return {name: states for name, states in moments.items() if batches or name != "first"}
