"""The example's followers stay bit-equal to its trainer while all three are killed at random."""

import multiprocessing.forkserver
import os
import random
import runpy
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorkeep as tk

EXAMPLE = Path(__file__).parents[2] / "examples" / "publish_weights.py"
STEPS, KILLS = 40, 4


def run_role(role, folder, log, lines_left, delay):
    """Kills itself a moment after it has printed so many lines."""

    def record(line, flush):
        nonlocal lines_left
        with open(log, "a") as file:
            print(line, file=file)
        if (lines_left := lines_left - 1) == 0:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    sys.argv[1:] = [role, str(folder), f"--steps={STEPS}"]
    runpy.run_path(str(EXAMPLE), {"print": record}, "__main__")


@pytest.fixture
def context():
    context = multiprocessing.get_context("forkserver")
    # A server that an earlier test started would import nothing ahead.
    multiprocessing.forkserver._forkserver._stop()
    context.set_forkserver_preload(["pytest", "torch._dynamo", "tensorkeep"])
    multiprocessing.forkserver.ensure_running()
    yield context
    context.set_forkserver_preload(["__main__"])
    multiprocessing.forkserver._forkserver._stop()


def test_sigkill(context, tmp_path):
    def live_through_kills(seed, role):
        chance, log, statuses = random.Random(seed), tmp_path / f"log-{seed}", []
        most_lines = 9 if role == "train" else 3
        for lines in [*(chance.randint(most_lines - 2, most_lines) for _ in range(KILLS)), 0]:
            arguments = (role, tmp_path, log, lines, chance.uniform(0, 0.02))
            process = context.Process(target=run_role, args=arguments)
            process.start()
            process.join(240)
            statuses.append(process.exitcode)
            process.kill()
        assert statuses[-1] == 0 and set(statuses) <= {0, -signal.SIGKILL}
        return log.read_text().splitlines(), statuses

    with ThreadPoolExecutor(3) as pool:
        roles = ["train", "follow", "follow"]
        (trained, statuses), *followers = pool.map(live_through_kills, range(3), roles)
    assert -signal.SIGKILL in statuses
    # A step that was trained twice had the same weights both times.
    assert len(set(trained)) == STEPS
    for followed, _ in followers:
        assert set(followed) <= set(trained) and followed[-1] == trained[-1]
    weights = tk.Checkpointer(tmp_path / "weights")
    assert weights.steps() == list(range(33, 41))
    for step in weights.steps():
        assert weights.restore({}, step=step) == step
