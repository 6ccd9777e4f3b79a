"""`Checkpointer` under a process group."""

import collections
import json
import os
import pathlib
import random
import signal
import tarfile
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import outlive
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorkeep as tk
from tensorkeep import metrics
from tensorkeep.data import StatefulDataLoader
from tensorkeep.data.sampler import StatefulDistributedSampler
from tensorkeep.distributed import Writer
from tensorkeep.transforms import Encrypt, FloatPack

KEY = bytes(range(32))


class Factored(torch.optim.SGD):
    """Its state has another shape than its parameters."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            rows = parameter.grad.square()
            rows = rows.sum(1, keepdim=True) if rows.ndim == 2 else rows
            rows = self.state[parameter]["rows"] = rows + self.state[parameter].get("rows", 1)
            parameter -= 0.1 * parameter.grad / rows


OPTIMIZERS = {"ddp": torch.optim.AdamW, "fsdp": torch.optim.AdamW, "factored": Factored}


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def build(kind, seed):
    """The last layer has fewer rows than there are ranks, and the norm's buffers differ."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 2))
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
        model = model if kind == "ddp" else fully_shard(model, mesh=mesh())
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=0.1)
    samples = torch.arange(4 * 120.0).view(-1, 4).sin()
    sampler = StatefulDistributedSampler(samples, size, rank)
    for seed_globally in (torch.manual_seed, np.random.seed, random.seed):
        seed_globally(seed + rank)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "loader": StatefulDataLoader(samples, 4, sampler=sampler),
        "seen": 0.0,
        "best": np.full(2, seed),
    }


