"""A job whose steps are deltas."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tensorkeep as tk
from tensorkeep.distributed import Reader

KEY = bytes(range(32))


def weights_at(step):
    weights = torch.randn(301, 257, generator=torch.Generator().manual_seed(0))
    weights[:step] += 1
    return weights


def state_at(step):
    mesh, weights = init_device_mesh("cpu", (dist.get_world_size(),)), weights_at(step)
    return {
        "rows": distribute_tensor(weights, mesh, [Shard(0)], src_data_rank=None),
        "columns": distribute_tensor(weights, mesh, [Shard(1)], src_data_rank=None),
        "transposed": weights.clone().t(),
        "small": [torch.tensor(float(step)), torch.empty(0)],
        "step": step,
    }


def assert_restores(checkpoints, step, value=None):
    checkpoints.restore(state := state_at(99), step=step, generators=False)
    assert_holds(state, step if value is None else value)


def assert_holds(state, step):
    expected = state_at(step)
    for name in ("rows", "columns"):
        assert torch.equal(state[name].to_local(), expected[name].to_local())
    assert torch.equal(state["transposed"], expected["transposed"])
    assert state["step"] == state["small"][0] == step


def step_folder(folder, step):
    return folder / f"step-{step:09}"


def size_of(folder, step):
    return sum(file.stat().st_size for file in step_folder(folder, step).iterdir())


def has_deltas(folder, step):
    return any(step_folder(folder, step).glob("*_delta_*"))


def save_and_prune(_rank, folder, options):
    with tk.Checkpointer(folder, keep=2, full_every=3, **options) as checkpoints:
        for step in range(6):
            checkpoints.save(step, state_at(step))
        checkpoints.wait()
        assert checkpoints.steps() == [3, 4, 5]


def restore_all(_rank, folder, key):
    with tk.Checkpointer(folder, read_only=True, key=key) as checkpoints:
        for step in (3, 4, 5):
            assert_restores(checkpoints, step)


@pytest.mark.parametrize("options", [{}, {"snapshot": "none", "key": KEY}], ids=["copy", "none"])
def test_deltas_are_small_and_every_reader_resolves_them(launch, tmp_path, options):
    run, key = tmp_path / "run", options.get("key")
    launch(2, save_and_prune, run, options)
    assert size_of(run, 5) < size_of(run, 3) / 5
    assert not list(run.glob("*/.tensorkeep*"))
    run = run.rename(tmp_path / "moved")
    launch(3, restore_all, run, key)
    newest = step_folder(run, 5)
    assert torch.equal(tk.load(newest, framework="torch", key=key)["columns"], weights_at(5))
    if key is None:
        tk.convert(newest, tmp_path / "whole.pt")
        assert torch.equal(tk.load(tmp_path / "whole.pt", framework="torch")["rows"], weights_at(5))
        wanted = {"rows": weights_at(0)}
        with warnings.catch_warnings(action="ignore"):
            with pytest.raises(dcp.CheckpointException, match="delta"):
                dcp.load(wanted, checkpoint_id=newest)
            dcp.load(wanted, storage_reader=Reader(newest))
        assert torch.equal(wanted["rows"], weights_at(5))
    shutil.rmtree(step_folder(run, 3))
    with pytest.raises(tk.CorruptCheckpointError, match="step-000000003 is missing"):
        tk.load(newest, key=key)


def save_again(_rank, folder):
    with tk.Checkpointer(folder, full_every=5) as checkpoints:
        for step in range(4):
            checkpoints.save(step, state_at(step))
        checkpoints.save(1, state_at(50))
        for step in range(4):
            assert_restores(checkpoints, step, 50 if step == 1 else step)


def test_saving_a_step_again_breaks_no_other(launch, tmp_path):
    launch(2, save_again, tmp_path)
    assert [has_deltas(tmp_path, step) for step in range(4)] == [False, True, False, True]


def damage_weights(folder, step):
    (file,) = step_folder(folder, step).glob("__1_*")
    data = bytearray(file.read_bytes())
    data[-len(data) // 4] ^= 1
    file.write_bytes(data)


def save_after_damage(rank, folder):
    with tk.Checkpointer(folder, full_every=5) as checkpoints:
        for step in range(2):
            checkpoints.save(step, state_at(step)).result()
        if rank == 1:
            damage_weights(folder, 0)
        checkpoints.save(2, state_at(2))
        assert_restores(checkpoints, 2)


def test_all_ranks_save_whole_if_one_cannot_read_the_base(launch, tmp_path):
    launch(2, save_after_damage, tmp_path)
    assert not has_deltas(tmp_path, 2)


def cast_and_follow(_rank, folder):
    for snapshot in ("copy", "none"):
        follower = tk.Checkpointer(folder / snapshot, read_only=True, distributed=False)
        steps = follower.follow(followed := {}, timeout=0)
        with tk.Checkpointer(folder / snapshot, full_every=3, snapshot=snapshot) as checkpoints:
            for step in range(4):
                state = state_at(step) | {"state": {0: {"step": torch.tensor(257.0)}}}
                checkpoints.save(step, state, dtype="bfloat16").result()
                assert next(steps) == step and followed["state"][0]["step"] == 257
                for name in ("rows", "columns", "transposed"):
                    weights = followed[name].t() if name == "transposed" else followed[name]
                    assert weights.dtype == torch.bfloat16
                    assert torch.equal(weights, weights_at(step).bfloat16())
                dist.barrier()


def test_a_lone_process_follows_the_weights_that_a_job_casts(launch, tmp_path):
    launch(2, cast_and_follow, tmp_path)


def follow_together(_rank, folder):
    steps = tk.Checkpointer(folder, read_only=True).follow(state := state_at(99), timeout=0)
    with tk.Checkpointer(folder, full_every=3, keep=1) as checkpoints:
        for step in range(5):
            checkpoints.save(step, state_at(step)).result()
            if step != 1:
                assert next(steps) == step
                assert_holds(state, step)
    assert list(steps) == []


def test_a_job_follows_a_job(launch, tmp_path):
    launch(2, follow_together, tmp_path)


def follow_without_the_base(rank, folder):
    together = tk.Checkpointer(folder, read_only=True).follow(state := state_at(99), timeout=0)
    alone = tk.Checkpointer(folder, distributed=False).follow(whole := {}, timeout=0)
    with tk.Checkpointer(folder, full_every=4) as checkpoints:
        for step in range(3):
            checkpoints.save(step, state_at(step)).result()
            if step == 0:
                assert next(together) == next(alone) == 0
    if rank == 0:
        damage_weights(folder, 0)
    assert next(together) == next(alone) == 2
    assert_holds(state, 2)
    assert torch.equal(whole["columns"], weights_at(2))


def test_followers_of_a_job_patch_without_reading_the_weights_of_the_base(launch, tmp_path):
    launch(2, follow_without_the_base, tmp_path)
