"""FloatPack beside other lossless compressors, and `.tk` files beside torch's."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorkeep as tk
from harness import (
    MIB,
    Figure,
    Peer,
    Race,
    Timed,
    gpt2,
    peak_memory,
    row,
    scratch_directory,
    smollm2,
)
from tensorkeep.transforms import Encrypt, FloatPack

from .checkpoints import BLOCK, huge_pages, in_parallel, read_floor


def weights(path: Path) -> bytes:
    """The tensor bytes of a safetensors file."""
    with open(path, "rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        return file.read()


def codecs(dtype: str) -> dict:
    """Each compressor's two functions, all with the same number of threads."""
    import blosc2
    import zstandard
    from zipnn import ZipNN

    threads, pack = tk.get_num_threads(), FloatPack()
    zipnn = ZipNN(input_format="byte", bytearray_dtype=dtype, threads=threads)
    shuffled = {"typesize": getattr(tk, dtype).itemsize, "clevel": 1, "nthreads": threads}
    return {
        "ours": (pack.encode, pack.decode),
        "ZipNN": (zipnn.compress, zipnn.decompress),
        "zstd": (zstandard.ZstdCompressor(3, threads=threads).compress, zstandard.decompress),
        "blosc2": (
            lambda data: blosc2.compress2(data, codec=blosc2.Codec.ZSTD, **shuffled),
            lambda data: blosc2.decompress2(data, nthreads=threads),
        ),
    }


def equal(a, b) -> bool:
    return np.array_equal(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8))


def move_bytes(data: bytes, size: int) -> np.ndarray:
    """Only reads all of `data` and writes `size` bytes of fresh huge pages, on all threads."""
    source = np.frombuffer(data, np.uint64, len(data) // 8)
    target = np.frombuffer(huge_pages(size), np.uint64, size // 8)

    def move(at: int) -> None:
        words = slice(at // 8, (at + BLOCK) // 8)
        given, room = source[words], target[words]
        room[: len(given)] = given[: len(room)]
        room[len(given) :].fill(1)
        given[len(room) :].max(initial=0)

    in_parallel(move, max(len(data), size))
    return target


def move_floor(data: bytes, size: int) -> Timed:
    """Times a second move. The first may get pages that a virtual machine has to fetch from its
    host, and so slow a floor would let any time pass."""
    move_bytes(data, size)
    start = time.perf_counter()
    target = move_bytes(data, size)
    return Timed(time.perf_counter() - start, target)


def compare(model: str, data: bytes, dtype: str, targets: dict) -> Iterator[Race | Figure]:
    all_codecs = codecs(dtype)
    # ZipNN rearranges its input in place, so it works on a copy that is restored before each call.
    copy = bytearray(data)
    packed = {name: bytes(encode(bytearray(data))) for name, (encode, _) in all_codecs.items()}
    (encode, decode), peers = all_codecs.pop("ours"), all_codecs
    ratios = {name: len(data) / len(result) for name, result in packed.items()}
    least = targets.get("ratio", {"must": ratios["ZipNN"] * 0.996})
    yield Figure(f"Compression ratio, {model}", ratios["ours"], higher_is_better=True, **least)
    for name in peers:
        yield Figure(f"Compression ratio, {model}, {name}", ratios[name], higher_is_better=True)

    def restore() -> None:
        memoryview(copy)[:] = data

    def bounds(name: str, work: str) -> dict:
        return targets.get(work, {}) if name == "ZipNN" else {}

    yield Race(
        f"Compress {model}",
        ours=lambda: encode(data),
        peers=[
            Peer(
                name,
                lambda pack=pack, given=copy if name == "ZipNN" else data: pack(given),
                same=lambda a, b, unpack=unpack: equal(decode(a), data) and equal(unpack(b), data),
                **bounds(name, "compress"),
            )
            for name, (pack, unpack) in peers.items()
        ],
        same=equal,
        floor=lambda: move_floor(data, len(packed["ours"])),
        before=restore,
        first_call=True,
        amount=len(data) / 1e9,
        unit="GB",
    )
    yield Race(
        f"Decompress {model}",
        ours=lambda: decode(packed["ours"]),
        peers=[
            Peer(name, lambda f=unpack, name=name: f(packed[name]), **bounds(name, "decompress"))
            for name, (_, unpack) in peers.items()
        ],
        same=lambda a, b: equal(a, data) and equal(b, data),
        floor=lambda: move_floor(packed["ours"], len(data)),
        first_call=True,
        amount=len(data) / 1e9,
        unit="GB",
    )


@row("compress")
def compress() -> Iterator[Race | Figure]:
    targets = {
        "ratio": {"must": 1.495, "goal": 1.515},
        "compress": {"must": 5, "goal": 10},
        "decompress": {"must": 2.5, "goal": 5},
    }
    yield from compare("SmolLM2", weights(smollm2()), "bfloat16", targets)


@row("compress-float32")
def compress_float32() -> Iterator[Race | Figure]:
    yield from compare("GPT-2", weights(gpt2()), "float32", {})


@row("tk-file")
def tk_file() -> Iterator[Race | Figure]:
    import torch

    state, key = tk.load(smollm2(), framework="torch"), os.urandom(32)

    def same(a: dict, b: dict) -> bool:
        return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)

    with scratch_directory() as folder:
        ours, theirs = folder / "model.tk", folder / "model.pt"

        def load() -> dict:
            return tk.load(ours, key=key, framework="torch")

        yield Race(
            "Save SmolLM2 compressed and encrypted, durable=False",
            ours=lambda: tk.save(
                state, ours, transforms=[FloatPack(), Encrypt(key)], durable=False
            ),
            peers=[Peer("torch.save, plain", lambda: torch.save(state, theirs))],
            same=lambda *_: same(load(), torch.load(theirs)),
        )
        yield Race(
            "Load SmolLM2 compressed and encrypted",
            ours=load,
            peers=[Peer("torch.load, plain", lambda: torch.load(theirs), must=1.2, goal=2)],
            same=same,
            floor=lambda: read_floor(ours),
            first_call=True,
        )


@row("tk-file-memory")
def tk_file_memory() -> Iterator[Figure]:
    setup = "import tensorkeep as tk; from tensorkeep.transforms import *; key = bytes(32)"
    with scratch_directory() as folder:
        source, packed, back = str(gpt2()), str(folder / "m.tk"), str(folder / "m.pt")
        for way, code in {
            "to": f"tk.convert({source!r}, {packed!r}, transforms=[FloatPack(), Encrypt(key)])",
            "from": f"tk.convert({packed!r}, {back!r}, key=key)",
        }.items():
            peak = peak_memory(code, setup=setup) / MIB
            yield Figure(f"Convert GPT-2 {way} .tk, peak memory", peak, "MiB", must=256)
