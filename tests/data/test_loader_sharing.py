"""`SharedList`, and the start of workers that are not forked."""

import copy
import gc
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
import torch
from loading import WITHOUT_TORCH, descriptors, start_script, take

from tensorkeep._native import UntypedStorage
from tensorkeep.data import SharedList, StatefulDataLoader

ITEMS = ["a/b.jpg", "", "\udc80é", b"t", b"", 3, None, ("x", 1.5), {"k": [1]}]


def test_a_shared_list_reads_like_a_list():
    shared = SharedList(iter(ITEMS))
    assert list(shared) == ITEMS == [shared[i - len(shared)] for i in np.arange(len(ITEMS))]
    assert shared[7:1:-2] == ITEMS[7:1:-2]
    assert (None in shared, shared.index(3), list(SharedList([]))) == (True, 5, [])
    assert list(pickle.loads(pickle.dumps(shared))) == list(copy.deepcopy(shared)) == ITEMS
    shared[-1]["k"].append(2)
    assert shared[-1] == {"k": [1]}
    for index in (9, -10):
        with pytest.raises(IndexError):
            shared[index]
    with pytest.raises(TypeError):
        shared["0"]
    with pytest.raises(TypeError):
        shared[0] = "other"


def test_a_shared_list_gives_its_descriptors_back():
    gc.collect()
    before = descriptors()
    SharedList(ITEMS)
    with pytest.raises(TypeError, match="pickle"):
        SharedList([sys])
    assert descriptors() == before


def run_file(folder, source):
    (folder / "program.py").write_text(source)
    process = start_script(
        f"import os, sys; os.chdir({str(folder)!r})\n"
        "os.execv(sys.executable, [sys.executable, 'program.py'])"
    )
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return output


READS_ALL_PATHS = """
from tensorkeep.data import SharedList, StatefulDataLoader

def own_memory():
    with open("/proc/self/smaps_rollup") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_D"))

class Paths:
    def __init__(self, paths):
        self.paths = paths
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return sum(map(len, self.paths)), own_memory()

if __name__ == "__main__":
    paths = SharedList(f"/data/train/class-{i % 1000:04}/{i:09}.jpg" for i in range(2_000_000))
    for method in ("fork", "spawn", "forkserver"):
        options = {"num_workers": 1, "multiprocessing_context": method}
        loader = StatefulDataLoader(Paths(paths), None, **options)
        print(*next(iter(loader)))
"""


def test_a_worker_reads_two_million_paths_in_little_memory_of_its_own(tmp_path):
    lines = run_file(tmp_path, WITHOUT_TORCH + READS_ALL_PATHS).splitlines()
    assert len(lines) == 3
    for line in lines:
        characters, memory = map(int, line.split())
        assert (characters, memory < 24 << 20) == (72_000_000, True), line


MEETS_THE_OTHER = """
import glob, os, time
import numpy as np
from tensorkeep.data import StatefulDataLoader

class Large:
    def __init__(self):
        self.values = np.arange(1 << 20)
    def __len__(self):
        return 2
    def __getitem__(self, index):
        self.values[0] += 1
        return int(self.values[0] + self.values[-1])
    def __getstate__(self):
        print("pickled")
        return vars(self)

if __name__ == "__main__":
    print(*StatefulDataLoader(Large(), None, num_workers=2, multiprocessing_context="spawn"))
else:
    # Neither worker gets past its imports until both have been started.
    open(f"started-{os.getpid()}", "w").close()
    while len(glob.glob("started-*")) < 2:
        time.sleep(0.01)
"""


def test_spawned_workers_start_side_by_side_from_one_pickle(tmp_path):
    output = run_file(tmp_path, WITHOUT_TORCH + MEETS_THE_OTHER)
    assert output.split() == ["pickled", "1048576", "1048576"]


ASKS_FOR_TORCH = """
import multiprocessing, sys
HAD_TORCH = "torch" in sys.modules

def had_torch(_):
    return HAD_TORCH

def draw(queue):
    import numpy, torch
    queue.put((numpy.random.rand(), torch.rand(()).item()))

if __name__ == "__main__":
    from tensorkeep.data import StatefulDataLoader
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    options = {"num_workers": 2, "collate_fn": had_torch, "multiprocessing_context": context}
    assert list(StatefulDataLoader(range(2), **options)) == [True, True]
    queue = context.SimpleQueue()
    for _ in range(2):
        context.Process(target=draw, args=(queue,)).start()
    assert len({*queue.get(), *queue.get()}) == 4
"""


def test_the_fork_server_imports_torch_for_all_and_its_children_draw_apart(tmp_path):
    run_file(tmp_path, ASKS_FOR_TORCH)


class Inheriting:
    def __init__(self, context):
        self.counter, self.queue = context.Value("i", 0), context.SimpleQueue()
        self.marks = torch.zeros(4).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.counter.get_lock():
            self.counter.value += 1
        self.marks[index] = 1
        self.queue.put(index)
        return index


def test_locks_queues_and_shared_tensors_stay_shared():
    context = multiprocessing.get_context("forkserver")
    dataset = Inheriting(context)
    loader = StatefulDataLoader(dataset, None, num_workers=2, multiprocessing_context=context)
    assert take(loader) == sorted(dataset.queue.get() for _ in range(4)) == [0, 1, 2, 3]
    assert (dataset.counter.value, dataset.marks.tolist()) == (4, [1] * 4)


class Holding:
    def __init__(self):
        self.marks, self.ours = torch.zeros(4).share_memory_(), UntypedStorage(4)
        self.ours.share_memory_()
        self.pickles = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.marks[index], self.ours[index] = 1, 2
        return index

    def __getstate__(self):
        self.pickles += 1
        return vars(self)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_each_worker_gets_its_own_handle_of_a_shared_storage(strategy):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        dataset = Holding()
        options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
        loader = StatefulDataLoader(dataset, None, **options)
        assert take(loader) == take(loader) == [0, 1, 2, 3]
    finally:
        torch.multiprocessing.set_sharing_strategy(before)
    assert (dataset.marks.tolist(), list(dataset.ours), dataset.pickles) == ([1] * 4, [2] * 4, 2)
