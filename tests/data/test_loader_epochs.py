"""Epochs, cursors, generators and iterators around a resume."""

import pickle
import random
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torchdata.stateful_dataloader as theirs
from loading import CountingSampler, Indexed, Remembering, Rewinding, Stream, seed_all, share, take

from tensorkeep.data import IterableDataset, StatefulDataLoader
from tensorkeep.data.sampler import StatefulDistributedSampler


class AdvancesAtItsEnd:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(12), 12)
        self.set_epoch(self.epoch + 1)


class AdvancesAtItsStart:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(12), 12))


class Subclass(StatefulDistributedSampler):
    pass


SET_BY_THE_CALLER = {
    "ours": lambda: StatefulDistributedSampler(range(12), 1, 0),
    "subclass": lambda: Subclass(range(12), 1, 0),
    "torch": lambda: torch.utils.data.DistributedSampler(range(12), 1, 0),
    "torchdata": lambda: theirs.sampler.StatefulDistributedSampler(range(12), 1, 0),
}


def loader_of(sampler, workers=0, batch_size=5):
    return StatefulDataLoader(range(12), batch_size, sampler=sampler, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [AdvancesAtItsEnd, AdvancesAtItsStart])
@pytest.mark.parametrize("steps", [1, None])
def test_an_epoch_that_the_sampler_advances_survives(kind, workers, steps):
    loader, resumed = loader_of(kind(), workers), loader_of(kind(), workers)
    take(loader)
    take(batches := iter(loader), steps)
    state = loader.state_dict()
    expected = [take(batches)] * bool(steps) + [take(loader), take(loader)]
    # The second has run on since, and goes back.
    for each in (resumed, loader):
        each.load_state_dict(state)
        assert [take(each) for _ in expected] == expected


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("build", SET_BY_THE_CALLER.values(), ids=SET_BY_THE_CALLER)
def test_an_epoch_that_the_caller_sets_survives(build, workers):
    loader, resumed, early = (loader_of(build(), workers) for _ in range(3))
    loader.sampler.set_epoch(3)
    take(batches := iter(loader), 1)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(batches)
    loader.sampler.set_epoch(4)
    state = loader.state_dict()
    resumed = loader_of(build(), workers)
    resumed.load_state_dict(state)
    assert resumed.position == (4, 0, 0)
    assert take(resumed) == take(loader)
    for each in (loader, early):
        each.sampler.set_epoch(9)
    early.load_state_dict(state)
    assert take(early) == take(loader)


def test_an_epoch_set_after_the_first_state_dict_reaches_the_workers():
    loader, expected = (loader_of(SET_BY_THE_CALLER["ours"](), 1) for _ in "ab")
    loader.state_dict()
    for each in (loader, expected):
        each.sampler.set_epoch(2)
    assert take(loader) == take(expected)


@pytest.mark.parametrize("batch_size", [None, 4, 5])
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, theirs.StatefulDataLoader])
def test_a_cursor_stays_in_its_pass_outside_our_loader(kind, batch_size):
    def build():
        sampler = SET_BY_THE_CALLER["ours"]()
        loader = kind(range(12), batch_size, sampler=sampler)
        return loader, loader if hasattr(loader, "state_dict") else sampler

    (loader, saved), (resumed, restored) = build(), build()
    whole = take(loader)
    restored.load_state_dict(saved.state_dict())
    assert take(resumed) == whole
    take(loader, 1)
    restored.load_state_dict(saved.state_dict())
    assert [take(resumed), take(resumed)] == [whole[1:], whole]


def test_a_cursor_belongs_to_its_epoch():
    sampler, resumed = (SET_BY_THE_CALLER["ours"]() for _ in "ab")
    take(sampler, 5)
    state = sampler.state_dict()
    sampler.set_epoch(1)
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert resumed.state_dict() == {"yielded": 0, "epoch": 1}
    assert list(pickle.loads(pickle.dumps(resumed))) == list(resumed) == list(sampler)
    resumed.load_state_dict(state)
    indices = iter(resumed)
    resumed.set_epoch(1)
    assert list(indices) == list(sampler)


