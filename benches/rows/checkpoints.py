"""Opening, loading, saving and converting checkpoints."""

import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tensorkeep as tk
from harness import (
    HUGE_PAGES,
    MIB,
    Figure,
    Peer,
    Race,
    Timed,
    gpt2,
    peak_memory,
    row,
    scratch_directory,
)

BLOCK = 8 * MIB
PAGE = 4096


def same_tensors(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def gpt2_state() -> dict[str, Any]:
    import safetensors.torch

    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(gpt2()).items()}


def in_parallel(work: Any, size: int) -> None:
    with ThreadPoolExecutor(tk.get_num_threads()) as pool:
        list(pool.map(work, range(0, size, BLOCK)))


def huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def read_floor(path: Path) -> Any:
    """Only reads the file into fresh huge pages, on all threads."""
    memory = memoryview(huge_pages(path.stat().st_size))
    with path.open("rb") as file:
        in_parallel(lambda at: os.preadv(file.fileno(), [memory[at : at + BLOCK]], at), len(memory))
    return memory


def write_floor(data: memoryview, path: Path, durable: bool) -> None:
    """Only writes as many bytes to a preallocated file: direct and synced, or buffered."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if durable else 0))
    os.posix_fallocate(descriptor, 0, len(data))
    if durable:
        in_parallel(lambda at: os.pwrite(descriptor, data[at : at + BLOCK], at), len(data))
        os.fsync(descriptor)
    else:
        os.write(descriptor, data)
    os.close(descriptor)


def clear(folder: Path) -> None:
    for file in folder.iterdir():
        file.unlink()
    os.sync()


@row("open")
def open_many() -> Iterator[Race | Figure]:
    import timeit

    import torch
    from lightning.fabric.utilities.load import _lazy_load

    def shapes(path: Path) -> dict[str, Any]:
        with tk.open(path) as checkpoint:
            return {name: tensor.shape for name, tensor in checkpoint.tensors.items()}

    with scratch_directory() as folder:
        small, large = folder / "small.pt", folder / "large.pt"
        for path, count in ((small, 10_000), (large, 100_000)):
            torch.save({f"layers.{n}.weight": torch.ones(4, 4) for n in range(count)}, path)
        lightning = Peer(
            "Lightning",
            lambda: {k: t.shape for k, t in _lazy_load(small).items()},
            must=15,
            goal=50,
        )
        yield Race(
            "open a torch zip of 10,000 tensors",
            ours=lambda: shapes(small),
            peers=[lightning],
            same=lambda ours, theirs: ours == theirs,
        )
        times = [
            min(timeit.repeat(lambda p=p: shapes(p), "gc.enable()", number=1, repeat=5))
            for p in (small, large)
        ]
        yield Figure("open 100,000 tensors over 10,000", times[1] / times[0], "x", must=15)


def warm_load(*, huge_pages: bool) -> Iterator[Race]:
    import safetensors.numpy
    import torch

    with scratch_directory() as folder:
        torch.save(gpt2_state(), path := folder / "gpt2.pt")
        os.sync()
        weights = gpt2()
        stock = [
            Peer("torch.load", lambda: torch.load(path), must=2, goal=5),
            Peer("safetensors", lambda: safetensors.numpy.load_file(weights), must=1.7, goal=3),
        ]
        tuned = [Peer("torch.load, huge pages", lambda: torch.load(path))]
        yield Race(
            "load GPT-2, checksums verified",
            ours=lambda: tk.load(path, framework="torch"),
            peers=tuned if huge_pages else stock,
            same=same_tensors,
            floor=lambda: read_floor(path),
            first_call=True,
        )


@row("load")
def load() -> Iterator[Race]:
    yield from warm_load(huge_pages=False)


@row("load-thp", env=HUGE_PAGES)
def load_beside_huge_pages() -> Iterator[Race]:
    yield from warm_load(huge_pages=True)


@row("load-cold")
def load_cold() -> Iterator[Race]:
    import safetensors.numpy
    import safetensors.torch
    import torch

    with scratch_directory() as folder:
        state = gpt2_state()
        torch.save(state, path := folder / "gpt2.pt")
        safetensors.torch.save_file(state, weights := folder / "gpt2.safetensors")
        os.sync()

        def evict() -> None:
            tk.empty_cache()
            for name in (path, weights):
                with name.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        yield Race(
            "load GPT-2, cold page cache",
            ours=lambda: tk.load(path, framework="torch"),
            peers=[
                Peer("torch.load", lambda: torch.load(path)),
                Peer("safetensors", lambda: safetensors.numpy.load_file(weights)),
            ],
            same=same_tensors,
            floor=lambda: read_floor(path),
            before=evict,
        )


@row("load-mmap")
def load_mapped() -> Iterator[Race]:
    import safetensors.torch

    def touched(state: dict[str, Any]) -> dict[str, Any]:
        for tensor in state.values():
            tensor.numpy().reshape(-1).view(np.uint8)[::PAGE].max()
        return state

    def floor() -> Any:
        with path.open("rb") as file:
            mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE), np.uint8)
        mapped[::PAGE].max()
        return mapped

    path = gpt2()
    yield Race(
        "load GPT-2 with mmap, every page touched",
        ours=lambda: touched(tk.load(path, framework="torch", mmap=True)),
        peers=[
            Peer("safetensors", lambda: touched(safetensors.torch.load_file(path)), must=1, goal=2)
        ],
        same=same_tensors,
        floor=floor,
    )


def save_race(durable: bool, targets: list[tuple[float, float]]) -> Iterator[Race]:
    import safetensors.torch
    import torch

    state = gpt2_state()
    data = memoryview(huge_pages(sum(tensor.nbytes for tensor in state.values()) // PAGE * PAGE))
    np.frombuffer(data, np.uint8)[:] = np.fromfile(gpt2(), np.uint8, len(data))
    with scratch_directory() as folder:

        def ours() -> Path:
            tk.save(state, folder / "ours.pt", durable=durable)
            return folder / "ours.pt"

        def theirs(save: Any, name: str) -> Path:
            save(state, folder / name)
            if durable:
                with (folder / name).open("rb") as file:
                    os.fsync(file.fileno())
            return folder / name

        calls = {
            "torch.save": lambda: theirs(torch.save, "torch.pt"),
            "safetensors": lambda: theirs(safetensors.torch.save_file, "m.safetensors"),
        }
        yield Race(
            "save GPT-2, " + ("durable" if durable else "durable=False"),
            ours=ours,
            peers=[
                Peer(name, call, must=must, goal=goal)
                for (name, call), (must, goal) in zip(calls.items(), targets, strict=True)
            ],
            same=lambda a, b: same_tensors(torch.load(a), torch.load(b)),
            floor=lambda: write_floor(data, folder / "floor", durable),
            before=lambda: clear(folder),
        )


@row("save")
def save() -> Iterator[Race]:
    yield from save_race(False, [(1.6, 3), (0.95, 1.2)])


@row("save-durable")
def save_durable() -> Iterator[Race]:
    yield from save_race(True, [(1.4, 2), (1.2, 1.8)])


@row("large")
def ten_times_the_size() -> Iterator[Race]:
    """Each result is dropped at once: two of 5.5 GB, and their files, would not fit in memory."""
    import torch

    def digest(state: list[dict[str, Any]]) -> list[float]:
        return [float(tensor.view(-1)[-1]) for copy in state for tensor in copy.values()]

    def timed(load: Any) -> Timed:
        start = time.perf_counter()
        state = load()
        return Timed(time.perf_counter() - start, digest(state))

    with scratch_directory() as folder:
        tk.save([tk.lazy_load(gpt2()) for _ in range(10)], path := folder / "large.pt")
        yield Race(
            "load ten GPT-2s in one file",
            ours=lambda: timed(lambda: tk.load(path, framework="torch")),
            peers=[Peer("torch.load", lambda: timed(lambda: torch.load(path)))],
            same=lambda ours, theirs: ours == theirs,
            before=tk.empty_cache,
        )

        state = tk.load(path, framework="torch")
        ours, theirs = folder / "ours.pt", folder / "theirs.pt"
        yield Race(
            "save ten GPT-2s in one file, durable=False",
            ours=lambda: tk.save(state, ours, durable=False),
            peers=[Peer("torch.save", lambda: torch.save(state, theirs))],
            same=lambda *_: not tk.diff(ours, theirs),
            before=lambda: clear(folder),
        )


@row("average")
def average() -> Iterator[Race]:
    import torch

    with scratch_directory() as folder:
        state, sources = gpt2_state(), [folder / f"step-{step}.pt" for step in range(4)]
        for step, source in enumerate(sources):
            tk.save({name: tensor + step for name, tensor in state.items()}, source)
        del state
        (out := folder / "out").mkdir()

        def ours() -> Path:
            tk.average(sources, out / "ours.pt", durable=False)
            return out / "ours.pt"

        def script() -> Path:
            total = torch.load(sources[0])
            for source in sources[1:]:
                for name, tensor in torch.load(source, mmap=True).items():
                    total[name] += tensor
            torch.save({name: t.div_(len(sources)) for name, t in total.items()}, out / "torch.pt")
            return out / "torch.pt"

        def close(ours: Path, theirs: Path) -> bool:
            a, b = torch.load(ours), torch.load(theirs)
            return a.keys() == b.keys() and all(torch.allclose(a[k], b[k], atol=1e-5) for k in a)

        yield Race(
            "average 4 GPT-2s, checksums verified, durable=False",
            ours=ours,
            peers=[Peer("a torch script", script)],
            same=close,
            before=lambda: clear(out),
        )


@row("checkpoint-memory")
def memory() -> Iterator[Figure]:
    for copies, size in ((1, "GPT-2"), (10, "ten GPT-2s")):
        yield from peak_memories(copies, size)


def peak_memories(copies: int, size: str) -> Iterator[Figure]:
    with scratch_directory() as folder:
        source, target = str(folder / "source.pt"), str(folder / "target.safetensors")
        tk.save([tk.lazy_load(gpt2()) for _ in range(copies)], source, durable=False)
        setup = "import numpy, tensorkeep as tk"
        for label, code, before in [
            ("average 4 files of", f"tk.average([{source!r}] * 4, {target!r})", ""),
            ("convert", f"tk.convert({source!r}, {target!r}, dtype='bfloat16')", ""),
            ("verify", f"tk.verify({source!r})", ""),
            ("diff", f"tk.diff({source!r}, {target!r})", ""),
            ("save", f"tk.save(state, {target!r})", f"; state = tk.load({source!r})"),
        ]:
            yield Figure(
                f"{label} {size}, peak memory",
                peak_memory(code, setup=setup + before) / MIB,
                "MiB",
                must=256,
            )
        tensors = sum(tensor.nbytes for tensor in tk.open(source).tensors.values())
        extra = peak_memory(f"tk.load({source!r})", setup=setup) - tensors
        yield Figure(
            f"load {size}, peak memory above the tensors",
            extra / MIB,
            "MiB",
            must=max(64, tensors / 20 / MIB),
        )
