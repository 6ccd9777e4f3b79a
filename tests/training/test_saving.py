"""Snapshots, the background writer, retention and the folder."""

import errno
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep import metrics


def run(program, folder):
    """Runs a program that has NumPy alone."""
    start = "import os, signal, sys, numpy as np, tensorkeep as tk; folder = sys.argv[1]\n"
    source = f"import sys; sys.modules['torch'] = None\n{start}{textwrap.dedent(program)}"
    command = [sys.executable, "-c", source, folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


class Gate(metrics.MetricHandler):
    """Keeps a save pending for as long as a test likes."""

    def __init__(self):
        self.opened = threading.Event()

    def emit(self, metric_data):
        if metric_data.name == "save.bytes":
            self.opened.wait(30)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    monkeypatch.setitem(metrics.api._metrics_map, "tensorkeep", gate)
    yield gate.opened
    gate.opened.set()


def test_changes_after_a_save_do_not_reach_it(tmp_path):
    whole = torch.zeros(4 << 20)
    state = {"whole": whole, "part": whole[5:9], "strided": np.zeros((64, 64))[::2].T, "log": []}
    with tk.Checkpointer(tmp_path) as checkpoints:
        for step in range(3):
            checkpoints.save(step, state)
            whole += 1
            state["strided"] += 1
            state["log"].append(step)
    for step in range(3):
        found = torch.load(checkpoints.path(step), weights_only=True)
        assert all((found[name] == step).all() for name in ("whole", "part", "strided"))
        assert found["part"].data_ptr() == found["whole"][5:].data_ptr()
        assert found["log"] == list(range(step))


def test_a_second_save_waits_for_the_first(tmp_path, gate):
    with tk.Checkpointer(tmp_path) as checkpoints:
        first = checkpoints.save(1, {})
        assert not first.done() and not first.cancel()
        threading.Timer(0.1, gate.set).start()
        checkpoints.save(2, {})
        assert first.done()


def test_memory_is_one_copy_and_forks_harm_nothing(tmp_path):
    program = """
        import resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        tk.set_num_threads(2)
        state = {"values": np.ones(64 << 20, np.uint8)}
        before = peak()
        checkpoints = tk.Checkpointer(folder, keep=1)
        for step in range(4):
            state["values"][:] = step
            checkpoints.save(step, state)
            if os.fork() == 0:
                checkpoints.wait()
                try:
                    checkpoints.save(9, state)
                except RuntimeError:
                    sys.exit(0)
                os._exit(1)
            assert os.wait()[1] == 0
        checkpoints.wait()
        assert peak() - before < 64 + 48, peak() - before
    """
    outcome = run(program, tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert tk.Checkpointer(tmp_path).steps() == [3]
    assert (tk.load(tmp_path / "step-000000003.pt")["values"] == 3).all()


@pytest.mark.parametrize("next_call", [lambda c: c.save(3, {}), lambda c: c.wait(), "exit"])
def test_a_background_failure_is_raised_and_prunes_nothing(tmp_path, next_call):
    checkpoints = tk.Checkpointer(tmp_path, keep=1)
    checkpoints.save(1, {})
    os.mkdir(checkpoints.path(2))
    assert checkpoints.save(2, {}).exception().errno == errno.EISDIR
    os.rmdir(checkpoints.path(2))
    with pytest.raises(IsADirectoryError, match="step 2 was not saved"):
        checkpoints.__exit__(None, None, None) if next_call == "exit" else next_call(checkpoints)
    assert checkpoints.steps() == [1]
    checkpoints.close()


def test_pending_saves_finish_or_fail_aloud_at_exit(tmp_path):
    program = """
        import atexit, resource
        checkpoints = tk.Checkpointer(folder)
        atexit.register(lambda: checkpoints.save(2, {}))
        checkpoints.save(1, {"values": np.ones(1 << 22)})
        failing = tk.Checkpointer(folder + "/failing")
        os.makedirs(failing.path(7))
        failing.save(7, {})
    """
    assert "step 7 was not saved" in run(program, tmp_path).stderr
    assert tk.Checkpointer(tmp_path).steps() == [1, 2]
    assert tk.load(tmp_path / "step-000000001.pt")["values"].all()


def test_an_unsavable_value_is_refused_at_once(tmp_path):
    with tk.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(tk.UnsavableValueError, match=r"'hooks\.0'"):
            checkpoints.save(1, {"hooks": [lambda: None]})
        with pytest.raises(ValueError, match="negative"):
            checkpoints.save(-1, {})
    with pytest.raises(ValueError, match="closed"):
        checkpoints.save(1, {})
    with pytest.raises(ValueError, match="keep must be at least 1"):
        tk.Checkpointer(tmp_path, keep=0)
    assert checkpoints.steps() == []


SCORES = [5, 1, float("nan"), 9, 2, None, 4, 6, 7]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, list(range(1, 10))),
        ({"keep": 2}, [8, 9]),
        ({"keep": 1, "keep_every": 4}, [4, 8, 9]),
        ({"keep": 1, "keep_best": 2}, [2, 5, 9]),
        ({"keep": 2, "keep_best": 1, "best": "max"}, [4, 8, 9]),
    ],
)
def test_retention_holds_across_restarts(tmp_path, options, kept):
    for step, score in enumerate(SCORES, 1):
        with tk.Checkpointer(tmp_path, **options) as checkpoints:
            checkpoints.save(step, {}, score=score)
    assert checkpoints.steps() == kept


