"""One epoch of the index sampler, in the parent."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tensorkeep.data import _randomness
from tensorkeep.data._generator import is_generator
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._sampling import BatchIterator, Endless, RandomIterator, skip
from tensorkeep.data._state import Position, SamplerState, StateMismatchError
from tensorkeep.data._stateful import is_stateful, try_to_deserialize, try_to_serialize
from tensorkeep.data._torch import SequentialSampler
from tensorkeep.data.sampler import BatchSampler, RandomSampler, StatefulDistributedSampler

END: Any = object()
_SECOND_BLOCK = "second_block"
# A key in the sampler's recorded draws: its `epoch` at each recorded point. `end_epoch` adds the
# point "next", for the epoch that a resume should go on to.
EPOCHS = "epochs"
# These draw from no global generator, and make a new state for every call.
_KNOWN_SAMPLERS = (Endless, RandomSampler, SequentialSampler, StatefulDistributedSampler)


def innermost(index_sampler: Any) -> Any:
    """The sampler of single indices, as far as it can be told."""
    return getattr(index_sampler, "sampler", index_sampler)


def _is_known(index_sampler: Any) -> bool:
    sampler = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    return type(sampler) in _KNOWN_SAMPLERS


def has_unsaved_epoch(sampler: Any) -> bool:
    """Whether its order follows `set_epoch` and it keeps no state, like `DistributedSampler`."""
    has_epoch = hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int)
    return has_epoch and not is_stateful(sampler)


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
        self._epochs = dict(recorded.get(EPOCHS, {}))
        self.drawn = 0
        self.ended = False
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
        if has_unsaved_epoch(sampler := innermost(self._sampler)):
            if moment not in self._epochs:
                self._epochs[moment] = sampler.epoch
                self._moments.recorded[EPOCHS] = dict(self._epochs)
            elif self._epochs[moment] != sampler.epoch:
                sampler.set_epoch(self._epochs[moment])
        return self._moments.at(moment)

    def next(self) -> Any:
        """The next index batch that has not been delivered, or `END`."""
        while not self.ended:
            was_restored, self._restored = self._restored is not None, None
            if self.drawn:
                index = next(self._iterator, END)
            else:
                with self._at("first"):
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
            if self.drawn not in self.ahead:
                return index
        return END

    def is_known_to_be_spent(self) -> bool:
        if self.ended:
            return True
        if not self._known or isinstance(innermost(self._sampler), Endless):
            return False
        return self.drawn + len(self.ahead) >= len(self._sampler)

    def state(self) -> SamplerState:
        if self._restored is not None and not self._known:
            return independent_copy(self._restored)
        states = try_to_serialize(self._sampler), try_to_serialize(self._iterator)
        if self.has_users_state:
            states = independent_copy(states)
        return SamplerState(*states, self.drawn, self.ended)

    def moments(self) -> dict[str, _randomness.States]:
        iterator = getattr(self._iterator, "sampler_iter", self._iterator)
        if isinstance(iterator, RandomIterator) and iterator.second_block_state is not None:
            return self._moments.recorded | {_SECOND_BLOCK: {"own": iterator.second_block_state}}
        return self._moments.recorded

    def _restore(self, saved: Position) -> None:
        sampler = innermost(self._sampler)
        self._load(saved)
        self.drawn, self.ended, self.ahead = saved.sampler.drawn, saved.sampler.ended, saved.ahead
        # A generator function applies a loaded state only once it runs, so let it meet its end.
        # If it gives an index, it had rewound itself before the save: load that state again.
        if self.ended and not self._known and next(self._iterator, END) is not END:
            self._load(saved)
        if isinstance(sampler, StatefulDistributedSampler) and self._known:
            # The iterator has the position now, and the next epoch must not start from it.
            sampler.next_yielded = None

    def _load(self, saved: Position) -> None:
        sampler_state, state, drawn, _ = independent_copy(saved.sampler)
        with self._at("open"):
            if sampler_state is not None:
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
            try_to_deserialize(iterator, state)
        elif drawn and sampler_state is None and not isinstance(self._sampler, Endless):
            with self._at("first"):
                skip(iterator, drawn)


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
