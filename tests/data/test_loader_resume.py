"""A resumed loader against an unbroken one."""

import json
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from loading import (
    FOREIGN_ORDERS,
    ORDERS,
    STREAMS,
    Indexed,
    Recipe,
    Remembering,
    Stream,
    draw_recipe,
    get_globals,
    plain,
    seed_all,
    set_globals,
    take,
)

from tensorkeep.data import StatefulDataLoader, StateMismatchError
from tensorkeep.data.sampler import StatefulDistributedSampler

EPOCHS = 3


def train(recipe, stops=(), *, restore_globals=True, workers=None):
    """Every batch and end of an epoch, with a restart before each event numbered in `stops`."""
    loader, iterator, epoch, events = recipe.build(), None, 0, []
    while epoch < EPOCHS:
        for _ in range(stops.count(len(events))):
            state, states = loader.state_dict(), get_globals()
            json.dumps(state["_tensorkeep"], allow_nan=False)
            changes = {"num_workers": next(workers)} if workers else {}
            loader = recipe.build(seed=len(events) + 1, **changes)
            loader.load_state_dict(state)
            if restore_globals:
                set_globals(states)
            # Also in the middle of an epoch, so that a state is taken just after a resume.
            iterator = None if iterator is None else iter(loader)
        if iterator is None:
            if hasattr(loader.sampler, "set_epoch") and recipe.order == "distributed":
                loader.sampler.set_epoch(epoch)
            iterator = iter(loader)
        batch = plain(next(iterator, None))
        if batch is None:
            iterator, epoch = None, epoch + 1
        # The model's own draw shows whether the loader has shifted the global generator.
        events.append((batch, torch.rand(1).item() if restore_globals else None))
    return events


def draw_stops(rng, events):
    ends = [at for at, (batch, _) in enumerate(events) if batch is None]
    edges = [0, *ends, *(at + 1 for at in ends)]
    return [rng.choice(edges), rng.choice(edges), *rng.choices(range(len(events)), k=2)]


def check_resumes(seed, workers):
    rng = random.Random(seed)
    recipe = draw_recipe(rng, workers=workers, orders=ORDERS + FOREIGN_ORDERS)
    by_batch = rng.random() < 0.25
    if by_batch:
        recipe.options["seeding"] = "batch"
    unbroken = train(recipe, restore_globals=not by_batch)
    stops = draw_stops(rng, unbroken)
    assert train(recipe, stops, restore_globals=not by_batch) == unbroken, (recipe, stops)


def test_resumes_without_workers_are_exact():
    for seed in range(300):
        check_resumes(seed, workers=0)


@pytest.mark.parametrize("seed", range(24))
def test_resumes_with_workers_are_exact(seed):
    check_resumes(seed, workers=1 + seed % 3)


@pytest.mark.parametrize("kind", STREAMS)
def test_a_worker_that_has_ended_stays_ended(kind):
    options = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    recipe = Recipe(kind, 14, True, "sequential", options)
    assert train(recipe, [1, 1, 2, 3, 5, 6, 7]) == train(recipe)


@pytest.mark.parametrize("order", ["shuffle", "generator", "distributed", "torch"])
def test_seeding_by_batch_does_not_depend_on_the_workers(order):
    options = {"batch_size": 2, "seeding": "batch", "snapshot_every_n_steps": 3}
    recipe = Recipe(Indexed, 20, True, order, options)
    unbroken = train(recipe, restore_globals=False)
    noise = [batch[1][0] for batch, _ in unbroken if batch]
    assert len(set(noise)) == len(noise)
    workers = iter([2, 0, 3, 1])
    assert train(recipe, [1, 5, 7, 11], restore_globals=False, workers=workers) == unbroken


def test_seeding_by_batch_leaves_the_global_generators_alone():
    loader = StatefulDataLoader(Indexed(8, noisy=True), 2, shuffle=True, seeding="batch")
    before = plain(get_globals())
    assert take(loader) != take(loader)
    assert plain(get_globals()) == before


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("kind", "order"), [(Indexed, "torch"), (Stream, "sequential")])
def test_a_resume_neither_sets_nor_draws_from_the_global_generators(kind, order, workers):
    recipe = Recipe(kind, 20, True, order, {"num_workers": workers})
    loader = recipe.build()
    take(loader, 3)
    resumed = recipe.build(seed=5)
    before = plain(get_globals())
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)
    assert plain(get_globals()) == before


