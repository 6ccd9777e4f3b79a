"""The samplers' iterators."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Protocol, Self

from tensorkeep._native import Permutation, Twister
from tensorkeep.data._generator import as_bytes, as_state, draw
from tensorkeep.data._randomness import standing
from tensorkeep.data._stateful import is_stateful
from tensorkeep.data._torch import Sampler

_DRAWS_WITH_REPLACEMENT = 32


def innermost(index_sampler: Any) -> Any:
    """The sampler of single indices, as far as it can be told."""
    return getattr(index_sampler, "sampler", index_sampler)


def up_to(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """The next `count` items. Unlike `islice` it never calls `__iter__`, which may rewind."""
    return map(next, repeat(iterator, count))


def skip(iterator: Iterator[Any], count: int) -> None:
    deque(up_to(iterator, count), maxlen=0)


class Endless(Sampler[None]):
    """The sampler of an iterable dataset, which needs no indices."""

    def __iter__(self) -> Iterator[None]:
        return repeat(None)


class BulkIterator:
    """Gives many indices in one call."""

    def take(self, count: int) -> list[int]:
        """The next `count` indices, or as many as are left."""
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        for index in self.take(1):
            return index
        raise StopIteration


class RandomIterator(BulkIterator):
    """Reads a chain of blocks: permutations, or short runs of draws with replacement."""

    def __init__(self, generator: Any, length: int, total: int, replacement: bool) -> None:
        if length == 0:
            raise ValueError("cannot sample from an empty dataset")
        self._generator = generator
        self._length = length
        self._total = total
        self._replacement = replacement
        self._block_length = _DRAWS_WITH_REPLACEMENT if replacement else length
        # A loader that shares the generator draws its seed between the first two blocks.
        self.second_block_state: bytes | None = None
        self._begin()

    def _begin(self) -> None:
        self._first_state = self._generator.get_state()
        self.yielded = 0
        self._blocks = 1
        self._block = draw(self._generator, self._new_block)

    def _new_block(self, twister: Twister) -> Permutation | list[int]:
        if self._replacement:
            return twister.integers(self._length, _DRAWS_WITH_REPLACEMENT)
        return twister.permutation(self._length)

    def _draw_up_to(self, blocks: int) -> None:
        def work(twister: Twister) -> None:
            if self._blocks == 1:
                self.second_block_state = twister.state()
            for _ in range(blocks - self._blocks):
                self._block = self._new_block(twister)
            self._blocks = blocks

        draw(self._generator, work)

    def take(self, count: int) -> list[int]:
        at, end = self.yielded, min(self.yielded + count, self._total)
        if end <= self._length and self._blocks == 1 and type(self._block) is Permutation:
            indices, self.yielded = self._block.entries(at, end), end
            return indices
        indices = []
        while at < end:
            block, start = divmod(at, self._block_length)
            if block >= self._blocks:
                self._draw_up_to(block + 1)
            stop = min(start + end - at, self._block_length)
            if isinstance(self._block, list):
                indices += self._block[start:stop]
            else:
                indices += self._block.entries(start, stop)
            at += stop - start
        self.yielded = at
        return indices

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self.yielded, "generator": self._first_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        yielded = state_dict["yielded"]
        if not 0 <= yielded <= self._total:
            raise ValueError(f"the state is at sample {yielded}, but there are {self._total}")
        self._generator.set_state(as_state(as_bytes(state_dict["generator"])))
        self._begin()
        self.yielded = yielded
        if yielded > self._block_length:
            if "second_block" in state_dict:
                self._generator.set_state(as_state(state_dict["second_block"]))
            self._draw_up_to(-(-yielded // self._block_length))


@dataclass
class Pass:
    """What a `StatefulDistributedSampler` knows of its latest iterator."""

    # The epoch of the order that is being read, which `set_epoch` does not change.
    epoch: int | None = None
    # The place in the order at which rank 0's share begins. A change of world size can shift it.
    offset: int = 0
    met_end: bool = False
    is_dropped: bool = False


class _ShardedSampler(Protocol):
    """What a `ShardIterator` reads and updates in its `StatefulDistributedSampler`."""

    dataset: Any
    num_replicas: int
    rank: int
    total_size: int
    drop_last: bool
    shuffle: bool
    seed: int
    epoch: int
    yielded: int
    next_yielded: int | None
    _pass: Pass
    _loaded: Pass


class ShardIterator(BulkIterator):
    """One rank's indices for an epoch. It keeps its position in the sampler, which saves it."""

    def __init__(self, sampler: _ShardedSampler) -> None:
        self._sampler = sampler
        self._length = len(sampler.dataset)
        self._started = False
        self._order: Permutation | None = None
        self._pass = sampler._pass = Pass()
        self._cursor_epoch = sampler._loaded.epoch
        if self._is_another_epoch():
            sampler.next_yielded = None
        resumes = sampler.next_yielded is not None
        self._begin_at(sampler.next_yielded or 0, sampler._loaded.offset if resumes else 0)
        # A loader may discard an iterator unread, so a loaded cursor waits for one that is read.
        # At the end of an epoch there is nothing to read, and it must not empty the next pass.
        if self.is_spent():
            sampler.next_yielded = None

    def _is_another_epoch(self) -> bool:
        return self._cursor_epoch not in (None, self._sampler.epoch)

    def _begin_at(self, yielded: int, offset: int) -> None:
        sampler = self._sampler
        self._at = sampler.yielded = yielded
        self._pass.offset, end = offset, sampler.total_size
        if offset:
            share, rest = divmod(self._length - offset, sampler.num_replicas)
            end = offset + (share + bool(rest and not sampler.drop_last)) * sampler.num_replicas
        self.places = range(offset + sampler.rank, end, sampler.num_replicas)

    def is_spent(self) -> bool:
        return self._at >= len(self.places)

    def __del__(self) -> None:
        if hasattr(self, "_pass"):
            self._pass.is_dropped = True

    def _start(self) -> None:
        # This waits for the first index, because `set_epoch` may be called after `iter`.
        sampler = self._sampler
        if self._is_another_epoch():
            self._begin_at(0, 0)
        if sampler.shuffle:
            twister = Twister.from_seed(int(sampler.seed + sampler.epoch) % 2**64)
            self._order = twister.permutation(self._length)
        sampler.next_yielded = None
        sampler._pass, self._pass.epoch = self._pass, sampler.epoch
        self._started = True

    def take(self, count: int) -> list[int]:
        if not self._started:
            self._start()
        sampler, length, order = self._sampler, self._length, self._order
        places = self.places[self._at : self._at + count]
        self._pass.met_end = len(places) < count
        if order is None:
            indices = [place % length for place in places]
        else:
            indices = order.entries(places.start, places.stop, places.step) if places else []
            for place in places[len(indices) :]:
                indices += order.entries(place % length, place % length + 1)
        self._at = sampler.yielded = self._at + len(indices)
        return indices


