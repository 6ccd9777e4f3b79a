"""Runs of deltas on a real server, by one process and by a job."""

import contextlib

import numpy as np
import pytest
from remote_states import output_of, python

import tensorkeep as tk

pytestmark = pytest.mark.server("any")


def test_the_requests_of_a_save_do_not_grow_with_the_run(bucket, relay):
    weights, requests = np.random.default_rng(0).random(1 << 16, np.float32), []
    url, options = bucket.url("run"), {"keep": 2, "keep_every": 3, "full_every": 3}
    follower = tk.Checkpointer(url, read_only=True, storage_options=bucket.options)
    steps = follower.follow(followed := {}, timeout=0)
    with tk.Checkpointer(url, storage_options=relay.options, **options) as checkpoints:
        for step in range(1, 16):
            weights[step] += 1
            before = len(relay.log)
            checkpoints.save(step, {"weights": weights}).result()
            requests.append(len(relay.log) - before)
            assert next(steps) == step and np.array_equal(followed["weights"], weights)
    assert sum(requests[12:]) <= sum(requests[6:9])


JOB = """
import torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

rank, rendezvous, url = int(sys.argv[1]), sys.argv[2], sys.argv[3]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))

def state_at(value):
    half = torch.arange(50_000.0) + 50_000 * rank
    half[0] = value
    return {"w": DTensor.from_local(half, mesh, [Shard(0)])}

def holds(state, value):
    return torch.equal(state["w"].to_local(), state_at(value)["w"].to_local())

steps = tk.Checkpointer(url, read_only=True).follow(state := state_at(-1), timeout=0)
with tk.Checkpointer(url, keep=3, full_every=4) as checkpoints:
    for step in range(7):
        checkpoints.save(step, state_at(step)).result()
        assert next(steps) == step and holds(state, step)
    checkpoints.save(5, state_at(50))
    for step, value in {4: 4, 5: 50, 6: 6}.items():
        assert checkpoints.restore(state, step=step) == step and holds(state, value)
dist.destroy_process_group()
"""


def test_a_job_prunes_follows_and_saves_a_base_again(bucket, use, tmp_path):
    use(bucket)
    arguments = tmp_path / "rendezvous", bucket.url("run")
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(python(JOB, rank, *arguments)) for rank in range(2)]
        for rank in ranks:
            output_of(rank)
    keys = bucket.keys("run/step")
    assert {key.split("/")[1][-1] for key in keys} == {"4", "5", "6"}
    assert {key.split("/")[1][-1] for key in keys if "_delta_" in key} == {"5"}
    assert tk.load(bucket.url("run/step-000000005"))["w"][[0, 1, 50_000]].tolist() == [50, 1, 50]
