"""`examples/train_distributed.py`, killed and restarted by torchrun."""

import os
import pathlib
import re
import runpy
import signal
import subprocess
import sys
from unittest import mock

import tensorkeep as tk
from tensorkeep.data.sampler import StatefulDistributedSampler

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "train_distributed.py"
STEPS = 120
TORCHRUN = (
    "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 "
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)


def train_unbroken(rank, folder):
    runpy.run_path(EXAMPLE)["train"](folder, STEPS)


def test_a_killed_job_ends_with_the_same_weights(launch, tmp_path):
    command = [sys.executable, *TORCHRUN.split(), EXAMPLE, tmp_path / "killed", f"--steps={STEPS}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output = ""
            for line in torchrun.stdout:
                output += line
                if "step 30:" in line:
                    os.kill(int(re.search(r"rank 1 \(pid (\d+)", output)[1]), signal.SIGKILL)
                    break
            output += torchrun.stdout.read()
            assert torchrun.wait() == 0
        finally:
            torchrun.terminate()
    starts = [int(step) for step in re.findall(r"starts after step (\d+)", output)]
    assert starts[:2] == [0, 0] and 20 <= starts[2] == starts[3] < STEPS

    launch(2, train_unbroken, tmp_path / "unbroken")
    killed, unbroken = (
        tk.load(tk.Checkpointer(tmp_path / run).path(STEPS)) for run in ("killed", "unbroken")
    )
    assert len(killed["model"]) == 4
    for name, weights in unbroken["model"].items():
        assert weights.tobytes() == killed["model"][name].tobytes(), name


def train_noting_epochs(rank, folder, steps):
    epochs, stock = [], StatefulDistributedSampler.set_epoch

    def set_epoch(sampler, epoch):
        epochs.append(epoch)
        stock(sampler, epoch)

    with mock.patch.object(StatefulDistributedSampler, "set_epoch", set_epoch):
        runpy.run_path(EXAMPLE)["train"](folder, steps)
    (folder.parent / f"epochs-{rank}").write_text(" ".join(map(str, dict.fromkeys(epochs))))


def test_the_epochs_go_on_with_another_number_of_ranks(launch, tmp_path):
    launch(2, train_noting_epochs, tmp_path / "run", 40)
    assert (tmp_path / "epochs-0").read_text() == "0 1 2"
    launch(1, train_noting_epochs, tmp_path / "run", 60)
    assert (tmp_path / "epochs-0").read_text() == "2 3"
