"""Stateful datasets that draw from a global generator before their first sample."""

import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from loading import Rewinding, get_globals, plain, seed_all, take

from tensorkeep.data import StatefulDataLoader
from tensorkeep.data._randomness import capture_globals, words_drawn

ORDERS = {
    "python": lambda length: random.sample(range(length), length),
    "numpy": lambda length: np.random.permutation(length).tolist(),
    "torch": lambda length: torch.randperm(length).tolist(),
    None: lambda length: list(range(length)),
}
NOISES = {
    "python": random.random,
    "numpy": np.random.rand,
    "torch": lambda: torch.rand(1, dtype=torch.float64).item(),
    None: float,
}


@dataclass
class Shuffling(Rewinding):
    shuffles: str | None = None
    augments: str | None = None
    every: int = 1

    def __iter__(self):
        for index in ORDERS[self.shuffles](self.length)[self.at :]:
            noise = 0.0 if self.at % self.every else NOISES[self.augments]()
            self.at += 1
            yield index, noise
        self.at = 0


def run(counts, batch_size=2, options=None, **dataset):
    """The batches of an epoch that is resumed after each of `counts`."""
    batches, state = [], {}
    for seed, count in enumerate([*counts, None]):
        seed_all(seed)
        loader = StatefulDataLoader(Shuffling(48, **dataset), batch_size, **options or {})
        loader.load_state_dict(state)
        batches += take(loader, count)
        state = loader.state_dict()
        state["_tensorkeep"] = json.loads(json.dumps(state["_tensorkeep"]))
    return batches


@pytest.mark.parametrize(
    ("shuffles", "augments", "options"),
    [
        ("python", "torch", {"num_workers": 2}),
        ("numpy", "python", {"num_workers": 1, "snapshot_every_n_steps": 3}),
        ("torch", "numpy", {"num_workers": 2, "seeding": "batch"}),
        ("python", "numpy", {"seeding": "batch"}),
        ("torch", None, {}),
    ],
)
def test_a_resume_repeats_the_shuffle(shuffles, augments, options, caplog):
    setting = {"options": options, "shuffles": shuffles, "augments": augments}
    assert run([1, 4, 5], **setting) == run([], **setting)
    assert not caplog.records


def test_repeating_the_shuffle_leaves_the_callers_generators_alone():
    loader, resumed = (StatefulDataLoader(Shuffling(9, shuffles="python"), None) for _ in "ab")
    iterator = iter(loader)
    take(iterator, 2)
    resumed.load_state_dict(loader.state_dict())
    seed_all(5)
    before = plain(get_globals())
    assert take(resumed) == take(iterator)
    assert plain(get_globals()) == before


@pytest.mark.parametrize("generator", ["python", "numpy", "torch"])
def test_a_shuffle_that_cannot_be_repeated_warns(generator, caplog):
    run([3], shuffles=generator, augments=generator)
    assert (
        f"Shuffling.__iter__ seems to draw from the global generator of {generator}" in caplog.text
    )


def test_a_resume_after_a_single_sample_warns(caplog):
    run([1], None, shuffles="python")
    assert "may not be exact" in caplog.text


@pytest.mark.parametrize("generator", ["python", "numpy", "torch"])
def test_augmentation_alone_does_not_warn(generator, caplog):
    run([1, 2], None, augments=generator)
    assert not caplog.records


def test_a_rare_draw_is_not_taken_for_a_shuffle_once_it_has_recurred():
    setting = {"options": {"num_workers": 1}, "augments": "python", "every": 4}
    assert run([1, 3, 2], **setting) == run([], **setting)


def test_a_rare_draw_that_was_taken_for_a_shuffle_warns(caplog):
    run([2], augments="python", every=4)
    assert "may not be exact" in caplog.text


@pytest.mark.parametrize("count", [0, 1, 623, 624, 2000])
def test_draws_are_counted(count):
    seed_all(0)
    for _ in range(2):
        before = capture_globals()
        random.getrandbits(32 * count)
        np.random.randint(2**32, size=count, dtype=np.uint32)
        torch.randint(10, (count,))
        after = capture_globals()
        assert [words_drawn(name, before[name], after[name]) for name in before] == [count] * 3
