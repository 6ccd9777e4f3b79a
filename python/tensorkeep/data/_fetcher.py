"""Reads and collates the batches of one epoch, in a worker or in the parent."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from contextlib import nullcontext, suppress
from types import GeneratorType
from typing import Any

from tensorkeep.data import _datapipes, _randomness, _wrapped
from tensorkeep.data._indices import END
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Places, Source
from tensorkeep.data._sampling import up_to
from tensorkeep.data._set_up import SetUpReplay
from tensorkeep.data._state import READ_SEED, FetcherState, StateMismatchError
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
    with _randomness.standing():
        try_to_deserialize(target, independent_copy(state))


def _one_sample(dataset: Any, index: Any) -> Any:
    get_many = getattr(dataset, "__getitems__", None)
    if not get_many:
        return dataset[index]
    samples = get_many([index])
    if not isinstance(samples, list | tuple) or len(samples) != 1:
        raise TypeError(
            'seeding="sample" reads one sample at a time, so __getitems__ must return a list of '
            'samples. For one that returns a whole batch, use seeding="batch"'
        )
    return samples[0]


class Fetcher:
    """Fetches from a map-style dataset."""

    # Counted only where there is no sampler to keep the position.
    fetched = 0
    # The number of samples in the latest batch.
    size = 1
    # Whether batches are read only for what that does to the dataset.
    _skips = False

    def __init__(self, source: Source, epoch: Epoch, worker_id: int, saved: FetcherState) -> None:
        self._source = source
        self._epoch = epoch
        self._worker_id = worker_id
        _load(source.dataset, saved.dataset)
        self._skips = True
        for read in saved.reads:
            # The original run has already raised any error in these batches.
            with suppress(Exception):
                self.fetch(*read)
        self._skips = False

    def fetch(self, index: Any, number: int, places: Places | None = None) -> Any:
        """The batch of the epoch's `number`th index, or `END`."""
        try:
            if self._epoch.seed is None:
                return self._fetch(index)
            with nullcontext() if self._source.num_workers else _randomness.globals_put_back():
                if places is not None:
                    return self._fetch_by_place(index, places)
                if self._source.seeding == "batch":
                    self._seed(self._epoch.number, *self._batch_name(number))
                return self._fetch(index)
        except StopIteration as error:
            # An escaping StopIteration would end the caller's loop as if the epoch were over.
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error

    def _seed(self, *name: int | str) -> None:
        _randomness.seed_globals((self._epoch.seed or 0, *name))

    def _batch_name(self, number: int) -> tuple[int, ...]:
        return (number,)

    def _fetch(self, index: Any) -> Any:
        source = self._source
        dataset = source.dataset
        if not source.batched:
            return self._collate(dataset[index])
        get_many = getattr(dataset, "__getitems__", None)
        if get_many:
            self.size = len(index) if isinstance(index, Sized) else 1
            return self._collate(get_many(index))
        samples = [dataset[i] for i in index]
        self.size = len(samples)
        return self._collate(samples)

    def _collate(self, samples: Any) -> Any:
        return samples if self._skips else self._source.collate_fn(samples)

    def _fetch_by_place(self, index: Any, places: Places) -> Any:
        source = self._source
        if not source.batched:
            self._seed(places.epoch, "sample", places.first)
            return self._fetch(index)
        samples = []
        for at, one in enumerate(index):
            self._seed(places.epoch, "sample", places.first + at * places.step)
            samples.append(_one_sample(source.dataset, one))
        self.size = len(samples)
        return self._collate(samples)

    def state(self) -> FetcherState:
        """The position of this fetcher. The user's states in it are not copies."""
        return FetcherState(try_to_serialize(self._source.dataset))


