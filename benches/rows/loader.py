"""The data loader beside torchdata's."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import Peer, Race, Timed, row

UNTIMED_AT_END = 4


class Samples:
    """Samples that are ready in memory, so that the loader's own work is what is timed."""

    def __init__(self, pool: Any, length: int) -> None:
        self.pool = list(pool)
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.pool[index % len(self.pool)], index


def loaders() -> tuple[Any, Any]:
    import torchdata.stateful_dataloader

    import tensorkeep.data

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    return tensorkeep.data.StatefulDataLoader, torchdata.stateful_dataloader.StatefulDataLoader


def time_epoch(loader: Any, dataset: Samples, warm_up: int, **options: Any) -> Timed:
    """Times the batches after `warm_up`, but not the last few, for which workers have no work."""
    import torch

    torch.manual_seed(0)
    iterator = iter(loader(dataset, shuffle=True, **options))
    seen = []
    start = 0.0
    for step in range(len(iterator) - UNTIMED_AT_END):
        if step == warm_up:
            start = time.perf_counter()
        values, labels = next(iterator)
        # One value from every 4 KiB, since memory that is mapped but not read has cost nothing.
        seen.append((labels.tolist(), values.numpy().reshape(-1)[:: 4096 // values.itemsize].sum()))
    return Timed(time.perf_counter() - start, seen)


def race(
    label: str,
    pool: Any,
    batches: int,
    warm_up: int,
    must: float,
    goal: float | None,
    **options: Any,
) -> Race:
    dataset = Samples(pool, (warm_up + batches + UNTIMED_AT_END) * options["batch_size"])
    ours, theirs = (partial(time_epoch, kind, dataset, warm_up, **options) for kind in loaders())
    return Race(
        label,
        ours=ours,
        peers=[Peer("torchdata", theirs, must=must, goal=goal)],
        same=lambda a, b: a == b,
        amount=batches,
        unit="batches",
    )


def images() -> Any:
    import torch

    return torch.rand(128, 3, 224, 224)


def tokens() -> Any:
    import torch

    return torch.randint(50_000, (1024, 1024))


@row("loader-images")
def loader_images() -> Iterator[Race]:
    label = "loader, 2 workers, 64 x 3x224x224 float32"
    yield race(label, images(), 40, 12, must=4, goal=6, batch_size=64, num_workers=2)


@row("loader-tokens")
def loader_tokens() -> Iterator[Race]:
    label = "loader, 2 workers, 8 x 1024 int64"
    yield race(label, tokens(), 800, 50, must=5, goal=15, batch_size=8, num_workers=2)


@row("loader-no-workers")
def loader_without_workers() -> Iterator[Race]:
    label = "loader, no workers, 8 x 1024 int64"
    yield race(label, tokens(), 3000, 50, must=1, goal=None, batch_size=8)
    label = "loader, no workers, 64 x 3x224x224 float32"
    yield race(label, images(), 20, 2, must=1, goal=None, batch_size=64)


@row("loader-resume")
def loader_resume() -> Iterator[Race]:
    samples, batch_size = 20_000_000, 64
    ours, theirs = loaders()
    state = ours(range(samples), batch_size, shuffle=True).state_dict()
    # Both resume from the same state in torchdata's layout, half way through the epoch.
    del state["_tensorkeep"]
    state["_num_yielded"] = state["_sampler_iter_yielded"] = samples // 2 // batch_size
    state["_sampler_iter_state"]["samples_yielded"] = samples // 2
    state["_sampler_iter_state"]["sampler_iter_state"]["yielded"] = samples // 2

    def first_batch(kind: Any) -> tuple[list[int], Any]:
        loader = kind(range(samples), batch_size, shuffle=True)
        loader.load_state_dict(state)
        return next(iter(loader)).tolist(), loader

    yield Race(
        "resume a shuffled epoch of 20 million samples",
        ours=partial(first_batch, ours),
        peers=[Peer("torchdata", partial(first_batch, theirs), must=10, goal=40)],
        same=lambda a, b: a[0] == b[0],
    )
