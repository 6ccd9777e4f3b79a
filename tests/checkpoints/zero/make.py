"""Has DeepSpeed write the checkpoints in `checkpoints.tar.xz`, on three CPU ranks.

    PYTHONPATH=FOLDER_WITH_DEEPSPEED python make.py

Beside each folder `NAME` lies `NAME.pt`, which is what DeepSpeed's own consolidation makes of it.
The archive was made with DeepSpeed 0.20.4, torch 2.13 and Lightning 2.6.
"""

import os
import pathlib
import socket
import tarfile
import tempfile
from unittest import mock

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}

import torch
import torch.distributed as dist
from torch import nn

RANKS = 3
BUCKETS = {"reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4}
CASES = {
    "stage1-fp16": ("fp16", {"stage": 1}),
    "stage2-bf16": ("bf16", {"stage": 2}),
    "stage2-fp32": (None, {"stage": 2, "round_robin_gradients": True}),
    "stage3-bf16": ("bf16", {"stage": 3, "sub_group_size": 20}),
    "stage3-fp16": ("fp16", {"stage": 3}),
    "stage3-fp32": (None, {"stage": 3}),
}


def make_model():
    """It has a tie, frozen weights, buffers, and sizes that three does not divide."""
    torch.manual_seed(0)
    layers = [nn.Linear(5, 5) for _ in range(3)]
    head = nn.Linear(5, 11, bias=False)
    model = nn.Sequential(nn.Embedding(11, 5), *layers, nn.PReLU(), nn.LayerNorm(5), head)
    head.weight = model[0].weight
    model[1].requires_grad_(False)
    model.register_buffer("seen", torch.rand(3, 2).T)
    model.register_buffer("count", torch.tensor(2**40 + 1))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    return model


def make_optimizer(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [[weight for weight in trained if weight.ndim == ndim] for ndim in (2, 1)]
    return torch.optim.AdamW([{"params": group} for group in groups])


def loss_of(model):
    return model(torch.randint(11, (2, 4))).float().square().mean()


def consolidate(name):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    dist.barrier()
    if dist.get_rank() == 0:
        torch.save(get_fp32_state_dict_from_zero_checkpoint(name), f"{name}.pt")


def train(name, precision, zero):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero | BUCKETS}
    if precision:
        scale = {"initial_scale_power": 2} if precision == "fp16" else {}
        config[precision] = {"enabled": True, **scale}
    model = make_model()
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()
        engine.save_checkpoint(name)
    consolidate(name)


def train_with_lightning(name):
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import deepspeed as strategies

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, _):
            return loss_of(self.model)

        def configure_optimizers(self):
            return make_optimizer(self)

    # The strategy insists on GPUs, though nothing that it saves depends on them.
    on_cpus = {"CUDAAccelerator": pl.accelerators.CPUAccelerator}
    with mock.patch.multiple(strategies, **on_cpus, _validate_device_index_selection=mock.DEFAULT):
        strategy = strategies.DeepSpeedStrategy(stage=2, logging_batch_size_per_gpu=2, **BUCKETS)
        strategy._set_node_environment_variables = lambda: None
        strategies.argparse = mock.Mock(Namespace=lambda device_rank: None)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(
            accelerator="cpu", devices=RANKS, strategy=strategy, max_steps=2, **quiet
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(range(12), batch_size=2))
        trainer.save_checkpoint(name)
    consolidate(name)


def run(rank, folder, port):
    os.chdir(folder)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    dist.init_process_group("gloo")
    import deepspeed
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    deepspeed.ops.__compatible_ops__[ShareMemCommBuilder.NAME] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    train_with_lightning("lightning.ckpt")
    for name, case in CASES.items():
        train(name, *case)


def anonymous(member):
    """Leaves out the scripts that DeepSpeed copies into each folder."""
    if not member.name.endswith(".py"):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
    return None


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(run, (scratch, free_port), RANKS, start_method="fork")
        with tarfile.open(pathlib.Path(__file__).with_name("checkpoints.tar.xz"), "w:xz") as tar:
            for path in sorted(pathlib.Path(scratch).iterdir()):
                tar.add(path, path.name, filter=anonymous)
