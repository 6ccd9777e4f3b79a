"""A loader's state on other ranks, workers and batch sizes."""

import json
import random
from pathlib import Path

import pytest
import torch
from loading import (
    CountingSampler,
    Indexed,
    Remembering,
    Rewinding,
    Stream,
    get_globals,
    plain,
    seed_all,
    take,
)

from tensorkeep.data import StatefulDataLoader, StateMismatchError, _loader
from tensorkeep.data.sampler import StatefulDistributedSampler

GOLDEN = Path(__file__).with_name("golden")


def job(dataset, size, batch_size, state=None, seed=5, drop_last=False, **options):
    """A loader for each rank, each built with other global generators."""
    loaders = []
    for rank in range(size):
        seed_all(100 * size + rank)
        sampler = StatefulDistributedSampler(dataset, size, rank, seed=seed, drop_last=drop_last)
        loaders.append(StatefulDataLoader(dataset, batch_size, sampler=sampler, **options))
        loaders[-1].load_state_dict(state or {})
    return loaders


def set_epoch(loaders, epoch):
    for loader in loaders:
        loader.sampler.set_epoch(epoch)


def interleaved(shares):
    return [sample for samples in zip(*shares, strict=True) for sample in samples]


def read(loaders, steps=None):
    """The job's samples in the epoch's order. All ranks must have equally many."""
    shares = [take(loader, steps) for loader in loaders]
    if loaders[0].batch_size is not None:
        shares = [[sample for batch in share for sample in batch] for share in shares]
    return interleaved(shares)


def order(length, seed):
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.mark.parametrize(("seeds", "workers"), [(range(300), [0]), (range(6), [0, 1, 2])])
def test_an_epoch_has_every_sample_once_through_any_changes(seeds, workers):
    for seed in seeds:
        rng = random.Random(seed)
        length, drop_last = rng.randint(8, 90), rng.random() < 0.2
        seeding = rng.choice(["worker", "batch", "sample"])
        state, seen = None, []
        for steps in (*rng.choices(range(4), k=3), None):
            size, batch_size = rng.randint(1, 8 if workers == [0] else 3), rng.choice([None, 1, 3])
            options = {"num_workers": rng.choice(workers), "seeding": seeding}
            options["snapshot_every_n_steps"] = rng.choice([1, 2, None])
            loaders = job(range(length), size, batch_size, state, drop_last=drop_last, **options)
            if state is None:
                set_epoch(loaders, 2)
            else:
                assert loaders[-1].position[:2] == (2, min(len(seen), length)), seed
            seen += read(loaders, steps)
            state = json.loads(json.dumps(rng.choice(loaders).state_dict()))
            if state["_iterator_finished"]:
                break
        expected = order(length, 7)
        assert seen == (expected * 2)[: len(seen)], seed
        assert -8 * drop_last <= len(seen) - length < 8 * (not drop_last) + 1, seed

        loaders = job(range(length), 2, 4, state, seeding=seeding)
        assert loaders[0].position == (3, 0, 0)
        set_epoch(loaders, 3)
        assert read(loaders)[:length] == order(length, 8)


