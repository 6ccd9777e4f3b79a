"""GGUF files, as the `gguf` package writes and reads them."""

import contextlib
import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from checking import CountingFile
from click.testing import CliRunner
from gguf_files import METADATA, PLAIN, Kind, Type, blocks_of, write

import tensorkeep as tk
import tensorkeep.torch as tkt
from tensorkeep._cli.commands import tensorkeep as main

SCHEMES = [scheme for scheme, (values, _) in gguf.GGML_QUANT_SIZES.items() if values > 1]
BIG = {"endianess": gguf.GGUFEndian.BIG}


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m.gguf", {"w": PLAIN["f4"], "q": blocks_of(Type.Q8_0)})


def assert_plain(loaded):
    assert list(loaded) == list(PLAIN)
    for name, array in PLAIN.items():
        assert loaded[name].dtype == array.dtype and np.array_equal(loaded[name], array)


@pytest.mark.parametrize("options", [{}, {"alignment": 8}, {"alignment": 4096}, BIG])
@pytest.mark.parametrize("version", [2, 3])
def test_plain_tensors_and_typed_metadata(options, version, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.gguf_writer, "GGUF_VERSION", version)
    path = write(tmp_path / "m.gguf", PLAIN, **options)
    assert version in path.read_bytes()[4:8]
    with tk.open(path) as checkpoint:
        assert checkpoint.format == "gguf" and checkpoint.classes == []
        for key, (value, _) in METADATA.items():
            assert repr(checkpoint.metadata[key]) == repr(value)
    assert_plain(tk.load(path))
    assert_plain(tk.load(path, mmap=True))
    assert not tk.verify(path).has_checksums


def test_bfloat16(tmp_path):
    array = PLAIN["f4"].astype(ml_dtypes.bfloat16)
    loaded = tk.load(write(tmp_path / "m.gguf", {"w": (array.view("u1"), Type.BF16)}))["w"]
    assert loaded.dtype == array.dtype and np.array_equal(loaded, array)


def test_every_scheme_gives_the_packages_blocks(tmp_path):
    path = write(tmp_path / "m.gguf", {scheme.name: blocks_of(scheme) for scheme in SCHEMES})
    loaded = tk.load(path, dtype="float16")
    for theirs in gguf.GGUFReader(path).tensors:
        ours = loaded.pop(theirs.name)
        assert isinstance(ours, tk.TensorParts) and ours.kind == "blocks"
        assert ours.shape == tuple(theirs.shape[::-1])
        assert ours.parts["scheme"] == theirs.tensor_type.name
        assert np.array_equal(ours.parts["blocks"], theirs.data)
    assert not loaded


@pytest.mark.filterwarnings("error")
def test_blocks_never_pass_for_values(model):
    for loaded in (tkt.load(model), tk.materialize_tensors(tkt.lazy_load(model))):
        assert loaded["q"].parts["blocks"].dtype == torch.uint8
        with pytest.raises(TypeError, match="Q8_0"):
            loaded["q"].to_torch()
    with pytest.raises(tk.MismatchError, match="'q'"):
        tk.load_into({"q": torch.empty(2, 96)}, model, strict=False)
    with pytest.raises(tk.UnsavableValueError, match="'q'"):
        tk.convert(model, model.with_suffix(".safetensors"))
    tk.load_into(live := {"w": torch.empty(2, 3, 4)}, model, strict=False)
    assert live["w"].tolist() == PLAIN["f4"].tolist()


def test_conversion_keeps_the_blocks_and_the_metadata(model, tmp_path):
    for name in ("m.pt", "m.tk"):
        tk.convert(model, tmp_path / name)
        assert not tk.diff(model, tmp_path / name)
        metadata = tk.open(tmp_path / name).metadata
        assert (metadata["text"], json.loads(metadata["nested"])) == ("né", [[1, 2], [3]])
    blocks = torch.load(tmp_path / "m.pt", weights_only=True)["q"]
    assert (blocks.gguf_scheme, blocks.gguf_shape) == ("Q8_0", (2, 96))
    other = write(
        tmp_path / "b.gguf", {"w": PLAIN["f4"], "q": (np.ones((2, 102), "u1"), Type.Q8_0)}
    )
    assert list(tk.diff(model, other).changed) == ["q.blocks"]