def test_torchdatas_loader_does_not_repeat_an_epoch_saved_at_its_short_last_batch():
    loader, resumed = (
        theirs.StatefulDataLoader(range(12), 5, sampler=SET_BY_THE_CALLER["ours"]()) for _ in "ab"
    )
    whole = take(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert [take(resumed), take(resumed)] == [[], whole]


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class KeepsGenerators:
    def state_dict(self):
        return {"states": (random.getstate(), np.random.get_state(), torch.get_rng_state())}

    def load_state_dict(self, state):
        setters = random.setstate, np.random.set_state, torch.set_rng_state
        for setter, value in zip(setters, state["states"], strict=True):
            setter(value)


class NoisyIndexed(KeepsGenerators, Indexed):
    def __getitem__(self, index):
        return draws()


class NoisyIterator(KeepsGenerators):
    def __iter__(self):
        return self

    def __next__(self):
        return draws()


class NoisyStream(IterableDataset):
    def __iter__(self):
        return NoisyIterator()


class AppliesItLater(KeepsGenerators, IterableDataset):
    loaded = None

    def load_state_dict(self, state):
        self.loaded = state

    def __iter__(self):
        if self.loaded:
            super().load_state_dict(self.loaded)
        return iter(draws, None)


class NoisySampler(KeepsGenerators):
    def __iter__(self):
        return iter(lambda: random.randrange(1000), None)


@pytest.mark.parametrize(
    "build",
    [
        lambda: StatefulDataLoader(NoisyIndexed(9)),
        lambda: StatefulDataLoader(NoisyStream()),
        lambda: StatefulDataLoader(AppliesItLater()),
        lambda: StatefulDataLoader(range(1000), 2, sampler=NoisySampler()),
    ],
)
def test_what_load_state_dict_does_to_a_global_generator_stands(build):
    loader, resumed = build(), build()
    take(batches := iter(loader), 2)
    state, rest = loader.state_dict(), take(batches, 4)
    resumed.load_state_dict(state)
    assert take(resumed, 4) == rest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_superseded_iterator_warns_once(workers):
    loader = StatefulDataLoader(range(9), num_workers=workers)
    take(early := iter(loader), 3)
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="made before load_state_dict") as caught:
        take(early, 2)
    assert [warning.filename.endswith("loading.py") for warning in caught] == [True]
    assert take(loader, 1) == [[3]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Indexed(11), {"batch_size": 3, "shuffle": True}),
        (Indexed(11), {"batch_sampler": [[0], [1, 2, 3], [4, 5], [6]]}),
        (Stream(22), {"batch_size": 3, "snapshot_every_n_steps": 4}),
    ],
)
def test_the_position_counts_what_was_delivered(dataset, options, workers):
    loader, resumed = (StatefulDataLoader(dataset, num_workers=workers, **options) for _ in "ab")
    assert loader.position == (0, 0, 0) and loader._iterator is None
    take(loader)
    assert loader.position == (1, 0, 0)
    samples = 0
    for step, batch in enumerate(loader, 1):
        samples += len(batch)
        resumed.load_state_dict(loader.state_dict())
        assert loader.position == resumed.position == (1, samples, step)
    iter(resumed)
    assert (resumed.position.epoch, resumed.position.samples) == (1, samples)


@dataclass
class Hiding(IterableDataset):
    inner: object

    def __iter__(self):
        return (sample for sample in self.inner)


@pytest.mark.parametrize(
    "dataset",
    [
        Hiding(Rewinding(4)),
        torch.utils.data.ChainDataset([Hiding(Rewinding(4))]),
        torch.utils.data.Subset(Remembering(4), [0]),
    ],
)
def test_a_wrapper_that_hides_a_state_warns_once(dataset):
    loader = StatefulDataLoader(dataset)
    with pytest.warns(UserWarning, match="hides the state of the Re") as caught:
        loader.state_dict(), loader.state_dict()
    assert len(caught) == 1


