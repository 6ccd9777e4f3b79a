"""Saves on a real mount of rclone, and with system calls that strace makes fail."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import textwrap
import time
import zipfile

import numpy as np
import pytest
from stalling import (
    OPTIONS,
    check_killed_and_live_writers,
    state_of,
    target_in,
    tidy_count,
    value_in,
)

import tensorkeep as tk
from tensorkeep.transforms import FloatPack

pytestmark = pytest.mark.filterwarnings("error")


def has_fuse():
    has_program = shutil.which("fusermount3") or shutil.which("fusermount")
    return has_program and os.access("/dev/fuse", os.R_OK | os.W_OK)


@pytest.fixture(scope="module", params=["off", "writes"], ids=["in order only", "with a cache"])
def mount(request, tmp_path_factory):
    """A local folder, seen through rclone."""
    if not (shutil.which("rclone") and has_fuse()):
        pytest.skip("it needs rclone and FUSE")
    source, mounted, cache = map(tmp_path_factory.mktemp, ("source", "mounted", "cache"))
    options = ["--config", os.devnull, "--cache-dir", cache, "--vfs-cache-mode", request.param]
    log = cache.with_suffix(".log")
    with subprocess.Popen(["rclone", "mount", source, mounted, "--log-file", log, *options]) as it:
        try:
            while not os.path.ismount(mounted):
                if it.poll() is not None and "not permitted" in log.read_text():
                    pytest.skip("FUSE is not permitted here")
                assert it.returncode is None, log.read_text()
                time.sleep(0.02)
            yield mounted
        finally:
            unmount = shutil.which("fusermount3") or "fusermount"
            subprocess.run([unmount, "-uz", mounted], capture_output=True)
            it.terminate()


@pytest.fixture
def on_mount(mount, tmp_path):
    (mount / tmp_path.name).mkdir()
    return mount / tmp_path.name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.pt", {}),
        ("a.safetensors", {}),
        ("a.tk", {"transforms": [FloatPack()]}),
        ("set", {"max_shard_size": "10MB"}),
        ("dcp", {"format": "dcp"}),
    ],
)
def test_a_mount_takes_every_format_twice(on_mount, name, options):
    for start in (0, 1):
        state = {key: np.arange(start, 3 << 20, dtype="f4") for key in "ab"}
        tk.save(state, on_mount / name, **options)
        for found in (tk.load(on_mount / name), tk.lazy_load(on_mount / name)):
            assert all(np.array_equal(np.asarray(found[key]), state[key]) for key in "ab")
    assert os.listdir(on_mount) == [name]


def test_a_file_without_checksums_outlasts_the_mount_s_moving_its_time(on_mount):
    tk.save(state_of(1), on_mount / "a.safetensors")
    lazy = tk.lazy_load(on_mount / "a.safetensors")
    # The kernel asks the mount for the file's time again after a second.
    time.sleep(1.2)
    assert (lazy["b"].load() == 1).all()


@pytest.mark.parametrize("kind", OPTIONS)
def test_killed_and_live_writers_on_a_mount(on_mount, kind):
    assert check_killed_and_live_writers(on_mount, kind)


def test_a_run_on_a_mount_resumes_its_newest_step(on_mount):
    for first in (1, 4):
        with tk.Checkpointer(on_mount, keep=2) as checkpoints:
            for step in range(first, first + 3):
                checkpoints.save(step, state_of(step))
                assert checkpoints.restore(state := state_of(0)) == step
                assert (state["b"] == step).all()
            with pytest.raises(tk.CheckpointError, match="another Checkpointer"):
                tk.Checkpointer(on_mount).save(9, {})
    assert checkpoints.steps() == [5, 6] and len(os.listdir(on_mount)) == 3
    with zipfile.ZipFile(checkpoints.path(6)) as archive:
        assert archive.testzip() is None


def test_a_program_that_starts_during_a_save_to_a_mount(on_mount):
    with tk.Checkpointer(on_mount) as checkpoints:
        future = checkpoints.save(1, {"values": np.ones(64 << 20, np.uint8)})
        while not future.done() and len(os.listdir(on_mount)) < 2:
            time.sleep(0.001)
        for _ in range(3):
            subprocess.run(["true"], check=True)
    assert tk.load(future.result())["values"].all()


def test_a_worker_that_is_forked_during_a_save_to_a_mount(on_mount):
    program = """
        import os, time
        with tk.Checkpointer(sys.argv[1]) as checkpoints:
            future = checkpoints.save(1, {"values": np.ones(64 << 20, np.uint8)})
            while not future.done() and len(os.listdir(sys.argv[1])) < 2:
                time.sleep(0.001)
            for _ in range(3):
                time.sleep(0.01)
                os.wait() if os.fork() else os._exit(0)
        assert tk.load(future.result())["values"].all()
    """
    outcome = subprocess.run(python(program, on_mount), capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr


def test_a_job_s_steps_on_a_mount(on_mount):
    program = """
        import os, torch, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for folder in (sys.argv[1], "tensorkeep-memory://bucket/run"):
            with tk.Checkpointer(folder, keep=2) as checkpoints:
                for value, step in enumerate((1, 2, 3, 3)):
                    checkpoints.save(step, {"w": torch.full((3 << 20,), value)})
                    state = {"w": torch.full((3 << 20,), -1)}
                    assert checkpoints.restore(state) == step and (state["w"] == value).all()
            assert checkpoints.steps() == [2, 3]
    """
    outcome = subprocess.run(python(program, on_mount), capture_output=True, text=True)
    assert outcome.returncode == 0 and "stays" not in outcome.stderr, outcome.stderr
    assert sorted(os.listdir(on_mount)) == [".tensorkeep.lock", "step-000000002", "step-000000003"]


def python(program, *arguments):
    start = "import sys, numpy as np, tensorkeep as tk\n"
    return [sys.executable, "-B", "-c", start + textwrap.dedent(program), *arguments]


@pytest.fixture
def traced(tmp_path_factory):
    """Runs a command with options of strace. Its outcome gets the `calls` that were traced."""
    log = tmp_path_factory.mktemp("strace") / "log"

    def run(command, *options):
        tracer = ["strace", "-y", "-o", log, *options]
        outcome = subprocess.run([*tracer, *command], capture_output=True, text=True)
        outcome.calls = log.read_text().splitlines()
        return outcome

    with contextlib.suppress(FileNotFoundError):
        if run(["true"]).returncode == 0:
            return run
    pytest.skip("it needs strace")


def saving(value, target, kind):
    state = f"{{name: np.full(9, {value}, 'f4') for name in 'ab'}}"
    return python(f"tk.save({state}, sys.argv[1], **{OPTIONS[kind]})", target)


def test_an_error_at_close_fails_the_save(tmp_path, traced):
    target = tmp_path / "a.pt"
    tk.save(state_of(1), target)
    calls = traced(saving(1, target, "file"), "-e", "trace=close").calls
    closes = [number for number, call in enumerate(calls, 1) if f"{tmp_path}/" in call]
    assert closes
    for number in closes:
        fault = f"inject=close:error=EDQUOT:when={number}"
        assert "quota" in traced(saving(2, target, "file"), "-e", fault).stderr
        assert value_in(target) == 1 and os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.parametrize("kind", OPTIONS)
def test_without_renames_only_a_new_name_is_saved(tmp_path, traced, kind):
    target, fault = target_in(tmp_path, kind), "inject=/^rename:error=ENOSYS"
    assert traced(saving(1, target, kind), "-e", fault).stderr == ""
    complaint = traced(saving(2, target, kind), "-e", fault).stderr
    assert f"[Errno {errno.ENOSYS}]" in complaint and "s3://" in complaint
    assert value_in(target) == 1 and len(os.listdir(tmp_path)) == tidy_count(kind)


@pytest.mark.parametrize("error", ["ENOLCK", "ENOSYS", "524"])
def test_without_locks_a_run_warns_and_saves(tmp_path, traced, error):
    program = """
        with tk.Checkpointer(sys.argv[1], keep=1) as checkpoints:
            checkpoints.save(1, {})
            checkpoints.save(2, {})
    """
    outcome = traced(python(program, tmp_path), "-e", f"inject=flock:error={error}")
    assert outcome.returncode == 0 and "has no locks" in outcome.stderr
    assert tk.Checkpointer(tmp_path).steps() == [2]


def test_a_lock_that_two_nodes_hold_lets_neither_sweep_the_other(tmp_path):
    (staged := tmp_path / ".tensorkeep-00000000-7-7-0123456789ab-.tmp").touch()
    (folder := tmp_path / ".tensorkeep-00000000-7-7-ba9876543210-step-000000009.tmp").mkdir()
    tk.Checkpointer(tmp_path).save(1, {}).result()
    assert staged.exists() and folder.exists()
    for leftover in (staged, folder):
        os.utime(leftover, (0, 0))
    with tk.Checkpointer(tmp_path):
        assert not staged.exists() and not folder.exists()