def test_a_generator_covers_the_seeds_of_later_workers():
    recipe = Recipe(Indexed, 10, True, "generator", {"batch_size": 2, "num_workers": 2})
    assert train(recipe, [2], restore_globals=False) == train(recipe, restore_globals=False)


class Uneven(Indexed):
    def __getitem__(self, index):
        time.sleep(0.05 if index % 10 == 0 else 0)
        return index


class UnevenStream(Stream):
    def __iter__(self):
        return (Uneven(0)[index] for index in super().__iter__())


@pytest.mark.parametrize("dataset", [Uneven(30), UnevenStream(30)])
def test_out_of_order_resumes_neither_repeat_nor_lose(dataset):
    def build():
        return StatefulDataLoader(dataset, None, num_workers=2, in_order=False)

    seen, state = [], {}
    for count in (4, 1, 7, None):
        loader = build()
        loader.load_state_dict(state)
        seen += take(loader, count)
        state = loader.state_dict()
    in_order = take(StatefulDataLoader(dataset, None, num_workers=2))
    assert seen != in_order
    assert sorted(seen) == sorted(in_order)


class Failing(Indexed):
    def __getitem__(self, index):
        if index == 2:
            raise KeyError(index)
        return index


@pytest.mark.parametrize("interval", [1, 3, None])
def test_a_resume_after_a_skipped_error_goes_on_from_the_right_batch(interval):
    def build():
        return StatefulDataLoader(Failing(9), None, num_workers=2, snapshot_every_n_steps=interval)

    loader, resumed = build(), build()
    iterator = iter(loader)
    assert take(iterator, 2) == [0, 1]
    with pytest.raises(KeyError):
        next(iterator)
    assert take(iterator, 2) == [3, 4]
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(iterator) == [5, 6, 7, 8]


class Tallying(Indexed):
    def __init__(self):
        super().__init__(12)
        self.array, self.tensor = np.zeros(1 << 18), torch.zeros(1 << 18, dtype=torch.bfloat16)
        self.blob = bytes(1 << 20)
        self.keys = {}

    def __getitem__(self, index):
        self.array[index * 1000] = self.tensor[index * 1000] = 1
        self.keys = {index: index}
        return index

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("workers", [0, 1])
def test_state_changed_in_place_is_saved_as_of_the_delivered_batch(workers):
    loader = StatefulDataLoader(Tallying(), None, num_workers=workers)
    states = [loader.state_dict() for _ in loader]
    for index, state in enumerate(states):
        holder = state["_snapshot"]["_worker_snapshots"]["worker_0"] if workers else state
        saved = holder["dataset_state"]
        assert saved["array"].sum() == saved["tensor"].sum() == index + 1
        assert saved["tensor"].dtype == torch.bfloat16
        assert (saved["keys"], saved["blob"]) == ({index: index}, bytes(1 << 20))


def test_only_the_changes_of_a_state_travel():
    from tensorkeep.data._pickling import DeltaWriter

    dataset, writer = Tallying(), DeltaWriter()
    dataset.names = [f"file-{number}" for number in range(50_000)]
    assert len(writer.delta(dataset.state_dict())) > 3_000_000
    dataset[7]
    dataset.names[10] = "a longer name than before"
    assert len(writer.delta(dataset.state_dict())) < 2000


