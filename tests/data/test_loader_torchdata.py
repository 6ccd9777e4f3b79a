"""The loader and samplers against torchdata's."""

import io
import random

import pytest
import torch
import torchdata.stateful_dataloader as theirs
from loading import (
    INDEXED,
    Indexed,
    OwnIterator,
    Recipe,
    Stream,
    WithIterator,
    draw_recipe,
    get_globals,
    plain,
    seed_all,
    take,
)
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import sampler as their_samplers

import tensorkeep.data as ours
from tensorkeep.data import sampler as our_samplers

WORKERS = [0] * 60 + [1, 2, 2, 2, 2, 3] * 2


@pytest.mark.parametrize("seed", range(len(WORKERS)))
def test_the_stream_and_the_state_are_torchdatas(seed):
    recipe = draw_recipe(random.Random(seed), workers=WORKERS[seed])

    def run(library):
        loader = recipe.build(library)
        iterator = iter(loader)
        first, state = take(iterator, 1), plain(loader.state_dict())
        return [first + take(iterator), take(loader), take(loader)], state, plain(get_globals())

    (batches, state, after), expected = run(ours), run(theirs)
    assert (batches, after) == (expected[0], expected[2]), recipe
    assert state.pop("_tensorkeep")["version"] == 1
    # torchdata's saved lists go stale, and the distributed sampler's state lacks its epoch.
    if recipe.kind is not INDEXED[1] and recipe.order != "distributed":
        assert state == expected[1], recipe


@pytest.mark.parametrize("seed", range(len(WORKERS)))
def test_each_resumes_the_others_state(seed):
    rng = random.Random(seed)
    recipe = draw_recipe(
        rng,
        workers=WORKERS[seed],
        noisy=False,
        kinds=[Indexed, Indexed, Indexed, Stream, OwnIterator, WithIterator],
        orders=["sequential", "shuffle", "generator", "chained", "distributed"],
    )
    steps = rng.randint(1, 4)
    for writer, reader in [(ours, theirs), (theirs, ours)]:
        loader = recipe.build(writer)
        iterator = iter(loader)
        if len(take(iterator, steps)) < steps:
            continue
        file = io.BytesIO()
        torch.save(loader.state_dict(), file)
        resumed = recipe.build(reader, seed=1)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert take(resumed) == take(iterator), recipe
        if reader is ours and recipe.order != "generator":
            assert take(resumed) == take(loader), recipe


@pytest.mark.parametrize("order", ["shuffle", "generator", "distributed"])
@pytest.mark.parametrize("steps", [1, None])
def test_later_epochs_follow_from_a_torchdata_state(order, steps):
    recipe = Recipe(Indexed, 12, False, order, {"batch_size": 2})
    loader = recipe.build(theirs)
    iterator = iter(loader)
    take(iterator, steps)
    resumed = recipe.build(seed=1)
    resumed.load_state_dict(loader.state_dict())
    if steps:
        assert take(resumed) == take(iterator)
    assert take(resumed) == take(loader) != []


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_shuffled_and_sharded_alike(workers):
    def build(library):
        seed_all(0)
        pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
        return library.StatefulDataLoader(pipe, 2, shuffle=True, num_workers=workers)

    expected = take(build(theirs))
    assert sorted(index for batch in expected for index in batch) == list(range(20))
    loader = build(ours)
    assert take(loader, 3) == expected[:3]
    resumed = build(ours)
    seed_all(1)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == expected[3:]


@pytest.mark.parametrize("length", [1, 2, 623, 624, 625, 626, 300_001])
def test_permutations_and_generator_states_are_torchs(length):
    generator, expected = ours.Generator(2**40 + 7), torch.Generator().manual_seed(2**40 + 7)
    assert torch.equal(generator.get_state(), expected.get_state())
    sampler = our_samplers.RandomSampler(range(length), generator=generator)
    for _ in range(2):
        assert list(sampler) == torch.randperm(length, generator=expected).tolist()
        assert torch.equal(generator.get_state(), expected.get_state())


@pytest.mark.parametrize("length", [7, 2**28 - 1, 2**28, 2**32 - 1, 2**32, 2**40])
def test_draws_with_replacement_are_torchs(length):
    def run(samplers):
        seed_all(0)
        return list(samplers.RandomSampler(range(length), True, 70))

    assert run(our_samplers) == run(their_samplers)


def test_distributed_shares_are_torchdatas():
    rng = random.Random(0)
    for _ in range(200):
        replicas = rng.randint(1, 7)
        arguments = (range(rng.randint(1, 20)), replicas, rng.randrange(replicas))
        arguments += (rng.random() < 0.7, rng.randint(-5, 5), rng.random() < 0.5)
        mine = our_samplers.StatefulDistributedSampler(*arguments)
        reference = their_samplers.StatefulDistributedSampler(*arguments)
        mine.set_epoch(3)
        reference.set_epoch(3)
        batches = our_samplers.BatchSampler(mine, 3, False)
        assert list(batches) == list(their_samplers.BatchSampler(reference, 3, False))
        assert (list(mine), len(mine)) == (list(reference), len(reference))


def test_the_distributed_sampler_keeps_its_epoch_and_a_loaded_position():
    first, second, third = (our_samplers.StatefulDistributedSampler(range(9), 1, 0) for _ in "abc")
    first.set_epoch(4)
    iterator = iter(first)
    take(iterator, 2)
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == {"yielded": 2, "epoch": 4}
    third.load_state_dict({"yielded": 0, "epoch": 4, "NEXT_YIELDED": 2})
    assert list(second) == list(third) == list(iterator)
    assert len(list(second)) == 9
    for state in ({}, {"yielded": -1}):
        with pytest.raises(ValueError, match="Invalid state_dict"):
            first.load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": -1, "num_workers": 1},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "thread", "num_workers": 1},
        {"multiprocessing_context": 3, "num_workers": 1},
        {"dataset": Stream(3), "shuffle": True},
        {"dataset": Stream(3), "sampler": [0]},
        {"dataset": Stream(3), "batch_sampler": [[0]]},
        {"dataset": [], "shuffle": True},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_bad_arguments_raise_what_torchdata_raises(options):
    def error(library):
        with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
            iter(library.StatefulDataLoader(**{"dataset": Indexed(3)} | options))
        return caught.type

    assert error(ours) is error(theirs)


def test_it_is_a_torch_loader_with_readable_arguments():
    loader = ours.StatefulDataLoader(Indexed(5), batch_sampler=[[0, 1], [4]], pin_memory=True)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (loader.batch_size, len(loader)) == (None, 2)
    assert loader.collate_fn is torch.utils.data.default_collate
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 2
    if not torch.accelerator.is_available():
        with pytest.warns(UserWarning, match="pin_memory"):
            assert take(loader) == [[0, 1], [4]]


def test_state_dict_makes_the_iterator_that_iter_returns():
    loader = ours.StatefulDataLoader(Indexed(4), shuffle=True)
    state = loader.state_dict()
    first = take(loader)
    loader.load_state_dict(state)
    assert take(loader) == first
    loader.state_dict()
    loader._iterator = None
    assert len(take(loader)) == 4


def test_the_stateful_helpers():
    source, target = OwnIterator(3, at=2), OwnIterator(3)
    assert isinstance(source, ours.Stateful)
    assert ours.try_to_deserialize(target, ours.try_to_serialize(source)).at == 2
    assert ours.try_to_serialize([]) is None
    assert ours.try_to_deserialize([], {"at": 1}) == []
