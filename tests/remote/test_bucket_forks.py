"""A child that is forked at any moment reads and writes, and leaves its parent's work alone."""

import pytest
from remote_states import MIB, encoded, run_python, weights

pytestmark = pytest.mark.server("any")

FORKING = """
import signal, threading, traceback, warnings
warnings.simplefilter("ignore", DeprecationWarning)
folder = sys.argv[1]
url, state = folder + "a.safetensors", weights(4 * MIB)

def in_child(work, leave=os._exit):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        leave(0)
    assert os.waitpid(child, 0)[1] == 0

def read_and_write():
    assert is_same(tk.load(url), state)
    tk.save(weights(), folder + "child.pt")
    assert is_same(tk.load(folder + "child.pt"), weights())
"""


@pytest.fixture
def run(bucket, relay, use):
    use(relay)
    bucket.put("a.safetensors", encoded(weights(4 * MIB)))
    return lambda code: run_python(FORKING + code, bucket.url())


def test_importing_starts_no_thread():
    code = "print(len(os.listdir('/proc/self/task')))"
    assert run_python(code, env={"OPENBLAS_NUM_THREADS": "1"}) == "1\n"


def test_a_child_and_its_child_read_what_the_parent_opened(run):
    run("""
lazy = tk.lazy_load(url)
lazy["w1"].load()
def work():
    assert is_same(tk.materialize_tensors(lazy), state)
    read_and_write()
in_child(lambda: (work(), in_child(work)))
in_child(work, leave=sys.exit)
work()
""")


def test_forks_beside_loads_and_saves(run, relay, bucket):
    relay.delay = 0.005
    run("""
from concurrent.futures import ThreadPoolExecutor
lazy, large, done = tk.lazy_load(url), weights(MULTIPART), threading.Event()
def repeat(work):
    while not done.is_set():
        work()
def load():
    assert is_same(tk.materialize_tensors(lazy), state)
    assert is_same(tk.load(url), state)
with ThreadPoolExecutor() as pool:
    works = load, lambda: tk.save(large, folder + "large.pt")
    futures = [pool.submit(repeat, work) for work in works]
    try:
        for _ in range(5):
            in_child(lambda: (load(), read_and_write()))
    finally:
        done.set()
    for future in futures:
        future.result()
assert is_same(tk.load(folder + "large.pt"), large)
""")
    assert not bucket.unfinished_uploads()


def test_a_child_that_exits_leaves_the_parents_save_and_claim(run, relay):
    relay.delay = 0.05
    run("""
large = weights(MULTIPART)
checkpoints = tk.Checkpointer(folder + "run")
pending = checkpoints.save(1, large)
while not pending.done():
    in_child(lambda: None, leave=sys.exit)
checkpoints.save(2, large).result()
assert checkpoints.restore(target := blank(large), step=1) == 1 and is_same(target, large)
""")


def test_a_signal_handler_forks_during_a_load(run, relay):
    relay.delay = 0.2
    run("""
forks = []
signal.signal(signal.SIGUSR1, lambda *_: forks.append(in_child(read_and_write)))
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
while not forks:
    assert is_same(tk.load(url), state)
""")
