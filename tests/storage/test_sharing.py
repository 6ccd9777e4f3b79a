"""Shared memory, between real processes and under racing threads."""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

import tensorkeep as tk

U = tk.UntypedStorage


@pytest.fixture(params=sorted(tk.get_all_sharing_strategies()))
def strategy(request):
    tk.set_sharing_strategy(request.param)
    yield request.param
    tk.set_sharing_strategy("file_descriptor")


def run(script):
    command = [sys.executable, "-c", f"import os, tensorkeep as tk\n{script}"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120)


def path_of(handle):
    return Path("/dev/shm" + handle.decode().partition(":")[0])


def mark(first, second):
    first[0] += 1
    return first.data_ptr() == second.data_ptr(), tk.IntStorage([9]).share_memory_()


def relay(argument, queue, pipe):
    for storage in (argument, queue.get(), pipe.recv()):
        storage[0] += 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_shared_storages_travel_by_handle(strategy, method):
    context = multiprocessing.get_context(method)
    small, large = tk.IntStorage(4).share_memory_(), tk.IntStorage(1 << 20).share_memory_()
    private = tk.IntStorage(4)
    with ProcessPoolExecutor(1, context) as executor:
        same, made = executor.submit(mark, small, small.untyped()).result()
        executor.submit(mark, private, private).result()
    with context.Pool(1) as pool:
        pool.apply(mark, (large, large))
    queue, (ours, theirs) = context.Queue(), context.Pipe()
    process = context.Process(target=relay, args=(small, queue, theirs))
    process.start()
    queue.put(large)
    ours.send(small.untyped()[4:])
    process.join()
    assert (same, made.tolist(), made.is_shared()) == (True, [9], True)
    assert (small.tolist(), large[0]) == ([2, 1, 0, 0], 2)
    assert (private[0], private.is_shared()) == (0, False)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_retiring_worker_delivers_its_last_result(method):
    storage = tk.IntStorage(1)
    with multiprocessing.get_context(method).Pool(1, maxtasksperchild=1) as pool:
        results = pool.starmap_async(mark, [(storage, storage)] * 2, chunksize=1).get(60)
    assert [made.tolist() for _, made in results] == [[9], [9]]


def test_ten_thousand_storages_need_few_descriptors(strategy):
    result = run(f"""
import multiprocessing, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
tk.set_sharing_strategy({strategy!r})
context = multiprocessing.get_context("fork")
queue = context.Queue()
child = context.Process(target=lambda: [s.fill_(-s[0]) for s in queue.get()])
child.start()
storages = [tk.IntStorage(1024).fill_(i).share_memory_() for i in range(10_000)]
queue.put(storages)
child.join()
print(all(s[-1] == -i for i, s in enumerate(storages)))
""")
    assert result.stdout == "True\n"


def test_descriptors_are_exchanged_with_torch():
    import torch

    ours, theirs = U([1, 2]).share_memory_(), torch.UntypedStorage([3, 4])
    torch.UntypedStorage._new_shared_fd_cpu(*ours._share_fd_cpu_())[0] = 5
    U._new_shared_fd_cpu(*theirs._share_fd_cpu_())[0] = 6
    assert (ours.tolist(), theirs.tolist()) == ([5, 2], [6, 4])
    with pytest.raises(PermissionError):
        os.ftruncate(ours._share_fd_cpu_()[0], 0)


def test_a_sent_slot_neither_moves_nor_is_reused():
    keeper, storage = U(1).share_memory_(), U(8192).fill_(1).share_memory_()
    message = ForkingPickler.dumps(storage)
    for move in (storage._share_fd_cpu_, lambda s=storage: s.resize_(1)):
        with pytest.raises(BufferError):
            move()
    del storage, move
    others = [keeper, *(U(8192).fill_(2).share_memory_() for _ in range(10))]
    assert set(pickle.loads(message)) == {1}
    assert others[-1][0] == 2


def test_names_are_private_checked_and_removed():
    storage = U(2 << 20)
    manager, handle, size = storage._share_filename_cpu_()
    assert path_of(handle).stat().st_mode & 0o777 == 0o600
    run(f"tk.ByteStorage._new_shared_filename({manager}, {handle}, {size})[0] = 7")
    assert storage[0] == 7
    for forged in ((b"/other:0:1", 1), (handle, size + 1), (handle.replace(b":0:", b":9:"), size)):
        with pytest.raises(RuntimeError):
            U._new_shared_filename_cpu(manager, *forged)
    storage._shared_incref()
    del storage
    assert U._new_shared_filename_cpu(manager, handle, size)._shared_decref()[0] == 7
    assert not path_of(handle).exists()
    with pytest.raises(RuntimeError):
        U._new_shared_filename_cpu(manager, handle, size)