def test_a_state_can_be_loaded_twice():
    loader = StatefulDataLoader(Remembering(6), 2)
    take(loader, 1)
    state = loader.state_dict()
    loader.load_state_dict(state)
    first = take(loader)
    loader.load_state_dict(state)
    assert take(loader) == first


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"batch_size": 3}, "batch size is 2, and the loader's is 3"),
        ({"dataset": Indexed(11)}, "dataset length is 10, and the loader's is 11"),
        ({"dataset": Stream(10)}, "kind of dataset is 'map-style'"),
        ({"num_workers": 1}, "num_workers is 0, and the loader's is 1"),
        ({"sampler": StatefulDistributedSampler(range(10), 2, 0)}, "world size is 1"),
        ({"shuffle": True}, "another kind of sampler"),
        ({"seeding": "batch"}, "seeding is 'worker'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(changes, reason):
    options = {"dataset": Indexed(10), "batch_size": 2}
    loader = StatefulDataLoader(**options | changes)
    loader.load_state_dict(StatefulDataLoader(**options).state_dict())
    with pytest.raises(StateMismatchError, match=reason):
        iter(loader)


def test_other_dictionaries_and_versions_are_refused():
    loader = StatefulDataLoader(Indexed(4))
    newer = loader.state_dict()
    newer["_tensorkeep"]["version"] = 2
    for state, reason in [({"step": 1}, "not a loader's state"), (newer, "version 2")]:
        loader.load_state_dict(state)
        with pytest.raises(StateMismatchError, match=reason):
            iter(loader)


def test_a_stream_that_has_become_shorter_is_refused():
    loader, shorter = StatefulDataLoader(Stream(9)), StatefulDataLoader(Stream(3))
    take(loader, 5)
    shorter.load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError, match="now ends after 3"):
        iter(shorter)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Indexed(4), Stream(4)])
def test_an_empty_pass_warns(dataset, workers):
    loader = StatefulDataLoader(dataset, 2, num_workers=workers)
    first = take(loader, 2)
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="this pass is empty") as caught:
        assert take(loader) == []
    assert sum("pass is empty" in str(warning.message) for warning in caught) == 1
    assert take(loader) == first


GOLDEN = Path(__file__).with_name("golden")
GOLDEN_LOADERS = {
    "worker": lambda: StatefulDataLoader(Indexed(12, True), 2, shuffle=True, num_workers=1),
    "batch": lambda: StatefulDataLoader(Indexed(12, True), 2, seeding="batch"),
}


def rounded(batches):
    """The last bits of a normal draw depend on the CPU."""
    return [[indices, np.round(noise[:2], 6).tolist()] for indices, *noise in batches]


@pytest.mark.parametrize("seeding", GOLDEN_LOADERS)
def test_version_1_is_still_read_and_written(seeding):
    golden = json.loads((GOLDEN / f"state-1-{seeding}.json").read_text())
    seed_all(0)
    loader = GOLDEN_LOADERS[seeding]()
    loader.load_state_dict(golden["state"])
    iterator = iter(loader)
    assert plain(loader.state_dict()) == golden["state"]
    assert rounded(take(iterator)) == golden["rest"]


@pytest.mark.parametrize("changes", [{"seed": 1}, {"shuffle": False}])
def test_another_order_of_a_distributed_sampler_is_refused(changes):
    loader, other = (
        StatefulDataLoader(range(8), sampler=StatefulDistributedSampler(range(8), 2, 0, **options))
        for options in ({}, changes)
    )
    other.load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError, match="sampler's seed is 0"):
        iter(other)


def test_a_stream_may_refuse_its_length_in_any_way():
    class Unmeasured(Stream):
        def __len__(self):
            raise OSError

    assert take(iter(StatefulDataLoader(Unmeasured(2), None))) == [0, 1]


class Sparing(Indexed):
    """Draws rarely. Every other normal draw only uses up a spare value."""

    def __getitem__(self, index):
        draws = [lambda: random.gauss(0, 1), np.random.randn, lambda: torch.randn(1).item(), float]
        return draws[index % 4]()


def test_a_draw_that_changes_little_of_a_generator_is_not_missed():
    loader = StatefulDataLoader(Sparing(12), None, num_workers=1)
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
    for step in (1, 4, 5, 6, 7, 8):
        loader.load_state_dict(states[step - 1])
        assert take(loader) == list(batches[step:])


class LazyEpochSampler:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(12), 12)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_sampler_without_state_gets_its_epoch_back(workers, lazy):
    def build():
        sampler = (
            LazyEpochSampler() if lazy else torch.utils.data.DistributedSampler(range(12), 1, 0)
        )
        return StatefulDataLoader(range(12), 2, sampler=sampler, num_workers=workers)

    def rest(batches):
        return [batch.tolist() for batch in batches]

    loader, resumed = build(), build()
    loader.sampler.set_epoch(3)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert rest(resumed) == rest(batches)

    # After a finished pass, the caller's choice holds.
    resumed.load_state_dict(loader.state_dict())
    for each in (loader, resumed):
        each.sampler.set_epoch(7)
    assert rest(resumed) == rest(loader)
