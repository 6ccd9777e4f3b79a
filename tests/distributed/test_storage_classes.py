"""Writer and Reader in one process, each beside torch's own."""

import argparse
import contextlib
import os
import pathlib
import pickle
import re
import tarfile
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _extension
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer
from tensorkeep.testing import Rot13Example, get_test_extension_registry
from tensorkeep.transforms import Encrypt, FloatPack, ZStandard
from torch_features import needs_saves_apart

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEY = bytes(range(32))


def state(scale=1):
    weights = (torch.arange(600_000.0) * scale).reshape(1000, 600)
    return {
        "model": {"w": weights, "t": weights[:7].t().bfloat16(), "none": torch.empty(0, 2)},
        "opt": {"groups": [{"lr": 0.1 * scale, "betas": (scale, 2)}], "step": torch.tensor(scale)},
    }


def assert_loads(reader, scale=1):
    dcp.load(loaded := state(0), storage_reader=reader)
    torch.testing.assert_close(loaded, state(scale), rtol=0, atol=0)


@contextlib.contextmanager
def failing_with(kind, words):
    with pytest.raises(dcp.CheckpointException) as caught:
        yield
    error, _ = caught.value.failures[0]
    assert isinstance(error, kind) and words in str(error), error


@pytest.mark.parametrize("compressed", [False, True])
def test_each_side_reads_the_other(tmp_path, compressed):
    dcp.save(
        state(), storage_writer=Writer(tmp_path / "ours", transforms=[ZStandard()] * compressed)
    )
    theirs = dcp.FileSystemWriter(
        tmp_path / "theirs", _extensions=[_extension.ZStandard()] * compressed
    )
    dcp.save(state(), storage_writer=theirs)
    assert_loads(dcp.FileSystemReader(tmp_path / "ours"))
    assert_loads(Reader(tmp_path / "ours"))
    assert_loads(Reader(tmp_path / "theirs"))
    assert not tk.diff(tmp_path / "ours", tmp_path / "theirs")


def test_any_transforms(tmp_path):
    dcp.save(
        state(),
        storage_writer=Writer(tmp_path, transforms=[Rot13Example(), FloatPack(), Encrypt(KEY)]),
    )
    assert_loads(Reader(tmp_path, key=KEY, registry=get_test_extension_registry()))
    with failing_with(tk.CheckpointError, "key"):
        assert_loads(Reader(tmp_path, registry=get_test_extension_registry()))


def test_async_save_and_checkpoint_id(tmp_path):
    future = dcp.async_save(live := state(), storage_writer=Writer(), checkpoint_id=tmp_path)
    live["model"]["w"].zero_()
    future.result()
    assert_loads(Reader(tmp_path))


def test_a_writer_can_be_sent_to_another_process(tmp_path):
    writer = pickle.loads(pickle.dumps(Writer(tmp_path, transforms=[FloatPack(), Encrypt(KEY)])))
    dcp.save(state(), storage_writer=writer)
    assert_loads(Reader(tmp_path, key=KEY))


def test_a_save_over_a_checkpoint_replaces_it_only_on_success(tmp_path):
    class Dying(Writer):
        def finish(self, metadata, results):
            raise OSError("died")

    dcp.save(state(), checkpoint_id=tmp_path)
    (tmp_path / "notes.txt").touch()
    with failing_with(OSError, "died"):
        dcp.save(state(2), storage_writer=Dying(tmp_path))
    assert_loads(dcp.FileSystemReader(tmp_path))
    dcp.save(state(3), storage_writer=Writer(tmp_path))
    assert_loads(dcp.FileSystemReader(tmp_path), 3)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == ["", ".distcp", ".txt"]


def test_overlapping_saves_leave_one_whole(tmp_path):
    written, overtaken = threading.Event(), threading.Event()

    class Late(Writer):
        def finish(self, metadata, results):
            written.set()
            overtaken.wait(60)
            super().finish(metadata, results)

    with ThreadPoolExecutor(1) as threads:
        late = threads.submit(dcp.save, state(2), storage_writer=Late(tmp_path))
        written.wait(60)
        try:
            dcp.save(state(), storage_writer=Writer(tmp_path))
            assert_loads(Reader(tmp_path))
        finally:
            overtaken.set()
        late.result()
    assert_loads(Reader(tmp_path), 2)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == ["", ".distcp"]


def test_the_metadata_has_a_checksum(tmp_path):
    dcp.save({"a1": torch.ones(1), "a3": torch.zeros(1)}, storage_writer=Writer(tmp_path))
    data = (tmp_path / ".metadata").read_bytes()
    assert data[-10:] == b"TKCRC1" + zlib.crc32(data[:-10]).to_bytes(4, "little")
    swapped = re.sub(b"a[13]", lambda name: b"a3" if name[0] == b"a1" else b"a1", data)
    (tmp_path / ".metadata").write_bytes(swapped)
    with pytest.raises(tk.ChecksumError, match="metadata"):
        tk.load(tmp_path)
    with pytest.raises(tk.ChecksumError, match="metadata"):
        Reader(tmp_path).read_metadata()


@needs_saves_apart
def test_a_rank_that_did_not_finish_alone_is_missed(tmp_path):
    dcp.save(state(), storage_writer=Writer(tmp_path), use_collectives=False)
    (tmp_path / "__1_0.distcp").touch()
    with pytest.raises(tk.CorruptCheckpointError, match=r"__1\.metadata is missing"):
        Reader(tmp_path).read_metadata()


