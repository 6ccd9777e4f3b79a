"""Opening a GGUF file.

The file has the header of a small Llama: 150,000 tokens, each with a score and a type, and 290
tensors. Both sides open it, and give the tokens, scores and types as Python lists and every
tensor's name and shape. Neither reads a tensor. Of the peer only the opening is timed, not
the making of the lists.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorkeep as tk
from harness import Peer, Race, Timed, row, scratch_directory

TOKENS = 150_000
TENSORS = 290
KEYS = [f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type")]


def write_model(path: Path) -> None:
    import gguf

    random, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    words = ("".join(random.choice(letters, size)) for size in random.integers(2, 12, TOKENS))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["▁" * (number % 2) + word for number, word in enumerate(words)])
    writer.add_token_scores([-float(number) for number in range(TOKENS)])
    writer.add_token_types([1] * TOKENS)
    for number in range(TENSORS):
        blocks = np.zeros((64, 68), np.uint8)
        writer.add_tensor(f"blk.{number}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ours(path: Path) -> Any:
    with tk.open(path) as checkpoint:
        shapes = {name: tensor.shape for name, tensor in checkpoint.tree.items()}
        return [checkpoint.metadata[key] for key in KEYS], shapes


def theirs(path: Path) -> Any:
    import gguf

    start = time.perf_counter()
    reader = gguf.GGUFReader(path)
    seconds = time.perf_counter() - start
    shapes = {tensor.name: tuple(tensor.shape.tolist()[::-1]) for tensor in reader.tensors}
    return Timed(seconds, ([reader.fields[key].contents() for key in KEYS], shapes))


@row("gguf")
def open_gguf() -> Iterator[Race]:
    with scratch_directory() as folder:
        write_model(path := folder / "model.gguf")
        yield Race(
            "open a GGUF with 150,000 tokens",
            ours=lambda: ours(path),
            peers=[Peer("gguf", lambda: theirs(path), must=50, goal=300)],
            same=lambda ours, theirs: ours == theirs,
        )
