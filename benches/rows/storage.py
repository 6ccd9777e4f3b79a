"""Casts, copies and sharing of storages, beside torch."""

import mmap
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import tensorkeep as tk
from harness import HUGE_PAGES, MIB, Peer, Race, Timed, row

COUNT = 256 * MIB // 4


def weights(count: int = COUNT) -> torch.Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


def same_bytes(ours: Any, theirs: Any) -> bool:
    return torch.equal(ours.untyped().to_torch(), tk.as_storage(theirs).untyped().to_torch())


def move_bytes(source: torch.Tensor, nbytes: int) -> torch.Tensor:
    """A floor: reads all of `source`, and writes `nbytes` of fresh huge pages, on every core."""
    words = source.view(torch.int64)
    target = tk.LongStorage(nbytes // 8).to_torch()
    if nbytes == source.nbytes:
        return target.copy_(words)
    if nbytes > source.nbytes:
        return target.view(len(words) // 512, -1, 512).copy_(words.view(-1, 1, 512))
    if 2 * nbytes == source.nbytes:
        return torch.bitwise_or(*words.view(2, -1), out=target)
    blocks = words.view(torch.float64).view(len(target) // 512, -1, 512)
    return torch.sum(blocks, dim=1, out=target.view(torch.float64).view(-1, 512))


def copies(huge_pages: bool) -> Iterator[Race]:
    def race(label: str, ours: Any, theirs: Any, floor: Any, must: float, goal: float) -> Race:
        if huge_pages:
            peer = Peer("torch, huge pages", theirs, must=1, goal=1.4)
        else:
            peer = Peer("torch", theirs, must=must, goal=goal)
        return Race(
            f"{label}, 256 MiB",
            ours=ours,
            peers=[peer],
            same=same_bytes,
            floor=floor,
            first_call=True,
        )

    def cast(source: torch.Tensor, dtype: torch.dtype, must: float, goal: float) -> Race:
        label = f"cast {source.dtype} to {dtype}".replace("torch.", "")
        ours = partial(tk.as_storage(source).clone().cast, dtype)
        floor = partial(move_bytes, source, len(source) * dtype.itemsize)
        return race(label, ours, partial(source.to, dtype), floor, must, goal)

    values = weights()
    yield cast(values, torch.bfloat16, 1.6, 3.5)
    yield cast(values, torch.float16, 1.6, 3.5)
    yield cast(values, torch.float8_e4m3fn, 1.6, 3)
    yield cast(values.to(torch.float8_e4m3fn), torch.float32, 4, 9)
    ours, floor = tk.as_storage(values).clone().clone, partial(move_bytes, values, values.nbytes)
    yield race("clone", ours, values.untyped_storage().clone, floor, 1.5, 4)


@row("cast-and-clone")
def cast_and_clone() -> Iterator[Race]:
    yield from copies(huge_pages=False)


@row("cast-and-clone-thp", env=HUGE_PAGES)
def cast_and_clone_on_huge_pages() -> Iterator[Race]:
    yield from copies(huge_pages=True)


def on_a_copy(storage: Any, change: Callable[[Any], object]) -> Timed:
    """Times an in-place `change`, but not the copy that it works on."""
    copy = storage.clone()
    start = time.perf_counter()
    result = change(copy)
    seconds = time.perf_counter() - start
    del result  # Freed outside the timing.
    return Timed(seconds, copy)


def in_place(
    label: str,
    change: Callable[[Any], object],
    floor: Callable[[Any], object],
    must: float,
    goal: float,
) -> Race:
    theirs = weights().untyped_storage()
    return Race(
        f"{label}, 256 MiB",
        ours=partial(on_a_copy, tk.as_storage(theirs).untyped(), change),
        peers=[Peer("torch", partial(on_a_copy, theirs, change), must=must, goal=goal)],
        same=same_bytes,
        floor=partial(on_a_copy, tk.as_storage(theirs).untyped(), floor),
    )


def invert(storage: Any) -> None:
    storage.to_torch().view(torch.int64).bitwise_not_()


def copy_to_memfd(storage: Any) -> torch.Tensor:
    with open(os.memfd_create("floor"), "r+b") as file:
        file.truncate(len(storage))
        target = torch.frombuffer(mmap.mmap(file.fileno(), len(storage)), dtype=torch.int64)
    return target.copy_(storage.to_torch().view(torch.int64))


@row("byteswap")
def byteswap() -> Iterator[Race]:
    yield in_place(
        "byteswap float32", lambda storage: storage.byteswap(torch.float32), invert, 2, 3
    )


@row("share-memory")
def share_memory() -> Iterator[Race]:
    yield in_place("share_memory_", lambda storage: storage.share_memory_(), copy_to_memfd, 1.4, 2)


@row("tolist")
def tolist() -> Iterator[Race]:
    values = weights(20_000)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield Race(
            "tolist, 20,000 floats",
            ours=tk.as_storage(values).clone().tolist,
            peers=[Peer("torch", values.storage().tolist, must=500, goal=2000)],
            same=lambda ours, theirs: ours == theirs,
            floor=values.numpy().tolist,
        )
