"""Trains a sharded model that resumes exactly, whenever a rank is killed.

    torchrun --nproc-per-node 2 --max-restarts 3 --rdzv-backend c10d \\
        --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 examples/train_distributed.py runs/a

Start it again with another number of processes, and the model, the optimizer and the data follow.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

import tensorkeep as tk
from tensorkeep.data import StatefulDataLoader
from tensorkeep.data.sampler import StatefulDistributedSampler


def train(folder: Path, steps: int) -> None:
    rank = dist.get_rank()
    torch.manual_seed(0)
    inputs = torch.randn(1000, 16)
    dataset = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(16, 65), nn.ReLU(), nn.Dropout(0.1), nn.Linear(65, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    sampler = StatefulDistributedSampler(dataset)
    loader = StatefulDataLoader(dataset, batch_size=32, sampler=sampler)
    torch.manual_seed(1 + rank)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with tk.Checkpointer(folder, keep=2) as checkpoints:
        step = checkpoints.restore(state) or 0
        print(f"rank {rank} (pid {os.getpid()}) starts after step {step}", flush=True)
        while step < steps:
            sampler.set_epoch(loader.position.epoch)
            for batch, targets in loader:
                loss = nn.functional.mse_loss(model(batch), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                if step % 10 == 0 or step == steps:
                    checkpoints.save(step, state)
                    if rank == 0:
                        print(f"step {step}: loss {loss.item():.4f}", flush=True)
                if step == steps:
                    break


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small sharded model under torchrun.")
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    # torchrun's store outlives a restart, and still has the addresses of the killed ranks.
    # On one machine, the count of restarts is a prefix that all ranks share.
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    train(arguments.folder, arguments.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
