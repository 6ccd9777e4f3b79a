"""The Lightning plugin, on URLs."""

import pickle
import subprocess
import sys
import threading
import uuid

import fsspec
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

import tensorkeep as tk
from tensorkeep.lightning import CheckpointIO

pytestmark = [pytest.mark.server("any"), pytest.mark.filterwarnings("ignore")]


def trainer(epochs, plugin, **options):
    return lightning.Trainer(
        max_epochs=epochs,
        limit_train_batches=2,
        limit_val_batches=0,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[plugin],
        **options,
    )


@pytest.fixture(params=["memory", "s3"])
def root(request, bucket, use):
    """Lightning itself looks at the folder through fsspec, which for a bucket needs s3fs."""
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}/run"
    pytest.importorskip("s3fs")
    use(bucket)
    return bucket.url("run")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_trainer_saves_prunes_and_resumes(root, asynchronous):
    model = BoringModel()
    trainer(3, CheckpointIO(asynchronous=asynchronous), default_root_dir=root).fit(model)
    fs, path = fsspec.core.url_to_fs(root)
    fs.invalidate_cache()
    assert fs.find(path) == [f"{path}/checkpoints/epoch=2-step=6.ckpt"]
    url = f"{root}/checkpoints/epoch=2-step=6.ckpt"
    assert torch.equal(tk.torch.load(url)["state_dict"]["layer.weight"], model.layer.weight)

    callback = ModelCheckpoint(dirpath=f"{root}/more", save_last=True)
    resumed = trainer(4, CheckpointIO(asynchronous=asynchronous), callbacks=[callback])
    resumed.fit(BoringModel(), ckpt_path=url)
    assert tk.torch.load(f"{root}/more/last.ckpt")["global_step"] == 8


def test_options_of_the_plugin_and_of_one_save(bucket, relay):
    plugin = pickle.loads(pickle.dumps(CheckpointIO(storage_options=bucket.options)))
    fitted = trainer(1, plugin, enable_checkpointing=False)
    fitted.fit(BoringModel())
    fitted.save_checkpoint(bucket.url("a.ckpt"))
    fitted.save_checkpoint(bucket.url("b.ckpt"), storage_options=relay.options)
    assert {request.path for request in relay.log} == {f"/{bucket.name}/b.ckpt"}
    assert plugin.load_checkpoint(bucket.url("a.ckpt"))["global_step"] == 2
    plugin.remove_checkpoint(bucket.url("a.ckpt"))
    assert bucket.keys() == ["b.ckpt"]


def test_an_asynchronous_save_returns_before_the_upload(bucket, relay):
    may_upload, weight = threading.Event(), torch.ones(4)
    relay.inject(lambda _: may_upload.wait(60), when=lambda request: request.method == "PUT")
    plugin = CheckpointIO(asynchronous=True, storage_options=relay.options)
    plugin.save_checkpoint({"w": weight}, bucket.url("m.ckpt"))
    weight.zero_()
    assert bucket.keys() == []
    may_upload.set()
    assert plugin.load_checkpoint(bucket.url("m.ckpt"))["w"].tolist() == [1] * 4
    plugin.teardown()


RANK = """
import sys, torch, torch.distributed as dist
from tensorkeep.lightning import CheckpointIO

rank, store, url = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
plugin = CheckpointIO(asynchronous=True)
if rank == 0:
    plugin.save_checkpoint({"w": torch.ones(1)}, url)
dist.barrier()
assert plugin.load_checkpoint(url)["w"].item() == 1
dist.barrier()
dist.destroy_process_group()
"""


def test_another_rank_waits_for_an_asynchronous_save(bucket, relay, use, tmp_path):
    use(relay)
    tk.save({"w": torch.zeros(1)}, url := bucket.url("m.ckpt"))
    relay.inject(lambda _: threading.Event().wait(1), when=lambda request: request.method == "PUT")
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path / "store", url])
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
