"""The data loader beside torchdata's."""

import json
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import Figure, Peer, Race, Timed, row, scratch_directory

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
    yield race(label, images(), 40, 12, must=5, goal=12, batch_size=64, num_workers=2)


@row("loader-tokens")
def loader_tokens() -> Iterator[Race]:
    label = "loader, 2 workers, 8 x 1024 int64"
    yield race(label, tokens(), 800, 50, must=8, goal=20, batch_size=8, num_workers=2)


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


@row("loader-world-size")
def loader_world_size() -> Iterator[Race | Figure]:
    """From a new loader to its first batch, half way through an epoch that 4 ranks began."""
    from tensorkeep.data import StatefulDataLoader
    from tensorkeep.data.sampler import StatefulDistributedSampler

    samples, global_batch = range(20_000_000), 192

    def build(size: int) -> Any:
        sampler = StatefulDistributedSampler(samples, size, 0)
        return StatefulDataLoader(samples, global_batch // size, sampler=sampler)

    saving = build(4)
    saving.sampler.load_state_dict({"yielded": len(saving) // 2 * saving.batch_size})
    next(iter(saving))
    state, times = saving.state_dict(), []

    def first_batch(size: int) -> Timed:
        start = time.perf_counter()
        loader = build(size)
        loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds = time.perf_counter() - start
        times.extend([seconds] * (size != 4))
        # Rank 0 has every third sample of the global batch, or every fourth.
        return Timed(seconds, batch[:: 12 // size].tolist())

    yield Race(
        "resume 20 million samples on 3 ranks, from 4",
        ours=partial(first_batch, 3),
        peers=[Peer("our resume on 4", partial(first_batch, 4), must=0.8)],
        same=lambda a, b: a == b,
    )
    yield Figure("resume 20 million samples on 3 ranks, best time", min(times), "s", goal=0.1)


# A training script: it imports torch at the top, and its dataset holds 200 MB of arrays.
FIRST_BATCH = """
import json, sys, time, warnings
import numpy, torch
from {module} import StatefulDataLoader

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = numpy.arange(50_000_000, dtype=numpy.int32).reshape(-1, 1000)
    start = time.perf_counter()
    loader = StatefulDataLoader(rows, 8, num_workers=2, multiprocessing_context=sys.argv[1])
    batches = iter(loader)
    first = next(batches)
    print(json.dumps([time.perf_counter() - start, first.sum().item()]))
"""


@row("loader-start-up")
def loader_start_up() -> Iterator[Race]:
    """Each run is a new interpreter, so the fork server's own start is part of the time."""

    def first_batch(module: str, method: str) -> Timed:
        with scratch_directory() as directory:
            script = directory / "train.py"
            script.write_text(FIRST_BATCH.format(module=module))
            output = subprocess.check_output([sys.executable, script, method], text=True)
        return Timed(*json.loads(output))

    for method in ("spawn", "forkserver"):
        theirs = partial(first_batch, "torchdata.stateful_dataloader", method)
        yield Race(
            f"first batch of 2 {method} workers, 200 MB dataset",
            ours=partial(first_batch, "tensorkeep.data", method),
            peers=[Peer("torchdata", theirs, must=1.5, goal=5)],
            same=lambda a, b: a == b,
        )


@row("loader-seeding")
def loader_seeding() -> Iterator[Figure]:
    """The best of five alternating epochs without workers, less that of `seeding="worker"`."""
    from tensorkeep.data import StatefulDataLoader

    samples = range(64 * 100)
    times: dict[Any, list[float]] = {"worker": [], "sample": []}
    for _ in range(5):
        for seeding, seconds in times.items():
            start = time.perf_counter()
            deque(StatefulDataLoader(samples, 64, seeding=seeding), maxlen=0)
            seconds.append(time.perf_counter() - start)
    cost = (min(times["sample"]) - min(times["worker"])) / len(samples)
    yield Figure('seeding="sample", added time for each sample', cost * 1e6, "µs")
