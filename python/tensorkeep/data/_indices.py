"""One epoch of the index sampler, in the parent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from tensorkeep.data import _epochs, _randomness, _wrapped
from tensorkeep.data._epochs import EPOCHS, LABEL, NEXT
from tensorkeep.data._generator import is_generator
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Places, Plan
from tensorkeep.data._sampling import (
    BatchIterator,
    Endless,
    RandomIterator,
    ShardIterator,
    innermost,
    skip,
)
from tensorkeep.data._state import Position, SamplerState, StateMismatchError
from tensorkeep.data._stateful import is_stateful, try_to_deserialize, try_to_serialize
from tensorkeep.data._torch import BatchSampler as AnyBatchSampler
from tensorkeep.data._torch import DistributedSampler, SequentialSampler
from tensorkeep.data.sampler import BatchSampler, RandomSampler, StatefulDistributedSampler

END: Any = object()
_SECOND_BLOCK = "second_block"
# These draw from no global generator, and make a new state for every call.
_KNOWN_SAMPLERS = (Endless, RandomSampler, SequentialSampler, StatefulDistributedSampler)


def _is_known(index_sampler: Any) -> bool:
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return type(sampler) in _KNOWN_SAMPLERS


def holder_of_epoch(plan: Plan) -> Any:
    source = plan.source
    return _epochs.holder_of_epoch(plan.index_sampler, source.dataset if source.iterable else None)


def given_generators(plan: Plan) -> dict[str, Any]:
    """The generators whose states the sampler's own state may not cover."""
    found = {"loader": plan.generator}
    sampler = innermost(plan.index_sampler)
    generator = getattr(sampler, "generator", None)
    if generator is not plan.generator and not _is_known(plan.index_sampler):
        found["sampler"] = generator
    return {name: generator for name, generator in found.items() if is_generator(generator)}


