"""`CheckpointIO` in a real Trainer and in Fabric."""

import errno
import os
import pickle
import resource
import signal
import time

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk
from tensorkeep import _native
from tensorkeep.data import StatefulDataLoader
from tensorkeep.data.sampler import StatefulDistributedSampler
from tensorkeep.lightning import CheckpointIO
from tensorkeep.transforms import FloatPack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

KEY = bytes(range(32))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
OPTIONS = {
    "plain": {},
    "secret": {"asynchronous": True, "transforms": [FloatPack()], "key": KEY},
}


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 3)
        self.seen, self.epochs = [], []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        self.epochs.append(self.current_epoch)
        return self.layer(batch[:, None]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


def fit(folder, plugin, steps, seed, resume=None):
    torch.manual_seed(seed)
    model = Regression()
    order = torch.Generator().manual_seed(seed)
    loader = StatefulDataLoader(torch.arange(20.0), 4, shuffle=True, generator=order)
    callback = ModelCheckpoint(folder, "{step}", every_n_train_steps=1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, plugins=[plugin], callbacks=[callback], **QUIET
    )
    trainer.fit(model, loader, ckpt_path=resume)
    return model


@pytest.mark.parametrize("kind", OPTIONS)
def test_fit_resumes_in_the_middle_of_an_epoch(tmp_path, kind):
    plugin = pickle.loads(pickle.dumps(CheckpointIO(**OPTIONS[kind])))
    unbroken = fit(tmp_path / "unbroken", plugin, 13, seed=0)
    first = fit(tmp_path / "run", plugin, 7, seed=0)
    (path,) = (tmp_path / "run").iterdir()
    assert path.name == "step=7.ckpt"
    assert tk.verify(path, key=OPTIONS[kind].get("key")).has_checksums

    assert (b"hyper_parameters" in path.read_bytes()) == (kind == "plain")

    second = fit(tmp_path / "run", plugin, 13, seed=1, resume=path)
    assert first.seen + second.seen == unbroken.seen
    torch.testing.assert_close(second.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    if kind == "plain":
        stock = Regression.load_from_checkpoint(tmp_path / "run" / "step=13.ckpt")
        assert torch.equal(stock.layer.weight, unbroken.layer.weight)


def test_fit_resumes_from_the_last_batch_of_an_epoch(tmp_path):
    unbroken = fit(tmp_path / "unbroken", CheckpointIO(), 12, seed=0)
    first = fit(tmp_path / "run", CheckpointIO(), 5, seed=0)
    second = fit(tmp_path / "run", CheckpointIO(), 12, seed=1, resume=tmp_path / "run/step=5.ckpt")
    assert first.seen + second.seen == unbroken.seen
    assert second.epochs == unbroken.epochs[5:]


def resume_on_ranks(rank, folder, own_sampler):
    def seen(name, resume=None):
        samples, model = torch.arange(24.0), Regression()
        order = (
            {"sampler": StatefulDistributedSampler(samples)} if own_sampler else {"shuffle": True}
        )
        loader = StatefulDataLoader(samples, 4, num_workers=1, **order)
        callback = ModelCheckpoint(folder / name, "{step}", save_top_k=-1, every_n_train_steps=2)
        lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=3,
            plugins=[CheckpointIO(asynchronous=True)],
            callbacks=[callback],
            **QUIET,
        ).fit(model, loader, ckpt_path=resume)
        return model.seen

    unbroken = seen("unbroken")
    dist.all_gather_object(shares := [None, None], unbroken[3:6])
    assert sorted(torch.tensor(shares).flatten().tolist()) == list(range(24))
    assert unbroken[:3] != unbroken[3:6]
    for step in (4, 6):
        assert seen(f"from-{step}", folder / f"unbroken/step={step}.ckpt") == unbroken[step:]


@pytest.mark.parametrize("own_sampler", [True, False])
def test_ranks_resume_in_an_epoch_and_at_its_end(launch, tmp_path, own_sampler):
    launch(2, resume_on_ranks, tmp_path, own_sampler)


def load_what_rank_zero_saves(rank, folder):
    commit = _native.commit_draft
    _native.commit_draft = lambda *args: (time.sleep(0.2), commit(*args))[1]
    plugin = CheckpointIO(asynchronous=True)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=[plugin])
    fabric.launch()
    for step in range(2):
        fabric.save(folder / "last.ckpt", {"step": step})
        assert fabric.load(folder / "last.ckpt") == {"step": step}


def test_every_rank_waits_for_a_background_save(launch, tmp_path):
    launch(2, load_what_rank_zero_saves, tmp_path)
    assert os.listdir(tmp_path) == ["last.ckpt"]


class Config:
    depth = 0