def noisy_job(size, state=None, **options):
    return job(Indexed(72, True), size, 24 // size, state, **SAMPLES_AS_THEY_ARE | options)


SAMPLES_AS_THEY_ARE = {"seeding": "sample", "collate_fn": list}


def test_seeding_by_sample_gives_the_same_global_batches_on_any_ranks():
    def two_epochs(loaders):
        first = read(loaders)
        set_epoch(loaders, 1)
        return first + read(loaders)

    expected = two_epochs(noisy_job(1))
    for field in (1, 2):
        assert len({sample[field] for sample in expected}) == 144
    saving = noisy_job(4)
    read(saving, 1)
    for size in (2, 3, 4, 6, 8):
        assert two_epochs(noisy_job(size)) == expected
        assert two_epochs(noisy_job(size, saving[3].state_dict())) == expected[24:]
    assert two_epochs(noisy_job(2, saving[1].state_dict(), num_workers=2)) == expected[24:]
    # Five ranks of three samples begin at a place that is no multiple of five.
    odd = job(Indexed(72, True), 5, 3, saving[0].state_dict(), **SAMPLES_AS_THEY_ARE)
    assert read(odd)[:48] == expected[24:72]
    late = noisy_job(2)
    set_epoch(late, 1)
    assert read(late) == expected[72:]
    assert read(noisy_job(1, seed=6))[0][1] != expected[0][1]


@pytest.mark.parametrize("dataset", [Indexed(12, True), Rewinding(12, True), Stream(12, True)])
def test_seeding_by_sample_without_a_distributed_sampler(dataset):
    def build(batch_size):
        seed_all(0)
        return StatefulDataLoader(dataset, batch_size, **SAMPLES_AS_THEY_ARE)

    loader, resumed = build(2), build(2)
    before = plain(get_globals())
    batches = iter(loader)
    first, state, rest = take(batches, 2), loader.state_dict(), take(batches)
    assert plain(get_globals()) == before
    assert take(build(12)) == [[sample for batch in first + rest for sample in batch]]
    resumed.load_state_dict(state)
    assert take(resumed) == rest
    assert take(resumed) == take(loader) != first + rest


def test_seeding_by_sample_reads_a_subset_one_sample_at_a_time():
    def run(size):
        subset = torch.utils.data.Subset(Indexed(12, True), range(12))
        return read(job(subset, size, 6 // size, **SAMPLES_AS_THEY_ARE))

    assert run(1) == run(3)

    class Whole(Indexed):
        def __getitems__(self, indices):
            return {"indices": indices}

    with pytest.raises(TypeError, match="must return a list of samples"):
        take(StatefulDataLoader(Whole(4), 2, seeding="sample"))


@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_ranks_that_resume_from_one_state_draw_different_numbers(seeding):
    options = {"num_workers": 1, "seeding": seeding, "collate_fn": list}
    saving = job(Indexed(12, True), 2, 2, **options)
    read(saving, 1)
    rest = read(job(Indexed(12, True), 2, 2, saving[0].state_dict(), **options))
    assert len({sample[1] for sample in rest}) == len(rest) == 8


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [
        (Remembering(12), {}, "Only a stateless dataset"),
        (Indexed(12), {"num_workers": 1, "in_order": False}, "in_order=False"),
    ],
)
def test_a_position_of_one_rank_alone_is_refused_elsewhere(dataset, options, reason):
    saving = job(dataset, 2, 2, **options)[0]
    take(saving, 1)
    with pytest.raises(StateMismatchError, match=f"world size is 2.*{reason}"):
        iter(job(dataset, 3, 2, saving.state_dict(), **options)[0])
    with pytest.warns(UserWarning, match="rank 1 is resuming from the loader state of rank 0"):
        iter(job(dataset, 2, 2, saving.state_dict(), **options)[1])
    saving = job(dataset, 2, 2, **options)[1]
    with pytest.raises(StateMismatchError, match="rank is 1, and the loader's is 0"):
        iter(job(dataset, 2, 2, saving.state_dict(), **options)[0])


class NamesItsRank(Rewinding):
    def state_dict(self):
        return {"at": self.at, "shares": [{"rank": 0}]}


def test_a_stream_belongs_to_its_rank(monkeypatch):
    def resume(dataset, size, rank, **options):
        monkeypatch.setattr(_loader, "process_group", lambda: (2, 0))
        loader = StatefulDataLoader(dataset, **options)
        take(loader, 1)
        monkeypatch.setattr(_loader, "process_group", lambda: (size, rank))
        loader.load_state_dict(loader.state_dict())
        return take(loader)

    with pytest.raises(StateMismatchError, match=r"world size is 2.*iterable dataset cannot"):
        resume(Stream(3), 3, 0)
    with pytest.raises(StateMismatchError, match="rank is 0"):
        resume(NamesItsRank(3), 2, 1)
    with pytest.warns(UserWarning, match="rank 1 is resuming.*replay=True"):
        assert resume(Rewinding(3), 2, 1) == [[1], [2]]
    with pytest.warns(UserWarning, match="rank 1 is resuming from the loader state of rank 0"):
        assert resume(Stream(3), 2, 1) == [[1], [2]]
    with pytest.warns(UserWarning, match="rank 1 is resuming"):
        resume(Indexed(3), 2, 1, sampler=CountingSampler(3))


@pytest.mark.parametrize(("name", "workers"), [("no workers", 0), ("workers", 2)])
def test_a_state_of_version_1_resumes_on_its_own_world_size_and_on_another(name, workers):
    golden = json.loads((GOLDEN / "state-1-distributed.json").read_text())[name]
    options = {"state": golden["state"], "seeding": "batch"}
    assert take(job(range(50), 4, 2, num_workers=workers, **options)[1]) == golden["rest"]
    assert read(job(range(50), 5, 3, **options))[:26] == order(50, 7)[24:]


def test_a_stream_resumes_from_version_1():
    golden = json.loads((GOLDEN / "state-1-stream.json").read_text())
    loader = StatefulDataLoader(Rewinding(20), 2, num_workers=2, seeding="batch")
    loader.load_state_dict(golden["state"])
    assert take(loader) == golden["rest"]


def test_only_a_shifted_share_needs_version_2():
    saving = job(range(50), 4, 2)
    read(saving, 3)
    for size, version in [(3, 1), (5, 2)]:
        loader = job(range(50), size, 2, saving[0].state_dict())[0]
        take(loader, 1)
        assert loader.state_dict()["_tensorkeep"]["version"] == version


def test_version_2_is_still_read():
    golden = json.loads((GOLDEN / "state-2.json").read_text())
    loaders = job(Indexed(50, True), 5, 2, golden["state"], **SAMPLES_AS_THEY_ARE)
    assert [[sample[0], round(sample[1], 6)] for sample in read(loaders)] == golden["rest"]
