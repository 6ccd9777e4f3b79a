"""Distributed checkpoints: saving and loading, and the cost of metadata at many ranks."""

import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tensorkeep as tk
from harness import MIB, Figure, Peer, Race, peak_memory, row, scratch_directory

from .checkpoints import BLOCK, gpt2_state, huge_pages, in_parallel, same_tensors, write_floor

TENSORS = 16
ROWS_PER_RANK = 16
FEW, MANY = 1024, 10_240
SMALL_TENSORS = 200_000


def empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


@row("dcp")
def save_and_load() -> Iterator[Race]:
    import torch
    import torch.distributed.checkpoint as dcp

    from tensorkeep.distributed import Reader, Writer

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = gpt2_state()
    size = sum(tensor.nbytes for tensor in state.values()) // BLOCK * BLOCK
    memory = memoryview(huge_pages(size))
    memory[:] = os.urandom(BLOCK) * (size // BLOCK)

    def save(writer: Any) -> Any:
        dcp.save(state, storage_writer=writer)
        return writer.checkpoint_id

    def load(reader: Any, target: dict[str, Any]) -> dict[str, Any]:
        dcp.load(target, storage_reader=reader)
        return target

    with scratch_directory() as folder:
        written = folder / "written"

        def stock_save() -> Any:
            return save(dcp.FileSystemWriter(written / "torch"))

        yield Race(
            "DCP save of GPT-2",
            ours=lambda: save(Writer(written / "ours")),
            peers=[Peer("torch", stock_save, must=1.5, goal=2.2)],
            same=lambda ours, theirs: not tk.diff(ours, theirs),
            floor=lambda: write_floor(memory, written / "floor", durable=True),
            before=lambda: empty(written),
        )

        empty(written)
        source = stock_save()
        (file,) = Path(source).glob("*.distcp")
        ours, theirs = ({k: torch.zeros_like(v) for k, v in state.items()} for _ in range(2))

        def read_floor() -> None:
            with file.open("rb") as data:
                in_parallel(
                    lambda at: os.preadv(data.fileno(), [memory[at : at + BLOCK]], at), size
                )

        yield Race(
            "DCP load of GPT-2",
            ours=lambda: load(Reader(source), ours),
            peers=[
                Peer("torch", lambda: load(dcp.FileSystemReader(source), theirs), must=3, goal=6)
            ],
            same=lambda a, b: same_tensors(a, b) and same_tensors(a, state),
            floor=read_floor,
        )


@row("dcp-small")
def many_small_tensors() -> Iterator[Race | Figure]:
    setup = f"""
import torch, tensorkeep as tk
state = {{f"layers.{{n}}.weight": torch.full((4, 4), float(n)) for n in range({SMALL_TENSORS})}}
"""
    exec(setup, names := dict[str, Any]())
    with scratch_directory() as folder:
        source, written = folder / "source.pt", folder / "written"
        tk.save(names["state"], source)

        def code(verb: str, format: str) -> str:
            given = "state" if verb == "save" else repr(str(source))
            return f"tk.{verb}({given}, {str(written / format)!r}, format={format!r})"

        def run(verb: str, format: str) -> Path:
            exec(code(verb, format), names)
            return written / format

        for verb in ("save", "convert"):
            label = f"{verb} {SMALL_TENSORS:,} small tensors as DCP"
            yield Race(
                label,
                ours=partial(run, verb, "dcp"),
                peers=[Peer("our torch zip", partial(run, verb, "torch"), must=0.5, goal=1)],
                same=lambda ours, theirs: not tk.diff(ours, theirs),
                before=lambda: empty(written),
            )
            start = setup if verb == "save" else "import tensorkeep as tk"
            ours, zipped = (peak_memory(code(verb, kind), setup=start) for kind in ("dcp", "torch"))
            yield Figure(f"{label}, peak memory", ours / MIB, "MiB")
            yield Figure(f"{label}, peak over our torch zip's", ours / zipped, "x", must=2, goal=1)


def seconds(call: Callable[[], Any], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        result = call()
        elapsed = time.perf_counter() - start
        del result
        return elapsed

    return min(once() for _ in range(repeats))


def generate(folder: Path, ranks: int) -> tuple[float, float]:
    """Plans and commits a save of row-sharded tensors. Returns the seconds of each of the two.

    The item files are holes, which nothing that is measured reads.
    """
    import torch
    from torch.distributed.checkpoint import filesystem, metadata, planner
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.storage import WriteResult

    from tensorkeep.distributed import Writer

    shape, part = torch.Size([ROWS_PER_RANK * ranks, 8]), torch.Size([ROWS_PER_RANK, 8])
    names, length = [f"layers.{n}.weight" for n in range(TENSORS)], 2048

    def item(name: str, rank: int) -> Any:
        offsets = torch.Size([ROWS_PER_RANK * rank, 0])
        chunk = metadata.ChunkStorageMetadata(offsets, torch.Size(part))
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(torch.float32), shape)
        index = metadata.MetadataIndex(name, offsets)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)

    paths = {name: (name,) for name in names}
    plans = [
        planner.SavePlan([item(name, rank) for name in names], planner_data=paths)
        for rank in range(ranks)
    ]
    writer, start = Writer(folder), time.perf_counter()
    plans, described = DefaultSavePlanner().create_global_plan(plans)
    plans = writer.prepare_global_plan(plans)
    planning = time.perf_counter() - start

    folder.mkdir()
    results = []
    for rank, plan in enumerate(plans):
        file = f"__{rank}_0.distcp"
        with (folder / file).open("wb") as holes:
            holes.truncate(TENSORS * length)
        places = (filesystem._StorageInfo(file, n * length, length) for n in range(TENSORS))
        pairs = zip(plan.items, places, strict=True)
        results.append([WriteResult(item.index, length, place) for item, place in pairs])
    return planning, seconds(lambda: writer.finish(described, results), 1)


