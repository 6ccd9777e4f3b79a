"""What the iterators with and without workers have in common."""

from __future__ import annotations

import logging
import time
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from tensorkeep._errors import warn
from tensorkeep.data import _datapipes, _epochs, _randomness, _state
from tensorkeep.data._generator import Generator, draw_seed
from tensorkeep.data._indices import END, Indices, given_generators, holder_of_epoch
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._state import Position
from tensorkeep.data._torch import torch
from tensorkeep.metrics._library import report_since

logger = logging.getLogger("tensorkeep.data")


def begin_epoch(plan: Plan, epoch: Epoch) -> tuple[Epoch, Indices]:
    """Makes torchdata's draws for a new iterator in torchdata's order, unused ones included."""
    if epoch.seed is not None:
        epoch = with_derived_seeds(plan, epoch)
        return epoch, Indices(plan, epoch)
    dataset = plan.source.dataset
    shared_seed = _datapipes.draw_shared_seed(dataset, plan.generator)
    indices = Indices(plan, epoch)
    epoch = epoch._replace(base_seed=draw_seed(plan.generator), shared_seed=shared_seed)
    if plan.source.num_workers:
        indices = Indices(plan, epoch)
        _datapipes.draw_shared_seed(dataset, plan.generator)
    return epoch, indices


def with_derived_seeds(plan: Plan, epoch: Epoch) -> Epoch:
    """The seeds of an epoch that has a seed of its own, where nothing is drawn."""
    seed = _randomness.derive_seed(epoch.key("workers") or ())
    shared_seed = _datapipes.draw_shared_seed(plan.source.dataset, Generator(seed))
    return epoch._replace(base_seed=seed, shared_seed=shared_seed)


def warn_of_replay(position: Position) -> None:
    if (
        position.iterable
        and position.step
        and not position.finished
        and any(fetcher.is_stateless for fetcher in position.fetchers)
    ):
        logger.warning(
            "Neither the dataset nor its iterator is Stateful, so the loader is fast-forwarding "
            "through %d batches. Define state_dict and load_state_dict to resume at once.",
            position.step,
        )


class LoaderIterator(Iterator[Any]):
    def __init__(self, plan: Plan, epoch: Epoch, indices: Indices) -> None:
        self._plan = plan
        self._epoch = epoch
        self._indices = indices
        self._num_yielded = self._num_samples = 0
        # Set when the loader loads a state, which only a later iterator follows.
        self._is_superseded = False
        self._finished = False
        self._awaits_first_after_resume = False
        # What the position was when `next` was called. It holds until that call has succeeded.
        self._before: Any = None
        self._replay_start: Position | None = None

    @abstractmethod
    def _next_batch(self) -> Any:
        """The next batch, counted as delivered, or `END`."""

    @abstractmethod
    def _position(self) -> Position: ...

    @abstractmethod
    def _is_known_to_be_spent(self) -> bool: ...

    def __next__(self) -> Any:
        if self._is_superseded:
            self._is_superseded = False
            warn(
                "this iterator was made before load_state_dict(), so it does not resume from that "
                "state, and state_dict() no longer follows it. Call iter() after load_state_dict()"
            )
        # All the time that a caller waits for data is spent in this call.
        start = time.monotonic()
        batch = END if self._finished else self._next_batch()
        if batch is END:
            self._finished, self._before = True, None
            if self._awaits_first_after_resume:
                self._warn_of_empty_pass()
            raise StopIteration
        report_since("loader.wait.ms", start)
        self._awaits_first_after_resume = False
        length = self._epoch.len_called
        if length is not None and self._num_yielded > length:
            warnings.warn(
                f"the iterable dataset gave its length as {length}, but {self._num_yielded} "
                "batches have been fetched. With workers, each must yield only its own share",
                stacklevel=2,
            )
        self._before = None
        return batch

    def _pinned(self, batch: Any) -> Any:
        """Pins the batch. That can fail or be interrupted, so do it before counting the batch."""
        if self._plan.source.pin_memory:
            return torch.utils.data._utils.pin_memory.pin_memory(batch)
        return batch

    def _expect_remainder(self) -> None:
        """Warns, now if that can be known, when a resumed epoch has nothing left."""
        self._awaits_first_after_resume = True
        if self._is_known_to_be_spent():
            self._warn_of_empty_pass()

    def _warn_of_empty_pass(self) -> None:
        self._awaits_first_after_resume = False
        warnings.warn(
            "the loader's state was saved after the last batch of an epoch, so this pass is "
            "empty. The next pass begins a new epoch",
            stacklevel=3,
        )

    def _full_position(self) -> Position:
        position = self._position()
        generators = _randomness.capture(given_generators(self._plan)) | position.generators
        moments = dict(position.sampler_moments)
        if position.finished and (holder := holder_of_epoch(self._plan)) is not None:
            # The caller, or the sampler itself, may have moved the epoch on since the last batch.
            epochs = moments.get(_epochs.EPOCHS, {})
            moments[_epochs.EPOCHS] = epochs | {_epochs.NEXT: holder.epoch}
        start = None if position.finished else independent_copy(self._replay_start)
        return replace(
            position,
            generators=generators,
            sampler_moments=moments,
            fit=self._plan.fit,
            start=start,
        )

    def _mark_replay_start(self, saved: Position | None = None) -> None:
        """Notes where a later replay of a map-style dataset begins: as saved, or else here."""
        if self._plan.source.replay and not self._plan.source.iterable:
            self._replay_start = None
            self._replay_start = saved or self._full_position()

    def state_dict(self) -> dict[str, Any]:
        return _state.write(self._full_position())

    def __len__(self) -> int:
        return len(self._plan.index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled; save its state_dict()")
