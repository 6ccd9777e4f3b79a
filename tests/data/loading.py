"""Datasets and helpers for the loader's tests."""

import itertools
import os
import random
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torchdata.stateful_dataloader.sampler as their_samplers

import tensorkeep.data as ours
import tensorkeep.data.sampler as our_samplers


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def get_globals():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_globals(states):
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def plain(value):
    """Nested builtins that compare with `==`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def take(iterator, count=None):
    return [plain(batch) for batch in itertools.islice(iterator, count)]


def sample(index, noisy):
    if not noisy:
        return index
    return index, random.gauss(0, 1), np.random.randn(), torch.randn(1)


def share(length):
    """This worker's indices. The first worker has fewer, so it leaves the rotation early."""
    info = ours.get_worker_info()
    if info is None:
        return list(range(length))
    mine = list(range(info.id, length, info.num_workers))
    return mine[: len(mine) // 2] if info.id == 0 and info.num_workers > 1 else mine


@dataclass
class Indexed:
    length: int
    noisy: bool = False

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index, self.noisy)


@dataclass
class Remembering(Indexed):
    """Its state is a list that changes in place."""

    seen: list = field(default_factory=list)

    def __getitem__(self, index):
        self.seen.append(index)
        return sample(index, self.noisy), sum(self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@dataclass
class Stream(ours.IterableDataset):
    length: int
    noisy: bool = False

    def __iter__(self):
        order = share(self.length)
        if self.noisy:
            random.shuffle(order)
        return (sample(index, self.noisy) for index in order)


@dataclass
class Rewinding(Stream):
    at: int = 0

    def __iter__(self):
        for index in share(self.length)[self.at :]:
            self.at += 1
            yield sample(index, self.noisy)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@dataclass
class Deferring(Rewinding):
    """Forgets a loaded state only when its generator first runs."""

    start: int = 0

    def __iter__(self):
        self.at = self.start
        return self.rest()

    def rest(self):
        self.start = 0
        for index in share(self.length)[self.at :]:
            self.at += 1
            yield sample(index, self.noisy)

    def load_state_dict(self, state):
        self.start = state["at"]


class Lazy(Deferring):
    """Until its generator runs, its state is not the loaded one."""

    def __iter__(self):
        yield from super().__iter__()
        self.at = 0


class OwnIterator(Rewinding):
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        mine = share(self.length)
        if self.at == len(mine):
            raise StopIteration
        self.at += 1
        return sample(mine[self.at - 1], self.noisy)


class WithIterator(Stream):
    def __iter__(self):
        return OwnIterator(self.length, self.noisy)


class CountingSampler:
    """Rewinds itself, and shifts its order with every epoch."""

    def __init__(self, length):
        self.length, self.state = length, {"at": 0, "epoch": 0}

    def __iter__(self):
        while self.state["at"] < self.length:
            self.state["at"] += 1
            yield (self.state["at"] + self.state["epoch"]) % self.length
        self.state.update(at=0, epoch=self.state["epoch"] + 1)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


INDEXED = [Indexed, Remembering]
STREAMS = [Stream, Rewinding, Deferring, Lazy, OwnIterator, WithIterator]
ORDERS = ["sequential", "shuffle", "generator", "replacement", "chained", "distributed"]
FOREIGN_ORDERS = ["torch", "torch-generator", "counting", "torchdata-distributed"]


@dataclass
class Recipe:
    kind: type
    length: int
    noisy: bool
    order: str
    options: dict

    def build(self, library=ours, seed=0, **changes):
        seed_all(seed)
        dataset = self.kind(self.length, self.noisy)
        samplers = our_samplers if library is ours else their_samplers
        generator = torch.Generator().manual_seed(seed + 100)
        orders = {
            "sequential": dict,
            "shuffle": lambda: {"shuffle": True},
            "generator": lambda: {"shuffle": True, "generator": generator},
            "replacement": lambda: {
                "sampler": samplers.RandomSampler(dataset, True, 40, generator),
                "generator": generator,
            },
            "chained": lambda: {"sampler": samplers.RandomSampler(dataset, False, 25)},
            "distributed": lambda: {"sampler": samplers.StatefulDistributedSampler(dataset, 3, 2)},
            "torch": lambda: {"sampler": torch.utils.data.RandomSampler(dataset)},
            "torch-generator": lambda: {
                "sampler": torch.utils.data.RandomSampler(dataset, generator=generator)
            },
            "counting": lambda: {"sampler": CountingSampler(self.length)},
            "torchdata-distributed": lambda: {
                "sampler": their_samplers.StatefulDistributedSampler(dataset, 2, 1)
            },
        }
        return library.StatefulDataLoader(dataset, **orders[self.order](), **self.options | changes)


def draw_recipe(rng, *, workers, noisy=True, kinds=INDEXED * 3 + STREAMS, orders=ORDERS):
    kind = rng.choice(kinds)
    options = {"batch_size": rng.choice([None, 1, 2, 3, 4, 5]), "num_workers": workers}
    options["drop_last"] = options["batch_size"] is not None and rng.random() < 0.3
    if workers:
        options["persistent_workers"] = rng.random() < 0.5
        options["snapshot_every_n_steps"] = rng.choice([1, 1, 1, 2, 5, None])
        options["prefetch_factor"] = rng.choice([1, 2, 3])
    order = rng.choice(orders) if kind in INDEXED else "sequential"
    return Recipe(kind, rng.randint(10, 24), noisy, order, options)


def start_script(source):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


# Scripts that begin with this also start much sooner.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"
# A worker can only inherit what a script given with `-c` defines. Python 3.14 does not fork.
FORKING = "import multiprocessing; multiprocessing.set_start_method('fork')\n"


def run_without_torch(source):
    process = start_script(WITHOUT_TORCH + FORKING + textwrap.dedent(source))
    output, errors = process.communicate(timeout=100)
    assert process.returncode == 0, errors
    return output


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descriptors():
    return len(os.listdir("/proc/self/fd"))