def costs(folder: Path, ranks: int) -> dict[str, float]:
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner import LoadPlan
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    from tensorkeep.distributed import Reader

    def open_lazily() -> None:
        with tk.open(folder) as checkpoint:
            assert len(checkpoint.tensors) == TENSORS

    def plan_last_rank(reader: Any) -> Any:
        described = reader.read_metadata()
        reader.set_up_storage_reader(described, False)
        offsets = torch.Size([ROWS_PER_RANK * (ranks - 1), 0])
        own = [ChunkStorageMetadata(offsets, torch.Size([ROWS_PER_RANK, 8]))]
        items = [
            item
            for name, tensor in described.state_dict_metadata.items()
            for item in create_read_items_for_chunk_list(name, tensor, own)
        ]
        assert len(reader.prepare_local_plan(LoadPlan(items)).items) == TENSORS
        return described

    planning, commit = generate(folder, ranks)
    return {
        "torch's planner plans the save": planning,
        "Writer commits": commit,
        "tk.open": seconds(open_lazily, 3),
        "Reader opens and plans": seconds(lambda: plan_last_rank(Reader(folder)), 2),
        "torch's reader opens and plans": seconds(
            lambda: plan_last_rank(dcp.FileSystemReader(folder)), 2
        ),
    }


@row("dcp-metadata")
def metadata_at_scale() -> Iterator[Figure]:
    with scratch_directory() as folder:
        few, many = (costs(folder / str(ranks), ranks) for ranks in (FEW, MANY))
        size = (folder / str(MANY) / ".metadata").stat().st_size
    yield Figure(f".metadata, {TENSORS} tensors on {MANY:,} ranks", size / 1e6, "MB")
    for name in few:
        yield Figure(f"{name}, {FEW:,} ranks", 1000 * few[name], "ms")
        yield Figure(f"{name}, {MANY:,} ranks", 1000 * many[name], "ms")
        if name.startswith(("tk", "Reader")):
            yield Figure(f"{name}, growth for 10 times the ranks", many[name] / few[name], must=20)
    speed = many["torch's reader opens and plans"] / many["Reader opens and plans"]
    label = f"Reader opens and plans, {MANY:,} ranks, times faster than torch's"
    yield Figure(label, speed, "x", must=1.2, goal=5, higher_is_better=True)
