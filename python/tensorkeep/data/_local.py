"""The iterator of a loader without workers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensorkeep.data import _datapipes
from tensorkeep.data._fetcher import open_fetcher
from tensorkeep.data._generator import draw_seed
from tensorkeep.data._indices import END, Indices
from tensorkeep.data._iterator import LoaderIterator, logger
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._randomness import States, capture
from tensorkeep.data._sampling import innermost
from tensorkeep.data._stacking import without_workers
from tensorkeep.data._state import FetcherState, Position, SamplerState
from tensorkeep.data.sampler import RandomSampler


class _Before(NamedTuple):
    """Where a resume goes back to if the fetch fails or is interrupted."""

    step: int
    samples: int
    fetched: int
    # `None` for the user's own state, which would have to be copied for every batch.
    sampler: SamplerState | None
    generators: States


class LocalIterator(LoaderIterator):
    _before: _Before | None

    def __init__(self, plan: Plan, epoch: Epoch, indices: Indices, saved: Position | None) -> None:
        super().__init__(plan, epoch, indices)
        source = replace(plan.source, collate_fn=without_workers(plan.source.collate_fn))
        _datapipes.shard(source.dataset, source.world_size, source.rank)
        self._fetcher = open_fetcher(source, epoch, 0, saved.fetchers[0] if saved else None)
        if saved is None:
            return
        self._num_yielded, self._num_samples = saved.step, saved.samples
        if saved.finished and not saved.iterable:
            indices.meet_end()
        sampler = innermost(plan.index_sampler)
        shares = isinstance(sampler, RandomSampler) and sampler.generator is plan.generator
        if saved.from_torchdata and shares and not sampler.replacement:
            # torchdata drew the epoch's seed right after the permutation, so draw it here too.
            draw_seed(plan.generator)

    def _next_batch(self) -> Any:
        indices = self._indices
        if self._before is None:
            sampler = None if indices.has_users_state else indices.state()
            generators = capture(indices.generators_in_use) if sampler else {}
            self._before = _Before(
                self._num_yielded, self._num_samples, self._fetcher.fetched, sampler, generators
            )
        index = indices.next()
        batch = END if index is END else self._fetcher.fetch(index, indices.drawn, indices.places)
        if batch is not END:
            batch = self._pinned(batch)
            self._num_yielded += 1
            self._num_samples += self._fetcher.size
        return batch

    def _is_known_to_be_spent(self) -> bool:
        return self._indices.is_known_to_be_spent()

    def _position(self) -> Position:
        indices = self._indices
        sampler, moments = indices.state(), indices.moments()
        fetcher = independent_copy(self._fetcher.state())
        before = self._before
        if before is not None:
            if before.sampler is not None:
                sampler = independent_copy(before.sampler)
                moments = _as_of(moments, sampler.drawn)
            if fetcher.is_stateless:
                fetched = before.fetched
                fetcher = FetcherState(fetched=fetched, moments=_as_of(fetcher.moments, fetched))
            if before.sampler is None or not fetcher.is_stateless:
                # Logged, since a filter could turn a warning into an error that loses the
                # checkpoint.
                logger.warning(
                    "The last fetch failed or was interrupted, and without workers a Stateful "
                    "dataset or sampler cannot be taken back to before it. A resume from this "
                    "state can skip samples of that batch."
                )
        return Position(
            self._epoch,
            num_workers=0,
            iterable=self._plan.source.iterable,
            sampler=sampler,
            fetchers=[fetcher],
            step=self._num_yielded if before is None else before.step,
            finished=self._finished,
            samples=self._num_samples if before is None else before.samples,
            ahead=frozenset(number for number in indices.ahead if number > sampler.drawn),
            sampler_moments=moments,
            generators={} if before is None else before.generators,
        )


def _as_of(moments: Mapping[str, States], batches: int) -> dict[str, States]:
    """The recorded draws, less those of the first batch if that has not been fetched yet.

    Replaying them would otherwise overwrite the states of the caller's generators.
    """
    return {name: states for name, states in moments.items() if batches or name != "first"}
