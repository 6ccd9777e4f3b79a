"""Wrapper tensor subclasses in distributed checkpoints, with torchao's as the examples."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchao
from torch.distributed.checkpoint._extension import ZStandard as TorchZStandard
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
from torchao.optim import AdamW8bit
from torchao.optim.subclass_8bit import OptimState8bit

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer
from tensorkeep.transforms import Encrypt, ZStandard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# An older torchao does not do this itself, and torch's own reader needs it.
torch.serialization.add_safe_globals([WeightWithDynamicFloat8CastTensor])

WRITERS = {
    "stock": dcp.FileSystemWriter,
    "stock zstd": lambda folder: dcp.FileSystemWriter(folder, _extensions=[TorchZStandard()]),
    "ours": Writer,
    "ours zstd": lambda folder: Writer(folder, transforms=[ZStandard()]),
}


def quantized(scale, rows=slice(None)):
    values = (torch.arange(6 * 256.0).view(6, 256).sin() * scale)[rows]
    return OptimState8bit.zeros(values.shape).copy_(values)


def float8_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(model, config=config)


def state(seed):
    return {"model": float8_model(seed), "moment": quantized(seed), "step": torch.tensor(seed)}


def assert_holds(live, seed):
    expected = state(seed)
    assert type(live["model"][0].weight) is type(expected["model"][0].weight)
    assert torch.equal(live["model"][0].weight._tensor, expected["model"][0].weight._tensor)
    assert torch.equal(live["moment"].dequantize(), expected["moment"].dequantize())
    assert live["step"] == seed


@pytest.mark.parametrize("writer", WRITERS)
def test_every_reader_takes_them(tmp_path, writer):
    dcp.save(state(1), storage_writer=WRITERS[writer](tmp_path))
    for reader in (Reader, dcp.FileSystemReader):
        dcp.load(live := state(2), storage_reader=reader(tmp_path))
        assert_holds(live, 1)
    tk.load_into(live := state(2), tmp_path)
    assert_holds(live, 1)

    assert tk.verify(tmp_path).has_checksums
    with tk.open(tmp_path) as checkpoint:
        assert checkpoint.tree["moment"].kind == "subclass"
        assert checkpoint.tensors["moment.codes"].shape == (6, 256)
    built = tk.load(tmp_path, framework="torch", trusted=[torchao])["moment"]
    assert torch.equal(built.dequantize(), quantized(1).dequantize())


@pytest.mark.parametrize("way", ["save", "convert", "convert and cast"])
def test_an_export_stores_them_as_tensors(tmp_path, way):
    saved = state(1) | {"model": float8_model(1).state_dict(), "listed": [two(1.0)]}
    if way == "save":
        tk.save(saved, tmp_path / "dcp", format="dcp")
    else:
        torch.save(saved, tmp_path / "a.pt")
        dtype = "bfloat16" if way == "convert and cast" else None
        tk.convert(tmp_path / "a.pt", tmp_path / "dcp", format="dcp", dtype=dtype)
    for reader in (Reader, dcp.FileSystemReader):
        live = state(2) | {"listed": [two(2.0)]}
        destination = live | {"model": live["model"].state_dict()}
        with torch.serialization.safe_globals([TwoTensor]):
            dcp.load(destination, storage_reader=reader(tmp_path / "dcp"))
        assert_holds(live, 1)
        assert live["listed"][0].b.tolist() == [-1, -1]
    tk.load_into(live := state(2) | {"listed": [two(2.0)]}, tmp_path / "dcp")
    assert_holds(live, 1)


def test_dense_and_wrapped_tensors_fill_each_other(tmp_path):
    key, dense = bytes(32), quantized(1).dequantize()
    writer = Writer(tmp_path, transforms=[Encrypt(key)])
    dcp.save({"dense": dense, "wrapped": quantized(1)}, storage_writer=writer)
    for load in (
        lambda live: dcp.load(live, storage_reader=Reader(tmp_path, key=key)),
        lambda live: tk.load_into(live, tmp_path, key=key),
    ):
        load(live := {"dense": quantized(2), "wrapped": torch.zeros(6, 256)})
        assert torch.equal(live["wrapped"], dense)
        torch.testing.assert_close(live["dense"].dequantize(), dense, atol=0.02, rtol=0)


def two(value):
    return TwoTensor(torch.full((2,), value), torch.full((2,), -value))


def test_only_the_destination_or_the_caller_names_a_class(tmp_path):
    dcp.save({"w": two(1.0)}, storage_writer=Writer(tmp_path))
    with pytest.raises(tk.MismatchError, match="TwoTensor"):
        tk.load_into({"w": torch.zeros(2)}, tmp_path)
    with pytest.raises(dcp.CheckpointException, match="TwoTensor"):
        dcp.load({"w": torch.zeros(2)}, storage_reader=Reader(tmp_path))
    tk.load_into(first := {"w": two(0.0)}, tmp_path)
    dcp.load(second := {"w": two(0.0)}, storage_reader=Reader(tmp_path))
    assert first["w"].b.tolist() == second["w"].b.tolist() == [-1, -1]


def test_tied_subclasses_must_agree(tmp_path):
    live = dict.fromkeys("ab", two(0.0))
    torch.save({"a": two(1.0), "b": two(2.0)}, tmp_path / "differ.pt")
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.load_into(live, tmp_path / "differ.pt")
    torch.save({"a": two(1.0), "b": two(1.0)}, tmp_path / "equal.pt")
    tk.load_into(live, tmp_path / "equal.pt")
    assert live["b"].a.tolist() == [1, 1]


@pytest.mark.parametrize("writer", ["stock", "ours"])
def test_damage_inside_one_is_found(tmp_path, writer):
    dcp.save({"m": quantized(1)}, storage_writer=WRITERS[writer](tmp_path))
    (file,) = tmp_path.glob("*.distcp")
    sound = file.read_bytes()
    for part in (quantized(1).codes.numpy().tobytes(), b"block_size"):
        at = sound.index(part)
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(tk.CorruptCheckpointError):
            tk.verify(tmp_path)
        with pytest.raises(dcp.CheckpointException, match="checksum"):
            dcp.load({"m": quantized(2)}, storage_reader=Reader(tmp_path))


def training(seed):
    """With a seed the optimizer has 8-bit state. It is filled by hand, as a step compiles code."""
    live = state(seed)
    weight = torch.nn.Parameter(torch.zeros(6, 256))
    live["optimizer"] = AdamW8bit([weight])
    if seed:
        live["optimizer"].state[weight] = {"step": torch.tensor(1.0), "exp_avg": quantized(seed)}
    return live


def assert_resumed(live):
    assert_holds(live, 1)
    (moments,) = live["optimizer"].state.values()
    assert torch.equal(moments["exp_avg"].dequantize(), quantized(1).dequantize())


def resume(_rank, folder):
    with tk.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, training(1))
        checkpoints.restore(live := training(0))
    assert_resumed(live)


def test_a_fresh_optimizer_gets_its_8_bit_state(tmp_path):
    resume(0, tmp_path / "alone")
    dcp.save(training(1), checkpoint_id=tmp_path / "stock")
    tk.load_into(live := training(0), tmp_path / "stock")
    assert_resumed(live)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(scale):
    size, rank = dist.get_world_size(), dist.get_rank()
    local = quantized(scale, slice(6 // size * rank, 6 // size * (rank + 1)))
    return {"m": DTensor.from_local(local, mesh(), [Shard(0)])}


def save_shards(rank, folder):
    resume(rank, folder / "replicated")
    dcp.save(sharded(1), storage_writer=Writer(folder / "ours"))
    dcp.save(sharded(1), checkpoint_id=folder / "stock")
    with tk.Checkpointer(folder / "run") as checkpoints:
        checkpoints.save(1, sharded(1))
    load_shards(rank, folder)


def load_shards(_rank, folder):
    loaded = [sharded(2) for _ in range(3)]
    dcp.load(loaded[0], storage_reader=Reader(folder / "stock"))
    dcp.load(loaded[1], checkpoint_id=folder / "ours")
    with tk.Checkpointer(folder / "run") as checkpoints:
        assert checkpoints.restore(loaded[2], generators=False) == 1
    for live in loaded:
        assert torch.equal(
            live["m"].to_local().dequantize(), sharded(1)["m"].to_local().dequantize()
        )


def fsdp_float8(seed):
    return {"model": fully_shard(float8_model(seed), mesh=mesh())}


def save_float8(_rank, folder):
    with tk.Checkpointer(folder / "run") as checkpoints:
        checkpoints.save(1, fsdp_float8(1))
    dcp.save(fsdp_float8(1), storage_writer=Writer(folder / "ours"))


def load_float8(_rank, folder):
    with tk.Checkpointer(folder / "run") as checkpoints:
        checkpoints.restore(restored := fsdp_float8(2), generators=False)
    dcp.load(loaded := fsdp_float8(2), storage_reader=Reader(folder / "ours"))
    for live in (restored, loaded):
        ours, theirs = (part["model"][1].weight.to_local() for part in (live, fsdp_float8(1)))
        assert torch.equal(ours._tensor, theirs._tensor)


def test_float8_under_fsdp(launch, tmp_path):
    launch(2, save_float8, tmp_path)
    launch(3, load_float8, tmp_path)
    expected = float8_model(1)[1].weight._tensor
    with tk.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.restore(alone := {"model": float8_model(2)}, generators=False)
    assert torch.equal(alone["model"][1].weight._tensor, expected)
    plain = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    tk.load_into(plain, tmp_path / "ours", prefix="model", trusted=[torchao])
    assert torch.equal(plain[1].weight, expected)


def test_shards_follow_to_another_world_size(launch, tmp_path):
    launch(2, save_shards, tmp_path)
    launch(3, load_shards, tmp_path)
    tk.convert(tmp_path / "stock", tmp_path / "converted", format="dcp")
    described = dcp.FileSystemReader(tmp_path / "converted").read_metadata().state_dict_metadata
    assert [tuple(chunk.offsets) for chunk in described["m"].chunks] == [(0, 0), (3, 0)]
    for folder in ("ours", "stock", "converted", "run/step-000000001"):
        assert list(tk.load(tmp_path / folder)["m"]) == [(0, 0), (3, 0)]
        assert tk.verify(tmp_path / folder).has_checksums
        tk.load_into(live := quantized(2), tmp_path / folder, prefix="m")
        assert torch.equal(live.dequantize(), quantized(1).dequantize())
    dcp.load(live := state(2), checkpoint_id=tmp_path / "replicated/step-000000001")
    assert_holds(live, 1)
