"""A restore reads straight into live tensors, and gives the values that copies would give."""

import collections
import contextlib
import copy
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, _utils, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk
from tensorkeep._operations import filling
from tensorkeep._training import stand_ins
from tensorkeep._training.shard_regions import shard_region
from tensorkeep.transforms import Lz4

# Every large state here has at least twice as many MiB.
LIMIT = 96
MILLION = 1 << 20


def mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))


@contextlib.contextmanager
def holding_at_most(limit):
    tk.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    yield
    held = mebibytes("VmHWM") - before
    assert held <= limit, f"it held {held} MiB"


def save(folder, state, **options):
    with tk.Checkpointer(folder, **options) as checkpoints:
        return Path(checkpoints.save(1, state).result())


def restore(folder, state, **options):
    with tk.Checkpointer(folder, **options) as checkpoints:
        assert checkpoints.restore(state, generators=False) == 1
    return state


def layers(value, count, size, dtype=torch.float32):
    parts = [nn.ParameterList([torch.full((size,), value + i, dtype=dtype)]) for i in range(count)]
    return nn.Sequential(*parts)


def with_moments(model, value):
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for index, parameter in enumerate(model.parameters()):
        moment = torch.full_like(parameter, value - index, dtype=torch.float32)
        optimizer.state[parameter]["momentum_buffer"] = moment
    return optimizer


def assert_counts_from(first, step, tensors):
    bounds = [(float(part.min()), float(part.max())) for part in tensors]
    assert bounds and bounds == [(first + step * i,) * 2 for i in range(len(bounds))]


def assert_trained(model, optimizer, value):
    def local(tensor):
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()

    assert_counts_from(value, 1, map(local, model.parameters()))
    moments = (optimizer.state[part]["momentum_buffer"] for part in model.parameters())
    assert_counts_from(value, -1, map(local, moments))


