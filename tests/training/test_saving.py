"""Snapshots, the background writer, retention and the folder."""

import errno
import io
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
from places import Place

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


def test_changes_after_a_save_do_not_reach_it(place):
    whole = torch.zeros(4 << 20)
    state = {"whole": whole, "part": whole[5:9], "strided": np.zeros((64, 64))[::2].T, "log": []}
    with tk.Checkpointer(place) as checkpoints:
        for step in range(3):
            checkpoints.save(step, state)
            whole += 1
            state["strided"] += 1
            state["log"].append(step)
    for step in range(3):
        found = torch.load(Place(checkpoints.path(step)).as_file(), weights_only=True)
        assert all((found[name] == step).all() for name in ("whole", "part", "strided"))
        assert found["part"].data_ptr() == found["whole"][5:].data_ptr()
        assert found["log"] == list(range(step))


def test_a_second_save_waits_for_the_first(place, gate):
    with tk.Checkpointer(place) as checkpoints:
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


def test_an_unsavable_value_is_refused_at_once(place):
    with tk.Checkpointer(place) as checkpoints:
        with pytest.raises(tk.UnsavableValueError, match=r"'hooks\.0'"):
            checkpoints.save(1, {"hooks": [lambda: None]})
        with pytest.raises(ValueError, match="negative"):
            checkpoints.save(-1, {})
    with pytest.raises(ValueError, match="closed"):
        checkpoints.save(1, {})
    with pytest.raises(ValueError, match="keep must be at least 1"):
        tk.Checkpointer(place, keep=0)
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
def test_retention_holds_across_restarts(place, options, kept):
    for step, score in enumerate(SCORES, 1):
        with tk.Checkpointer(place, **options) as checkpoints:
            checkpoints.save(step, {}, score=score)
    assert checkpoints.steps() == kept


def test_only_our_own_files_are_removed(place):
    others = ["step-1.pt", "step-000000001.pt", "step-000000002.pt.bak", ".tensorkeep-mine.tmp"]
    for name in [*others, ".tensorkeep-0123456789abcdef.tmp"]:
        tk.save({}, place / name)
    with tk.Checkpointer(place, keep=1) as checkpoints:
        checkpoints.save(5, {})
        checkpoints.save(6, {})
    assert set(place.names()) == {*others, "step-000000006.pt", ".tensorkeep.lock"}


@pytest.mark.parametrize("keep", [None, 1])
def test_what_shares_a_name_with_a_step_is_not_replaced(place, keep):
    samples = place / "step-000000001"
    (samples / "0.png").write_bytes(b"")
    tk.save({}, export := place / "step-000000002.tk")
    with tk.Checkpointer(place, keep=keep) as checkpoints:
        assert checkpoints.steps() == [2]
        checkpoints.save(2, {})
        checkpoints.save(1, {})
        assert checkpoints.restore({}) == 2
    assert (samples / "0.png").exists() and export.exists()


def test_a_step_that_is_saved_again_keeps_its_score(place):
    with tk.Checkpointer(place, keep=1, keep_best=1) as checkpoints:
        for step, score in ((1, 0.1), (1, None), (2, 0.5), (3, None)):
            checkpoints.save(step, {}, score=score)
    assert (checkpoints.steps(), checkpoints.best_step()) == ([1, 3], 1)


def test_a_step_below_the_latest_is_kept_with_a_warning(place):
    tk.Checkpointer(place).save(9, {}).result()
    with tk.Checkpointer(place, keep=1) as checkpoints, pytest.warns(match="will prefer"):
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


def test_in_a_bucket_the_newest_writer_takes_the_run_over(place_in_bucket):
    first, second = (tk.Checkpointer(place_in_bucket, keep=1) for _ in range(2))
    first.save(1, {}).result()
    with second:
        second.save(2, {}).result()
        assert "taken over" in str(first.save(3, {}).exception())
        with pytest.raises(tk.CheckpointError, match="step 3 was not saved"):
            first.close()
        with tk.Checkpointer(place_in_bucket, read_only=True) as reader:
            assert (reader.steps(), reader.restore({})) == ([2], 2)
        second.save(4, {})
    assert second.steps() == [4]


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


