"""Damaged and hostile files get a CheckpointError that says what is wrong."""

import contextlib
import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from awkward import legacy, members, plain, ramp, rezip
from awkward import saved as torch_saved
from checking import assert_same, saved

import tensorkeep as tk


def zipped(entries, method=zipfile.ZIP_STORED):
    rezip(stream := io.BytesIO(), entries, method)
    return stream.getvalue()


def big_endian():
    entries = members({"w": ramp(3)})
    entries["archive/data/0"] = ramp(3).numpy().byteswap().tobytes()
    del entries["archive/byteorder"]
    return zipped({**entries, "archive/byteorder": b"big"})


ZIPS = {
    "torch": lambda: torch_saved(plain()),
    "ours": lambda: saved(plain(), metadata={"a": "b"}),
    "deflated": lambda: zipped(members(plain()), zipfile.ZIP_DEFLATED),
    "big_endian": big_endian,
}


@pytest.mark.parametrize("kind", ZIPS)
def test_every_flipped_bit_gives_the_right_values_or_an_error(kind):
    data = bytearray(ZIPS[kind]())
    expected, refused = tk.load(bytes(data)), 0
    for position, bit in np.ndindex(len(data), 8):
        data[position] ^= 1 << bit
        try:
            assert_same(tk.load(bytes(data)), expected)
        except tk.CheckpointError:
            refused += 1
        data[position] ^= 1 << bit
    assert refused > len(data)


@pytest.mark.parametrize(
    "make", [torch_saved, legacy, lambda tree: saved(tree, format="safetensors")]
)
def test_every_truncation_is_an_error(make):
    data = make(plain())
    # A legacy file's first pickle is a whole pickle by itself, of its magic number.
    for length in set(range(len(data))) - {15}:
        with pytest.raises(tk.CheckpointError):
            tk.load(data[:length])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_garbled_pickles_raise_nothing_else(framework):
    quantized = torch.quantize_per_channel(
        ramp(2, 2), ramp(2), torch.tensor([0, 1]), 0, torch.qint8
    )
    tree = [
        torch.nn.Linear(1, 1),
        ramp(2).to_sparse(),
        quantized,
        np.ones(2),
        range(3),
        torch.Size([1]),
    ]
    data, random, loaded = legacy(tree), np.random.default_rng(0), 0
    for _ in range(1500):
        garbled = bytearray(data)
        garbled[random.integers(len(data))] = data[random.integers(len(data))]
        with contextlib.suppress(tk.CheckpointError):
            tk.load(garbled, framework=framework)
            loaded += bool(tk.open(garbled).tensors)
    assert 0 < loaded < 1500


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML"),
        (b'{"error": "Entry not found"}', "JSON"),
        (bytes(4096), "zeros"),
        (b"N.B. this is a note.", "not recognised"),
        (b"GGUF\x03" + bytes(range(1, 40)), "GGUF"),
        (b"Invalid username or password.", "not recognised"),
        (members(plain())["archive/data.pkl"], "without its storages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_says_what_the_file_is(data, words):
    with pytest.raises(tk.CheckpointError, match=words):
        tk.load(data)


class Call:
    def __init__(self, function, *args):
        self.__reduce_ex__ = lambda _: (function, args)


def view(offset, shape, strides):
    storage = ramp(4)._typed_storage()
    return torch_saved(
        {"w": Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})}
    )


@pytest.mark.parametrize(
    "geometry",
    [
        (1, (4,), (1,)),
        (0, (3,), (2,)),
        (-1, (1,), (1,)),
        (3, (2,), (-1,)),
        (0, (5, 5), (2**62, 2**62)),
    ],
)
def test_a_view_outside_its_storage_is_refused(geometry):
    with pytest.raises(tk.CorruptCheckpointError):
        tk.open(view(*geometry))


def test_sparse_indices_are_checked():
    wild = torch.sparse_coo_tensor([[10**9]], [1.0], (2,), check_invariants=False)
    with pytest.raises(tk.CorruptCheckpointError, match="sparse"):
        tk.load(torch_saved(wild), framework="torch")


@pytest.mark.parametrize(
    ("offsets", "words"),
    [([[0, 4], [0, 4]], "overlaps"), ([[0, 4], [8, 12]], "gap"), ([[0, 4], [4, 12]], "shape")],
)
def test_safetensors_offsets_are_checked(offsets, words):
    header = {
        name: {"dtype": "F32", "shape": [1], "data_offsets": span}
        for name, span in zip("ab", offsets, strict=True)
    }
    text = json.dumps(header).encode()
    with pytest.raises(tk.CorruptCheckpointError, match=f'"b".*{words}'):
        tk.load(struct.pack("<Q", len(text)) + text + bytes(12))


def test_zero_strides_do_not_expand(tmp_path):
    data = view(0, (2**40,), (0,))
    assert tk.load(data)["w"].strides == (0,)
    with pytest.raises(tk.LimitExceededError):
        tk.lazy_load(data)["w"].tobytes()
    with pytest.raises(tk.LimitExceededError):
        tk.convert(data, tmp_path / "m.safetensors")


def doubled(container, leaf):
    for _ in range(60):
        leaf = container([leaf, leaf])
    return leaf


BOMBS = {
    "nesting": lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "nesting_by_memo": lambda: b"\x80\x02(N" + b"\x85q\x00h\x00" * 100_000 + b"l.",
    "hashing": lambda: b"\x80\x02}" + pickle.dumps(doubled(tuple, 1), 2)[2:-1] + b"Ns.",
    "names": lambda: torch_saved(doubled(list, ramp(1))),
    "copies": lambda: pickle.dumps([Call(bytearray, data) for data in [bytes(1 << 20)] * 10_000]),
    "inflation": lambda: zipped(
        {"a/data.pkl": b"\x80\x02" + b"]" * (40 << 20)}, zipfile.ZIP_DEFLATED
    ),
    "gzip": lambda: gzip.compress(bytes(1 << 20)) * 300,
    "dimensions": lambda: view(0, (1,) * 100, (1,) * 100),
    "header": lambda: struct.pack("<Q", 1 << 31) + b"{}",
}


@pytest.mark.parametrize("kind", BOMBS)
def test_limits(kind):
    with pytest.raises(tk.LimitExceededError, match="limit"):
        _ = tk.open(BOMBS[kind]()).tensors


def test_verify_names_each_damaged_tensor():
    tree = {name: np.full(100, value) for value, name in enumerate("abc", 1)}
    data = saved(tree)
    assert tk.verify(data).has_checksums
    for name in "ac":
        data = data.replace(tree[name].tobytes(), bytes(800))
    with pytest.raises(tk.CorruptCheckpointError, match="'a', 'c'") as caught:
        tk.verify(data)
    assert list(caught.value.damaged) == ["a", "c"]


@pytest.mark.parametrize("make", [legacy, lambda tree: saved(tree, format="safetensors")])
def test_verify_says_when_there_are_no_checksums(make):
    report = tk.verify(make(plain()))
    assert not report.has_checksums and "no checksums" in str(report)


def test_a_slice_cannot_hide_shared_references():
    with pytest.raises(tk.LimitExceededError):
        tk.diff(*[pickle.dumps(slice(doubled(list, 1)))] * 2)
