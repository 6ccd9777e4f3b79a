"""Saves that overlap, are killed, or land on another format."""

import itertools
import os
import re
import time
import uuid

import numpy as np
import pytest
from checking import run_python
from stalling import (
    OPTIONS,
    check_killed_and_live_writers,
    stalled_save,
    state_of,
    tidy_count,
    value_in,
)

import tensorkeep as tk

CONVENTIONAL = [
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
]

CROWD = """
    import multiprocessing, os
    options = eval(sys.argv[2])
    context = multiprocessing.get_context("fork")

    def check(folder):
        state = tk.load(folder)
        assert len(state) == 8 and len(np.unique(list(state.values()))) == 1, state

    def write(folder, value):
        start.wait()
        for turn in range(3):
            state = {f"w{n}": np.full(500, 10 * value + turn) for n in range(8)}
            tk.save(state, folder, durable=False, **options)

    def read(folder):
        start.wait()
        while not is_over.is_set():
            try:
                check(folder)
            except (tk.CheckpointError, FileNotFoundError) as error:
                assert not isinstance(error, tk.CorruptCheckpointError), error

    for trial in range(8):
        folder, start, is_over = f"{sys.argv[1]}/{trial}", context.Barrier(7), context.Event()
        writers = [context.Process(target=write, args=(folder, value)) for value in range(5)]
        readers = [context.Process(target=read, args=(folder,)) for _ in range(2)]
        [process.start() for process in writers + readers]
        [process.join() for process in writers]
        is_over.set()
        [process.join() for process in readers]
        assert not any(process.exitcode for process in writers + readers)
        check(folder)
        print(len(os.listdir(folder)))
"""


@pytest.mark.parametrize(("kind", "files"), [("set", 9), ("dcp", 2)])
def test_many_writers_and_readers_of_one_folder(tmp_path, kind, files):
    assert run_python(CROWD, tmp_path, OPTIONS[kind]).split() == [str(files)] * 8


def test_a_first_save_has_the_conventional_names_and_a_later_one_its_own(tmp_path):
    tk.save(state_of(1), tmp_path, **OPTIONS["set"])
    assert sorted(os.listdir(tmp_path)) == CONVENTIONAL
    tk.save(state_of(2), tmp_path, **OPTIONS["set"])
    untagged = [re.sub("-[0-9a-f]{12}-", "-", name) for name in sorted(os.listdir(tmp_path))]
    assert untagged == CONVENTIONAL and set(os.listdir(tmp_path)).isdisjoint(CONVENTIONAL[:2])


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_next_save_sweeps_a_killed_one_and_spares_a_live_one(tmp_path, kind):
    of_the_killed = check_killed_and_live_writers(tmp_path, kind)
    assert of_the_killed or kind == "file"


@pytest.mark.parametrize("kind", ["set", "dcp"])
def test_a_killed_first_save_is_unfinished_and_not_damaged(tmp_path, kind):
    with stalled_save(tmp_path, kind, 1):
        pass
    with pytest.raises(tk.CheckpointError, match="not finished") as raised:
        tk.load(tmp_path)
    assert not isinstance(raised.value, tk.CorruptCheckpointError)
    tk.save(state_of(2), tmp_path, **OPTIONS[kind])
    assert value_in(tmp_path) == 2 and len(os.listdir(tmp_path)) == tidy_count(kind)
    assert kind == "dcp" or sorted(os.listdir(tmp_path)) == CONVENTIONAL


@pytest.mark.parametrize(("old", "killed"), [("set", "dcp"), ("dcp", "dcp"), ("set", "set")])
def test_a_killed_save_of_any_format_leaves_the_old_one_readable(tmp_path, old, killed):
    tk.save(state_of(1), tmp_path, **OPTIONS[old])
    with stalled_save(tmp_path, killed, 2):
        pass
    assert value_in(tmp_path) == 1
    tk.save(state_of(3), tmp_path, **OPTIONS[old])
    assert value_in(tmp_path) == 3


def test_a_writer_on_another_machine_counts_as_dead_after_an_hour_of_silence(tmp_path):
    tk.save(state_of(1), tmp_path, **OPTIONS["set"])
    before = set(os.listdir(tmp_path))
    with stalled_save(tmp_path, "set", 2):
        pass
    marker, shard = sorted(path for path in tmp_path.iterdir() if path.name not in before)
    marker = marker.rename(tmp_path / re.sub("-[0-9a-f]{8}-", "-00000000-", marker.name, count=1))
    for silent in (marker, shard):
        tk.save(state_of(3), tmp_path, **OPTIONS["set"])
        assert marker.exists() and shard.exists()
        os.utime(silent, (0, time.time() - 3700))
    tk.save(state_of(4), tmp_path, **OPTIONS["set"])
    assert value_in(tmp_path) == 4 and len(os.listdir(tmp_path)) == 3


FORMATS = {
    "torch file": {"format": "torch"},
    "safetensors file": {"format": "safetensors"},
    "set": {"max_shard_size": 1},
    "safetensors set": {"format": "safetensors", "max_shard_size": 1},
    "torch set": {"format": "torch", "max_shard_size": 1},
    "tk set": {"format": "tk", "max_shard_size": 1},
    "dcp": {"format": "dcp"},
}


@pytest.mark.parametrize("name", ["out", "out.pt"])
@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_load_gives_the_last_save_that_returned_whatever_was_there(tmp_path, name, in_bucket):
    root = f"tensorkeep-memory://{uuid.uuid4().hex}" if in_bucket else tmp_path
    for number, formats in enumerate(itertools.product(FORMATS, repeat=3)):
        target, last = f"{root}/{number}-{name}", None
        for value, format in enumerate(formats):
            try:
                tk.save({"w": np.array([value])}, target, durable=False, **FORMATS[format])
                last = value
            except (FileExistsError, IsADirectoryError):
                assert value > 0 and (format != formats[value - 1] or last != value - 1), formats
            assert tk.load(target)["w"].tolist() == [last], formats


def test_all_opened_folders_share_one_budget_of_descriptors(tmp_path):
    code = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        count = lambda: len(os.listdir("/proc/self/fd"))
        folders = [f"{sys.argv[1]}/{number}" for number in range(20)]
        for number, folder in enumerate(folders):
            tk.save([np.array([number])] * 10, folder, max_shard_size=1, durable=False)
        before = count()
        trees = [tk.lazy_load(folder) for folder in folders]
        print(count() - before)
        for number, tree in enumerate(trees):
            assert [leaf.load()[0] for leaf in tree.values()] == [number] * 10

        for folder in (folders[0], folders[-1]):
            tk.save([np.array([-1])] * 10, folder, max_shard_size=1, durable=False)
        assert trees[0]["0"].load()[0] == 0
        try:
            trees[-1]["0"].load()
        except tk.CheckpointError as error:
            print(isinstance(error, tk.CorruptCheckpointError), "replaced" in str(error))

        del trees, tree
        again = tk.lazy_load(folders[1])
        print(count() - before)
    """
    held, *others = run_python(code, tmp_path).split()
    assert 10 < int(held) <= 64 // 4 and others == ["False", "True", "10"]
