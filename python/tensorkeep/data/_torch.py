"""torch if it is installed, and its base classes or stand-ins for them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sized
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, Generic, TypeVar

__all__ = [
    "HAS_TORCH",
    "BatchSampler",
    "DataLoader",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "process_group",
    "torch",
]

T_co = TypeVar("T_co", covariant=True)

try:
    import torch
except ImportError as error:
    # A torch that is installed but broken must not turn tensors into arrays in silence.
    if any(frame.f_globals.get("__name__") == "torch" for frame, _ in walk_tb(error.__traceback__)):
        raise
    HAS_TORCH = False
else:
    HAS_TORCH = True

if TYPE_CHECKING or HAS_TORCH:
    from torch.utils.data import (
        BatchSampler,
        DataLoader,
        DistributedSampler,
        IterableDataset,
        RandomSampler,
        Sampler,
        SequentialSampler,
    )

    from tensorkeep import _torch_check  # noqa: F401
else:
    torch: Any = None

    class DataLoader(Generic[T_co]):
        pass

    class Sampler(Generic[T_co]):
        pass

    class BatchSampler(Sampler[list[int]]):
        pass

    class RandomSampler(Sampler[int]):
        pass

    class DistributedSampler(Sampler[T_co]):
        pass

    class IterableDataset(Iterable[T_co], Generic[T_co]):
        """The base of datasets that are iterated rather than indexed."""

        __module__ = "tensorkeep.data"

        @abstractmethod
        def __iter__(self) -> Iterator[T_co]: ...

    class SequentialSampler(Sampler[int]):
        def __init__(self, data_source: Sized) -> None:
            self.data_source = data_source

        def __iter__(self) -> Iterator[int]:
            return iter(range(len(self.data_source)))

        def __len__(self) -> int:
            return len(self.data_source)


def process_group() -> tuple[int, int] | None:
    """The world size and rank, if torch.distributed has been initialised."""
    if HAS_TORCH and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size(), torch.distributed.get_rank()
    return None