def train(state, batches, steps):
    for _ in range(steps):
        batch = next(batches) + random.random() + np.random.rand()
        state["optimizer"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["seen"] += float(batch.sum())


def gathered(state):
    parameters = list(state["model"].parameters())
    moments = [value for p in parameters for value in state["optimizer"].state[p].values()]
    tensors = (tensor.detach() for tensor in (*parameters, *moments))
    return [t.full_tensor() if isinstance(t, DTensor) else t.clone() for t in tensors]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def train_and_resume(rank, folder):
    for kind in OPTIMIZERS:
        state = build(kind, 0)
        batches = iter(state["loader"])
        with tk.Checkpointer(folder / kind, keep=2) as checkpoints:
            assert checkpoints.restore(state) is None
            for step in (1, 2, 3):
                train(state, batches, 1)
                future = checkpoints.save(step, state)
            tk.save(gathered(state), folder / f"{kind}-{rank}.pt")
            buffers = [buffer.clone() for buffer in state["model"].buffers()]
            train(state, batches, 3)
            assert future.result() == checkpoints.path(3)
            assert checkpoints.steps() == [2, 3]

        resumed = build(kind, 50)
        with tk.Checkpointer(folder / kind) as checkpoints:
            other = build(kind, 50)
            next(other["model"].children()).register_buffer("extra", torch.ones(1))
            with pytest.raises(tk.MismatchError, match="extra' is missing"):
                checkpoints.restore(other)
            assert checkpoints.restore(resumed) == 3
        assert_same(list(resumed["model"].buffers()), buffers)
        assert_same(gathered(resumed), torch.load(folder / f"{kind}-0.pt"))
        train(resumed, iter(resumed["loader"]), 3)
        # DistributedDataParallel regroups its gradients after a first step, and so sums anew.
        tolerance = {} if kind == "ddp" else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(gathered(resumed)[0], gathered(state)[0], **tolerance)
        assert resumed["seen"] == state["seen"] and resumed["best"].tolist() == [0, 0]


def resume_elsewhere(rank, folder):
    for saved, kind in [
        *zip(OPTIMIZERS, OPTIMIZERS, strict=True),
        ("ddp", "fsdp"),
        ("fsdp", "ddp"),
    ]:
        state = build(kind, 50)
        before = torch.get_rng_state()
        words = "by 3 ranks.*not restored: 'seen', the global generators.*running_mean"
        with tk.Checkpointer(folder / saved) as checkpoints, pytest.warns(match=words):
            assert checkpoints.restore(state) == 3
        assert_same(gathered(state), torch.load(folder / f"{saved}-0.pt"))
        assert torch.equal(torch.get_rng_state(), before)
        assert (state["seen"], state["scheduler"].last_epoch) == (0, 3)
        train(state, iter(state["loader"]), 1)


def test_training_resumes_exactly_and_on_other_world_sizes(launch, tmp_path):
    launch(3, train_and_resume, tmp_path)
    launch(2, resume_elsewhere, tmp_path)
    launch(1, resume_elsewhere, tmp_path)
    resume_elsewhere(0, tmp_path)

    step = tmp_path / "fsdp" / "step-000000003"
    assert sorted(os.listdir(step.parent)) == [".tensorkeep.lock", "step-000000002", step.name]
    state = build("fsdp", 50)
    with warnings.catch_warnings(action="ignore"):
        dcp.load({"model": state["model"]}, checkpoint_id=step)
    weights = torch.load(tmp_path / "fsdp-0.pt")[:6]
    assert_same([parameter.detach() for parameter in state["model"].parameters()], weights)
    assert tk.load(step)["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)

    with tk.Checkpointer(step.parent, keep=2) as checkpoints:
        checkpoints.save(4, {"alone": True}).result()
        assert checkpoints.steps() == [3, 4]


def grow(rank, folder):
    state = build("fsdp", 50)
    with tk.Checkpointer(folder / "run", keep=1) as checkpoints:
        with pytest.warns(match="not restored: the global"):
            assert checkpoints.restore(state) == 1
        assert_same(gathered(state), torch.load(folder / "expected.pt"))
        train(state, iter(state["loader"]), 1)
        checkpoints.save(2, state).result()
        assert checkpoints.steps() == [2]


def test_a_job_takes_over_from_one_process(launch, tmp_path):
    state = build("fsdp", 0)
    train(state, iter(state["loader"]), 1)
    with tk.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, state)
    tk.save(gathered(state), tmp_path / "expected.pt")
    launch(2, grow, tmp_path)


class Wrapped:
    """The way that torch's tutorials hand a model and its optimizer to a checkpoint."""

    def __init__(self, shape, split_tensors, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
        grid = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        if split_tensors:
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
            parallelize_module(self.model, grid["tensor"], plan)
        fully_shard(self.model, mesh=grid["data"] if split_tensors else grid)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def state_dict(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model_state_dict": weights, "optim_state_dict": moments}

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, **state)


def change_meshes(rank, folder):
    saved = Wrapped((2, 2), True, 0)
    saved.model(torch.ones(2, 4)).sum().backward()
    saved.optimizer.step()
    expected = gathered(vars(saved))
    with tk.Checkpointer(folder) as checkpoints:
        for step, split_tensors in enumerate((False, True)):
            checkpoints.save(step, {"app": saved})
            saved = Wrapped((2, 2), split_tensors, 1 + step)
            assert checkpoints.restore({"app": saved}) == step
            assert_same(gathered(vars(saved)), expected)
    # A save outlives the group that the training used.
    with tk.Checkpointer(folder) as checkpoints:
        future = checkpoints.save(2, {"app": saved})
        dist.destroy_process_group()
    assert os.path.isdir(future.result())


def test_two_dimensional_meshes(launch, tmp_path):
    launch(4, change_meshes, tmp_path)


def awkward(rank):
    almost = torch.zeros(100_000)
    almost[-1] = rank == 2
    shared = torch.arange(3)
    return {
        "replicated": torch.arange(1_000_000.0),
        "almost": almost,
        "ragged": [np.arange(rank), {"rank": rank}, (torch.tensor(1j).conj(), b"x")],
        "drifted": DTensor.from_local(torch.tensor([rank]), mesh(), [Replicate()]),
        "columns": distribute_tensor(torch.eye(2).bfloat16(), mesh(), [Shard(1)]),
        "shaped": torch.ones(1) if rank else {"a": torch.ones(1)},
        "names": {0: shared, "0": shared, "a.0": torch.ones(1), "a": [torch.zeros(1)], "none": {}},
        f"only-{rank}": torch.nn.Parameter(torch.ones(1)),
    }


def keep_what_differs(rank, folder):
    options = {"key": KEY, "transforms": [FloatPack(), Encrypt(KEY)], "keep": 1, "keep_best": 1}
    with tk.Checkpointer(folder / "secret", **options) as checkpoints:
        for step, score in ((1, 0.5), (2, 0.1), (3, 0.7), (3, 0.9)):
            checkpoints.save(step, {"at": torch.tensor(score)}, score=score)
        assert checkpoints.restore(state := {}) == 3 and state == {"at": torch.tensor(0.9)}
        assert (checkpoints.steps(), checkpoints.best_step()) == ([2, 3], 2)

    with tk.Checkpointer(folder / "run") as checkpoints:
        path = checkpoints.save(1, saved := awkward(rank)).result()
        state = {name: torch.zeros_like(saved[name]) for name in ("drifted", "columns")}
        checkpoints.restore(state)
    assert sum(file.stat().st_size for file in pathlib.Path(path).iterdir()) < 5_500_000
    for name in ("drifted", "columns"):
        assert torch.equal(state.pop(name).to_local(), saved.pop(name).to_local())
    assert state["names"][0] is state["names"]["0"]
    assert {key: repr(value) for key, value in state.items()} == {
        key: repr(value) for key, value in saved.items()
    }
    assert torch.equal(state["almost"], saved["almost"])

    torch.manual_seed(rank)
    with tk.Checkpointer(folder / "experts") as checkpoints:
        checkpoints.save(1, {"expert": nn.Linear(2, 2), "epoch": 4})
    with tk.Checkpointer(folder / f"own-{rank}", distributed=False) as checkpoints:
        assert checkpoints.save(rank, {}).result().endswith(".pt")


def test_values_that_differ_stay_with_their_ranks(launch, tmp_path):
    launch(3, keep_what_differs, tmp_path)
    checkpoints = tk.Checkpointer(tmp_path / "experts")
    state = {"expert": nn.Linear(2, 2), "epoch": 0}
    with pytest.raises(tk.MismatchError, match="'expert' holds weights"):
        checkpoints.restore(state)
    assert state["epoch"] == 0
    with pytest.warns(match="not restored: 'expert'"):
        checkpoints.restore(state, strict=False)
    assert state["epoch"] == 4
    with pytest.raises(tk.DecryptionKeyError):
        tk.Checkpointer(tmp_path / "secret").restore({})


def rows(value):
    full = torch.arange(3.0).view(3, 1).expand(3, 64) + value
    return {"rows": distribute_tensor(full.contiguous(), mesh(), [Shard(0)]), "step": value}


def damage_rank_two(path, value):
    pattern = torch.full((64,), value + 2.0).numpy().tobytes()
    (file,) = pathlib.Path(path).glob("__2_*")
    file.write_bytes(file.read_bytes().replace(pattern, bytes(len(pattern))))


def fall_back(rank, folder):
    def on_rank_zero(action, *args):
        dist.barrier()
        if rank == 0:
            action(*args)
        dist.barrier()

    with tk.Checkpointer(folder) as checkpoints:
        paths = {step: checkpoints.save(step, rows(step)).result() for step in (10, 20, 30, 40)}
        with pytest.raises(tk.CheckpointError, match="another Checkpointer"):
            tk.Checkpointer(folder).__enter__()

        state = rows(0) | ({"extra": 1} if rank == 1 else {})
        with pytest.raises(tk.MismatchError, match="'extra'"):
            checkpoints.restore(state)
        assert state["step"] == 0 and state["rows"].to_local()[0, 0] == rank

        on_rank_zero(os.unlink, f"{paths[40]}/.metadata")
        on_rank_zero(lambda: next(pathlib.Path(paths[30]).glob("__1_*")).unlink())
        on_rank_zero(damage_rank_two, paths[20], 20)
        state = rows(0)
        with pytest.warns(match="resuming step 10") as caught:
            assert checkpoints.restore(state) == 10
        assert len(caught) == 3 and "on rank 2" in str(caught[2].message)
        assert state["step"] == 10 and state["rows"].to_local()[0, 0] == 10 + rank

        on_rank_zero(damage_rank_two, paths[10], 10)
        with pytest.raises(tk.CorruptCheckpointError, match="none of its 4"):
            checkpoints.restore(state := rows(0))
        assert state["step"] == 0 and state["rows"].to_local()[0, 0] == rank

        with pytest.raises(tk.UnsavableValueError, match="'bad'"):
            checkpoints.save(50, {"bad": (lambda: 0) if rank == 2 else 0})
            checkpoints.wait()
        checkpoints.save(50 + (rank == 1), rows(50))
        with pytest.raises(tk.CheckpointError, match="same calls"):
            checkpoints.wait()
        checkpoints.save(60, rows(60)).result()
        assert checkpoints.steps() == [10, 20, 30, 40, 60]

    with tk.Checkpointer(folder, handle_sigterm=True) as checkpoints:
        assert not checkpoints.stop_requested
        if rank == 1:
            signal.raise_signal(signal.SIGTERM)
        assert checkpoints.stop_requested


def test_ranks_fail_and_fall_back_together(launch, tmp_path):
    launch(3, fall_back, tmp_path)


def save_and_fail(rank, folder, victim, moment):
    def fail(*_):
        if moment == "full":
            raise OSError("the disk is full")
        os.kill(os.getpid(), signal.SIGKILL)

    checkpoints = tk.Checkpointer(folder / "run", keep=1)
    checkpoints.save(1, rows(1)).result()
    state = rows(2)
    dist.barrier()
    if rank == victim and moment == "leaves":
        checkpoints.close()
    else:
        if rank == victim:
            setattr(Writer, "finish" if moment == "commit" else "_write", fail)
        # The step is the same when rank 0 dies, so that save was to replace the only checkpoint.
        checkpoints.save(2 if victim else 1, state)
        with pytest.raises((tk.CheckpointError, OSError), match=f"rank {victim}|disk is full"):
            checkpoints.wait()
    outlive(folder, rank, 3 if moment in ("full", "leaves") else 2)


@pytest.mark.parametrize(
    ("victim", "moment"), [(2, "write"), (0, "commit"), (1, "full"), (1, "leaves")]
)
def test_a_lost_rank_is_an_error_on_all_others(launch, tmp_path, victim, moment):
    killed = victim if moment in ("write", "commit") else None
    launch(3, save_and_fail, tmp_path, victim, moment, killed=killed)
    with tk.Checkpointer(tmp_path / "run") as checkpoints:
        assert checkpoints.restore(state := {}, generators=False) == 1
    assert state["rows"][:, 0].tolist() == [1, 2, 3]
    assert sorted(os.listdir(tmp_path / "run")) == [".tensorkeep.lock", "step-000000001"]


def ask_a_rank_that_left(rank, folder):
    with tk.Checkpointer(folder, handle_sigterm=True) as checkpoints:
        if rank == 0:
            with pytest.raises(tk.CheckpointError, match="died, left"):
                assert not checkpoints.stop_requested


def test_the_flag_of_a_lost_rank_is_an_error(launch, tmp_path):
    launch(2, ask_a_rank_that_left, tmp_path)


class Holder:
    def __init__(self, rank):
        self.model = nn.BatchNorm1d(2)
        self.model.running_mean += 1 + rank
        self.model.register_buffer("edges", torch.eye(2).to_sparse())

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


def save_a_holder(rank, folder):
    with tk.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"app": Holder(rank)})
    # A closed Checkpointer still restores, as it does in one process.
    checkpoints.restore({"app": (holder := Holder(7))})
    assert holder.model.running_mean.tolist() == [1 + rank] * 2