@pytest.mark.parametrize("asynchronous", [False, True])
def test_fabric_saves_and_loads(tmp_path, asynchronous):
    path, config = tmp_path / "new" / "state.ckpt", Config()
    config.depth = 3
    plugin = CheckpointIO(asynchronous=asynchronous, trusted=[Config])
    fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin])
    model = fabric.setup(torch.nn.Linear(8, 8))
    weights = model.weight.detach().clone()
    fabric.save(path, {"model": model, "config": config})
    model.weight.detach().zero_()
    assert fabric.load(path, {"model": model})["config"].depth == 3
    assert torch.equal(model.weight, weights)

    with pytest.raises(tk.UnsupportedFormatError, match=r"Config.*trusted="):
        CheckpointIO().load_checkpoint(path, weights_only=False)
    path.write_bytes(path.read_bytes().replace(weights.numpy().tobytes(), bytes(weights.nbytes)))
    with pytest.raises(tk.ChecksumError, match="weight"):
        fabric.load(path, {"model": model})
    with pytest.raises(FileNotFoundError):
        fabric.load(tmp_path / "none.ckpt")


def fit_on_forked_ranks(rank, folder):
    dist.destroy_process_group()
    del os.environ["LOCAL_RANK"]
    model = Regression()
    before = model.layer.weight.detach().clone()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_fork",
        max_epochs=2,
        default_root_dir=folder,
        plugins=[CheckpointIO(asynchronous=True)],
        **QUIET,
    )
    trainer.fit(model, StatefulDataLoader(torch.arange(16.0), 4))
    (path,) = folder.glob("checkpoints/*")
    assert torch.equal(torch.load(path)["state_dict"]["layer.weight"], model.layer.weight)
    assert not torch.equal(model.layer.weight, before)


def test_a_trainer_that_starts_its_own_ranks_gets_their_weights(launch, tmp_path):
    launch(1, fit_on_forked_ranks, tmp_path)


def test_the_pytorch_lightning_package_takes_it_too():
    import pytorch_lightning

    plugin = CheckpointIO()
    trainer = pytorch_lightning.Trainer(accelerator="cpu", plugins=[plugin], **QUIET)
    assert trainer.strategy.checkpoint_io is plugin


def fill_the_disk(rank, folder):
    plugin = CheckpointIO(asynchronous=True)
    plugin.save_checkpoint({"step": 1}, folder / "1.ckpt")
    plugin.wait()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    plugin.save_checkpoint({"weights": torch.ones(1 << 20)}, folder / "2.ckpt")
    plugin.remove_checkpoint(folder / "1.ckpt")
    with pytest.raises(OSError) as caught:
        plugin.teardown()
    assert caught.value.errno == errno.EFBIG


def test_a_failed_background_save_keeps_the_checkpoint_before(launch, tmp_path):
    launch(1, fill_the_disk, tmp_path)
    assert os.listdir(tmp_path) == ["1.ckpt"]


def save_sharded(rank, folder):
    def shard(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    torch.manual_seed(0)
    model = fabric.setup(torch.nn.Linear(4, 5))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    fabric.backward(model(torch.ones(2, 4)).sum())
    optimizer.step()
    fabric.save(folder / "sharded", {"model": model, "optimizer": optimizer, "step": 9})
    tensors = (model.weight.detach(), optimizer.state[model.weight]["exp_avg"])
    torch.save([tensor.full_tensor() for tensor in tensors], folder / f"{rank}.pt")


def test_a_sharded_checkpoint_of_fabric_opens(launch, tmp_path):
    launch(2, save_sharded, tmp_path)
    assert len(list((tmp_path / "sharded").glob("*.distcp"))) == 2
    loaded = tk.load_distributed_checkpoint(tmp_path / "sharded", framework="torch")
    found = [loaded["model"]["weight"], loaded["optimizer"]["state"]["weight"]["exp_avg"]]
    torch.testing.assert_close(found, torch.load(tmp_path / "0.pt"), rtol=0, atol=0)
    assert loaded["step"] == 9


@pytest.mark.filterwarnings("error::tensorkeep.UntrustedWarning")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_first_save_warns_of_what_a_resume_refuses(tmp_path, asynchronous):
    checkpoint, path = {"hyper_parameters": {"marker": object()}}, tmp_path / "a.ckpt"
    plugin = CheckpointIO(asynchronous=asynchronous)
    with pytest.warns(tk.UntrustedWarning, match=r"trusted=\[object\]"):
        plugin.save_checkpoint(checkpoint, path)
    plugin.save_checkpoint(checkpoint, path)
    with pytest.raises(tk.CheckpointError, match=r"trusted=\[object\]"):
        plugin.load_checkpoint(path)

    trusting = CheckpointIO(asynchronous=asynchronous, trusted=[object])
    trusting.save_checkpoint(checkpoint, path)
    assert type(trusting.load_checkpoint(path)["hyper_parameters"]["marker"]) is object
