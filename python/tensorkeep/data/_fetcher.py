"""Reads and collates the batches of one epoch, in a worker or in the parent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Any

from tensorkeep.data import _datapipes, _randomness
from tensorkeep.data._indices import END
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Source
from tensorkeep.data._sampling import up_to
from tensorkeep.data._set_up import SetUpReplay
from tensorkeep.data._state import FetcherState, StateMismatchError
from tensorkeep.data._stateful import is_stateful, try_to_deserialize, try_to_serialize


def open_fetcher(
    source: Source, epoch: Epoch, worker_id: int, saved: FetcherState | None
) -> Fetcher:
    kind = _IterableFetcher if source.iterable else Fetcher
    return kind(source, epoch, worker_id, saved or FetcherState())


def _load(target: object, state: Any) -> None:
    if state is None:
        return
    if not is_stateful(target):
        raise StateMismatchError(
            f"the state does not fit this loader: {type(target)} was saved, but is not Stateful"
        )
    try_to_deserialize(target, independent_copy(state))


class Fetcher:
    """Fetches from a map-style dataset."""

    # Counted only where there is no sampler to keep the position.
    fetched = 0

    def __init__(self, source: Source, epoch: Epoch, worker_id: int, saved: FetcherState) -> None:
        self._source = source
        self._epoch = epoch
        self._worker_id = worker_id
        _load(source.dataset, saved.dataset)

    def fetch(self, index: Any, number: int) -> Any:
        """The batch of the epoch's `number`th index, or `END`."""
        try:
            if self._epoch.seed is None:
                return self._fetch(index)
            key = (self._epoch.seed, self._epoch.number, *self._batch_name(number))
            if self._source.num_workers:
                _randomness.seed_globals(key)
                return self._fetch(index)
            with _randomness.globals_put_back():
                _randomness.seed_globals(key)
                return self._fetch(index)
        except StopIteration as error:
            # An escaping StopIteration would end the caller's loop as if the epoch were over.
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error

    def _batch_name(self, number: int) -> tuple[int, ...]:
        return (number,)

    def _fetch(self, index: Any) -> Any:
        source = self._source
        dataset = source.dataset
        if not source.batched:
            return source.collate_fn(dataset[index])
        get_many = getattr(dataset, "__getitems__", None)
        return source.collate_fn(get_many(index) if get_many else [dataset[i] for i in index])

    def state(self) -> FetcherState:
        """The position of this fetcher. The user's states in it are not copies."""
        return FetcherState(try_to_serialize(self._source.dataset))


class _IterableFetcher(Fetcher):
    def __init__(self, source: Source, epoch: Epoch, worker_id: int, saved: FetcherState) -> None:
        super().__init__(source, epoch, worker_id, saved)
        self._moments = _randomness.RecordedDraws(
            epoch.key("dataset", worker_id), {}, saved.moments
        )
        self._ended = self._exhausted = False
        self.fetched = 0
        # Until it has run, a restored dataset may still report the position it had before.
        self._restored = None if saved.is_stateless else saved
        _datapipes.seed(source.dataset, epoch.shared_seed)
        with self._moments.at("open"):
            self._iterator: Iterator[Any] = iter(source.dataset)
        self._set_up: SetUpReplay | None = None
        _load(self._iterator, saved.iterator)
        if saved.ended or saved.exhausted:
            if not saved.is_stateless:
                self._meet_end(saved)
        elif saved.is_stateless:
            self._replay(saved.fetched)
        if (
            isinstance(self._iterator, GeneratorType)
            and is_stateful(source.dataset)
            and not (saved.fetched and saved.is_stateless)
        ):
            name = type(source.dataset).__name__
            self._set_up = SetUpReplay(name, self._moments.recorded, resumes=saved.fetched > 0)
        self._ended, self._exhausted, self.fetched = saved.ended, saved.exhausted, saved.fetched

    def _meet_end(self, saved: FetcherState) -> None:
        """Brings a dataset that was saved at its end to that end again.

        A generator function applies a loaded state only once it runs, so this asks for a sample.
        """
        if next(self._iterator, END) is END:
            return
        # It gave a sample, so it had rewound itself before the save. Load that state again.
        if not is_stateful(self._iterator):
            self._iterator = iter(())
        _load(self._source.dataset, saved.dataset)
        _load(self._iterator, saved.iterator)

    def _replay(self, batches: int) -> None:
        for done in range(batches):
            # The original run has already raised any error in these batches.
            with suppress(Exception):
                self.fetch(None, 0)
            if self._exhausted:
                raise StateMismatchError(
                    f"the state does not fit this loader: it is {batches} batches into the "
                    f"dataset, which now ends after {done}"
                )

    def _batch_name(self, number: int) -> tuple[int, ...]:
        return self._worker_id, self.fetched

    def fetch(self, index: Any, number: int) -> Any:
        if self._ended or self._exhausted:
            self._exhausted = True
            return END
        self._restored = None
        has_state = is_stateful(self._source.dataset) or is_stateful(self._iterator)
        try:
            if self.fetched or has_state:
                return super().fetch(index, number)
            with self._moments.at("first", unused_too=True):
                return super().fetch(index, number)
        finally:
            self.fetched += 1

    def _fetch(self, index: Any) -> Any:
        source = self._source
        take = up_to if self._set_up is None else self._set_up.take
        samples: Any = list(take(self._iterator, source.batch_size or 1))
        if source.batch_size is None:
            samples = samples[0] if samples else END
        else:
            self._ended = len(samples) < source.batch_size
            if self._ended and (source.drop_last or not samples):
                samples = END
        self._exhausted = samples is END
        return END if self._exhausted else source.collate_fn(samples)

    def state(self) -> FetcherState:
        dataset = self._source.dataset
        if self._restored is not None:
            dataset_state, iterator_state = self._restored.dataset, self._restored.iterator
        else:
            iterator_state = try_to_serialize(self._iterator)
            dataset_state = None if dataset is self._iterator else try_to_serialize(dataset)
        return FetcherState(
            dataset_state,
            iterator_state,
            self._ended,
            self._exhausted,
            self.fetched,
            self._moments.recorded,
        )
