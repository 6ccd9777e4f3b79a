"""Trains a small classifier. Kill it at any time and start it again: the weights are the same.

python examples/train.py runs/demo
"""

import argparse
import hashlib
import random

import numpy as np
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.data import StatefulDataLoader


class Stripes(torch.utils.data.Dataset):
    """Noisy pictures of level or upright stripes, augmented with all three global generators."""

    def __len__(self) -> int:
        return 192

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % 2
        picture = torch.sin(torch.arange(8.0) * (1 + index / len(self))).expand(8, 8)
        picture = (picture.T if label else picture).roll(random.randrange(8), dims=1 - label)
        return (picture * np.random.uniform(0.5, 1.5) + torch.randn(8, 8))[None], label


def train(directory: str, epochs: int, save_every: int) -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    # The order of a sum, and so its last bit, depends on the number of threads.
    torch.set_num_threads(1)

    model = nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(8 * 6 * 6, 2),
    )
    # Some schedulers send SIGTERM to the workers too, and the last step needs its batch.
    loader = StatefulDataLoader(
        Stripes(), batch_size=16, shuffle=True, num_workers=2, max_worker_restarts=2
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}

    with tk.Checkpointer(directory, keep=3, handle_sigterm=True) as checkpoints:
        step = checkpoints.restore(state) or 0
        print(f"starting from step {step}", flush=True)
        while step < epochs * len(loader):
            for pictures, labels in loader:
                loss = nn.functional.cross_entropy(model(pictures), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
                if checkpoints.stop_requested:
                    checkpoints.save(step, state)
                    return
                if step % save_every == 0:
                    checkpoints.save(step, state)

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"final weights: sha256 {hashlib.sha256(weights).hexdigest()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="where the checkpoints go")
    parser.add_argument("--epochs", type=int, default=50, help="keep it the same when you resume")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    train(**vars(parser.parse_args()))