def test_a_token_that_is_no_utf8_keeps_its_bytes(tmp_path):
    tokens = {"tokens": ([b"\xe6\x97", b"a\xff"], Kind.ARRAY), "one": (b"\x80", Kind.STRING)}
    path = write(tmp_path / "m.gguf", PLAIN, tokens)
    found = tk.open(path).metadata["tokens"]
    assert [token.encode(errors="surrogateescape") for token in found] == tokens["tokens"][0]
    tk.convert(path, tmp_path / "m.safetensors")
    assert json.loads(tk.open(tmp_path / "m.safetensors").metadata["tokens"]) == found
    for flags in ([], ["--json"]):
        assert CliRunner().invoke(main, ["inspect", str(path), *flags]).exit_code == 0


def test_inspect_names_the_scheme(model):
    assert "Q8_0" in CliRunner().invoke(main, ["inspect", str(model)]).output


def test_opening_reads_only_the_header(tmp_path):
    tokens = [f"token {number}" for number in range(30_000)]
    path = write(tmp_path / "m.gguf", {"w": np.zeros(1 << 20)}, {"tokens": (tokens, Kind.ARRAY)})
    file = CountingFile(path.read_bytes())
    assert tk.open(file).metadata["tokens"] == tokens and file.bytes_read < 1 << 20


def test_123_tensors_are_not_taken_for_safetensors(tmp_path):
    path = write(tmp_path / "m.gguf", {str(number): PLAIN["i1"] for number in range(ord("{"))})
    assert len(tk.load(path)) == 123


def test_a_split_model_opens_whole_or_not_at_all(tmp_path):
    write(tmp_path / "m.gguf", PLAIN, split_max_tensors=3)
    first, second, third = sorted(tmp_path.iterdir())
    assert_plain(tk.load(first))
    for source in (second, first.read_bytes()):
        with pytest.raises(tk.UnsupportedFormatError, match=r"split.*-00001-of-00003.gguf"):
            tk.open(source)
    third.replace(second)
    with pytest.raises(tk.CorruptCheckpointError, match="not file 2 of 3"):
        tk.open(first)
    second.unlink()
    with pytest.raises(tk.CorruptCheckpointError, match=f"{second.name}.*missing"):
        tk.open(first)


def test_big_endian_blocks_are_refused(tmp_path):
    with pytest.raises(tk.UnsupportedFormatError, match="Q4_0 in a big-endian"):
        tk.open(write(tmp_path / "m.gguf", {"q": blocks_of(Type.Q4_0)}, **BIG))


def by_hand(*tensors, values=b"", version=3):
    """Each tensor is a letter, a length, a type and an offset. `values` follows the one key."""
    data = b"GGUF" + struct.pack("<IQQ", version, len(tensors), bool(values))
    data += values and struct.pack("<Q17s", 17, b"general.alignment") + values
    data += b"".join(struct.pack("<QcIQIQ", 1, name, 1, *rest) for name, *rest in tensors)
    return data + bytes(200)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (by_hand(version=1), "version 1"),
        (by_hand((b"a", 32, 4, 0)), "type 4"),
        (by_hand((b"a", 33, 2, 0)), "not whole Q4_0 blocks"),
        (by_hand((b"a", 1, 0, 4)), "not aligned"),
        (by_hand((b"a", 9, 0, 0), (b"b", 1, 0, 32)), "overlaps"),
        (by_hand((b"a", 1, 0, 0), (b"a", 1, 0, 32)), "two tensors"),
        (by_hand((b"a", 1, 0, 2**64 - 32)), "truncated"),
        (by_hand((b"a", 2**63, 0, 0)), "limit"),
        (by_hand(values=struct.pack("<II", 4, 0)), "power of two"),
        (by_hand(values=struct.pack("<I", 13)), "unknown type 13"),
        (by_hand(values=struct.pack("<IIQ", 9, 0, 2**60)), "truncated"),
        (by_hand(values=struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(data, words):
    with pytest.raises(tk.CheckpointError, match=words):
        tk.open(data)


def test_damage_raises_nothing_else(model):
    data = bytearray(model.read_bytes())
    padding = -(2 * 102) % 32
    for length in range(len(data) - padding):
        with pytest.raises(tk.CheckpointError):
            tk.load(data[:length])
        data[length] ^= 0x81
        with contextlib.suppress(tk.CheckpointError):
            tk.load(bytes(data))
        data[length] ^= 0x81
