"""A trainer publishes bfloat16 weights after every step, and followers keep bit-equal copies.

    python examples/publish_weights.py train runs/rl
    python examples/publish_weights.py follow runs/rl    # as many as you like

Kill any of them at any moment, and start it again.
"""

import argparse
import hashlib

import torch

import tensorkeep as tk


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64))


def report(step: int, model: torch.nn.Module) -> None:
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.bfloat16().view(torch.uint8).numpy().tobytes())
    print(f"step {step}: {digest.hexdigest()[:16]}", flush=True)


def train(folder: str, steps: int) -> None:
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6)
    state = {"model": model, "optimizer": optimizer}
    with (
        tk.Checkpointer(f"{folder}/trainer", keep=2) as checkpoints,
        tk.Checkpointer(f"{folder}/weights", keep=3, full_every=8) as weights,
    ):
        start = checkpoints.restore(state) or 0
        published = max(weights.steps(), default=0)
        for step in range(start + 1, steps + 1):
            batch = torch.randn(32, 64)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            report(step, model)
            if step > published:
                weights.save(step, {"model": model}, dtype="bfloat16")
            if step % 5 == 0:
                # The trainer never resumes from beyond what it has published.
                weights.wait()
                checkpoints.save(step, state)


def follow(folder: str, steps: int) -> None:
    model = new_model().bfloat16()
    for step in tk.Checkpointer(f"{folder}/weights", read_only=True).follow({"model": model}):
        report(step, model)
        if step >= steps:
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Publishes weights, or follows them.")
    parser.add_argument("role", choices=["train", "follow"])
    parser.add_argument("folder", help="a path or a URL")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    (train if options.role == "train" else follow)(options.folder, options.steps)
