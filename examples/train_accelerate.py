"""A plain accelerate loop that resumes exactly, on one process or under `accelerate launch`.

    python examples/train_accelerate.py runs/a

Stop it at any moment, and run it again with the same folder.
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device, set_seed

import tensorkeep as tk
from tensorkeep.data import StatefulDataLoader
from tensorkeep.data.sampler import StatefulDistributedSampler

STEPS, ACCUMULATION = 12, 2


class NoisySine(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        x = torch.tensor([index / 10]) + torch.randn(1) / 100
        return x, x.sin()


def endless(loader, sampler, progress):
    while True:
        sampler.set_epoch(progress["epoch"])
        yield from loader
        progress["epoch"] += 1


def train(folder, after_step=lambda step: None):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    # The loader stays out of `prepare`, whose wrapper reads a batch ahead. The sampler shards it.
    prepared_model, prepared_optimizer = accelerator.prepare(model, optimizer)
    data = NoisySine()
    sampler = StatefulDistributedSampler(data, accelerator.num_processes, accelerator.process_index)
    loader = StatefulDataLoader(data, batch_size=4, sampler=sampler, num_workers=1)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state["progress"] = {"epoch": 0}
    if accelerator.scaler is not None:
        state["scaler"] = accelerator.scaler

    with tk.Checkpointer(folder, keep=2) as checkpoints:
        done = checkpoints.restore(state) or 0
        batches = endless(loader, sampler, state["progress"])
        for step in range(done + 1, STEPS + 1):
            for _ in range(ACCUMULATION):
                x, y = send_to_device(next(batches), accelerator.device)
                loss = torch.nn.functional.mse_loss(prepared_model(x), y)
                accelerator.backward(loss / ACCUMULATION)
            prepared_optimizer.step()
            prepared_optimizer.zero_grad()
            scheduler.step()
            checkpoints.save(step, state)
            after_step(step)
    return model


if __name__ == "__main__":
    train(sys.argv[1], lambda step: print("step", step))