def test_buffers_in_a_wrapper_follow_to_another_world_size(launch, tmp_path):
    launch(2, save_a_holder, tmp_path)
    with pytest.warns(match="rank 0's: 'app.running_mean'"):
        tk.Checkpointer(tmp_path).restore({"app": (holder := Holder(7))})
    assert holder.model.running_mean.tolist() == [1, 1]


def save_any_keys(rank, folder):
    state = {
        "texts": {"x" * 5000: 1, "y" * 5000: torch.ones(1), "\ud800": torch.zeros(1)},
        "vocabulary": {str(number): number for number in range(20_000)},
    }
    with tk.Checkpointer(folder) as checkpoints:
        path = checkpoints.save(1, state).result()
        checkpoints.restore(restored := {})
    assert restored == state
    assert sum(file.stat().st_size for file in pathlib.Path(path).iterdir()) < 1_000_000


def test_keys_may_be_many_or_long(launch, tmp_path):
    launch(2, save_any_keys, tmp_path)


def prune_beside_own_files(rank, folder):
    metrics.configure(metrics.JsonLinesMetricHandler(folder / "metrics"))
    with tk.Checkpointer(folder, keep=1, transforms=[FloatPack()]) as checkpoints:
        first = pathlib.Path(checkpoints.save(1, {"w": torch.ones(100_000)}).result())
        (first / "config.json").touch()
        checkpoints.save(2, {}).result()
        assert checkpoints.steps() == [2] and os.listdir(first) == ["config.json"]


