"""Writer and Reader under `dcp.save` and `dcp.load`, on several processes."""

import os
import pathlib
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer
from tensorkeep.transforms import Encrypt, FloatPack, ZStandard
from torch_features import SAVES_APART

KEY = bytes(range(32))
PLACEMENTS = {
    "large": Shard(0),
    "uneven": Shard(0),
    "columns": Shard(1),
    "one_row": Shard(0),
    "empty": Shard(0),
    "copies": Replicate(),
}
SHAPES = dict(zip(PLACEMENTS, [(1500, 1000), (7, 5), (4, 5), (1, 3), (0, 2), (3,)], strict=True))


def whole(scale):
    tensors = {name: torch.Size(shape) for name, shape in SHAPES.items()}
    return {name: torch.arange(size.numel()).view(size) * scale for name, size in tensors.items()}


def sharded(scale):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(tensor, mesh, [PLACEMENTS[name]], src_data_rank=None)
        for name, tensor in whole(scale).items()
    }


def assert_loads(reader, scale):
    dcp.load(loaded := sharded(0.0), storage_reader=reader)
    for name, expected in sharded(scale).items():
        assert torch.equal(loaded[name].to_local(), expected.to_local()), name


def sharded_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 2))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


def gathered(model, optimizer):
    moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
    return [tensor.detach().full_tensor() for tensor in (*model.parameters(), *moments)]


def save_all_ways(rank, folder):
    dcp.save(sharded(1.0), storage_writer=Writer(folder / "plain"))
    dcp.save(sharded(2.0), storage_writer=Writer(folder / "zstd", transforms=[ZStandard()]))
    secret = Writer(folder / "secret", transforms=[FloatPack(), Encrypt(KEY)])
    future = dcp.async_save(live := sharded(3.0), storage_writer=secret)
    live["large"].to_local().zero_()
    future.result()
    dcp.save(sharded(4.0), checkpoint_id=folder / "stock")
    if SAVES_APART:
        dcp.save(sharded(5.0), storage_writer=Writer(folder / "apart"), use_collectives=False)

    model, optimizer = sharded_model(0)
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, storage_writer=Writer(folder / "fsdp"))
    tk.save(gathered(model, optimizer), folder / f"fsdp-{rank}.pt")


def bytes_read():
    return int(pathlib.Path("/proc/self/io").read_text().split()[1])


def load_all_ways(rank, folder):
    for name, scale in (("plain", 1.0), ("zstd", 2.0), ("stock", 4.0), ("seed", 6.0)):
        assert_loads(Reader(folder / name), scale)
        assert_loads(dcp.FileSystemReader(folder / name), scale)
    assert_loads(Reader(folder / "secret", key=KEY), 3.0)
    if SAVES_APART:
        assert_loads(Reader(folder / "apart"), 5.0)

    before = bytes_read()
    assert_loads(Reader(folder / "plain"), 1.0)
    assert bytes_read() - before < 1.2 * whole(1.0)["large"].nbytes / dist.get_world_size()

    model, optimizer = sharded_model(1)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, storage_reader=Reader(folder / "fsdp"))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    expected = torch.load(folder / "fsdp-0.pt")
    torch.testing.assert_close(gathered(model, optimizer), expected, rtol=0, atol=0)


def test_three_ranks_save_and_two_or_one_load(launch, tmp_path):
    torch.save(whole(6.0), tmp_path / "seed.pt")
    tk.convert(tmp_path / "seed.pt", tmp_path / "seed", format="dcp")
    launch(3, save_all_ways, tmp_path)
    launch(2, load_all_ways, tmp_path)
    launch(1, load_all_ways, tmp_path)
    loaded = tk.load(tmp_path / "plain", framework="torch")
    torch.testing.assert_close(loaded, whole(1.0), rtol=0, atol=0)


def save_and_die(rank, folder, victim, moment):
    class Dying(Writer):
        def write_data(self, plan, planner):
            written = super().write_data(plan, planner)
            if (rank, moment) == (victim, "written"):
                os.kill(os.getpid(), signal.SIGKILL)
            if (rank, moment) == (victim, "full"):
                raise OSError("the disk is full")
            return written

        def finish(self, metadata, results):
            os.kill(os.getpid(), signal.SIGKILL)

    dcp.save(sharded(1.0), storage_writer=Writer(folder))
    dist.barrier()
    with pytest.raises((RuntimeError, dcp.CheckpointException), match=r"peer|disk is full"):
        dcp.save(sharded(2.0), storage_writer=Dying(folder))


@pytest.mark.parametrize(("victim", "moment"), [(2, "written"), (0, "commit"), (1, "full")])
def test_a_rank_that_fails_leaves_the_old_checkpoint(launch, tmp_path, victim, moment):
    launch(3, save_and_die, tmp_path, victim, moment, killed=None if moment == "full" else victim)
    assert tk.verify(tmp_path).has_checksums
    torch.testing.assert_close(tk.load(tmp_path, framework="torch"), whole(1.0), rtol=0, atol=0)