class Indices:
    def __init__(self, plan: Plan, epoch: Epoch, saved: Position | None = None) -> None:
        self._sampler = plan.index_sampler
        self._known = _is_known(self._sampler)
        recorded = {} if saved is None else saved.sampler_moments
        self._moments = _randomness.RecordedDraws(
            epoch.key("sampler"), given_generators(plan), recorded
        )
        self._epochs = {at: n for at, n in recorded.get(EPOCHS, {}).items() if at != NEXT}
        self._holder = holder_of_epoch(plan)
        self._passes_before = epoch.number
        if self._holder is plan.source.dataset:
            self._epochs.setdefault("open", self._holder.epoch)
        self._reads_epoch_late = _wrapped.is_stream(self._holder) and not plan.source.num_workers
        self._counts = plan.source.seeding == "sample" and not plan.source.iterable
        self._is_batched = plan.source.batched or isinstance(self._sampler, AnyBatchSampler)
        self._count = 0
        # Under seeding="sample", those of the latest index batch.
        self.places: Places | None = None
        self.drawn = 0
        self.ended = False
        # The holder's epoch when the sampler ended, which may have moved it on.
        self.epoch_at_end: int | None = None
        self.ahead: frozenset[int] = frozenset()
        self._iterator: Iterator[Any]
        # Until it has run, a restored sampler may still report the position it had before.
        self._restored = None if saved is None else saved.sampler
        if saved is None:
            with self._at("open"):
                self._iterator = iter(self._sampler)
        else:
            self._restore(saved)
        iterator = self._iterator
        if isinstance(iterator, BatchIterator):
            iterator.is_in_our_loader = True
        # Such a state can be large, and can change in place.
        self.has_users_state = not self._known and (
            iterator.has_state()
            if type(self._sampler) is BatchSampler and type(iterator) is BatchIterator
            else is_stateful(self._sampler) or is_stateful(iterator)
        )
        # A sampler of ours that needs only one permutation has drawn it by now.
        sampler = innermost(self._sampler)
        has_drawn = self._known and not (
            isinstance(sampler, RandomSampler)
            and (sampler.replacement or sampler.num_samples > len(sampler.data_source))
        )
        self.generators_in_use = {} if has_drawn else given_generators(plan)

    def _at(self, moment: str) -> AbstractContextManager[None]:
        if self._known:
            return nullcontext()
        if self._holder is not None:
            _epochs.set_epoch(self._holder, self._epochs.setdefault(moment, self._holder.epoch))
        return self._moments.at(moment)

    def next(self) -> Any:
        """The next index batch that has not been delivered, or `END`."""
        while not self.ended:
            was_restored, self._restored = self._restored is not None, None
            if self.drawn:
                index = next(self._iterator, END)
            else:
                with self._at("first"):
                    if self._holder is not None:
                        self._epochs[LABEL] = self._label()
                    if self._reads_epoch_late:
                        self._epochs["open"] = self._holder.epoch
                    index = next(self._iterator, END)
                    if index is END and was_restored:
                        # The state was saved before this epoch's first batch, and so stood at the
                        # end of the last epoch. Start a new iterator.
                        self._iterator = iter(self._sampler)
                        index = next(self._iterator, END)
            if index is END:
                self.ended = True
                break
            self.drawn += 1
            self.ended = type(self._iterator) is BatchIterator and self._iterator.met_end
            if self._counts:
                self._place(index)
            if self.drawn not in self.ahead:
                return index
        self.epoch_at_end = _epochs.epoch_of(self._holder)
        return END

    def _label(self) -> int:
        label: int | None = self._epochs.get(LABEL)
        return _epochs.label_of(self._holder, self._passes_before) if label is None else label

    def _place(self, index: Any) -> None:
        sampler, first, step = innermost(self._sampler), 0, 1
        if isinstance(shard := self._of_single_indices(), ShardIterator):
            first, step = shard.places.start, shard.places.step
        elif isinstance(sampler, DistributedSampler):
            first, step = sampler.rank, sampler.num_replicas
        self.places = Places(self._label(), first + self._count * step, step)
        self._count += len(index) if self._is_batched else 1

    def _of_single_indices(self) -> Any:
        return getattr(self._iterator, "sampler_iter", self._iterator)

    def meet_end(self) -> None:
        """Lets a sampler that was saved after its last index use up its loaded cursor."""
        if not self._known:
            self.next()

    def is_known_to_be_spent(self) -> bool:
        if self.ended:
            return True
        if isinstance(shard := self._of_single_indices(), ShardIterator) and not self.ahead:
            return shard.is_spent()
        if not self._known or isinstance(innermost(self._sampler), Endless):
            return False
        return self.drawn + len(self.ahead) >= len(self._sampler)

    def state(self) -> SamplerState:
        if self._restored is not None and not self._known:
            return independent_copy(self._restored)
        if self._known and type(self._iterator) is BatchIterator:
            return SamplerState(
                None, self._iterator.state_dict(), self.drawn, self.ended, self._count
            )
        states = try_to_serialize(self._sampler), try_to_serialize(self._iterator)
        if self.has_users_state:
            states = independent_copy(states)
        return SamplerState(*states, self.drawn, self.ended, self._count)

    def moments(self) -> dict[str, _randomness.States]:
        moments, iterator = dict(self._moments.recorded), self._of_single_indices()
        if self._epochs:
            moments[EPOCHS] = dict(self._epochs)
        if isinstance(iterator, RandomIterator) and iterator.second_block_state is not None:
            moments[_SECOND_BLOCK] = {"own": iterator.second_block_state}
        return moments

    def _restore(self, saved: Position) -> None:
        sampler = innermost(self._sampler)
        self._load(saved)
        self.drawn, self.ended, self.ahead = saved.sampler.drawn, saved.sampler.ended, saved.ahead
        self._count = saved.sampler.count
        # A generator function applies a loaded state only once it runs, so let it meet its end.
        # If it gives an index, it had rewound itself before the save: load that state again.
        if self.ended and not self._known and next(self._iterator, END) is not END:
            self._load(saved)
        if isinstance(sampler, StatefulDistributedSampler) and self._known:
            # The iterator has the position now, and the next epoch must not start from it.
            sampler.next_yielded = None

    def _load(self, saved: Position) -> None:
        sampler_state, state, drawn, *_ = independent_copy(saved.sampler)
        with self._at("open"):
            if sampler_state is not None:
                with _randomness.standing():
                    try_to_deserialize(self._sampler, sampler_state)
            iterator = self._iterator = iter(self._sampler)
        _check_kind(self._sampler, iterator, sampler_state, state)
        if isinstance(iterator, BatchIterator) and not iterator.has_state():
            if drawn:
                with self._at("first"):
                    iterator.skip_samples(state["samples_yielded"])
        elif state is not None:
            if _SECOND_BLOCK in saved.sampler_moments:
                inner = state.get("sampler_iter_state", state)
                inner[_SECOND_BLOCK] = saved.sampler_moments[_SECOND_BLOCK]["own"]
            # A `BatchIterator` also iterates its sampler, and tells the two apart by itself.
            with nullcontext() if isinstance(iterator, BatchIterator) else _randomness.standing():
                try_to_deserialize(iterator, state)
        elif drawn and sampler_state is None and not isinstance(self._sampler, Endless):
            with self._at("first"):
                skip(iterator, drawn)


def with_reads(plan: Plan, epoch: Epoch, saved: Position) -> Position:
    """Has each fetcher go back to the start of a map-style dataset's epoch, and read it again."""
    start = saved.start
    if start is None or saved.finished or not plan.source.replay:
        return saved
    indices = Indices(plan, epoch, replace(saved, sampler=start.sampler, ahead=start.ahead))
    reads: list[list[tuple[Any, ...]]] = [[] for _ in saved.fetchers]
    worker, last = start.last_worker, max(saved.ahead, default=saved.sampler.drawn)
    while indices.drawn < last and (index := indices.next()) is not END:
        worker = (worker + 1) % len(reads)
        if indices.drawn <= saved.sampler.drawn or indices.drawn in saved.ahead:
            reads[worker].append((index, indices.drawn, indices.places))
    fetchers = [
        now._replace(dataset=then.dataset, reads=own)
        for now, then, own in zip(saved.fetchers, start.fetchers, reads, strict=True)
    ]
    return replace(saved, fetchers=fetchers)


def _check_kind(sampler: Any, iterator: Any, sampler_state: Any, state: Any) -> None:
    """Refuses the state of a sampler that keeps other things, such as a shuffling one."""
    fits = (sampler_state is None or is_stateful(sampler)) and (
        state is None or is_stateful(iterator)
    )
    if isinstance(iterator, BatchIterator | RandomIterator):
        fits = fits and state is not None and state.keys() == iterator.state_dict().keys()
    if not fits:
        raise StateMismatchError(
            "the state does not fit this loader: it comes from another kind of sampler, "
            "or another setting of shuffle or batch_size"
        )