def test_a_job_prunes_only_its_own_files_and_reports_each_save_once(launch, tmp_path):
    launch(1, prune_beside_own_files, tmp_path)
    values = collections.defaultdict(list)
    for record in map(json.loads, (tmp_path / "metrics").read_text().splitlines()):
        values[record["name"]].append(record["value"])
    assert len(values["save.bytes"]) == len(values["save.stall.ms"]) == 2
    assert values["save.bytes"][0] > 400_000 and values["save.compression.ratio"][0] > 1.2


def golden_state(rank, scale):
    weights = torch.arange(6.0).view(3, 2) * scale
    return {
        "weights": distribute_tensor(weights, mesh(), [Shard(0)]),
        "counts": np.arange(3) * scale,
        "own": {"rank": rank * scale, "noise": torch.tensor([rank * scale])},
    }


def restore_golden(rank, folder):
    state, expected = golden_state(rank, 0), golden_state(rank, 2)
    assert tk.Checkpointer(folder).restore(state) == 7
    assert torch.equal(state.pop("weights").to_local(), expected.pop("weights").to_local())
    assert repr(state) == repr(expected)
    assert random.random() == random.Random(rank).random()


def test_the_first_layout_still_restores(launch, tmp_path):
    with tarfile.open(pathlib.Path(__file__).with_name("golden-layout-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    launch(2, restore_golden, tmp_path)


def test_folders_of_other_software_are_never_pruned(tmp_path):
    tk.save({"w": torch.ones(1)}, tmp_path / "step-000000002", format="dcp")
    (tmp_path / "step-000000003").mkdir()
    (tmp_path / "step-000000003" / "notes.txt").touch()
    with tk.Checkpointer(tmp_path, keep=1) as checkpoints:
        with pytest.warns(match="will prefer"):
            checkpoints.save(1, {})
        with pytest.warns(match="resuming step 1"):
            checkpoints.restore({})
        checkpoints.save(4, {}).result()
        assert checkpoints.steps() == [2, 4]
    assert (tmp_path / "step-000000003" / "notes.txt").exists()


def test_a_newer_layout_is_refused_and_not_skipped(tmp_path):
    with tk.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {})
    newer = {"__tensorkeep__": {"manifest": {"layout": 2}}}
    tk.save(newer, tmp_path / "step-000000002", format="dcp")
    with pytest.raises(tk.UnsupportedFormatError, match="layout 2; upgrade"):
        tk.Checkpointer(tmp_path).restore({})


def ask_and_close(rank, folder):
    for turn in range(30):
        with tk.Checkpointer(folder, handle_sigterm=True) as checkpoints:
            if turn % 2 and rank == 1:
                signal.raise_signal(signal.SIGTERM)
            assert checkpoints.stop_requested == bool(turn % 2)


def test_closing_right_after_a_question_to_all_ranks_does_not_hang(launch, tmp_path):
    launch(2, ask_and_close, tmp_path)
