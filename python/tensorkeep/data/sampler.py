"""Samplers that can be saved in the middle of an epoch. They give torchdata's order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from tensorkeep.data import _torch
from tensorkeep.data._generator import check_generator, draw_seed, new_generator
from tensorkeep.data._sampling import BatchIterator, RandomIterator, ShardIterator

__all__ = ["BatchSampler", "RandomSampler", "StatefulDistributedSampler"]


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
        return BatchIterator(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        batches, rest = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return batches + bool(rest and not self.drop_last)


class StatefulDistributedSampler(_torch.DistributedSampler[int]):
    """One rank's share of the indices, shuffled by `seed + epoch`.

    Every rank gets as many indices: the order wraps around, or with `drop_last` is cut short.
    """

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
        # The epoch of the order that is being read, which `set_epoch` does not change.
        self._running_epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._epoch_was_set = True

    def __iter__(self) -> Iterator[int]:
        return ShardIterator(self)

    def __len__(self) -> int:
        return self.num_samples

    def state_dict(self) -> dict[str, Any]:
        return {
            "yielded": self.yielded if self.next_yielded is None else self.next_yielded,
            "epoch": self.epoch if self._running_epoch is None else self._running_epoch,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "yielded" not in state_dict:
            raise ValueError("Invalid state_dict: it has no 'yielded'")
        waiting = state_dict.get("NEXT_YIELDED", state_dict.get("next_yielded"))
        yielded = state_dict["yielded"] if waiting is None else waiting
        if min(yielded, state_dict["yielded"]) < 0:
            raise ValueError("Invalid state_dict: it has a negative yielded value")
        self.next_yielded = yielded
        self.epoch = state_dict.get("epoch", self.epoch)
        self._running_epoch = None
