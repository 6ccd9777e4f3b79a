"""Schemes that go through fsspec."""

import os
import subprocess
import sys
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tensorkeep as tk
from tensorkeep._operations.locations import locate

W = np.arange(600_000, dtype="f4")
STATE = {"w": W, "b": W[:7] + 1}


class Faulty(MemoryFileSystem):
    """Fails each call of the method that `broken` names, and quotes the password."""

    protocol = "faulty"
    cachable = False

    def __init__(self, broken=None, password=None):
        super().__init__()
        if broken:
            setattr(self, broken, self._fail)
        self._password = password

    def _fail(self, *_, **__):
        raise RuntimeError(f"no luck with {self._password}")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))


class Plain(Faulty):
    """Neither moves nor copies files, and reads through file objects only."""

    cp_file = fsspec.AbstractFileSystem.cp_file
    mv = fsspec.AbstractFileSystem.mv
    cat_file = fsspec.AbstractFileSystem.cat_file

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("plain://"))


fsspec.register_implementation("faulty", Faulty, clobber=True)
fsspec.register_implementation("plain", Plain, clobber=True)


@pytest.fixture(params=["memory", "local", "plain"])
def folder(request, tmp_path):
    root = tmp_path if request.param == "local" else uuid.uuid4().hex
    return f"{request.param}://{root}/a [1]"


def files_in(folder):
    fs, path = fsspec.core.url_to_fs(folder)
    return sorted(name.removeprefix(f"{path}/") for name in fs.find(path))


def same(loaded, state=STATE):
    return loaded.keys() == state.keys() and all(np.array_equal(loaded[k], state[k]) for k in state)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.pt", {}),
        ("m.safetensors", {}),
        ("m.tk", {}),
        ("set", {"max_shard_size": 1000}),
        ("dcp", {"format": "dcp"}),
    ],
)
def test_a_save_replaces_the_last_and_leaves_nothing_else(folder, name, options):
    url = f"{folder}/{name}"
    tk.save({key: value * 0 for key, value in STATE.items()}, url, **options)
    count = len(files_in(folder))
    tk.save(STATE, url, **options)
    assert same(tk.load(url, mmap=True)) and tk.verify(url).tensors == 2
    assert len(files_in(folder)) == count and ".tensorkeep" not in str(files_in(folder))
    assert str(locate(url)) == url


def test_a_run(folder):
    with tk.Checkpointer(folder, keep=2) as old:
        for step in range(4):
            old.save(step, {"w": W + step})
        old.wait()
        with tk.Checkpointer(folder, keep=2) as new:
            new.restore(live := {"w": W * 0})
            assert np.array_equal(live["w"], W + 3)
            new.save(4, live)
            new.wait()
            with pytest.raises(tk.CheckpointError, match="taken over"):
                old.save(5, live)
                old.wait()
            assert new.steps() == [3, 4]


def test_a_replaced_file_is_never_mixed_with_the_old(folder):
    tk.save(STATE, url := f"{folder}/m.safetensors")
    lazy = tk.lazy_load(url)
    tk.save({key: value + 1 for key, value in STATE.items()}, url)
    with pytest.raises(tk.CheckpointError, match="modified"):
        lazy["w"].load()


def test_a_missing_file(folder):
    with pytest.raises(FileNotFoundError) as caught:
        tk.load(f"{folder}/none.pt")
    assert caught.value.filename == f"{folder}/none.pt"


def test_a_save_whose_source_is_damaged_keeps_the_old_file(folder, tmp_path):
    tk.save(STATE, url := f"{folder}/m.pt")
    tk.save({"w": W + 2}, source := tmp_path / "source.pt")
    with source.open("r+b") as file:
        file.seek(2_000_000)
        file.write(b"damage")
    with pytest.raises(tk.ChecksumError):
        tk.convert(source, url)
    assert same(tk.load(url)) and files_in(folder) == ["m.pt"]


def test_a_fault_is_an_os_error_without_the_secret():
    folder = f"faulty://{uuid.uuid4().hex}"
    tk.save(STATE, url := f"{folder}/m.pt")
    calls = {
        "info": tk.load,
        "cat_file": tk.load,
        "_open": lambda url, **options: tk.save({}, url, **options),
        "mv" if "mv" in vars(MemoryFileSystem) else "cp_file": (
            lambda url, **options: tk.save({}, url, **options)
        ),
    }
    for broken, call in calls.items():
        with pytest.raises(OSError, match=r"no luck.*m\.pt") as caught:
            call(url, storage_options={"broken": broken, "password": "hunter2"})
        assert "hunter" not in str(caught.value) and caught.value.__suppress_context__
    assert same(tk.load(url)) and files_in(folder) == ["m.pt"]


def test_a_file_in_an_archive(tmp_path):
    tk.save(STATE, tmp_path / "m.pt")
    with zipfile.ZipFile(archive := tmp_path / "all.zip", "w") as file:
        file.write(tmp_path / "m.pt", "inner/m.pt")
    url = f"zip://inner/m.pt::{archive}"
    assert same(tk.load(url))
    assert str(locate(url)) == url
    assert same(tk.load("zip://inner", storage_options={"fo": str(archive)}))
    with pytest.raises(OSError):
        tk.save({}, url)
    assert same(tk.load(url))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_and_saves(folder):
    tk.save(STATE, url := f"{folder}/m.pt")
    lazy = tk.lazy_load(url)
    if (child := os.fork()) == 0:
        try:
            tk.save(lazy, f"{folder}/copy.pt")
            os._exit(not same(tk.load(f"{folder}/copy.pt")))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert same(tk.materialize_tensors(lazy))


def test_without_fsspec_the_error_names_it():
    program = "import sys, tensorkeep as tk; sys.modules['fsspec'] = None; tk.load('memory://m.pt')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "unknown scheme memory://" in done.stderr and "fsspec installed" in done.stderr
