"""The loader with streams of `datasets`, and under accelerate's `prepare`."""

import copy
import warnings

import accelerate
import datasets
import pytest
import torch
import torchdata.stateful_dataloader as theirs
from datasets.distributed import split_dataset_by_node
from loading import take

from tensorkeep.data import IterableDataset, StatefulDataLoader, StateMismatchError


def rows(length=16):
    return datasets.Dataset.from_dict({"i": list(range(length))}).to_iterable_dataset(4)


def shuffled():
    return rows(40).shuffle(seed=1, buffer_size=8)


class Forwarding(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


class ForwardingLate(Forwarding):
    loaded = None

    def __iter__(self):
        if self.loaded:
            self.stream.load_state_dict(self.loaded)
        self.loaded = None
        yield from self.stream

    def load_state_dict(self, state):
        self.loaded = state


def loader_of(dataset, workers, **options):
    options |= {"num_workers": workers, "persistent_workers": workers > 0}
    return StatefulDataLoader(dataset, 2, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "build",
    [rows, lambda: Forwarding(rows()), lambda: ForwardingLate(rows())],
    ids=["bare", "wrapped", "late"],
)
@pytest.mark.parametrize("steps", [0, 1, 5, None])
def test_a_loaded_state_affects_one_epoch(build, workers, steps):
    loader, resumed = loader_of(build(), workers), loader_of(build(), workers)
    whole = take(loader)
    # In a second epoch, a stream that has not run yet still holds the first one's end.
    take(loader, steps)
    resumed.load_state_dict(loader.state_dict())
    assert [take(resumed) for _ in range(3)] == [whole[steps:], whole, whole]


def test_a_pass_that_is_broken_off_does_not_leave_its_state_behind():
    loader = loader_of(Forwarding(rows()), 0)
    first = take(loader, 3)
    loader.load_state_dict(loader.state_dict())
    take(loader, 1)
    assert take(loader, 3) == first


def test_a_state_that_the_user_gave_the_stream_stands():
    stream, resumed = rows(), rows()
    take(stream, 6)
    resumed.load_state_dict(stream.state_dict())
    assert take(loader_of(resumed, 0), 1) == [{"i": [6, 7]}]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("build", "replay"), [(rows, False), (shuffled, True)])
def test_a_stream_gets_its_epoch_back(build, replay, workers):
    loader, resumed = (loader_of(build(), workers, replay=replay) for _ in "ab")
    loader.dataset.set_epoch(3)
    take(batches := iter(loader), 3)
    with warnings.catch_warnings(action="error"):
        resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(batches)
    assert take(resumed) == take(loader)


@pytest.mark.parametrize(
    "build",
    [
        shuffled,
        lambda: Forwarding(shuffled()),
        lambda: datasets.interleave_datasets([rows(), shuffled()]).map(dict),
    ],
)
def test_a_shuffle_buffer_warns_once_and_a_replay_can_still_resume_it(build):
    loader, resumed = loader_of(build(), 0), loader_of(build(), 0, replay=True)
    take(batches := iter(loader), 3)
    with pytest.warns(UserWarning, match="shuffle buffer.*replay=True") as caught:
        loader.state_dict()
        resumed.load_state_dict(loader.state_dict())
    assert len(caught) == 1
    assert take(resumed) == take(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_resumes_torchdatas_state_of_a_shuffled_stream(workers):
    loader = theirs.StatefulDataLoader(shuffled(), 2, num_workers=workers)
    take(batches := iter(loader), 3)
    resumed = loader_of(shuffled(), workers, replay=True)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(batches)


@pytest.mark.parametrize(("rank", "size", "reason"), [(0, 2, "rank is 1"), (1, 4, "size is 2")])
def test_another_share_of_a_stream_is_refused(rank, size, reason):
    loader = loader_of(split_dataset_by_node(rows(), rank, size), 0)
    loader.load_state_dict(loader_of(split_dataset_by_node(rows(), 1, 2), 0).state_dict())
    with pytest.raises(StateMismatchError, match=reason):
        iter(loader)


def test_equal_shares_of_a_stream_all_resume_from_rank_0():
    first, second = (loader_of(split_dataset_by_node(rows(), rank, 2), 0) for rank in (0, 1))
    whole = take(second)
    take(first, 3)
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="rank 1 is resuming"):
        assert take(second) == whole[3:]


def prepared(kind, workers=0, **options):
    torch.manual_seed(0)
    config = accelerate.DataLoaderConfiguration(data_seed=1, **options)
    loader = kind(range(11), 2, shuffle=True, num_workers=workers)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seedable", [False, True])
def test_accelerate_makes_of_ours_what_it_makes_of_torchdatas(seedable, workers):
    def run(kind):
        options = {"use_stateful_dataloader": True, "use_seedable_sampler": seedable}
        loader = prepared(kind, workers, **options)
        first = take(loader)
        take(batches := iter(loader), 2)
        state, rest = copy.deepcopy(loader.state_dict()), take(batches)
        resumed = prepared(kind, workers, **options)
        resumed.load_state_dict(state)
        assert take(resumed) == rest
        return first, rest, take(resumed)

    assert run(StatefulDataLoader) == run(theirs.StatefulDataLoader)


def test_accelerate_still_seeds_a_loader_that_keeps_no_state():
    kinds = StatefulDataLoader, torch.utils.data.DataLoader
    ours, torchs = (take(prepared(kind, use_seedable_sampler=True)) for kind in kinds)
    assert ours == torchs