def test_a_killed_holder_leaves_nothing():
    result = run("""
storage = tk.UntypedStorage(8)
print(storage._share_filename_cpu_()[1].decode(), flush=True)
storage._shared_incref()
os.kill(os.getpid(), 9)
""")
    assert result.returncode == -9
    run("tk.UntypedStorage(1).share_memory_()")
    assert not path_of(result.stdout.strip().encode()).exists()


def test_a_shortage_is_an_exception(strategy, tmp_path):
    with pytest.raises(MemoryError):
        U._new_shared(1 << 50)
    with pytest.raises(OSError):
        U.from_file(tmp_path / "huge", True, 1 << 55)
    assert not (tmp_path / "huge").exists()
    storage = U.from_file(tmp_path / "small", True, 1 << 20).fill_(3)
    assert os.stat(storage.filename).st_blocks * 512 >= 1 << 20
    assert (tmp_path / "small").read_bytes() == b"\3" * (1 << 20)


def test_a_forked_child_has_a_working_pool_and_cache():
    result = run("""
storage = tk.FloatStorage(4 << 20).fill_(2)
storage.double()
if os.fork() == 0:
    os._exit(int(storage.double().share_memory_()[-1]))
print(os.waitstatus_to_exitcode(os.wait()[1]), storage.double()[-1])
""")
    assert result.stdout == "2 2.0\n"


def test_threads_share_one_storage_once():
    storage = U(8 << 20).fill_(1)
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: storage.share_memory_().data_ptr(), range(8)))) == 1
    assert storage.numpy().all()


@pytest.mark.parametrize("attempt", range(5))
def test_moves_race_with_reads_writes_and_exports(attempt):
    size, start = 1 << 20, threading.Barrier(4)
    storage = U(size).fill_(1)

    def move():
        for step in range(40):
            with contextlib.suppress(BufferError):
                storage.share_memory_() if step > 30 else storage.resize_(size + step * 99_999)

    def write():
        for value in range(1, 40):
            storage[:size] = value
            assert storage[0] == storage[size - 1] == value

    def read():
        assert all(storage.clone().numpy()[:size].all() for _ in range(40))

    def export():
        assert all(storage.numpy()[:size].all() for _ in range(attempt * 10))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda work: (start.wait(), work()), [move, write, read, export]))


def test_storages_sent_and_dropped_one_by_one_share_descriptors(strategy):
    result = run(f"""
import glob, multiprocessing, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
tk.set_sharing_strategy({strategy!r})
ours, theirs = multiprocessing.Pipe()
def produce():
    while (value := theirs.recv()) is not None:
        theirs.send(tk.IntStorage([value]).share_memory_())
child = multiprocessing.get_context("fork").Process(target=produce, daemon=True)
child.start()
storages = [ours.send(i) or ours.recv() for i in range(500)]
print([s[0] for s in storages] == list(range(500)))
del storages
ours.send(None)
child.join()
print(glob.glob(f"/dev/shm/tensorkeep*-{{child.pid}}-*"))
""")
    assert result.stdout == "True\n[]\n"


def test_storages_made_in_shared_memory():
    import torch

    by_descriptor, by_name = U._new_using_fd_cpu(3), U._new_using_filename_cpu(3)
    addresses = by_descriptor.data_ptr(), by_name.data_ptr()
    torch.UntypedStorage._new_shared_fd_cpu(by_descriptor._get_shared_fd(), 3)[1] = 5
    run(f"tk.UntypedStorage._new_shared_filename_cpu(*{by_name._share_filename_cpu_()})[2] = 6")
    assert (by_descriptor.tolist(), by_name.tolist()) == ([0, 5, 0], [0, 0, 6])
    assert (by_descriptor.data_ptr(), by_name.data_ptr()) == addresses
    for create in (U._new_using_fd_cpu, U._new_using_filename_cpu):
        assert (create(0).is_shared(), create(1).resizable()) == (True, False)
        with pytest.raises(RuntimeError):
            create(-1)
