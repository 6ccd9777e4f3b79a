"""A file a rank, as real ranks save it, against the whole tensors that they started from."""

import functools
import itertools
import shutil
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk

RANKS = 4
PLACEMENTS = [Replicate(), Shard(0), Shard(1)]
SHAPES = [(8, 4), (7, 3), (1, 5), (0, 2)]
# An older torch refuses uneven strided shards.
HIDDEN = 12 if torch.__version__ < "2.9" else 9
load = functools.partial(tk.load, framework="torch")
cut = functools.partial(distribute_tensor, src_data_rank=None)
pytestmark = pytest.mark.filterwarnings("error")


def name_of(rank, kind="model"):
    return f"{kind}_world_size_{RANKS}_rank_{rank}.pt"


def ramp(shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


def make_model():
    torch.manual_seed(0)
    layers = [nn.Linear(5, HIDDEN), nn.Linear(HIDDEN, 5), nn.PReLU(), nn.Linear(5, 7, bias=False)]
    model = nn.Sequential(nn.Embedding(7, 5), *layers)
    model[4].weight = model[0].weight
    model.register_buffer("seen", torch.arange(6)[2:])
    return model


def fsdp2(mesh, tensor_parallel=None):
    model = make_model()
    if tensor_parallel:
        parallelize_module(model, tensor_parallel, {"1": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh).state_dict()


def fsdp1():
    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def on_every_placement(grid):
    """Each tensor's key starts with the index of its shape."""
    state, pairs = {}, list(itertools.product(PLACEMENTS, repeat=2))
    for mesh in (grid, DeviceMesh("cpu", [[3, 1], [0, 2]])):
        for (index, shape), placements in itertools.product(enumerate(SHAPES), pairs):
            state[f"{index}-{len(state)}"] = cut(ramp(shape), mesh, placements)
    for mesh in (grid["dp"], grid["tp"], grid._flatten(), DeviceMesh("cpu", [1, 2])):
        state[f"1-{len(state)}"] = cut(ramp(SHAPES[1]), mesh, [Shard(0)])
    rows = ramp(SHAPES[0])[grid["tp"].get_local_rank() :: 2].clone()
    state["0-strided"] = DTensor.from_local(rows, grid["tp"], [_StridedShard(0, split_factor=4)])
    columns = ChunkShardingSpec(1, [f"rank:{rank}/cpu" for rank in range(RANKS)])
    state["1-sharded"] = columns.shard(ramp(SHAPES[1]), process_group=dist.group.WORLD)
    assert isinstance(state["1-sharded"], sharded_tensor.ShardedTensor)
    return state


def save_all(rank, folder):
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    local = functools.partial(DTensor.from_local, run_check=False)
    weight = cut(ramp((8, 3)), line, [Shard(0)])
    states = {
        "fsdp2": fsdp2(line),
        "hsdp": fsdp2(grid),
        "fsdp2-tp": fsdp2(grid["dp"], grid["tp"]),
        "fsdp1": fsdp1(),
        "placements": on_every_placement(grid),
        "nested": {"w": [nn.Parameter(weight)], "step": 3, "rank": rank, "rng": torch.ones(rank)},
        "partial": {"w": local(torch.ones(2), line, [Partial()])},
        "replicas": {"w": local(ramp((3,)) + rank // 3, line, [Replicate()])},
        "plain-replicas": {"w": weight, "b": torch.tensor(rank)},
        "views": {"w": weight, "b": torch.tensor([rank, 5, rank // 3])[1:]},
        "equal-views": {"w": weight, "b": torch.tensor([rank, 5, 6])[1:]},
        "steps": {"w": weight, "progress": {"step": rank // 2}},
        "keys": {"w": weight, f"layer{rank // 2}": weight},
        "misfit": {"w": local(torch.ones(rank + 1), line, [Shard(0)], shape=(10,), stride=(1,))},
    }
    for case, state in states.items():
        (folder / case).mkdir(exist_ok=True)
        torch.save(state, folder / case / name_of(rank))
    dist.barrier()


@pytest.fixture(scope="module")
def made(launch, tmp_path_factory):
    launch(RANKS, save_all, folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.fixture
def copy_of(made, tmp_path):
    def copy(case, pattern=None):
        (folder := tmp_path / case).mkdir()
        for rank in range(RANKS):
            name = pattern.format(rank) if pattern else name_of(rank)
            shutil.copy(made / case / name_of(rank), folder / name)
        return folder

    return copy


def assert_is_the_model(state):
    expected = make_model().state_dict()
    assert list(state) == list(expected)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["fsdp2", "hsdp", "fsdp2-tp", "fsdp1"])
def test_a_sharded_model_joins(made, case, tmp_path):
    assert_is_the_model(state := load(made / case))
    assert case == "fsdp1" or state["0.weight"].data_ptr() == state["4.weight"].data_ptr()
    tk.convert(made / case, tmp_path / "out.pt", durable=False)
    assert_is_the_model(torch.load(tmp_path / "out.pt", weights_only=True))
    assert not tk.diff(made / case, tmp_path / "out.pt")
    sizes = [tk.verify(path).checksummed_bytes for path in (made / case).iterdir()]
    assert tk.verify(made / case) == ("ranks", len(state), sum(sizes), 0)


def test_every_placement_joins(made):
    with tk.open(made / "placements", framework="torch") as checkpoint:
        assert len(checkpoint.tensors) == 78
        assert not any("distributed" in name for name in checkpoint.classes)
        for name, tensor in checkpoint.tensors.items():
            expected = ramp(SHAPES[int(name[0])])
            assert torch.equal(tensor.load(), expected), name
            assert torch.equal(tensor[1::2, 1:].load(), expected[1::2, 1:]), name


@pytest.mark.parametrize("rows", [1, 3, 8, 9, 11, 17, 25])
def test_uneven_strided_shards_are_those_of_fsdp2(tmp_path, rows):
    """It cuts in four what tensor parallelism cut in two. The mesh is as torch 2.7 pickles it."""
    whole = ramp((rows,))

    def chunk(tensor, count, index):
        return [*tensor.chunk(count), *[tensor[:0]] * count][index]

    class Pickled:
        def __init__(self, dp, tp):
            mesh = types.SimpleNamespace(mesh=torch.arange(8).view(4, 2))
            mesh._coordinate_on_dim = [dp, tp]
            placements = (_StridedShard(0, split_factor=2), Shard(0))
            spec = types.SimpleNamespace(mesh=mesh, placements=placements)
            self.slots = {"_local_tensor": chunk(chunk(whole, 2, tp), 4, dp), "_spec": spec}

        def __reduce__(self):
            args = (DTensor, whole.dtype, (rows,), (1,), 0, torch.strided, whole.device, False)
            inner = torch._utils._rebuild_wrapper_subclass
            return torch._tensor._rebuild_from_type_v2, (inner, DTensor, args, (None, self.slots))

    for rank in range(8):
        torch.save({"w": Pickled(*divmod(rank, 2))}, tmp_path / f"rank{rank}.pt")
    assert torch.equal(load(tmp_path)["w"], whole)


def test_other_values_are_kept(made):
    state = load(made / "nested")
    assert torch.equal(state["w"][0], ramp((8, 3))) and state["w"][0].requires_grad
    assert (state["step"], state["rank"], len(state["rng"])) == (3, 0, 0)
    assert load(made / "equal-views")["b"].tolist() == [5, 6]


@pytest.mark.parametrize(
    "pattern",
    [
        "rank{}.pt",
        "pytorch_model_fsdp_rank{}.bin",
        "ckpt-rank-{:05}-step7.pth",
        "model_{}.pt",
        "shard-{:05}-of-00004.pt",
    ],
)
def test_usual_names(copy_of, pattern):
    assert_is_the_model(load(copy_of("fsdp2", pattern)))


def test_the_model_is_chosen_among_verls_files(made, copy_of):
    folder = copy_of("fsdp2")
    for rank, kind in itertools.product(range(RANKS), ["optim", "extra_state"]):
        shutil.copy(made / "nested" / name_of(rank), folder / name_of(rank, kind))
    assert_is_the_model(load(folder))
    assert len(tk.verify(folder).checked) == 1 + 2 * RANKS


@pytest.mark.parametrize("case", ["fsdp2", "hsdp", "fsdp1"])
@pytest.mark.parametrize("pattern", [None, "rank{}.pt"])
@pytest.mark.parametrize("rank", range(RANKS))
def test_a_missing_rank_is_named(copy_of, case, pattern, rank):
    path = sorted(copy_of(case, pattern).iterdir())[rank]
    path.unlink()
    for read in (tk.open, tk.verify):
        with pytest.raises(tk.CorruptCheckpointError, match=f"{path.name}.* is missing"):
            read(path.parent)


@pytest.mark.parametrize(
    ("case", "error", "cause"),
    [
        ("partial", tk.UnsupportedFormatError, '"w" has the placement "Partial"'),
        ("replicas", tk.CorruptCheckpointError, '"w" differ between ranks 0 and 3'),
        ("plain-replicas", tk.CorruptCheckpointError, '"b" differ between ranks 0 and 1'),
        ("views", tk.CorruptCheckpointError, 'replicas of tensor "b" differ'),
        ("steps", tk.CorruptCheckpointError, 'value of "progress.step"'),
        ("keys", tk.UnsupportedFormatError, 'different keys, such as "layer0"'),
        ("misfit", tk.CorruptCheckpointError, r"shape \[1\] .* calls for \[3\]"),
    ],
)
def test_what_cannot_be_joined_is_refused(made, case, error, cause):
    with pytest.raises(error, match=cause):
        load(made / case)


@pytest.mark.parametrize(
    ("case", "rank", "cause"),
    [("hsdp", 2, "sharding of"), ("fsdp2", 0, "saved by rank 0|rank is missing")],
)
def test_a_foreign_file_is_refused(made, copy_of, case, rank, cause):
    shutil.copy(made / case / name_of(rank), (folder := copy_of("fsdp2")) / name_of(2))
    with pytest.raises(tk.CorruptCheckpointError, match=cause):
        tk.open(folder)


def test_damage_to_a_padded_shard_is_found(copy_of, tmp_path):
    path = (folder := copy_of("fsdp2")) / name_of(3)
    last_row = make_model()[0].weight[6].detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(last_row, bytes(len(last_row))))
    for read in (load, lambda at: tk.convert(at, tmp_path / "out.pt"), tk.verify):
        with pytest.raises(tk.ChecksumError, match=path.name) as caught:
            read(folder)
    assert list(caught.value.damaged) == ["0.weight", "4.weight"]


def test_files_without_sharded_tensors_stay_apart(tmp_path):
    for rank in (0, 2):
        torch.save({"w": torch.ones(2)}, tmp_path / f"rank{rank}.pt")
    with pytest.raises(tk.UnsupportedFormatError, match="several checkpoints"):
        tk.open(tmp_path)
    assert list(tk.verify(tmp_path).checked) == ["rank0.pt", "rank2.pt"]


def test_one_file_opens_as_it_was_saved(made, tmp_path):
    shutil.copy(made / "fsdp2" / name_of(1), tmp_path)
    for source in (made / "fsdp2" / name_of(1), tmp_path):
        with pytest.warns(tk.UntrustedWarning, match="DTensor"):
            state = load(source)
        assert isinstance(state["0.weight"], tk.TensorParts)