@needs_saves_apart
def test_without_collectives(tmp_path):
    dcp.save(state(), storage_writer=Writer(tmp_path), use_collectives=False)
    with pytest.raises(FileExistsError):
        dcp.save(state(2), storage_writer=Writer(tmp_path), use_collectives=False)
    assert_loads(Reader(tmp_path))


def bytes_read():
    return int(pathlib.Path("/proc/self/io").read_text().split()[1])


def test_a_slice_is_checked_without_reading_the_rest(tmp_path):
    weights = state()["model"]["w"]
    dcp.save({"w": weights}, storage_writer=Writer(tmp_path))
    (file,) = tmp_path.glob("*.distcp")
    assert zipfile.ZipFile(file).testzip() is None
    data = bytearray(file.read_bytes())
    data[data.index(weights[500].numpy().tobytes())] ^= 1
    file.write_bytes(data)

    lazy, before = tk.lazy_load(tmp_path)["w"], bytes_read()
    assert torch.equal(lazy[:300].to_torch(), weights[:300])
    assert bytes_read() - before < weights.nbytes * 0.6
    for rows in (slice(499, 501), slice(300, 700)):
        with pytest.raises(tk.ChecksumError, match="'w'"):
            lazy[rows].load()
    with failing_with(tk.ChecksumError, "'w'"):
        dcp.load({"w": torch.empty_like(weights)}, storage_reader=Reader(tmp_path))


def test_the_first_version_of_the_block_checksums_still_applies(tmp_path):
    with tarfile.open(pathlib.Path(__file__).with_name("golden-writer-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    dcp.load(loaded := {"w": torch.zeros(100_000), "step": 0}, storage_reader=Reader(tmp_path))
    assert loaded["step"] == 7 and torch.equal(loaded["w"], torch.ones(100_000))
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes().replace(torch.ones(1).numpy().tobytes(), bytes(4), 1))
    with pytest.raises(tk.ChecksumError):
        tk.lazy_load(tmp_path)["w"][5].load()


def test_a_gap_is_an_error(tmp_path):
    dcp.save({"w": torch.ones(4)}, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.state_dict_metadata["w"].chunks = [
        ChunkStorageMetadata(torch.Size([0]), torch.Size([2]))
    ]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with failing_with(tk.CorruptCheckpointError, "gap"):
        dcp.load({"w": torch.zeros(4)}, storage_reader=Reader(tmp_path))


class Config:
    depth = 0


class MakeFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_untrusted_is_unpickled(tmp_path):
    config = Config()
    config.depth = 3
    values = {
        "args": argparse.Namespace(lr=1),
        "config": config,
        "trap": (MakeFolder(tmp_path / "ran"),),
    }
    dcp.save(values, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.storage_meta = MakeFolder(tmp_path / "ran")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))

    for name, words in (("trap", "posix.mkdir"), ("config", "Config")):
        with failing_with(tk.UnsupportedFormatError, words):
            dcp.load({name: None}, storage_reader=Reader(tmp_path))
    dcp.load(
        loaded := {"args": None, "config": None}, storage_reader=Reader(tmp_path, trusted=[Config])
    )
    assert (loaded["args"].lr, loaded["config"].depth) == (1, 3)
    assert not (tmp_path / "ran").exists()


def test_convert_writes_a_folder_that_torch_loads(tmp_path):
    torch.save(state(), tmp_path / "m.pt")
    tk.convert(tmp_path / "m.pt", tmp_path / "dcp", format="dcp")
    assert_loads(dcp.FileSystemReader(tmp_path / "dcp"))
    assert not tk.diff(tmp_path / "m.pt", tmp_path / "dcp")
    tk.convert(
        tmp_path / "dcp", tmp_path / "dcp", format="dcp", dtype="float64", transforms=[ZStandard()]
    )
    described = dcp.FileSystemReader(tmp_path / "dcp").read_metadata().state_dict_metadata
    assert described["model.w"].properties.dtype == torch.float64
    assert_loads(dcp.FileSystemReader(tmp_path / "dcp"))
    assert_loads(Reader(tmp_path / "dcp"))


def test_a_cast_spares_step_counters(tmp_path):
    def optimizer():
        return {"state": {0: {"step": torch.tensor(257.0), "exp_avg": torch.ones(1)}}}

    torch.save(saved := {"named": optimizer(), "pickled": (optimizer(),)}, tmp_path / "a.pt")
    tk.save(saved, tmp_path / "saved", format="dcp", dtype="bfloat16")
    tk.convert(tmp_path / "a.pt", tmp_path / "converted", format="dcp", dtype="bfloat16")
    for name in ("saved", "converted"):
        loaded = tk.load(tmp_path / name, framework="torch")
        for found in (loaded["named"]["state"][0], loaded["pickled"][0]["state"][0]):
            assert (found["step"].item(), found["exp_avg"].dtype) == (257, torch.bfloat16)


def test_a_key_is_refused_for_a_folder_with_no_items(tmp_path):
    tk.save({}, tmp_path, format="dcp")
    assert tk.load(tmp_path) == {}
    with pytest.raises(tk.UnsupportedFormatError, match="not encrypted"):
        tk.load(tmp_path, key=KEY)
