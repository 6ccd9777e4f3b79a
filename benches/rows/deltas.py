"""Deltas between steps of real training, beside z4ai and XOR with zstd.

A size is the tensors' bytes over the whole delta file's. The peers get the bare bytes, in memory.
"""

import io
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

import tensorkeep as tk
from harness import Figure, Peer, Race, row, scratch_directory
from harness.training_steps import training_steps

NAMES = {"gpt": "distilgpt2", "smol": "SmolLM2"}
XOR = "XOR + zstd"
Arrays = dict[str, np.ndarray]


def weights_at(model: str, step: int) -> Path:
    return training_steps(model) / f"weights-{step}.safetensors"


def bits(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def joined(state: Arrays) -> np.ndarray:
    return np.concatenate([bits(array) for array in state.values()])


def is_same(a: Arrays, b: Arrays) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(bits(a[name]), bits(b[name])) for name in a)


def delta_of(new: Arrays, base: Path) -> bytes:
    tk.save(new, file := io.BytesIO(), base=base)
    return file.getvalue()


def checked_size(new: Arrays, base: Path) -> int:
    delta = delta_of(new, base)
    assert is_same(tk.load(delta, base=base, framework="numpy"), new)
    return len(delta)


def zstd(data: np.ndarray) -> bytes:
    """Level 1, with as many threads as we have."""
    import zstandard

    return zstandard.ZstdCompressor(1, threads=tk.get_num_threads()).compress(data)


def times_smaller(label: str, size: int, sizes: dict[str, int], **bounds) -> Iterator[Figure]:
    label = f"Times smaller, {label}"
    yield Figure(label, size / sizes.pop("ours"), higher_is_better=True, **bounds)
    for peer, theirs in sizes.items():
        yield Figure(f"{label}, {peer}", size / theirs, higher_is_better=True)


def weight_sizes(model: str, targets: dict[int, tuple[int, int]]) -> Iterator[Figure]:
    import z4ai.model_delta

    base = weights_at(model, 20)
    old = joined(tk.load(base, framework="numpy"))
    for step, (must, goal) in targets.items():
        state = tk.load(weights_at(model, step), framework="numpy")
        new = joined(state)
        # z4ai has one method for buffers and one for files, and gets the better of the two.
        by_z4ai = (
            z4ai.compress_delta(new.tobytes(), old.tobytes(), dtype="bf16"),
            z4ai.model_delta.compress(weights_at(model, step).read_bytes(), base.read_bytes()),
        )
        sizes = {"ours": checked_size(state, base), XOR: len(zstd(old ^ new))}
        sizes["z4ai"] = min(map(len, by_z4ai))
        label = f"{NAMES[model]}, step 20 to {step}"
        yield from times_smaller(label, new.nbytes, sizes, must=must, goal=goal)


@row("delta-size-distilgpt2")
def size_of_distilgpt2() -> Iterator[Figure]:
    yield from weight_sizes("gpt", {21: (230, 300), 30: (45, 58)})


@row("delta-size-smollm2")
def size_of_smollm2() -> Iterator[Figure]:
    yield from weight_sizes("smol", {21: (320, 420), 30: (64, 82)})


@row("delta-size-float32")
def size_of_training_state() -> Iterator[Figure]:
    def part_at(step: int, pattern: str) -> Arrays:
        with tk.open(training_steps("gpt") / f"state-{step}.pt", framework="numpy") as file:
            return {name: t.load() for name, t in file.tensors.items() if fnmatch(name, pattern)}

    for label, pattern, must, goal in [
        ("master weights", "model.*", 2.3, 2.51),
        ("Adam's first moment", "*.exp_avg", 1.19, 1.23),
        ("Adam's second moment", "*.exp_avg_sq", 1.27, 1.33),
    ]:
        new = part_at(30, pattern)
        changes = joined(part_at(20, pattern)) ^ joined(new)
        planes = np.ascontiguousarray(changes.view(np.uint8).reshape(-1, 4).T)
        sizes = {
            "ours": checked_size(new, training_steps("gpt") / "state-20.pt"),
            "XOR + byte planes + zstd": len(zstd(planes)),
        }
        label = f"{label}, step 20 to 30"
        yield from times_smaller(label, changes.nbytes, sizes, must=must, goal=goal)


@row("delta-speed")
def speed() -> Iterator[Race]:
    """We read the base from the page cache and check every block. The peers do neither."""
    import z4ai
    import zstandard

    base = weights_at("gpt", 20)
    old, new = (tk.load(weights_at("gpt", step), framework="numpy") for step in (20, 21))
    old_bits, new_bits = joined(old), joined(new)
    old_bytes, new_bytes = old_bits.tobytes(), new_bits.tobytes()
    rate = {"amount": new_bits.nbytes / 1e9, "unit": "GB"}

    def by_xor() -> bytes:
        return zstd(old_bits ^ new_bits)

    def by_z4ai() -> bytes:
        return z4ai.compress_delta(new_bytes, old_bytes, dtype="bf16")

    def changes_in(packed: bytes) -> np.ndarray:
        return np.frombuffer(zstandard.decompress(packed), old_bits.dtype)

    def gives_new(delta: bytes, theirs: bytes) -> bool:
        return is_same(tk.load(delta, base=base, framework="numpy"), new) and theirs == new_bytes

    yield Race(
        "Encode a delta of distilgpt2",
        ours=lambda: delta_of(new, base),
        peers=[
            Peer(XOR, by_xor, must=1, goal=3),
            Peer(
                "z4ai",
                by_z4ai,
                same=lambda a, b: gives_new(a, bytes(z4ai.decompress_delta(b, old_bytes))),
            ),
        ],
        same=lambda a, b: gives_new(a, (old_bits ^ changes_in(b)).tobytes()),
        **rate,
    )

    ours, xor_delta, z4ai_delta = delta_of(new, base), by_xor(), by_z4ai()
    live, live_bits = {name: array.copy() for name, array in old.items()}, old_bits.copy()

    def back_to_the_base() -> None:
        np.copyto(live_bits, old_bits)
        for name, array in live.items():
            np.copyto(bits(array), bits(old[name]))

    yield Race(
        "Patch distilgpt2 in place",
        ours=lambda: tk.patch(live, ours),
        peers=[
            Peer(
                XOR,
                lambda: np.bitwise_xor(live_bits, changes_in(xor_delta), out=live_bits),
                must=1,
                goal=3,
            ),
            Peer("z4ai, into new memory", lambda: z4ai.decompress_delta(z4ai_delta, old_bytes)),
        ],
        same=lambda _, theirs: is_same(live, new) and bytes(theirs) == new_bytes,
        before=back_to_the_base,
        **rate,
    )


@row("delta-adapters")
def frozen_model() -> Iterator[Figure]:
    """Every matrix has two float32 adapters of rank 8, and all of their values are new."""
    frozen = tk.load(weights_at("gpt", 20), framework="numpy")
    generator = np.random.default_rng(0)

    def adapters() -> Arrays:
        return {
            f"{name}.lora_{side}": generator.standard_normal((8, size), np.float32) / 50
            for name, weight in frozen.items()
            if weight.ndim == 2
            for side, size in zip("AB", weight.shape, strict=True)
        }

    with scratch_directory() as folder:
        tk.save(frozen | adapters(), folder / "base.safetensors", durable=False)
        size = checked_size(frozen | (changed := adapters()), folder / "base.safetensors")
    label = "A step of frozen distilgpt2 with adapters, over the changed bytes"
    yield Figure(label, size / joined(changed).nbytes, must=1.05)