@pytest.mark.parametrize(
    ("count", "size", "transforms"),
    [(1, 48 * MILLION, []), (3000, MILLION // 64, []), (2, 24 * MILLION, [Lz4()])],
)
def test_a_model_and_a_stepped_optimizer(tmp_path, count, size, transforms):
    def make(value):
        model = layers(value, count, size)
        return {"optimizer": with_moments(model, value), "model": model}

    save(tmp_path, make(5), transforms=transforms)
    state = make(0)
    with holding_at_most(LIMIT):
        restore(tmp_path, state)
    assert_trained(state["model"], state["optimizer"], 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fresh_optimizer_takes_only_its_new_state(tmp_path, dtype):
    model = layers(5, 2, 48 * MILLION, torch.bfloat16)
    save(tmp_path, {"model": model, "optimizer": with_moments(model, 5)})
    model = layers(0, 2, 48 * MILLION, dtype)
    optimizer = torch.optim.SGD(model.parameters())
    with holding_at_most(384 + LIMIT):
        restore(tmp_path, {"model": model, "optimizer": optimizer})
    assert_trained(model, optimizer, 5)
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float32}


ARRAYS = {
    "numpy": lambda value: np.full(48 * MILLION, value, np.float32),
    "parameter": lambda value: nn.Parameter(torch.full((48 * MILLION,), float(value))),
    "with gaps": lambda value: torch.full((6144, 8200), float(value))[:, :8192],
}


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_plain_entries(tmp_path, make):
    save(tmp_path, {"nested": [(make(3), 1)]})
    array = make(0)
    with holding_at_most(LIMIT):
        state = restore(tmp_path, {"nested": [(array, 0)]})
    assert state["nested"][0][0] is array and state["nested"][0][1] == 1
    assert array.min() == array.max() == 3


@pytest.mark.parametrize("fault", ["damage", "misfit"])
def test_a_fault_in_the_last_tensor_changes_nothing(tmp_path, fault):
    path = save(tmp_path, {"model": layers(5, 2, 24 * MILLION), "last": np.full(99, 7, np.uint8)})
    if fault == "damage":
        path.write_bytes(path.read_bytes().replace(b"\x07" * 99, b"\x07" * 98 + b"\x06"))
    last = np.zeros(99 if fault == "damage" else 98, np.uint8)
    model = layers(0, 2, 24 * MILLION)
    error = tk.ChecksumError if fault == "damage" else tk.MismatchError
    with holding_at_most(LIMIT), pytest.raises(error, match=r"step-0+1\.pt.*'last'"):
        tk.Checkpointer(tmp_path).restore({"model": model, "last": last}, step=1)
    assert_counts_from(0, 1, model.state_dict().values())
    assert not last.any()


class App:
    def __init__(self, model, value):
        self.model, self.optimizer = model, with_moments(model, value)

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def test_a_wrapper_of_a_model_and_its_optimizer(tmp_path):
    save(tmp_path, {"app": App(layers(5, 2, 24 * MILLION), 5)})
    app = App(layers(0, 2, 24 * MILLION), 0)
    with holding_at_most(LIMIT):
        restore(tmp_path, {"app": app})
    assert_trained(app.model, app.optimizer, 5)


class ShardedApp(App):
    def state_dict(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model_state_dict": weights, "optim_state_dict": moments}

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, **state)


def restore_shards(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def sharded(value):
        model = layers(value, 4, 24 * MILLION)
        model[0] = checkpoint_wrapper(model[0])
        return ShardedApp(fully_shard(model, mesh=mesh), value)

    def rows(value):
        return DTensor.from_local(torch.full((48 * MILLION,), value + rank), mesh, [Shard(0)])

    for name, entries in (("apart", vars), ("wrapped", lambda app: {"app": app})):
        save(folder / name, entries(sharded(5)))
        app = sharded(0)
        with holding_at_most(LIMIT):
            restore(folder / name, dict(entries(app)))
        assert_trained(app.model, app.optimizer, 5)

    save(folder / "plain", {"rows": rows(3.0)})
    live = rows(0.0)
    with holding_at_most(LIMIT):
        restore(folder / "plain", {"rows": live})
    assert_counts_from(3 + rank, 0, [live.to_local()])
    with holding_at_most(LIMIT):
        restore(folder / "alone", {"rows": live})
    assert_counts_from(8, 0, [live.to_local()])
    dist.destroy_process_group()


def test_shards_in_a_job_and_a_job_s_step_in_one_process(tmp_path):
    save(tmp_path / "alone", {"rows": torch.full((96 * MILLION,), 8.0)})
    torch.multiprocessing.spawn(restore_shards, (tmp_path,), nprocs=2)
    rows = torch.zeros(96 * MILLION).fill_(1)
    with holding_at_most(LIMIT):
        restore(tmp_path / "plain", {"rows": rows})
    assert_counts_from(3, 1, rows.chunk(2))


@pytest.mark.skipif(
    not hasattr(_utils, "_compute_local_shape_and_global_offset"),
    reason="this torch tells the place of a shard only inside a job",
)
def test_shards_lie_where_torch_has_them():
    kinds = [Replicate(), Shard(0), Shard(1), *(_StridedShard(0, split_factor=n) for n in (2, 3))]
    for rows, placements, coordinate in itertools.product(
        (0, 1, 5, 7, 12), itertools.product(kinds, kinds), itertools.product(range(3), range(2))
    ):
        arguments = (rows, 3), (3, 2), coordinate, placements
        sizes, offsets = _utils._compute_local_shape_and_global_offset(*arguments)
        expected = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
        assert shard_region(*arguments) == expected, arguments


@pytest.fixture
def no_budget(monkeypatch):
    """Small states are then treated as large ones."""
    monkeypatch.setattr(stand_ins, "COPY_BUDGET", 0)


class Resets(App):
    def load_state_dict(self, state):
        for parameter in self.model.parameters():
            nn.init.zeros_(parameter)
        super().load_state_dict(state)


class Keeps(App):
    best = None

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.best = state["model"]


def test_a_wrapper_that_resets_or_keeps_weights_gets_copies(tmp_path, no_budget):
    save(tmp_path, {"app": App(layers(5, 2, 3), 5)})
    for cls in (Resets, Keeps):
        app = restore(tmp_path, {"app": cls(layers(0, 2, 3), 0)})["app"]
        assert_trained(app.model, app.optimizer, 5)
    app.model[0][0].detach().zero_()
    assert_counts_from(5, 1, app.best.values())


class Swapping(nn.Sequential):
    def _load_from_state_dict(self, state, prefix, *rest):
        swap(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def swap(state, prefix, *_):
    first, second = f"{prefix}0.0", f"{prefix}1.0"
    state[first], state[second] = state[second], state[first]


def hooked(*parts):
    module = nn.Sequential(*parts)
    module._register_load_state_dict_pre_hook(swap)
    return copy.deepcopy(module)


class Resetting(nn.Sequential):
    def get_extra_state(self):
        return torch.ones(1)

    def set_extra_state(self, state):
        assert type(state) is torch.Tensor
        nn.init.zeros_(self[0][0])


@pytest.mark.parametrize("cls", [Swapping, hooked, Resetting])
def test_a_module_s_own_way_of_loading_holds(tmp_path, no_budget, cls):
    def make(value):
        return nn.Sequential(cls(*layers(value, 2, 3)), layers(value, 1, 3))

    save(tmp_path, {"model": make(5)})
    (expected := make(0)).load_state_dict(make(5).state_dict())
    found = restore(tmp_path, {"model": make(0)})["model"]
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [scripted, lambda m: torch.compile(m, backend="eager")])
def test_compiled_models_and_tied_weights(tmp_path, wrap):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return {"model": wrap(model)}

    save(tmp_path, make(1))
    found, expected = restore(tmp_path, make(2))["model"], make(1)["model"]
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_what_is_new_shares_no_memory_with_the_model(tmp_path):
    model = layers(5, 1, 3)
    flat = torch.arange(4.0)
    save(tmp_path, {"model": model, "best": model.state_dict(), "flat": flat, "tail": flat[2:]})
    state = restore(tmp_path, {"model": layers(0, 1, 3)})
    state["model"][0][0].detach().zero_()
    state["flat"].zero_()
    assert state["best"]["0.0"].tolist() == [5] * 3 and state["tail"].tolist() == [0, 0]


def test_optimizer_state_is_shared_as_it_was_saved(tmp_path):
    def make(value, is_shared):
        optimizer = with_moments(layers(0, 2, 3), value)
        first, second = optimizer.state.values()
        second.update(first if is_shared else {})
        return {"optimizer": optimizer}

    for was_shared in (False, True):
        save(folder := tmp_path / str(was_shared), make(5, was_shared))
        optimizer = restore(folder, make(0, not was_shared))["optimizer"]
        first, second = (state["momentum_buffer"] for state in optimizer.state.values())
        first += 10
        assert (first[0], second[0]) == (15, 15 if was_shared else 4)


class Picky:
    refusal = None

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        if self.refusal:
            raise self.refusal
        assert type(state["tensor"]) is torch.Tensor
        vars(self).update(state)


def test_trusted_classes_get_real_tensors(tmp_path):
    tensor = torch.ones(2)
    loop = [tensor, collections.deque([torch.ones(1)])]
    loop.append(loop)
    save(tmp_path, {"picky": Picky(tensor), "loop": loop})
    state = restore(tmp_path, {}, trusted=[Picky])
    assert state["picky"].tensor is state["loop"][0] and state["loop"][2] is state["loop"]
    assert type(state["loop"][1][0]) is torch.Tensor


@pytest.mark.parametrize("refusal", [KeyError("mine"), FileNotFoundError("mine")])
def test_an_error_of_the_user_s_class_is_not_damage(tmp_path, monkeypatch, refusal):
    with tk.Checkpointer(tmp_path, trusted=[Picky]) as checkpoints:
        checkpoints.save(1, {})
        checkpoints.save(2, {"picky": Picky(torch.ones(1))})
    monkeypatch.setattr(Picky, "refusal", refusal)
    with pytest.raises(tk.UnsupportedFormatError, match="mine") as caught:
        tk.Checkpointer(tmp_path, trusted=[Picky]).restore({})
    assert caught.value.__cause__ is refusal


@pytest.mark.parametrize("make", [torch.clone, lambda tensor: copy.copy(tensor.numpy())])
def test_a_destination_with_gaps_is_filled_block_by_block(tmp_path, monkeypatch, make):
    monkeypatch.setattr(filling, "_BLOCK_SIZE", 40)
    values = torch.arange(3 * 7 * 5.0).view(7, 3, 5).transpose(0, 1)
    path = save(tmp_path, {"values": make(values)})
    whole = make(torch.zeros(3, 7, 10))
    restore(tmp_path, {"values": whole[..., ::2]})
    assert whole[..., ::2].tolist() == values.tolist() and not whole[..., 1::2].any()
    path.write_bytes(path.read_bytes().replace(np.float32([103, 104]).tobytes(), bytes(8)))
    with pytest.raises(tk.ChecksumError):
        tk.load_into({"values": whole[..., ::2]}, path, strict=False)
