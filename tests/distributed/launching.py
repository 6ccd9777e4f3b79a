"""Runs a function on real ranks, joined by gloo over loopback.

The ranks are forked from one process that has imported torch, which takes seconds.
"""

import contextlib
import datetime
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

# Far longer than `PATIENCE`, so that an error cannot be the mere end of a wait.
GROUP_TIMEOUT = datetime.timedelta(minutes=10)
PATIENCE = 120


def _rank(rank, size, store, results, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="tensorkeep")
    try:
        dist.init_process_group(
            "gloo", f"file://{store}", GROUP_TIMEOUT, rank=rank, world_size=size
        )
        function(rank, *args)
    except BaseException:
        results.put(f"rank {rank}: {traceback.format_exc()}")


def _launch(size, function, args):
    for slow in ("torch._dynamo", "torch.distributed.fsdp", "tensorkeep._training.job_steps"):
        importlib.import_module(slow)
    fork = multiprocessing.get_context("fork")
    failures = fork.Queue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=_rank, args=(r, size, f"{folder}/store", failures, function, args))
            for r in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + PATIENCE
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
    return codes, [failures.get() for _ in range(failures.qsize())]


@contextlib.contextmanager
def launcher():
    """Gives `launch(size, function, *args, killed=None)`. The function takes the rank first."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:

        def launch(size, function, *args, killed=None):
            codes, failures = parent.submit(_launch, size, function, args).result()
            assert not failures, "\n".join(failure[-3000:] for failure in failures)
            assert codes == [-9 if rank == killed else 0 for rank in range(size)]

        yield launch


def outlive(folder, rank, survivors):
    """Stays alive until all have come here: a rank's exit would end the others' waiting."""
    (folder / f"arrived-{rank}").touch()
    while len(list(folder.glob("arrived-*"))) < survivors:
        time.sleep(0.01)
