"""`snapshot="overlap"` under DDP, FSDP2 and Lightning."""

import ctypes
import threading

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import tensorkeep as tk
from tensorkeep._training.copier import Copier
from tensorkeep.lightning import CheckpointIO

is_held = torch._C._is_cow_tensor


def gate_copies(set_attribute=setattr):
    """The writing thread begins to copy only while the event is set."""
    may_copy, finish = threading.Event(), Copier.finish
    set_attribute(Copier, "finish", lambda self: may_copy.wait(60) and finish(self))
    return may_copy


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 257), nn.BatchNorm1d(257), nn.Linear(257, 256))


def fresh(kind):
    model = network()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state, seed):
    batch = torch.randn(4, 256, generator=torch.Generator().manual_seed(seed))
    state["optimizer"].zero_grad()
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()


def local_tensors(state):
    model, moments = state["model"], state["optimizer"].state
    of_optimizer = [it for p in model.parameters() for _, it in sorted(moments[p].items())]
    tensors = [*model.parameters(), *model.buffers(), *of_optimizer]
    return [it._local_tensor if isinstance(it, DTensor) else it for it in tensors]


def copies(state):
    return [tensor.detach().clone() for tensor in local_tensors(state)]


def train_beside_saves(rank, folder, kind, full_every):
    expected, state = [], fresh(kind)
    for step in range(4):
        train(state, 2 * step + rank)
        expected.append(copies(state))

    train(state := fresh(kind), rank)
    may_copy, before = gate_copies(), list(map(torch._C._data_address, local_tensors(state)))
    with tk.Checkpointer(folder, snapshot="overlap", full_every=full_every) as checkpoints:
        for step in range(3):
            may_copy.clear()
            checkpoints.save(step, state)
            assert all(is_held(it) for it in local_tensors(state) if it.ndim == 2)
            train(state, 2 * step + 2 + rank)
            may_copy.set()
            checkpoints.wait()
        assert list(map(torch._C._data_address, local_tensors(state))) == before
        assert_same(copies(state), expected[3])

        may_copy.clear()
        checkpoints.save(3, state)
        for tensor in local_tensors(state):
            tensor.data.zero_()
        may_copy.set()
        for step in range(4):
            checkpoints.restore(restored := fresh(kind), step=step)
            assert_same(copies(restored), expected[step])
        checkpoints.save(4, restored, dtype="bfloat16")
        assert all(is_held(it) for it in local_tensors(restored) if it.ndim == 2)
    if kind == "ddp":
        found = tk.load(checkpoints.path(4), framework="torch")["model"]["0.weight"]
        assert_same(found, expected[3][0].bfloat16())


@pytest.mark.parametrize(("kind", "full_every"), [("ddp", None), ("fsdp", None), ("fsdp", 3)])
def test_a_job_trains_with_the_same_bits(launch, tmp_path, kind, full_every):
    launch(2, train_beside_saves, tmp_path, kind, full_every)


def tear_one_rank(rank, folder):
    may_copy, weight = gate_copies(), torch.zeros(1 << 16)
    at = weight.data_ptr()
    with tk.Checkpointer(folder, snapshot="overlap") as checkpoints:
        checkpoints.save(1, {"weight": weight})
        ctypes.memset(at, rank, weight.nbytes)
        may_copy.set()
        with pytest.raises(tk.CheckpointError, match="'weight' changed"):
            checkpoints.wait()
        checkpoints.save(2, {"weight": weight}).result()
        assert checkpoints.steps() == [2]


def test_a_copy_that_fails_on_one_rank_fails_on_all(launch, tmp_path):
    launch(2, tear_one_rank, tmp_path)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.held = network(), []

    def training_step(self, batch):
        loss = self.network(batch).square().mean()
        self.held.append(is_held(self.network[0].weight))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_copies_during_the_next_pass(tmp_path):
    def fit(name, plugin):
        module = Module()
        saving = ModelCheckpoint(tmp_path / name, "{step}", save_top_k=-1, every_n_train_steps=1)
        lightning.Trainer(
            accelerator="cpu",
            max_steps=4,
            plugins=[plugin],
            callbacks=[saving],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, torch.utils.data.DataLoader(torch.randn(16, 256), 4))
        return module

    plain, late = fit("plain", CheckpointIO()), fit("late", CheckpointIO(snapshot="overlap"))
    assert (plain.held, late.held) == ([False] * 4, [False, True, True, True])
    assert_same(late.state_dict(), plain.state_dict())
    for step in range(1, 5):
        ours, theirs = (torch.load(tmp_path / it / f"step={step}.ckpt") for it in ("late", "plain"))
        assert_same(ours["state_dict"], theirs["state_dict"])
        assert_same(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])


def test_the_plugin_keeps_the_values_of_the_save(tmp_path, monkeypatch):
    may_copy, model = gate_copies(monkeypatch.setattr), network()
    plugin = CheckpointIO(asynchronous=True, snapshot="overlap")
    plugin.save_checkpoint({"state_dict": model.state_dict()}, tmp_path / "a.ckpt")
    assert is_held(model[0].weight)
    model[0].weight.data.zero_()
    may_copy.set()
    assert_same(plugin.load_checkpoint(tmp_path / "a.ckpt")["state_dict"], network().state_dict())
    for options in ({"snapshot": "late"}, {"snapshot": "none", "asynchronous": True}):
        with pytest.raises(ValueError, match="snapshot"):
            CheckpointIO(**options)
