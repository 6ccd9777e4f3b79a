"""What a job's save copies, and what it warns of."""

import collections
import io
import pathlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

import tensorkeep as tk
from tensorkeep.transforms import Lz4

MEBIBYTE = 1 << 20


def mixed(value, count):
    """Seven arrays of `count` float32 values, each of which is stored in another way."""

    def values():
        return torch.arange(count, dtype=torch.float32).add_(value)

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        "replicated": values(),
        "transposed": values().view(-1, 64).t(),
        "sharded": DTensor.from_local(values().add_(dist.get_rank()), mesh, [Shard(0)]),
        "numpy": values().numpy(),
        "wrapped": TwoTensor(values(), values()),
        "queue": collections.deque([torch.ones(3, dtype=torch.uint8), values()]),
    }


def arrays(state):
    dense = [state["replicated"], state["transposed"], state["sharded"].to_local()]
    inner = [state["wrapped"].a, state["wrapped"].b, state["queue"][1]]
    return [*dense, torch.from_numpy(state["numpy"]), *inner]


def assert_restores(checkpoints, step, value, count):
    assert checkpoints.restore(restored := mixed(-1, count), step=step) == step
    assert all(map(torch.equal, arrays(restored), arrays(mixed(value, count))))


def mebibytes(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


def extra_memory(work):
    tk.empty_cache()
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    work()
    return mebibytes("VmHWM") - before


def save_without_a_copy(_rank, folder):
    state = mixed(1, 24 * MEBIBYTE)
    for transforms in ([Lz4()], []):
        options = {"snapshot": "none", "keep": 1, "transforms": transforms}
        with tk.Checkpointer(folder, **options) as checkpoints:
            # A copy of any one array would take 96 MiB.
            assert extra_memory(lambda: checkpoints.save(1, state)) < 90
    # A transposed tensor that was stored with its strides would take minutes to read.
    assert_restores(checkpoints, 1, 1, 24 * MEBIBYTE)
    with tk.Checkpointer(folder, snapshot="none") as checkpoints:
        checkpoints.save(2, mixed(2, 1024))
        assert_restores(checkpoints, 2, 2, 1024)


def test_no_snapshot_copies_no_tensor(launch, tmp_path):
    launch(2, save_without_a_copy, tmp_path)


def save_and_change(_rank, folder):
    state = mixed(0, count := 4 * MEBIBYTE)
    with tk.Checkpointer(folder) as checkpoints:

        def save(step):
            checkpoints.save(step, state)
            for array in arrays(state):
                array += 1
            checkpoints.wait()

        # The state has 112 MiB, and the first copy's memory serves the later ones.
        assert extra_memory(lambda: save(0)) > 100
        assert extra_memory(lambda: save(1)) < 80
        for step in (0, 1):
            assert_restores(checkpoints, step, step, count)


def test_a_snapshot_is_apart_from_the_state_and_its_memory_is_reused(launch, tmp_path):
    launch(2, save_and_change, tmp_path)


def save_layouts(rank, folder):
    values = torch.arange(6.0).view(2, 3)
    state = {
        "same": values if rank else values.t().contiguous().t(),
        "reversed": np.arange(4)[::-1],
        "conjugate": torch.tensor([1j]).conj(),
        "expanded": torch.ones(1).expand(5),
    }
    for snapshot in ("copy", "none"):
        with tk.Checkpointer(folder / snapshot, snapshot=snapshot) as checkpoints:
            path = checkpoints.save(1, state).result()
            checkpoints.restore(restored := {}, generators=False)
        assert "same" in tk.load(path)
        for place in FileSystemReader(path).read_metadata().storage_data.values():
            item = pathlib.Path(path, place.relative_path).read_bytes()[place.offset :]
            stored = torch.load(io.BytesIO(item[: place.length]))
            assert not torch.is_tensor(stored) or stored.is_contiguous()
        assert {key: value.tolist() for key, value in restored.items()} == {
            key: value.tolist() for key, value in state.items()
        }


def test_equal_values_are_stored_once_whatever_their_layout(launch, tmp_path):
    launch(2, save_layouts, tmp_path)


class Schedule:
    pass


def save_what_a_resume_refuses(_rank, folder):
    with tk.Checkpointer(folder) as checkpoints:
        checkpoints.restore(state := {"schedule": None})
        state["schedule"] = Schedule()
        with pytest.warns(tk.UntrustedWarning, match="Schedule"):
            checkpoints.save(1, state)
        loader = torch.utils.data.DataLoader([1, 2])
        with pytest.warns(UserWarning) as caught:
            checkpoints.save(2, {"loader": loader})
        assert any("is pickled whole, with its dataset" in str(found.message) for found in caught)


def test_a_job_is_warned_of_what_would_not_resume(launch, tmp_path):
    launch(2, save_what_a_resume_refuses, tmp_path)


def save_deltas(_rank, folder):
    weights = torch.arange(64 * MEBIBYTE, dtype=torch.float32)
    for distributed in (True, False):
        options = {"full_every": 4, "distributed": distributed}
        with tk.Checkpointer(folder / str(distributed), **options) as checkpoints:

            def save(step, checkpoints=checkpoints):
                weights[step] += 1
                checkpoints.save(step, {"weights": weights}).result()

            save(0)
            # The base, or a second snapshot, would take 256 MiB.
            assert extra_memory(lambda: (save(1), save(2))) < 150


def test_a_delta_holds_no_second_copy(launch, tmp_path):
    launch(1, save_deltas, tmp_path)
