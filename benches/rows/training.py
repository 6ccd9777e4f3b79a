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
