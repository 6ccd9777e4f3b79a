"""The Checkpointer carries a loader through changes of world size."""

import copy
import json
import os
import random

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.data import IterableDataset, StatefulDataLoader, StateMismatchError
from tensorkeep.data.sampler import StatefulDistributedSampler

LENGTH, GLOBAL_BATCH, EPOCHS = 60, 12, 2


class Augmented:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return [index, random.random(), torch.rand(()).item()]


class Counting(IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def build(size, rank, workers=0):
    sampler = StatefulDistributedSampler(Augmented(), size, rank, seed=3)
    options = {"num_workers": workers, "collate_fn": list, "seeding": "sample"}
    return StatefulDataLoader(Augmented(), GLOBAL_BATCH // size, sampler=sampler, **options)


def batches_of(loader):
    for epoch in range(loader.position.epoch, EPOCHS):
        loader.sampler.set_epoch(epoch)
        yield from loader


def train(rank, folder, last_step):
    size = dist.get_world_size()
    random.seed(rank), torch.manual_seed(rank)
    loader = build(size, rank, workers=size % 2)
    state = {"data": {"train": loader}, "stream": StatefulDataLoader(Counting())}
    with tk.Checkpointer(folder / "run") as checkpoints:
        if size == 4:
            step = 0
        else:
            with pytest.warns(match="not restored: 'stream', the global generators"):
                step = checkpoints.restore(state)
        for batch in batches_of(loader):
            step += 1
            (folder / f"batch-{step:02}-{rank}").write_text(json.dumps(batch))
            if step == last_step:
                checkpoints.save(step, state)
                break

    states = [None] * size
    dist.all_gather_object(states, state["stream"].state_dict())
    state["stream"].load_state_dict(states[rank - 1])
    complaint = pytest.warns if rank == 1 else pytest.raises
    with complaint(
        UserWarning if rank == 1 else StateMismatchError, match="the state that it saved"
    ):
        iter(state["stream"])


def test_four_ranks_then_three_then_two_see_the_batches_of_one(launch, tmp_path):
    for size, last_step in [(4, 2), (3, 7), (2, None)]:
        launch(size, train, tmp_path, last_step)
    expected = list(batches_of(build(1, 0)))
    assert len(list(tmp_path.glob("batch-*"))) == 2 * 4 + 5 * 3 + 3 * 2
    for step, batch in enumerate(expected, 1):
        shares = [json.loads(f.read_text()) for f in sorted(tmp_path.glob(f"batch-{step:02}-*"))]
        assert [sample for samples in zip(*shares, strict=True) for sample in samples] == batch

    alone = build(1, 0)
    with tk.Checkpointer(tmp_path / "run") as checkpoints, pytest.warns(match="'stream'"):
        assert checkpoints.restore({"data": {"train": alone}}) == 7
    assert list(batches_of(alone)) == expected[7:]


def take_over(rank, folder):
    loader = build(2, rank)
    with tk.Checkpointer(folder) as checkpoints, pytest.warns(match="not restored: the global"):
        checkpoints.restore({"loader": loader})
    assert list(loader) == [batch[rank::2] for batch in build(1, 0)][1:]


def test_a_job_takes_over_the_loader_of_one_process(launch, tmp_path):
    loader = build(1, 0)
    next(iter(loader))
    with tk.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"loader": loader})
    launch(2, take_over, tmp_path)


def prepare_on_ranks(rank):
    import accelerate
    import torchdata.stateful_dataloader as theirs

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")

    def prepared(kind, workers, seedable):
        torch.manual_seed(0)
        config = accelerate.DataLoaderConfiguration(
            use_stateful_dataloader=True, use_seedable_sampler=seedable, data_seed=1
        )
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        assert accelerator.num_processes == 2
        return accelerator.prepare(kind(range(24), 2, shuffle=True, num_workers=workers))

    def epoch(*settings):
        loader, resumed = prepared(*settings), prepared(*settings)
        batches = iter(loader)
        first = [next(batches).tolist() for _ in range(2)]
        resumed.load_state_dict(copy.deepcopy(loader.state_dict()))
        rest = [batch.tolist() for batch in batches]
        return first + rest, [batch.tolist() for batch in resumed] == rest

    for workers, seedable in [(0, False), (1, False), (0, True), (1, True)]:
        batches, is_exact = epoch(StatefulDataLoader, workers, seedable)
        their_batches, theirs_is_exact = epoch(theirs.StatefulDataLoader, workers, seedable)
        assert is_exact >= theirs_is_exact and (is_exact or workers)
        assert batches == their_batches or seedable
        shares = [None, None]
        dist.all_gather_object(shares, batches)
        assert sorted(torch.tensor(shares).flatten().tolist()) == list(range(24))


def test_accelerate_shards_and_resumes_the_loader_on_two_ranks(launch):
    launch(2, prepare_on_ranks)
