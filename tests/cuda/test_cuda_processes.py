"""CUDA and other processes: no driver, forks, and storages that travel by handle."""

import gc
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
from gpu import HAS_GPU

import tensorkeep as tk
from tensorkeep._storage import cuda_sharing

U = tk.UntypedStorage

REFUSALS = """
host = U([1])
for call in (
    host.cuda, host.pin_memory, lambda: host.to(device="cuda:0"), lambda: U(1, device="cuda"),
    lambda: tk.load(b"", device="cuda"), *more
):
    try:
        call()
    except RuntimeError as error:
        print(error)
print(host.is_pinned(), host.is_cuda, host.get_device(), flush=True)
"""


def command(script):
    prelude = "import os, sys, tensorkeep as tk\nU = tk.UntypedStorage\n"
    return [sys.executable, "-c", prelude + script]


def run(script, **environment):
    options = {"capture_output": True, "text": True, "env": os.environ | environment}
    result = subprocess.run(command(script), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_without_a_driver_each_call_says_so(tmp_path):
    *errors, answers = run("more = []" + REFUSALS, TENSORKEEP_CUDA_DRIVER=str(tmp_path / "absent"))
    assert ["no NVIDIA driver" in error for error in errors] == [True] * 5
    assert answers == "False False None"


@pytest.mark.parametrize("call", [U.hpu, U.mps, lambda storage: storage.to(device="xpu")])
def test_other_accelerators_are_not_supported(call):
    with pytest.raises(RuntimeError, match="not supported"):
        call(U(1))


def test_work_on_the_cpu_never_loads_the_driver(driver_path):
    assert run(f"""
import io
storage = U(4).share_memory_()
tk.save(storage, io.BytesIO())
print(storage.is_pinned(), {os.path.basename(driver_path)[:7]!r} in open("/proc/self/maps").read())
""") == ["False False"]


def test_a_forked_child_refuses_and_harms_nothing():
    child = REFUSALS + "del storage, pinned, more\nos._exit(0)"
    *errors, answers, parent = run(f"""
storage, pinned = U([3]).cuda(), U([4]).pin_memory()
more = [storage.tolist, storage.clone]
if os.fork() == 0:
    exec({child!r})
print(os.wait()[1], storage[0], pinned[0])
""")
    assert ["forked" in error for error in errors] == [True] * 7
    assert (answers, parent) == ("False False None", "0 3 4")


def test_a_fork_after_another_library_started_cuda(driver_path):
    (error,) = run(f"""
import ctypes
ctypes.CDLL({driver_path!r}).cuInit(0)
if os.fork() == 0:
    try:
        U(1, device="cuda")
    except RuntimeError as error:
        print(error)
else:
    os.wait()
""")
    assert "forked" in error


def test_storages_travel_by_handle(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, tensorkeep as tk
from concurrent.futures import ProcessPoolExecutor

def mark(whole, part, empty):
    whole[0] += 1
    part.fill_(0)
    return whole.tolist(), str(empty.device), tk.IntStorage([9]).cuda()

if __name__ == "__main__":
    storage, empty = tk.IntStorage([1, 2]).cuda(), tk.UntypedStorage(device="cuda")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seen, device, made = pool.submit(mark, storage, storage.untyped()[4:], empty).result()
        print(seen, storage.tolist(), device, made.tolist(), made.is_cuda)
        del made
""")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert result.stdout == "[2, 0] [2, 0] cuda:0 [9] True\n", result.stderr


@pytest.mark.parametrize("ending", ["del storage", "os.kill(os.getpid(), 9)"])
def test_sent_memory_is_kept_until_the_receiver_is_done(driver, side_stream, ending):
    storage = U(4, device="cuda")
    side_stream.fill(storage, 8)
    handle = storage._share_cuda_()
    with pytest.raises(BufferError):
        storage.resize_(1)
    del storage
    script = f"storage = U._new_shared_cuda(*{handle})\nprint(flush=True)\ninput()\n"
    script += f"print(storage[3], flush=True)\n{ending}\nprint(flush=True)\nsys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(script), **pipes) as receiver:
        receiver.stdout.readline()
        tk.empty_cache()
        print(file=receiver.stdin, flush=True)
        assert receiver.stdout.readline() == "8\n"
        if not receiver.stdout.readline():
            receiver.wait()
        tk.empty_cache()
        assert HAS_GPU or driver.count("device_bytes") == 0


def test_a_handle_follows_the_work_of_every_stream(driver):
    storage = U(4, device="cuda")
    driver.stream().fill(storage, 8)
    assert run(f"print(U._new_shared_cuda(*{storage._share_cuda_()})[3])") == ["8"]
    assert len(storage.resize_(1)) == 1


def test_a_handle_in_use_cannot_be_taken_back():
    handle = U([7]).cuda()._share_cuda_()
    script = f"storage = U._new_shared_cuda(*{handle})\nprint(flush=True)\ninput()\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(script + "print(storage[0])"), **pipes) as receiver:
        receiver.stdout.readline()
        with pytest.raises(RuntimeError, match="stale"):
            U._new_shared_cuda(*handle)
        gc.collect()
        assert receiver.communicate("\n")[0] == "7\n"


def test_handles_are_checked_and_used_once():
    storage = U([1, 2]).cuda()
    assert pickle.loads(ForkingPickler.dumps(storage)).data_ptr() == storage.data_ptr()
    declined, too_long = storage._share_cuda_(), list(storage._share_cuda_())
    U._release_ipc_counter_cuda(*declined[4:6])
    too_long[2] = 1 << 40
    stale, outside = run(f"""
for handle in {declined}, {too_long}:
    try:
        U._new_shared_cuda(*handle)
    except RuntimeError as error:
        print(error)
""")
    assert ("stale" in stale, "outside" in outside) == (True, True)
    tk.empty_cache()
    assert len(storage.resize_(1)) == 1
    with pytest.raises(RuntimeError):
        U(1)._share_cuda_()


@pytest.mark.parametrize(
    ("answer", "is_kept"), [(PermissionError, True), (ProcessLookupError, False)]
)
def test_a_receiver_that_may_not_be_signalled_is_alive(double, monkeypatch, answer, is_kept):
    def kill(*_):
        raise answer

    before = double.count("device_bytes")
    counter, _ = cuda_sharing._lent[U(64, device=0)._share_cuda_()[4]]
    counter[0] = os.getpid()
    del _
    with monkeypatch.context() as patch:
        patch.setattr(os, "kill", kill)
        tk.empty_cache()
    assert (double.count("device_bytes") > before) == is_kept
    counter[0] = 0
