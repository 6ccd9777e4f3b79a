"""Ctrl-C, shortages and bad settings. Each runs in a process of its own."""

import os
import subprocess
import sys

import pytest


def run(script, *, prefix=(), **environment):
    command = [*prefix, sys.executable, "-c", f"import os, tensorkeep as tk\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    "work",
    ["s.share_memory_()", "s.resize_(len(s) + 1)", "s.double()", "s.tolist()", "s[::2] = 2"],
)
def test_ctrl_c_stops_work_and_leaves_the_storage_usable(work):
    result = run(f"""
import signal
tk.set_num_threads(1)
s = tk.ByteStorage(1 << 30)
address = s.data_ptr()
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.005)
try:
    {work}
except KeyboardInterrupt:
    print(s.data_ptr() == address, s.is_shared(), s[-2], s.resize_(2), s.share_memory_()[1])
""")
    assert result.stdout == "True False 0 None 0\n", result.stderr


@pytest.fixture
def small_shm():
    """A command prefix that gives the process a private /dev/shm of 2 MiB."""
    script = 'mount -t tmpfs -o size=2m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if sys.platform != "linux" or run("", prefix=prefix).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def test_a_small_dev_shm_matters_only_to_names(small_shm):
    script = """
print(tk.UntypedStorage(8 << 20).share_memory_().fill_(1)[-1])
tk.set_sharing_strategy("file_system")
held = []
for size in (8 << 20, 1 << 19):
    try:
        while True:
            storage = tk.UntypedStorage(size).fill_(2)
            held.append(storage.share_memory_().fill_(3))
    except OSError as error:
        print(error.errno, len(held), storage.is_shared(), storage[-1])
held.clear()
print(os.listdir("/dev/shm"))
"""
    result = run(script, prefix=small_shm)
    assert result.stdout == "1\n28 0 False 2\n28 3 False 2\n[]\n", result.stderr


def test_a_full_disk_is_found_when_a_file_is_mapped(small_shm):
    script = """
with open("/dev/shm/sparse", "wb") as file:
    file.truncate(8 << 20)
for name in ("new", "sparse"):
    try:
        tk.UntypedStorage.from_file(f"/dev/shm/{name}", True, 8 << 20).fill_(1)
    except OSError as error:
        print(error.errno)
print(os.listdir("/dev/shm"), os.path.getsize("/dev/shm/sparse"))
"""
    result = run(script, prefix=small_shm)
    assert result.stdout == "28\n28\n['sparse'] 8388608\n", result.stderr


def test_limits_on_descriptors_and_addresses_are_exceptions():
    result = run("""
import resource
storage = tk.UntypedStorage(1 << 30)
tk.UntypedStorage(1).share_memory_()
for limit, value in ((resource.RLIMIT_NOFILE, 3), (resource.RLIMIT_AS, 3 << 29)):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    try:
        storage.share_memory_()
    except RuntimeError as error:
        print(type(error).__name__, storage.is_shared())
    resource.setrlimit(limit, before)
""")
    assert result.stdout == "OSError False\nMemoryError False\n", result.stderr


@pytest.mark.parametrize("variable", ["TENSORKEEP_SIMD", "TENSORKEEP_NUM_THREADS"])
def test_a_bad_setting_fails_the_import(variable):
    assert f'ValueError: {variable} is "many"' in run("", **{variable: "many"}).stderr
