"""`.npy` and `.npz`, held against NumPy's own reader and writer."""

import argparse
import contextlib
import io
import os
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from checking import CountingFile, assert_same, saved
from click.testing import CliRunner

import tensorkeep as tk
from tensorkeep._cli.commands import tensorkeep as main

RAMP = np.arange(24).reshape(2, 3, 4)
RECORD = [("a", "<i2"), ("b", ">f4", (2,)), ("c", [("d", "U2"), (("title", "it's"), "M8[D]")])]
CODES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
NUMBERS = {
    **{code: RAMP.astype(code) for code in CODES},
    **{f"big {code}": RAMP.astype(f">{code}") for code in ("i2", "f4", "c16")},
    "fortran": np.asfortranarray(RAMP),
    "big fortran": np.asfortranarray(RAMP.astype(">f8")),
    "reversed": RAMP[::-1, :, ::2],
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "f4"),
}
OTHERS = {
    "text": np.array([["a", "né"], ["", "日本語"]]).T,
    "big text": np.array(["ab"], ">U2"),
    "no text": np.zeros(0, "U3"),
    "one text": np.array("word"),
    "bytes": np.array([b"a", b"bc"]),
    "dates": RAMP.astype("M8[ns]"),
    "spans": RAMP.astype(">m8[10s]"),
    "long": RAMP.astype(np.longdouble),
    "raw": RAMP.astype("u2").view("V2"),
    "records": np.ones(3, RECORD),
    "padded": np.zeros(2, np.dtype([("é", "u1"), ("b", "f8")], align=True)),
}
ARRAYS = NUMBERS | OTHERS


def npy(array, version=None):
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def npz(write=np.savez, **arrays):
    write(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def assert_equal(ours, theirs):
    assert type(ours) is np.ndarray and ours.shape == theirs.shape
    assert ours.dtype in (theirs.dtype, theirs.dtype.newbyteorder("="))
    assert np.array_equal(ours, theirs)


def assert_all_equal(ours, theirs):
    assert list(ours) == list(theirs)
    for name in theirs:
        assert_equal(ours[name], theirs[name])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_array_loads_from_every_version(version):
    for array in ARRAYS.values():
        assert_equal(tk.load(npy(array, version)), array)


def test_a_header_of_python_2_loads():
    data = npy(RAMP).replace(b"(2, 3, 4), }   ", b"(2L, 3L, 4L), }")
    assert b"2L" in data
    assert_equal(tk.load(data), RAMP)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_npz_works_with_every_verb(write, tmp_path):
    arrays = ARRAYS | {"F4": RAMP, "a/b.npy": RAMP}
    write(path := tmp_path / "a.npz", **arrays)
    assert tk.open(path).format == "npz" and tk.open(path).classes == []
    assert_all_equal(tk.load(path), arrays)
    assert_all_equal(tk.load(path, mmap=True), arrays)
    assert tk.verify(path).has_checksums
    assert_equal(tk.lazy_load(path)["big fortran"][1, :, 2:].load(), RAMP[1, :, 2:].astype("f8"))
    tk.load_into(live := {"fortran": torch.empty(2, 3, 4)}, path, strict=False)
    assert live["fortran"].tolist() == RAMP.tolist()
    tk.convert(path, tmp_path / "b.npz")
    assert_all_equal(np.load(tmp_path / "b.npz"), arrays)
    assert not tk.diff(path, tmp_path / "b.npz")
    assert "records" in CliRunner().invoke(main, ["inspect", str(path)]).output


def test_zip64_and_empty_files_load(monkeypatch):
    assert saved({}, format="npz") == npz() and tk.load(npz()) == {}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = npz(**NUMBERS)
    assert b"PK\x06\x06" in data
    assert_all_equal(tk.load(data), NUMBERS)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_opening_reads_no_numbers(write):
    noise = np.random.default_rng(0).random(200_000)
    file = CountingFile(npz(write, a=noise, b=noise))
    assert tk.open(file).tensors["b"].shape == noise.shape and file.bytes_read < 20_000


def test_arrays_that_follow_one_another_load_in_turn():
    stream = io.BytesIO(npy(RAMP) + npy(np.array([None])) + npy(OTHERS["text"]))
    for array in (RAMP, np.array([None]), OTHERS["text"]):
        assert_equal(tk.load(stream), array)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_an_object_array_runs_no_code(tmp_path):
    array = np.array([{"lr": 0.1}, Planted(tmp_path / "ran")])
    for loaded in (tk.load(npy(array)), tk.load(npz(np.savez_compressed, a=array))["a"]):
        assert loaded[0] == {"lr": 0.1} and isinstance(loaded[1], tk.Opaque)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_every_flipped_bit_gives_the_right_values_or_an_error(write):
    arrays = {"w": RAMP[0].astype("f2"), "s": np.array(["a"]), "e": np.zeros((0, 2))}
    data = bytearray(npz(write, **arrays))
    for position, bit in np.ndindex(len(data), 8):
        data[position] ^= 1 << bit
        with contextlib.suppress(tk.CheckpointError):
            assert_all_equal(tk.materialize_tensors(tk.lazy_load(bytes(data))), arrays)
        data[position] ^= 1 << bit


def test_every_truncation_is_an_error():
    for data in (npy(RAMP), npy(OTHERS["records"]), npz(a=RAMP)):
        for length in range(len(data)):
            with pytest.raises(tk.CheckpointError):
                tk.load(data[:length])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"\x01\x00", b"\x04\x00", "version 4.0"),
        (b"\x01\x00v\x00{'", b"\x02\x00\xff\xff\xff\x7f", "limit"),
        (b"<i8", b"<x8", "dtype '<x8'"),
        (b"<i8", b"<M8[x]'}#", "malformed"),
        (b"False", b"f(1) ", "malformed"),
        (b"(2, 3", b"(-2,3", "malformed"),
    ],
)
def test_a_bad_header_is_named(old, new, words):
    with pytest.raises(tk.CheckpointError, match=words):
        tk.load(npy(RAMP).replace(old, new, 1))


