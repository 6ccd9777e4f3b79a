"""Files to and from a GPU, and batches onto it. Without a GPU these rows measure nothing."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tensorkeep as tk
from harness import Peer, Race, gpt2, row, scratch_directory


def has_gpu() -> bool:
    if not torch.cuda.is_available():
        print("skipped: there is no CUDA device", file=sys.stderr)
    return torch.cuda.is_available()


def awaited(call: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    """Counts the transfers that `call` leaves under way."""

    def run() -> Any:
        result = call(*args, **options)
        torch.cuda.synchronize()
        return result

    return run


def same_tensors(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


@row("cuda-load")
def load() -> Iterator[Race]:
    if not has_gpu():
        return
    from safetensors.torch import load_file

    with scratch_directory() as directory:
        zipped = directory / "gpt2.pt"
        torch.save(load_file(gpt2()), zipped)
        peers = [
            Peer("torch.load", awaited(torch.load, zipped, map_location="cuda"), must=2),
            Peer("safetensors", awaited(load_file, gpt2(), device="cuda"), must=2),
        ]
        for label, path in (("torch zip, verified", zipped), ("safetensors", gpt2())):
            ours = awaited(tk.load, path, framework="torch", device="cuda")
            yield Race(f"load GPT-2 to the GPU, {label}", ours=ours, peers=peers, same=same_tensors)


@row("cuda-save")
def save() -> Iterator[Race]:
    if not has_gpu():
        return
    from safetensors.torch import load_file

    state = load_file(gpt2(), device="cuda")
    with scratch_directory() as directory:
        ours, theirs = directory / "ours.pt", directory / "theirs.pt"
        yield Race(
            "save GPT-2 from the GPU, not durable",
            ours=awaited(tk.save, state, ours, durable=False),
            peers=[Peer("torch.save", awaited(torch.save, state, theirs))],
            same=lambda *_: same_tensors(torch.load(ours), torch.load(theirs)),
            before=lambda: [path.unlink(missing_ok=True) for path in (ours, theirs)],
        )


@row("cuda-loader")
def pinned_loader() -> Iterator[Race]:
    if not has_gpu():
        return
    from torchdata.stateful_dataloader import StatefulDataLoader as TheirLoader

    from tensorkeep.data import StatefulDataLoader

    images = [torch.full((3, 224, 224), float(index)) for index in range(64)] * 40

    def epoch(cls: Any) -> list[torch.Tensor]:
        loader = cls(images, batch_size=64, num_workers=2, pin_memory=True)
        return [batch.cuda(non_blocking=True).sum() for batch in loader]

    yield Race(
        "40 pinned batches of 64 images to the GPU, 2 workers",
        ours=awaited(epoch, StatefulDataLoader),
        peers=[Peer("torchdata", awaited(epoch, TheirLoader))],
        same=lambda ours, theirs: torch.equal(torch.stack(ours), torch.stack(theirs)),
    )