def test_only_our_own_files_are_removed(tmp_path):
    others = ["step-1.pt", "step-000000001.pt", "step-000000002.pt.bak", ".tensorkeep-mine.tmp"]
    for name in [*others, ".tensorkeep-0123456789abcdef.tmp"]:
        tk.save({}, tmp_path / name)
    with tk.Checkpointer(tmp_path, keep=1) as checkpoints:
        checkpoints.save(5, {})
        checkpoints.save(6, {})
    assert set(os.listdir(tmp_path)) == {*others, "step-000000006.pt", ".tensorkeep.lock"}


@pytest.mark.parametrize("keep", [None, 1])
def test_what_shares_a_name_with_a_step_is_not_replaced(tmp_path, keep):
    (samples := tmp_path / "step-000000001").mkdir()
    (samples / "0.png").touch()
    tk.save({}, export := tmp_path / "step-000000002.tk")
    with tk.Checkpointer(tmp_path, keep=keep) as checkpoints:
        assert checkpoints.steps() == [2]
        checkpoints.save(2, {})
        checkpoints.save(1, {})
        assert checkpoints.restore({}) == 2
    assert (samples / "0.png").exists() and export.exists()


def test_a_step_that_is_saved_again_keeps_its_score(tmp_path):
    with tk.Checkpointer(tmp_path, keep=1, keep_best=1) as checkpoints:
        for step, score in ((1, 0.1), (1, None), (2, 0.5), (3, None)):
            checkpoints.save(step, {}, score=score)
    assert (checkpoints.steps(), checkpoints.best_step()) == ([1, 3], 1)


def test_a_step_below_the_latest_is_kept_with_a_warning(tmp_path):
    tk.Checkpointer(tmp_path).save(9, {}).result()
    with tk.Checkpointer(tmp_path, keep=1) as checkpoints, pytest.warns(match="will prefer"):
        checkpoints.save(2, {})
    assert checkpoints.steps() == [2, 9]


def test_one_writer_at_a_time(tmp_path):
    with tk.Checkpointer(tmp_path) as first:
        first.save(1, {}).result()
        with pytest.raises(tk.CheckpointError, match="another Checkpointer"):
            tk.Checkpointer(tmp_path).save(2, {})
        assert "another Checkpointer" in run("tk.Checkpointer(folder).__enter__()", tmp_path).stderr
        with tk.Checkpointer(tmp_path, read_only=True) as reader:
            assert reader.restore({}) == 1
            with pytest.raises(ValueError, match="read-only"):
                reader.save(2, {})
    assert Path(tk.Checkpointer(tmp_path).save(2, {}).result()).exists()


def test_an_orphaned_worker_does_not_hold_the_folder(tmp_path):
    program = """
        import time
        checkpoints = tk.Checkpointer(folder).__enter__()
        if os.fork() == 0:
            print(os.getpid(), flush=True)
            os.closerange(0, 3)
            time.sleep(30)
        os._exit(0)
    """
    orphan = int(run(program, tmp_path).stdout)
    try:
        assert Path(tk.Checkpointer(tmp_path).save(1, {}).result()).exists()
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_sigterm_sets_a_flag_only_on_request_and_only_here(tmp_path):
    program = """
        with tk.Checkpointer(folder, handle_sigterm=True) as checkpoints:
            if os.fork() == 0:
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), checkpoints.stop_requested)
            signal.raise_signal(signal.SIGTERM)
            print(checkpoints.stop_requested, flush=True)
        with tk.Checkpointer(folder):
            signal.raise_signal(signal.SIGTERM)
    """
    outcome = run(program, tmp_path)
    assert (outcome.stdout.split(), outcome.returncode) == (["-15", "False", "True"], -15)
