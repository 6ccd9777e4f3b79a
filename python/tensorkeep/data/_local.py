"""The iterator of a loader without workers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tensorkeep.data import _datapipes
from tensorkeep.data._fetcher import open_fetcher
from tensorkeep.data._generator import draw_seed
from tensorkeep.data._indices import END, Indices, innermost
from tensorkeep.data._iterator import LoaderIterator
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._stacking import without_workers
from tensorkeep.data._state import Position
from tensorkeep.data.sampler import RandomSampler


class LocalIterator(LoaderIterator):
    def __init__(self, plan: Plan, epoch: Epoch, indices: Indices, saved: Position | None) -> None:
        super().__init__(plan, epoch, indices)
        source = replace(plan.source, collate_fn=without_workers(plan.source.collate_fn))
        _datapipes.shard(source.dataset, source.world_size, source.rank)
        self._fetcher = open_fetcher(source, epoch, 0, saved.fetchers[0] if saved else None)
        if saved is None:
            return
        self._num_yielded = saved.step
        sampler = innermost(plan.index_sampler)
        shares = isinstance(sampler, RandomSampler) and sampler.generator is plan.generator
        if saved.from_torchdata and shares and not sampler.replacement:
            # The generator is now just past the permutation, which the epoch's seed followed.
            draw_seed(plan.generator)

    def _next_batch(self) -> Any:
        index = self._indices.next()
        batch = END if index is END else self._fetcher.fetch(index, self._indices.drawn)
        self._num_yielded += batch is not END
        return batch

    def _is_known_to_be_spent(self) -> bool:
        return self._indices.is_known_to_be_spent()

    def _position(self) -> Position:
        indices = self._indices
        return Position(
            self._epoch,
            num_workers=0,
            iterable=self._plan.source.iterable,
            sampler=indices.state(),
            fetchers=[independent_copy(self._fetcher.state())],
            step=self._num_yielded,
            finished=self._finished,
            ahead=frozenset(number for number in indices.ahead if number > indices.drawn),
            sampler_moments=indices.moments(),
        )
