"""The example, killed at random moments, ends with the weights of an unbroken run."""

import multiprocessing.forkserver
import os
import random
import runpy
import signal
import sys
import threading
from pathlib import Path

import pytest

import tensorkeep as tk

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
EPOCHS, STEPS_PER_EPOCH = 6, 12


def run_example(folder, log, at_step, delay, send, signal_number):
    """Signals itself a moment after `at_step`, which a watcher on a busy machine could miss."""

    def record(line, flush):
        with open(log, "a") as file:
            print(line, file=file)
        if line.startswith(f"step {at_step}:"):
            threading.Timer(delay, send, (os.getpid(), signal_number)).start()

    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv[1:] = [str(folder), f"--epochs={EPOCHS}", "--save-every=2"]
    runpy.run_path(str(EXAMPLE), {"print": record}, "__main__")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the lines that a run printed. Each is a new process, forked with torch imported."""
    context = multiprocessing.get_context("forkserver")
    # A server that an earlier test started would import nothing ahead.
    multiprocessing.forkserver._forkserver._stop()
    context.set_forkserver_preload(["pytest", "torch._dynamo", "tensorkeep.data"])

    def run(folder, at_step=None, delay=0, send=os.kill, signal_number=signal.SIGKILL):
        log = tmp_path_factory.mktemp("log") / "lines"
        arguments = (folder, log, at_step, delay, send, signal_number)
        process = context.Process(target=run_example, args=arguments)
        process.start()
        process.join()
        return log.read_text().splitlines(), process.exitcode

    yield run
    context.set_forkserver_preload(["__main__"])
    multiprocessing.forkserver._forkserver._stop()


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    lines, status = run(tmp_path_factory.mktemp("unbroken"))
    assert status == 0 and lines[-1].startswith("final weights")
    return lines


def test_sigkill(run, unbroken, tmp_path):
    chance, starts = random.Random(7), set()
    while (saved := max(tk.Checkpointer(tmp_path).steps(), default=0)) < 3 * STEPS_PER_EPOCH:
        lines, status = run(tmp_path, saved + chance.randint(3, 12), chance.uniform(0, 0.005))
        assert status == -signal.SIGKILL
        assert lines[0] == f"starting from step {saved}"
        assert lines[1:] == unbroken[saved + 1 : saved + len(lines)]
        starts.add(saved)
    assert len({start // STEPS_PER_EPOCH for start in starts}) >= 2
    assert run(tmp_path)[0][-1] == unbroken[-1]
    assert len(os.listdir(tmp_path)) == 3 + 1


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the process", "its workers too"])
def test_sigterm_loses_no_step(run, unbroken, tmp_path, send):
    first, status = run(tmp_path, 15, 0, send, signal.SIGTERM)
    second, _ = run(tmp_path)
    assert status == 0 and len(second) > 2
    assert first + second[1:] == unbroken
