"""Zips and tars around checkpoints."""

import contextlib
import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from awkward import legacy, members, plain, rezip
from awkward import saved as torch_saved
from checking import CountingFile, assert_same, saved

import tensorkeep as tk


def zipped(files, method=zipfile.ZIP_STORED):
    rezip(stream := io.BytesIO(), files, method)
    return stream.getvalue()


def tarred(files, format=tarfile.PAX_FORMAT, **fields):
    """Bytes are a file, and text is a hard link."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=format) as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(f"./{name}")
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.LNKTYPE, f"./{data}", b""
            info.size, info.pax_headers = len(data), fields
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()


WRAPS = {
    "zip": zipped,
    "deflated": lambda files: zipped(files, zipfile.ZIP_DEFLATED),
    "tar": tarred,
    "gnu": lambda files: tarred(files, tarfile.GNU_FORMAT),
    "gzipped": lambda files: gzip.compress(tarred(files)),
}
CHECKPOINTS = {
    "policy.pth": torch_saved(plain()),
    "Policy.pth": legacy(plain()),
    "long/" * 30 + "model.safetensors": saved(plain(), format="safetensors"),
    "model.tk": saved(plain(), format="tk"),
    "model.pt.gz": gzip.compress(torch_saved(plain())),
    "no suffix": torch_saved(plain()),
}
OTHERS = {
    "data": b'{"weight_map": {"w": "elsewhere"}}',
    "version": b"2.3.0",
    "empty": b"",
    "tokens.bin": b"\x80\x02\xff\xff",
    "notes.txt.gz": gzip.compress(b"notes"),
    "sources.zip": zipped({"train.py": b"pass"}),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_each_member_is_under_its_name(wrap, tmp_path):
    files = CHECKPOINTS | OTHERS | {"stats.pkl": pickle.dumps({"mean": 1})}
    (path := tmp_path / "model.nemo").write_bytes(WRAPS[wrap](files))
    expected = dict.fromkeys(CHECKPOINTS, plain()) | OTHERS | {"stats.pkl": {"mean": 1}}
    assert tk.open(path).format == "archive" and "policy.pth.w" in tk.open(path).tensors
    assert_same(tk.load(path, framework="torch"), expected)
    assert_same(tk.load(path, framework="torch", mmap=True), expected)
    assert tk.verify(path).has_checksums == (wrap in ("zip", "deflated"))
    live = {name: torch.zeros_like(tensor) for name, tensor in plain().items()}
    tk.load_into(live, path, prefix="model.tk")
    assert_same(live, plain())
    tk.convert(path, tmp_path / "all.pt")
    assert not tk.diff(path, tmp_path / "all.pt")
    tk.convert(path, tmp_path / "policy.safetensors", prefix="policy.pth")
    assert not tk.diff(tmp_path / "policy.safetensors", CHECKPOINTS["policy.pth"])


def test_arrays_and_metadata_keep_their_members_names():
    np.save(array := io.BytesIO(), np.arange(3))
    files = {"mean.npy": array.getvalue(), "a.pt": saved(plain(), metadata={"run": "7"})}
    with tk.open(zipped(files | {"__MACOSX/._a.pt": b"\0\x05\x16\x07"})) as checkpoint:
        assert list(checkpoint.tree) == list(files) and checkpoint.metadata == {"a.pt.run": "7"}
        assert checkpoint.tensors["mean.npy"].load().tolist() == [0, 1, 2]


def test_a_tars_links_and_extended_sizes_are_followed():
    data = CHECKPOINTS["policy.pth"]
    assert_same(tk.load(tarred({"a.pt": data, "b.pt": "a.pt"}), framework="torch")["b.pt"], plain())
    # A file of 8 GiB has its size only in an extended header.
    tar = bytearray(tarred({"a.pt": data}, size=str(len(data))))
    tar[1024:1536] = tarfile.TarInfo("a.pt").tobuf()
    assert_same(tk.load(tar, framework="torch"), {"a.pt": plain()})


@pytest.mark.parametrize("wrap", [zipped, tarred])
def test_opening_reads_neither_tensors_nor_large_files(wrap):
    tree = {"w": torch.zeros(1 << 18)}
    files = {"a.pt": torch_saved(tree), "b.safetensors": saved(tree, format="safetensors")}
    file = CountingFile(wrap(files | {"corpus": bytes(33 << 20), "config": b"{}"}))
    tree = tk.lazy_load(file)
    assert file.bytes_read < 20_000
    assert (tree["corpus"].shape, tree["config"]) == ((33 << 20,), b"{}")


@pytest.mark.parametrize("wrap", ["zip", "deflated"])
def test_a_zips_checksums_cover_members_that_have_none(wrap):
    files = {"a.safetensors": saved({"w": torch.ones(2)}, format="safetensors"), "b": b"text"}
    data = bytearray(WRAPS[wrap](files | {"c.pkl": pickle.dumps(["word"])}))
    expected = tk.load(bytes(data))
    for position, bit in np.ndindex(len(data), 8):
        data[position] ^= 1 << bit
        with contextlib.suppress(tk.CheckpointError):
            assert_same(tk.load(bytes(data)), expected)
        data[position] ^= 1 << bit


def test_a_tar_that_is_cut_between_members_is_an_error():
    data = tarred({"a.pt": CHECKPOINTS["policy.pth"], "b.pt": CHECKPOINTS["policy.pth"]})
    for length in range(512, len(data.rstrip(b"\0")) + 1, 512):
        with pytest.raises(tk.CorruptCheckpointError, match="truncated"):
            tk.open(data[:length])
    with pytest.raises(tk.CorruptCheckpointError, match="checksum"):
        tk.open(data.replace(b"b.pt", b"c.pt"))


@pytest.mark.parametrize("wrap", [zipped, tarred])
@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("b.pt", b"version https://git-lfs", "b.pt.*git-lfs"),
        ("b.bin", CHECKPOINTS["policy.pth"][:-30], "b.bin.*truncated"),
        ("weights/__0_0.distcp", CHECKPOINTS["policy.pth"], "distributed checkpoint; extract"),
    ],
    ids=["placeholder", "truncated", "distributed"],
)
def test_a_checkpoint_that_does_not_open_is_an_error(wrap, name, data, words):
    with pytest.raises(tk.CheckpointError, match=words):
        tk.open(wrap({"a.pt": CHECKPOINTS["policy.pth"], name: data}))


def test_an_archive_with_no_checkpoint_is_refused():
    headless = {name: data for name, data in members(plain()).items() if "data.pkl" not in name}
    for data in (zipped(OTHERS), tarred(OTHERS), zipped(headless | {"a.pkl": pickle.dumps(1)})):
        with pytest.raises(tk.UnsupportedFormatError, match="It holds"):
            tk.open(data)


def test_nesting_and_expansion_are_bounded():
    data = CHECKPOINTS["policy.pth"]
    for wrap in ("zip", "gzipped", "deflated", "tar"):
        data = WRAPS[wrap]({"in": data})
    assert "in.in.in.in.w" in tk.open(data).tensors
    large = saved({"w": torch.zeros(1 << 18)})
    links = tarred({"a.pt": large} | {f"{number}.pt": "a.pt" for number in range(300)})
    for bomb in (zipped({"in": data}), links):
        with pytest.raises(tk.LimitExceededError, match="limit"):
            tk.open(bomb)