class _IterableFetcher(Fetcher):
    def __init__(self, source: Source, epoch: Epoch, worker_id: int, saved: FetcherState) -> None:
        self._streams = _wrapped.streams_in(source.dataset)
        _wrapped.begin_epoch(source.dataset, self._streams)
        self._starting_states = (
            None if saved.is_stateless else _wrapped.starting_states(self._streams)
        )
        super().__init__(source, epoch, worker_id, saved)
        self._moments = _randomness.RecordedDraws(
            epoch.key("dataset", worker_id), {}, saved.moments
        )
        self._ended = self._exhausted = False
        self.fetched = 0
        # The training loop, or a collate_fn, can draw between two reads, and a replay runs neither.
        is_disturbed = not source.num_workers or source.has_own_collate
        if source.replay and epoch.seed is None and is_disturbed and not saved.fetched:
            seed = _randomness.derive_seed((epoch.base_seed or 0, epoch.number, worker_id))
            self._moments.recorded.setdefault(READ_SEED, {"seed": seed})
        # Until it has run, a restored dataset may still report the position it had before.
        self._restored = None if saved.is_stateless else saved
        _datapipes.seed(source.dataset, epoch.shared_seed)
        # `__iter__` may be what applies a loaded state to a global generator.
        applying = _randomness.standing(but=saved.moments.get("open", ()))
        is_loaded = saved.dataset is not None and epoch.seed is None
        with self._moments.at("open"), applying if is_loaded else nullcontext():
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
            and not source.replay
            and not (saved.fetched and saved.is_stateless)
        ):
            name = type(source.dataset).__name__
            self._set_up = SetUpReplay(name, self._moments.recorded, resumes=saved.fetched > 0)
        self._ended, self._exhausted, self.fetched = saved.ended, saved.exhausted, saved.fetched
        self._note_loaded_streams(are_applied=saved.ended or saved.exhausted)

    def _note_loaded_streams(self, *, are_applied: bool) -> None:
        """Keeps a loaded state out of a stream's next epoch. A wrapper may pass it on late."""
        if self._starting_states is not None:
            _wrapped.mark_loaded(self._streams, self._starting_states)
            if are_applied:
                _wrapped.forget_loaded(self._streams)

    def _meet_end(self, saved: FetcherState) -> None:
        """Brings a dataset that was saved at its end to that end again.

        A generator function applies a loaded state only once it runs, so this asks for a sample.
        """
        if _wrapped.is_stream(self._source.dataset) or next(self._iterator, END) is END:
            return
        # It gave a sample, so it had rewound itself before the save. Load that state again.
        if not is_stateful(self._iterator):
            self._iterator = iter(())
        _load(self._source.dataset, saved.dataset)
        _load(self._iterator, saved.iterator)

    def _replay(self, batches: int) -> None:
        self._skips = self._source.replay
        for done in range(batches):
            # The original run has already raised any error in these batches.
            with suppress(Exception):
                self.fetch(None, 0)
            if self._exhausted:
                raise StateMismatchError(
                    f"the state does not fit this loader: it is {batches} batches into the "
                    f"dataset, which now ends after {done}"
                )
        self._skips = False

    def _batch_name(self, number: int) -> tuple[int, ...]:
        return self._worker_id, self.fetched

    def fetch(self, index: Any, number: int, places: Places | None = None) -> Any:
        if self._ended or self._exhausted:
            self._exhausted = True
            return END
        self._restored = None
        has_state = is_stateful(self._source.dataset) or is_stateful(self._iterator)
        try:
            if self.fetched or (has_state and not self._source.replay):
                return super().fetch(index, number)
            with self._moments.at("first", unused_too=True):
                return super().fetch(index, number)
        finally:
            self.fetched += 1
            if self._streams:
                # A wrapper may start a stream at any point of the epoch.
                is_bare = self._streams[0] is self._source.dataset
                self._note_loaded_streams(are_applied=is_bare or self._ended or self._exhausted)

    def _read(self, count: int) -> list[Any]:
        take = up_to if self._set_up is None else self._set_up.take
        if self._source.seeding == "sample":
            samples: list[Any] = []
            for place in range(self.fetched * count, (self.fetched + 1) * count):
                self._seed(self._epoch.number, "sample", self._worker_id, place)
                if not (one := list(take(self._iterator, 1))):
                    break
                samples += one
            return samples
        if self.fetched and (own := self._moments.recorded.get(READ_SEED)):
            with _randomness.globals_put_back():
                _randomness.seed_globals((own["seed"], self.fetched))
                return list(take(self._iterator, count))
        return list(take(self._iterator, count))

    def _fetch(self, index: Any) -> Any:
        source = self._source
        samples: Any = self._read(source.batch_size or 1)
        self.size = len(samples)
        if source.batch_size is None:
            samples = samples[0] if samples else END
        else:
            self._ended = len(samples) < source.batch_size
            if self._ended and (source.drop_last or not samples):
                samples = END
        self._exhausted = samples is END
        return samples if self._exhausted else self._collate(samples)

    def state(self) -> FetcherState:
        dataset = self._source.dataset
        if self._source.replay:
            dataset_state = iterator_state = None
        elif self._restored is not None:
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
