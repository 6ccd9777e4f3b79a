"""Consolidating a ZeRO checkpoint, beside DeepSpeed's `zero_to_fp32.py`.

DeepSpeed changes how transformers and Lightning behave, so it stays out of the environment:

    pip install --target build/deepspeed --no-deps deepspeed hjson py-cpuinfo einops ninja

`BENCH_DEEPSPEED` names another such folder. DeepSpeed writes the checkpoint on two CPU ranks.

Both sides are commands in a fresh interpreter, as people run them, so imports count. Both read
from the page cache, write `pytorch_model.bin`, and do not wait for the disk. Only ours checks CRCs.
The floor is a fresh interpreter that has the kernel copy as many bytes.
"""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import tensorkeep as tk
from harness import MIB, Figure, Peer, Race, peak_memory, row, scratch_directory

DEEPSPEED = Path(os.environ.get("BENCH_DEEPSPEED") or Path(__file__).parents[2] / "build/deepspeed")
ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
# 122 million parameters: 1.7 GB with bfloat16 weights, master weights and Adam's two moments.
RANKS, LAYERS, WIDTH = 2, 29, 2048
LABEL = "Consolidate ZeRO, 1.7 GB of stage 2"
WEIGHTS = "pytorch_model.bin"


def train(rank: int, folder: Path, port: int) -> None:
    import torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.distributed.init_process_group("gloo")
    import deepspeed
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    # These collectives would be compiled at first use, and gloo's serve.
    deepspeed.ops.__compatible_ops__[ShareMemCommBuilder.NAME] = False
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    buckets = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    config["zero_optimization"] = {"stage": 2, **buckets}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.randn(1, WIDTH, dtype=torch.bfloat16)).float().square().mean())
    engine.step()
    engine.save_checkpoint(folder)


def write_checkpoint(folder: Path) -> None:
    import torch.multiprocessing

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(train, (folder, port), RANKS)
    os.sync()


def run(*arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


@row("zero", env=ENVIRONMENT | {"PYTHONPATH": str(DEEPSPEED)})
def consolidate() -> Iterator[Race | Figure]:
    if not (DEEPSPEED / "deepspeed").is_dir():
        print(f"skipped: DeepSpeed is not in {DEEPSPEED}; see {__file__}", file=sys.stderr)
        return
    with scratch_directory() as folder:
        write_checkpoint(source := folder / "zero")
        out, script = folder / "out", source / "zero_to_fp32.py"
        ours, theirs = out / WEIGHTS, out / "theirs"
        size = sum(tensor.nbytes for tensor in tk.open(source).tensors.values())
        copy = (
            "import os, sys\n"
            "with open(sys.argv[1], 'wb') as out:\n"
            "    for name in sys.argv[2:]:\n"
            f"        os.sendfile(out.fileno(), os.open(name, os.O_RDONLY), 0, {size // RANKS})"
        )

        def clear() -> None:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()

        yield Race(
            LABEL,
            ours=lambda: run("-m", "tensorkeep", "convert", "--no-durable", source, ours),
            peers=[Peer(script.name, lambda: run(script, source, theirs), must=5, goal=15)],
            same=lambda *_: not tk.diff(ours, theirs / WEIGHTS),
            floor=lambda: run("-c", copy, out / "copy", *source.glob("*/*_optim_states.pt")),
            before=clear,
        )

        clear()
        convert = f"tensorkeep.convert({str(source)!r}, {str(ours)!r}, durable=False)"
        peak = peak_memory(f"import tensorkeep; {convert}")
        yield Figure(f"{LABEL}, peak memory", peak / MIB, "MiB", must=256)
        arguments = [str(script), str(source), str(theirs)]
        code = f"sys.argv = {arguments!r}; runpy.run_path(sys.argv[0], run_name='__main__')"
        peak = peak_memory(code, setup="import runpy, sys")
        yield Figure(f"{LABEL}, peak memory, {script.name}", peak / MIB, "MiB")
