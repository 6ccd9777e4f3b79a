"""A forked child finds no lock held, and a limited process gets its address space back."""

import subprocess
import sys
import threading

import pytest

from tensorkeep._forks import cached_property

READS_WHILE_FORKING = """
import os, signal, sys, threading
import numpy as np, tensorkeep as tk
from tensorkeep.transforms import FloatPack

base = np.random.default_rng(0).standard_normal(200_000, dtype="f4")
tk.save([base + i for i in range(8)], sys.argv[1], transforms=[FloatPack()])
lazy = tk.lazy_load(sys.argv[1])

def read():
    return all((t[1000:91000].load() == base[1000:91000] + i).all() for i, t in enumerate(lazy))

def keep_reading():
    while not done.is_set():
        read()

done = threading.Event()
for _ in range(2):
    threading.Thread(target=keep_reading).start()
try:
    for _ in range(150):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not read())
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
"""

ALLOCATES_AFTER_A_LOAD = """
import resource, sys
import numpy as np, tensorkeep as tk

path, limit, field, count = sys.argv[1:]
SIZE = 256 << 20
tk.save([np.ones(SIZE // int(count), "u1") for _ in range(int(count))], path, durable=False)
tk.load(path)
tk.empty_cache()
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))
resource.setrlimit(getattr(resource, limit), ((used << 10) + SIZE * 3 // 2,) * 2)
survivors = tk.load(path)[1::64]
np.empty(SIZE, "u1")
"""


def run(program, *arguments):
    subprocess.run([sys.executable, "-c", program, *map(str, arguments)], check=True)


def test_a_child_reads_what_other_threads_were_reading(tmp_path):
    run(READS_WHILE_FORKING, tmp_path / "a.tk")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps freed buffers")
@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("limit", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_freed_buffers_do_not_count_against_a_limit(limit, count, tmp_path):
    run(ALLOCATES_AFTER_A_LOAD, tmp_path / "a.pt", *limit, count)


def test_a_cached_property_takes_no_lock():
    both_inside, found = threading.Barrier(2, timeout=60), []

    class Owner:
        @cached_property
        def value(self):
            both_inside.wait()
            return object()

    owner = Owner()
    (thread := threading.Thread(target=lambda: found.append(owner.value))).start()
    ours = owner.value
    thread.join()
    assert found == [ours] == [owner.value]
