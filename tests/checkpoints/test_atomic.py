"""A save replaces its target whole or not at all."""

import errno
import os
import signal
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from checking import run_python, saved

import tensorkeep as tk

OLD = {"w": np.arange(5.0)}
# Four gigabytes of output from four kilobytes of memory.
ENDLESS = "{'w': np.broadcast_to(np.ones(1024, 'f4'), (1 << 20, 1024))}"


@pytest.fixture(params=["m.pt", "m.safetensors"])
def target(request, tmp_path):
    tk.save(OLD, tmp_path / request.param)
    return tmp_path / request.param


def assert_untouched(target):
    assert os.listdir(target.parent) == [target.name]
    assert tk.load(target)["w"].tolist() == OLD["w"].tolist()


def test_an_unsavable_value_is_named(target):
    with pytest.raises(tk.UnsavableValueError, match=r"hooks\.1"):
        tk.save({"w": np.ones(2), "hooks": [np.ones(1), lambda: None]}, target)
    assert_untouched(target)


def test_running_out_of_space(target):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            tk.save({"w": np.ones(1 << 20)}, sys.argv[1])
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert run_python(code, target).split() == [str(errno.EFBIG), str(target)]
    assert_untouched(target)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_the_write(tmp_path, number):
    target = tmp_path / "m.safetensors"
    tk.save(OLD, target)
    code = f"import sys, numpy as np, tensorkeep as tk; tk.save({ENDLESS}, sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, target], stderr=subprocess.PIPE) as child:
        while child.poll() is None and bytes_written(child.pid) < 8 << 20:
            time.sleep(0.005)
        child.send_signal(number)
        assert number == signal.SIGKILL or b"KeyboardInterrupt" in child.stderr.read()
    assert child.returncode == -number
    assert_untouched(target)


def bytes_written(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(dict(line.split(":") for line in counters)["wchar"])


def test_a_damaged_source_is_not_given_fresh_checksums(target):
    source = bytearray(saved({"w": np.ones(100_000)}))
    source[400_000] ^= 1
    with pytest.raises(tk.ChecksumError, match="tensor 'w'"):
        tk.convert(source, target)
    with pytest.raises(tk.ChecksumError):
        tk.save({"w": tk.lazy_load(source)["w"][:10]}, target)
    assert_untouched(target)


def test_modes(target):
    target.chmod(0o604)
    previous = os.umask(0o027)
    try:
        tk.save(OLD, target)
        tk.save(OLD, target.with_name("new.pt"))
    finally:
        os.umask(previous)
    assert stat.S_IMODE(target.stat().st_mode) == 0o604
    assert stat.S_IMODE(target.with_name("new.pt").stat().st_mode) == 0o640


@pytest.mark.parametrize("dangling", [False, True])
def test_a_symlink_is_written_through(target, dangling):
    link = target.parent / "links" / f"latest{target.suffix}"
    link.parent.mkdir()
    link.symlink_to(f"../{target.name}")
    if dangling:
        target.unlink()
    tk.save({"w": np.ones(1)}, link)
    assert link.is_symlink() and tk.load(target)["w"].tolist() == [1]


def test_saving_over_the_file_that_the_data_comes_from(target):
    mapped = tk.load(target, mmap=True)
    mapped["w"][0] = 9
    assert_untouched(target)
    tk.save(mapped, target)
    tk.convert(target, target, dtype="float16")
    assert tk.load(target)["w"].tolist() == mapped["w"].tolist() == [9, 1, 2, 3, 4]


def test_a_pipe_is_streamed_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=tk.save, args=(OLD, pipe))
    writer.start()
    with pipe.open("rb") as stream:
        assert tk.load(stream)["w"].tolist() == OLD["w"].tolist()
    writer.join()
    assert pipe.is_fifo()


def test_operating_system_errors_stay_themselves(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tk.save(OLD, tmp_path / "nowhere" / "m.pt")
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        tk.load(tmp_path / "absent.pt")
    with pytest.raises(IsADirectoryError):
        tk.save(OLD, tmp_path)
