"""The batches of the loader that a Trainer made, from a loader of ours that knows its position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import (
    concatenate,
    find_batch_size,
    send_to_device,
    synchronize_rng_states,
)
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers.trainer_utils import has_length

from tensorkeep._frameworks.views import is_instance
from tensorkeep._training.ranks import Ranks
from tensorkeep.data import StatefulDataLoader, StateMismatchError
from tensorkeep.data._generator import draw_seed
from tensorkeep.data._stateful import is_stateful
from tensorkeep.data._wrapped import flaw_of_state

_SHARED_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def _unwrapped(stock: Any) -> Any:
    is_prepared = type(stock) in (DataLoaderShard, DataLoaderDispatcher)
    return stock.base_dataloader if is_prepared else stock


def can_feed(stock: Any) -> bool:
    """A subclass of `DataLoader` may do anything, so it cannot be rebuilt from its attributes."""
    base = _unwrapped(stock)
    return type(base) in (DataLoader, StatefulDataLoader) or (
        is_instance(base, "torchdata.stateful_dataloader", "StatefulDataLoader")
        and type(base).__module__.startswith("torchdata.")
    )


class _IndexBatches:
    """A batch sampler whose next pass can leave out its first batches, which are then not read."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches
        self.skipped = 0
        # The loader saves the epoch and the generator of what it finds here.
        self.sampler = _sampler_in(batches)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self.skipped, None)

    def __len__(self) -> int:
        return len(self._batches)


def _sampler_in(batches: Any) -> Any:
    batches = getattr(batches, "batch_sampler", batches)
    return getattr(batches, "sampler", batches)


def _loader_like(base: Any) -> StatefulDataLoader[Any]:
    if type(base) is StatefulDataLoader:
        return base
    options = {name: getattr(base, name) for name in _SHARED_OPTIONS}
    batches = base.batch_sampler
    if isinstance(base.dataset, IterableDataset):
        options |= {"batch_size": base.batch_size, "drop_last": base.drop_last}
        flaw = flaw_of_state(base.dataset, iterable=True, has_state=is_stateful(base.dataset))
        options["replay"] = flaw is not None
    elif batches is None:
        options |= {"batch_size": None, "sampler": base.sampler}
    elif is_stateful(batches):
        options |= {"batch_sampler": batches}
    elif type(batches) is BatchSampler and is_stateful(batches.sampler):
        options |= {name: getattr(batches, name) for name in ("sampler", "batch_size", "drop_last")}
    else:
        options |= {"batch_sampler": _IndexBatches(batches)}
    return StatefulDataLoader(base.dataset, **options)


class Feed:
    """An iterator over the present epoch. Unlike accelerate's loaders, it reads no batch ahead."""

    def __init__(self, stock: Any, ranks: Ranks) -> None:
        self.stock = stock
        self._ranks = ranks
        self._loader = _loader_like(_unwrapped(stock))
        self._length = len(stock) if has_length(stock) else None
        # Rank 0 then reads for all ranks.
        self._deals = type(stock) is DataLoaderDispatcher and ranks.size > 1
        self._reads = not self._deals or ranks.rank == 0
        self._batches: Iterator[Any] | None = None
        self._loader_ended = False
        self.delivered = 0
        self.is_spent = False

    def begin_epoch(self, epoch: int) -> None:
        self._batches, self._loader_ended = None, False
        self.delivered, self.is_spent = 0, False
        self._skip_indices(0)
        shards = getattr(self.stock, "batch_sampler", None)
        for target in (self.stock, getattr(shards, "batch_sampler", None)):
            if target is not None and hasattr(target, "set_epoch"):
                target.set_epoch(epoch)

    def _skip_indices(self, count: int) -> bool:
        if isinstance(batches := self._loader.batch_sampler, _IndexBatches):
            batches.skipped = count
        return isinstance(batches, _IndexBatches)

    def _opened(self) -> Iterator[Any]:
        if self._batches is None:
            if kinds := getattr(self.stock, "rng_types", None):
                synchronize_rng_states(kinds, self.stock.synchronized_generator)
            if not self._reads:
                # The stock loader draws a seed on every rank, and later draws are to match its.
                draw_seed(None)
            self._batches = iter(self._loader if self._reads else ())
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        self._opened()
        return self

    def __next__(self) -> Any:
        found = [] if self.is_spent else self._next_or_none()
        self.delivered += len(found)
        if found and self.delivered == self._length:
            # The Trainer asks for no more, but a stream may rewind itself only at its end.
            self._read(1)
        if not found or self.delivered == self._length:
            self.is_spent = True
        if not found:
            raise StopIteration
        if type(self.stock) is DataLoaderDispatcher:
            return send_to_device(found[0], self.stock.state.device)
        device = getattr(self.stock, "device", None)
        return found[0] if device is None else send_to_device(found[0], device)

    def _read(self, count: int) -> list[Any]:
        batches = list(itertools.islice(self._opened(), count))
        self._loader_ended = len(batches) < count
        return batches

    def _next_or_none(self) -> list[Any]:
        if not self._deals:
            return self._read(1)
        return self._ranks.scatter("take a batch", lambda: None, lambda _: self._shares())

    def _shares(self) -> list[list[Any]]:
        """One batch for each rank, or none for any. A short rest is filled up by repeating it."""
        size = self._ranks.size
        wanted = 1 if self.stock.split_batches else size
        batches = self._read(wanted)
        if not batches or (len(batches) < wanted and self.stock.drop_last):
            return [[]] * size
        if len(batches) == size and len(set(map(find_batch_size, batches))) == 1:
            return [[batch] for batch in batches]
        samples = sum(map(find_batch_size, batches))
        share = math.ceil(samples / size)
        whole = concatenate(batches * math.ceil(share * size / samples), dim=0)
        parts = (slice(rank * share, (rank + 1) * share) for rank in range(size))
        return [
            [self.stock.slice_fn(whole, part, process_index=rank, num_processes=size)]
            for rank, part in enumerate(parts)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "loader": self._loader.state_dict() if self._reads else None,
            "loader_ended": self._loader_ended,
            "skipped": getattr(self._loader.batch_sampler, "skipped", 0),
            "delivered": self.delivered,
            "is_spent": self.is_spent,
        }

    def restore(self, state: dict[str, Any]) -> str | None:
        """Goes to the saved place in this epoch. If some rank cannot, it returns the reason."""

        def attempt() -> str | None:
            self._batches = iter(())
            if not self._reads:
                return None
            if state["loader"] is None:
                return "only the first rank read the data then"
            self._skip_indices(state["skipped"])
            self._loader.load_state_dict(state["loader"])
            try:
                # After its end, the loader takes up the state when the next epoch begins.
                self._batches = iter(() if state["loader_ended"] else self._loader)
            except StateMismatchError as error:
                return str(error)
            return None

        cause: str | None = self._ranks.decide(
            "resume the data", attempt, lambda causes: next(filter(None, causes), None)
        )
        if cause is None:
            self._loader_ended = state["loader_ended"]
            self.delivered, self.is_spent = state["delivered"], state["is_spent"]
        else:
            self._batches = self._loader.next_iter_state = None
            self._loader.load_state_dict({})
            self._skip_indices(0)
        return cause

    def skip(self, count: int) -> None:
        """Passes the epoch's first batches, as the stock Trainer does on a resume."""
        if count and not self._deals and self._skip_indices(count):
            self._opened()
            self.delivered = count
        elif count:
            for _ in itertools.islice(self, count):
                pass
