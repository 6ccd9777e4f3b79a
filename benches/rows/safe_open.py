"""`safe_open` on tiny tensors, where each call costs more than its bytes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import Peer, Race, row, scratch_directory

from .checkpoints import same_tensors


def read_all(module: Any, path: Path, framework: str, sliced: bool) -> dict[str, Any]:
    with module.safe_open(path, framework) as file:
        names = file.keys()
        return {it: file.get_slice(it)[:2] if sliced else file.get_tensor(it) for it in names}


@row("safe-open")
def tiny_tensors() -> Iterator[Race]:
    import safetensors.numpy

    import tensorkeep.safetensors

    with scratch_directory() as folder:
        path = folder / "tiny.safetensors"
        safetensors.numpy.save_file({f"w{n}": np.full((4, 4), n, "f4") for n in range(10**4)}, path)
        for framework in ("torch", "numpy"):
            for sliced in (False, True):
                read = partial(read_all, path=path, framework=framework, sliced=sliced)
                yield Race(
                    f"{'slice' if sliced else 'get'} 10,000 tiny tensors, {framework}",
                    ours=partial(read, tensorkeep.safetensors),
                    peers=[Peer("safetensors", partial(read, safetensors))],
                    same=same_tensors,
                )
