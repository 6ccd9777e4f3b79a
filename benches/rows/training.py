"""How long a save holds up the training loop."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorkeep as tk
from harness import Peer, Race, Timed, row, scratch_directory

from .checkpoints import BLOCK, gpt2_state, huge_pages, in_parallel, same_tensors


def stall(save: Callable[[], Any]) -> Timed:
    """Times a call that returns a future, and waits for that outside the timing."""
    start = time.perf_counter()
    future = save()
    return Timed(time.perf_counter() - start, future.result())


@row("stall")
def training_stall() -> Iterator[Race]:
    import torch.distributed.checkpoint as dcp

    model, steps = gpt2_state(), itertools.count()
    size = sum(tensor.nbytes for tensor in model.values())
    source, touched = (np.frombuffer(huge_pages(size), np.uint8) for _ in range(2))
    source[:] = touched[:] = 1

    def copy(at: int) -> None:
        touched[at : at + BLOCK] = source[at : at + BLOCK]

    with scratch_directory() as folder, tk.Checkpointer(folder / "ours", keep=1) as checkpoints:
        theirs = folder / "theirs"

        def ours() -> Timed:
            return stall(lambda: checkpoints.save(next(steps), {"model": model}))

        def peer() -> Timed:
            shutil.rmtree(theirs, ignore_errors=True)
            return stall(lambda: dcp.async_save({"model": model}, checkpoint_id=theirs))

        yield Race(
            "training stall of a repeated save of GPT-2",
            ours=ours,
            peers=[Peer("DCP async_save", peer, must=1.7, goal=10)],
            same=lambda path, _: same_tensors(tk.load(path)["model"], tk.load(theirs)["model"]),
            floor=lambda: in_parallel(copy, size),
            before=os.sync,
        )


@row("stall-overlap")
def overlapping_stall() -> Iterator[Race]:
    import torch.distributed.checkpoint as dcp

    state, steps = {"model": gpt2_state()}, itertools.count()
    with (
        scratch_directory() as folder,
        tk.Checkpointer(folder / "ours", keep=1, snapshot="overlap") as checkpoints,
    ):
        theirs = folder / "theirs"

        def peer() -> Timed:
            shutil.rmtree(theirs, ignore_errors=True)
            return stall(lambda: dcp.async_save(state, checkpoint_id=theirs))

        yield Race(
            'stall of a save of GPT-2, snapshot="overlap"',
            ours=lambda: stall(lambda: checkpoints.save(next(steps), state)),
            peers=[Peer("DCP async_save", peer, must=15, goal=100)],
            same=lambda path, _: same_tensors(tk.load(path)["model"], tk.load(theirs)["model"]),
            before=os.sync,
        )


@row("time-lost")
def time_lost() -> Iterator[Race]:
    """Trains distilgpt2's architecture with AdamW on every core, and saves both (983 MB).

    The loss is the time of a save and the next three steps, until the save is durable, less the
    best of five times of three steps alone. So it has the call, the wait before the optimizer's
    step, and whatever the background work takes from the steps. It is never less than the call.
    """
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers

    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens, steps = torch.randint(50257, (2, 128)), itertools.count()

    def three_steps() -> float:
        start = time.perf_counter()
        for _ in range(3):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - start

    def lost_to(save: Callable[[dict[str, Any]], Any], path: Callable[[], Any]) -> Timed:
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        start = time.perf_counter()
        future = save({"model": model, "optimizer": optimizer})
        call = time.perf_counter() - start
        three_steps()
        future.result()
        return Timed(max(call, time.perf_counter() - start - alone), (path(), expected))

    def is_as_saved(path: Any, expected: dict[str, Any]) -> bool:
        return same_tensors(tk.load(path, framework="torch")["model"], expected)

    alone = min(three_steps() for _ in range(5))
    with (
        scratch_directory() as folder,
        tk.Checkpointer(folder / "ours", keep=1, snapshot="overlap") as checkpoints,
    ):
        theirs = folder / "theirs"

        def ours() -> Timed:
            step = next(steps)
            return lost_to(lambda it: checkpoints.save(step, it), lambda: checkpoints.path(step))

        def peer() -> Timed:
            shutil.rmtree(theirs, ignore_errors=True)
            return lost_to(lambda it: dcp.async_save(it, checkpoint_id=theirs), lambda: theirs)

        yield Race(
            'time that training loses to a save, distilgpt2 with AdamW, snapshot="overlap"',
            ours=ours,
            peers=[Peer("DCP async_save", peer, must=2, goal=5)],
            same=lambda ours, theirs: is_as_saved(*ours) and is_as_saved(*theirs),
            before=os.sync,
        )