class BatchIterator(Iterator[list[Any]]):
    is_in_our_loader = False

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self._open()
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.samples_yielded = 0
        self.met_end = False

    def _open(self) -> None:
        self.sampler_iter = iter(self.sampler)
        parts = {"sampler_state": self.sampler, "sampler_iter_state": self.sampler_iter}
        self._stateful_parts = [(key, part) for key, part in parts.items() if is_stateful(part)]

    def __next__(self) -> list[Any]:
        source = self.sampler_iter
        if isinstance(source, BulkIterator):
            batch = source.take(self.batch_size)
        else:
            batch = list(up_to(source, self.batch_size))
        self.samples_yielded += len(batch)
        if len(batch) < self.batch_size:
            self.met_end = True
            if self.drop_last or not batch:
                raise StopIteration
        return batch

    def has_state(self) -> bool:
        return bool(self._stateful_parts)

    def skip_samples(self, count: int) -> None:
        self.samples_yielded = count
        if not isinstance(self.sampler, Endless):
            skip(self.sampler_iter, count)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"samples_yielded": self.samples_yielded}
        for key, part in self._stateful_parts:
            state[key] = part.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.met_end = False
        if "sampler_state" in state_dict:
            _load(self.sampler, state_dict["sampler_state"])
        self._open()
        if "sampler_iter_state" in state_dict:
            _load(self.sampler_iter, state_dict["sampler_iter_state"])
        if self.has_state():
            self.samples_yielded = state_dict["samples_yielded"]
        else:
            self.skip_samples(state_dict["samples_yielded"])


def _load(target: object, state: dict[str, Any]) -> None:
    if not is_stateful(target):
        raise ValueError(f"a sampler's state was saved, but {type(target)} is not Stateful")
    with standing():
        target.load_state_dict(state)