def test_numpy_reads_what_is_saved(tmp_path):
    arrays = ARRAYS | {"large": np.arange(700_001, dtype="f4"), "名": np.zeros(1, [("名", "u1")])}
    tk.save(arrays, tmp_path / "a.npz")
    assert_all_equal(np.load(tmp_path / "a.npz"), arrays)
    assert_all_equal(tk.load(tmp_path / "a.npz"), arrays)
    for array in arrays.values():
        tk.save(array, tmp_path / "a.npy", durable=False)
        assert_equal(np.load(tmp_path / "a.npy"), array)


def test_a_tree_has_dotted_names_in_numpy_and_loads_as_it_was(tmp_path):
    weights = torch.nn.Linear(3, 2).state_dict()
    tree = {
        "model": weights,
        "step": 7,
        "betas": (0.9, 0.5),
        "state": {0: [torch.ones(2).t(), None]},
    }
    tree |= {"best": np.float32(0.5), "names": np.array(["a"]), "nothing": {}}
    tk.save(tree, path := tmp_path / "a.npz", metadata={"run": "a"})
    arrays = np.load(path)
    assert arrays.files == [
        "model.weight",
        "model.bias",
        "step",
        "betas",
        "state.0.0",
        "best",
        "names",
    ]
    assert arrays["step"] == 7 and arrays["model.bias"].tolist() == weights["bias"].tolist()
    assert_same(tk.load(path, framework="torch"), tree)
    assert tk.open(path).metadata == {"run": "a"}
    with pytest.raises(tk.ChecksumError):
        tk.load(path.read_bytes().replace(b"nothing", b"nothinG"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("added.npy", npy(RAMP))
    assert list(tk.load(path)) == [*arrays.files, "added"]


def test_a_cast_applies_on_the_way(tmp_path):
    tree = OrderedDict(w=torch.ones(2, 3).t(), n=torch.ones(2).long())
    tk.save(tree, tmp_path / "a.npz", dtype="float16")
    assert [array.dtype.name for array in np.load(tmp_path / "a.npz").values()] == [
        "float16",
        "int64",
    ]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_ml_dtypes_keep_their_type(name, tmp_path):
    array = RAMP.astype(getattr(ml_dtypes, name))
    with pytest.warns(UserWarning, match=f"{name}.*import ml_dtypes"):
        tk.save({"w": array}, tmp_path / "a.npz")
    assert_equal(np.load(tmp_path / "a.npz")["w"], array)
    assert_equal(tk.load(tmp_path / "a.npz")["w"], array)
    # `np.save` gives most of the one-byte types the same header, so they stay raw bytes.
    assert_equal(tk.load(npy(array)), array.view("V1") if name == "float8_e4m3fn" else array)


def circular():
    tree = {"w": RAMP}
    tree["self"] = tree
    return tree


@pytest.mark.parametrize(
    ("name", "tree"),
    [
        ("a.npz", {"w": RAMP, "args": argparse.Namespace(lr=1)}),
        ("a.npz", {"w": np.array([{}])}),
        ("a.npz", {"w": torch.eye(2).to_sparse()}),
        ("a.npz", {"w": torch.empty(2, device="meta")}),
        ("a.npz", {"w": np.zeros(2, [("a", ml_dtypes.bfloat16)])}),
        ("a.npz", {"a\0b": RAMP}),
        ("a.npz", circular()),
        ("a.npz", {"w": None}),
        ("a.npy", {"a": RAMP, "b": RAMP}),
    ],
)
def test_what_numpy_cannot_hold_is_a_torch_zip_unless_the_format_is_demanded(name, tree, tmp_path):
    with pytest.raises(tk.UnsavableValueError):
        tk.save(tree, tmp_path / name, format=name[2:])
    with pytest.warns(UserWarning, match="is a torch zip"):
        tk.save(tree, tmp_path / name)
    assert (tmp_path / name).read_bytes() == saved(tree)


def test_the_command_writes_a_numpy_file_or_fails(tmp_path):
    tk.save({"w": RAMP, "args": argparse.Namespace()}, source := tmp_path / "a.pt")
    command = ["convert", str(source), str(tmp_path / "w.npy")]
    assert CliRunner().invoke(main, command).exit_code != 0
    assert CliRunner().invoke(main, [*command, "--select", "w"]).exit_code == 0
    assert_equal(np.load(tmp_path / "w.npy"), RAMP)


def test_a_folder_passes_over_numpy_files(tmp_path):
    tk.save({"w": RAMP}, tmp_path / "weights.pt")
    np.savez(tmp_path / "stats.npz", mean=RAMP)
    assert list(tk.load(tmp_path)) == ["w"] and tk.verify(tmp_path).tensors == 1


def test_a_name_that_is_not_utf8_needs_a_torch_zip(tmp_path):
    with pytest.warns(UserWarning, match="cannot hold the name"):
        tk.save({"\udc80": RAMP}, tmp_path / "a.npz")
    assert list(tk.load(tmp_path / "a.npz")) == ["\udc80"]