def test_a_transform_with_weights_is_no_hidden_state():
    dataset = Indexed(4)
    dataset.transform = torch.nn.Sequential(torch.nn.Linear(1, 1))
    with warnings.catch_warnings(action="error"):
        StatefulDataLoader(dataset).state_dict()
        StatefulDataLoader(Hiding(Rewinding(4)), replay=True).state_dict()


class Buffered(Stream):
    """Shuffles through a buffer with a global generator, and has a state that must not be used."""

    def __iter__(self):
        buffer = []
        for index in share(self.length):
            buffer.append(index)
            if len(buffer) == 6:
                yield buffer.pop(random.randrange(6))
        yield from buffer

    def state_dict(self):
        raise AssertionError

    load_state_dict = state_dict


@pytest.mark.parametrize("seeding", ["worker", "batch", "sample"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forking")
def test_a_replay_is_exact_and_collates_nothing_that_it_skips(workers, seeding, tmp_path):
    def collate(samples):
        with open(tmp_path / "collated", "a") as file:
            print(*samples, file=file)
        return samples, random.random() if workers else 0

    def run(stops):
        seed_all(0)
        batches, state = [], {}
        for steps in stops:
            (tmp_path / "collated").write_text("")
            options = {"num_workers": workers, "seeding": seeding, "snapshot_every_n_steps": 5}
            loader = StatefulDataLoader(Buffered(60), 3, collate_fn=collate, replay=True, **options)
            loader.load_state_dict(state)
            skipped = {str(index) for samples, _ in batches for index in samples}
            for step, batch in enumerate(loader, 1):
                # The training loop draws too.
                batches.append(batch), random.random()
                if step == steps:
                    break
            assert not skipped & set((tmp_path / "collated").read_text().split())
            state = loader.state_dict()
        return batches

    assert run([1, 3, 4, None]) == run([None])


class Walking(Indexed):
    """Each sample depends on all that were read before it, and there is no state."""

    total = 0

    def __getitem__(self, index):
        self.total = self.total * 3 % 1009 + index
        return index, self.total


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True, "snapshot_every_n_steps": 4},
        lambda: {"sampler": CountingSampler(30), "seeding": "sample"},
        lambda: {"sampler": torch.utils.data.RandomSampler(range(30))},
        lambda: {"sampler": StatefulDistributedSampler(range(30), 1, 0)},
    ],
)
@pytest.mark.parametrize("kind", [Walking, Remembering])
@pytest.mark.usefixtures("forking")
def test_a_replay_of_a_map_style_dataset_reads_what_was_read(kind, options, workers, tmp_path):
    def collate(samples):
        (tmp_path / f"collated-{samples[0][0]}").touch()
        return samples

    def run(stops):
        seed_all(0)
        batches, state = [], {}
        for steps in stops:
            loader = StatefulDataLoader(
                kind(30), 3, num_workers=workers, collate_fn=collate, replay=True, **options()
            )
            loader.load_state_dict(state)
            skipped = [tmp_path / f"collated-{batch[0][0]}" for batch in batches]
            for file in skipped:
                file.unlink(missing_ok=True)
            batches += take(loader, steps)
            assert not any(file.exists() for file in skipped)
            state = pickle.loads(pickle.dumps(loader.state_dict()))
        return batches

    assert run([0, 3, 2, None]) == run([None])


class FollowsItsEpoch(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(9), 9)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_is_of_the_saved_epoch(workers):
    loader, resumed = (
        StatefulDataLoader(FollowsItsEpoch(9), num_workers=workers, replay=True) for _ in "ab"
    )
    loader.dataset.set_epoch(4)
    take(batches := iter(loader), 3)
    state = loader.state_dict()
    resumed.load_state_dict(state)
    assert take(resumed) == take(batches)
    resumed.load_state_dict(state)
    resumed.dataset.set_epoch(0)
    with pytest.warns(UserWarning, match="saved in the dataset's epoch 4"):
        iter(resumed)
