"""Samplers that can be saved in the middle of an epoch. They give torchdata's order."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from tensorkeep.data import _torch
from tensorkeep.data._generator import check_generator, draw_seed, new_generator
from tensorkeep.data._sampling import BatchIterator, Pass, RandomIterator, ShardIterator

__all__ = ["BatchSampler", "RandomSampler", "StatefulDistributedSampler"]


# The latest iterator of each `BatchSampler`, by the sampler's id.
_latest_iterators: weakref.WeakValueDictionary[int, BatchIterator] = weakref.WeakValueDictionary()


# Under DDP, Lightning shards torch's class properly, and wraps any other with each rank's own seed.
class RandomSampler(_torch.RandomSampler):
    """Indices in random order. Its iterators are `Stateful`.

    Without a `generator` it makes its own, seeded now from the global one.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Any = None,
    ) -> None:
        check_generator(generator)
        self.data_source = data_source
        self.replacement = replacement
        self._num_samples = num_samples
        self.generator = new_generator(draw_seed(None)) if generator is None else generator
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement should be a boolean value, not {replacement!r}")
        if not isinstance(self.num_samples, int) or self.num_samples <= 0:
            raise ValueError(f"num_samples should be a positive integer, not {self.num_samples!r}")

    @property
    def num_samples(self) -> int:
        """How many indices an epoch has."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> RandomIterator:
        return RandomIterator(
            self.generator, len(self.data_source), self.num_samples, self.replacement
        )

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(_torch.BatchSampler):
    """Lists of `batch_size` indices. Its iterators are `Stateful`, and save the sampler too."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        if not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size <= 0:
            raise ValueError(f"batch_size should be a positive integer, not {batch_size!r}")
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last should be a boolean value, not {drop_last!r}")
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> BatchIterator:
        iterator = BatchIterator(self.sampler, self.batch_size, self.drop_last)
        _latest_iterators[id(self)] = iterator
        return iterator

    def __setattr__(self, name: str, value: Any) -> None:
        # accelerate's stateful loader makes its first iterator and then swaps a torch
        # `RandomSampler` for one without state, which could not resume that iterator. It leaves
        # torchdata's `RandomSampler` in place, so ours stays too.
        if name == "sampler" and type(value).__name__ == "SeedableRandomSampler":
            running = _latest_iterators.get(id(self))
            has_ours = isinstance(vars(self).get(name), RandomSampler)
            if has_ours and running is not None and not running.is_in_our_loader:
                return
        super().__setattr__(name, value)

    def __len__(self) -> int:
        batches, rest = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return batches + bool(rest and not self.drop_last)


class StatefulDistributedSampler(_torch.DistributedSampler[int]):
    """One rank's share of the indices, shuffled by `seed + epoch`.

    Every rank gets as many indices: the order wraps around, or with `drop_last` is cut short.
    """

    # Replaced and never changed, so that an instance unpickled without them can use these.
    _pass = _loaded = Pass()

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None:
            group = _torch.process_group()
            if group is None:
                raise ValueError("give num_replicas and rank, or initialise torch.distributed")
            num_replicas = group[0] if num_replicas is None else num_replicas
            rank = group[1] if rank is None else rank
        if not 0 <= rank < num_replicas:
            raise ValueError(f"Invalid rank {rank}: it must be from 0 to {num_replicas - 1}")
        self.dataset: Any = dataset
        self.num_replicas = num_replicas
        self.rank = rank
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        share, rest = divmod(len(dataset), num_replicas)
        self.num_samples = share + bool(rest and not drop_last)
        self.total_size = self.num_samples * num_replicas
        self.epoch = 0
        self.yielded = 0
        self.next_yielded: int | None = None
        self._epoch_was_set = False

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch, and with it the order of the shuffle."""
        self.epoch = epoch
        self._epoch_was_set = True

    def __iter__(self) -> Iterator[int]:
        return ShardIterator(self)

    def __len__(self) -> int:
        return self.num_samples

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how far the current pass has come."""
        latest = self._pass
        if self.next_yielded is not None and self._loaded.epoch in (None, self.epoch):
            yielded, epoch, offset = self.next_yielded, self.epoch, self._loaded.offset
        elif self.next_yielded is not None or (
            # A batch sampler meets the end before it gives its last batch, so that is not enough.
            latest.met_end and (latest.is_dropped or latest.epoch != self.epoch)
        ):
            yielded, epoch, offset = 0, self.epoch, 0
        else:
            epoch = self.epoch if latest.epoch is None else latest.epoch
            yielded, offset = self.yielded, latest.offset
        return {"yielded": yielded, "epoch": epoch} | ({"offset": offset} if offset else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next pass go on from a state that `state_dict` gave."""
        if "yielded" not in state_dict:
            raise ValueError("Invalid state_dict: it has no 'yielded'")
        waiting = state_dict.get("NEXT_YIELDED", state_dict.get("next_yielded"))
        yielded = state_dict["yielded"] if waiting is None else waiting
        if min(yielded, state_dict["yielded"]) < 0:
            raise ValueError("Invalid state_dict: it has a negative yielded value")
        offset = state_dict.get("offset", 0)
        if not 0 <= offset < self.num_replicas:
            raise ValueError(f"Invalid state_dict: offset {offset} is from another world size")
        self.next_yielded = yielded
        self.epoch = state_dict.get("epoch", self.epoch)
        self._pass, self._loaded = Pass(), Pass(state_dict.get("epoch"), offset)