def test_without_a_snapshot_a_save_returns_when_it_is_written(place):
    state = {"values": torch.zeros(9)}
    with tk.Checkpointer(place, snapshot="none", keep=2) as checkpoints:
        for step in range(3):
            future = checkpoints.save(step, state)
            assert future.done() and future.result() == checkpoints.path(step)
            assert (tk.load(future.result())["values"] == step).all()
            state["values"] += 1
        assert (checkpoints.steps(), checkpoints.restore(state)) == ([1, 2], 2)
    assert (state["values"] == 2).all()
    with pytest.raises(ValueError, match="snapshot must be"):
        tk.Checkpointer(place, snapshot=None)


def test_without_a_snapshot_there_is_no_copy_and_a_failure_is_raised_at_once(tmp_path):
    program = """
        def peak():
            return next(int(it.split()[1]) >> 10 for it in open("/proc/self/status") if "HWM" in it)
        tk.set_num_threads(2)
        state = {"values": np.ones(192 << 20, np.uint8)}
        with tk.Checkpointer(folder, snapshot="none") as checkpoints:
            before = peak()
            checkpoints.save(1, state)
            assert peak() - before < 64, peak() - before
            os.mkdir(checkpoints.path(2))
            try:
                checkpoints.save(2, state)
            except IsADirectoryError as error:
                print(*error.__notes__)
    """
    outcome = run(program, tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert "step 2 was not saved" in outcome.stdout


def test_a_lone_process_imports_no_framework(tmp_path):
    program = """
        del sys.modules["torch"]
        for path in (folder, "tensorkeep-memory://bucket/run"):
            with tk.Checkpointer(path, keep=1, keep_best=1) as checkpoints:
                for step in range(3):
                    checkpoints.save(step, {"values": np.full(3, step)}, score=step)
                state = {"values": np.zeros(3, int)}
                print(checkpoints.restore(state), checkpoints.best_step(), state["values"][0])
        print(*{"torch", "jax"}.intersection(sys.modules))
    """
    outcome = run(program, tmp_path)
    assert outcome.stdout.split() == ["2", "0", "2"] * 2, outcome.stderr


class Signalling(io.BytesIO):
    """Once it is armed, its next read raises a signal, in the midst of the save that reads it."""

    is_armed = False

    def read(self, size=-1):
        if self.is_armed:
            self.is_armed = False
            signal.raise_signal(signal.SIGUSR1)
        return super().read(size)


@pytest.mark.parametrize("snapshot", ["copy", "none"])
@pytest.mark.parametrize("urgent_step", [2, 3])
def test_a_signal_handler_saves_during_another_save(place, snapshot, urgent_step):
    tk.save({"w": np.full(1 << 20, 2.0)}, source := Signalling())
    source.seek(0)
    state, seen = tk.lazy_load(source) | {"live": np.full(1 << 20, 2.0)}, []

    def save_urgently(*_):
        path = checkpoints.save(urgent_step, {"live": np.full(1 << 20, 3.0)}).result()
        seen.append(set(tk.load(path)["live"]))

    previous = signal.signal(signal.SIGUSR1, save_urgently)
    try:
        with tk.Checkpointer(place, snapshot=snapshot) as checkpoints:
            checkpoints.save(1, {})
            source.is_armed = True
            checkpoints.save(2, state)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == [{3}] and checkpoints.steps() == sorted({1, 2, urgent_step})
    found = tk.load(checkpoints.path(2))
    assert (found["w"] == 2).all() and (found["live"] == 2).all()


@pytest.mark.parametrize("collects", [True, False])
def test_a_worker_forked_during_a_save_holds_none_of_its_files(tmp_path, collects):
    program = f"""
        import contextlib, gc, itertools
        def held():
            paths = set()
            for number in os.listdir("/proc/self/fd"):
                with contextlib.suppress(OSError):
                    paths.add(os.readlink(f"/proc/self/fd/{{number}}"))
            return {{path for path in paths if path.startswith(folder)}}
        gc.enable() if {collects} else gc.disable()
        gc.set_threshold(123)
        state, forks_in_a_write = {{"values": np.ones(32 << 20, np.uint8)}}, 0
        with tk.Checkpointer(folder, keep=2) as checkpoints:
            lock = held()
            for step in itertools.takewhile(lambda _: forks_in_a_write < 3, itertools.count()):
                future = checkpoints.save(step, state)
                while not future.done():
                    before = held() - lock
                    if os.fork() == 0:
                        found = (held(), gc.isenabled(), gc.get_threshold()[0])
                        os._exit(found != (set(), {collects}, 123))
                    forks_in_a_write += bool(before & held())
                    assert os.wait()[1] == 0
        assert tk.load(future.result())["values"].all()
    """
    outcome = run(program, tmp_path)
    assert outcome.returncode == 0, outcome.stderr
