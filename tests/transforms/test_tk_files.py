import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transform_cases import (
    CHUNK,
    KEY,
    OTHER_KEY,
    Counting,
    Sink,
    entries_of,
    forged_frame,
    registry,
    split_stream,
    weights,
    zipped,
)

import tensorkeep as tk
import tensorkeep.torch
from tensorkeep.testing import Rot13Example
from tensorkeep.transforms import Checksum, Encrypt, FloatPack, Lz4, Pipeline, ZStandard

SECRET = [FloatPack(), Encrypt(KEY)]
SETUPS = {
    "none": ([], {}),
    "floatpack": ([FloatPack()], {}),
    "small chunks": ([Pipeline([Checksum(), Lz4(), ZStandard()], chunk_size=CHUNK)], {}),
    "large chunks": ([Pipeline([FloatPack()], chunk_size=2 << 20)], {}),
    "encrypted": (SECRET, {"key": KEY}),
    "python": ([ZStandard(), Rot13Example(), Encrypt(KEY)], {"registry": registry()}),
}


def make_state():
    torch.manual_seed(0)
    big = torch.randn(700, 901)
    return {
        "big": big,
        "tied": big[5:9],
        "transposed": torch.randn(600, 500, dtype=torch.bfloat16).T,
        "complex": torch.randn(7, dtype=torch.complex128),
        "empty": torch.zeros(0, 3),
        "mask": torch.arange(9) > 4,
        "secret_name": {"step": 7, "note": "secret value"},
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert found[name].dtype == value.dtype and torch.equal(found[name], value), name
        else:
            assert found[name] == value


def saved(state, transforms, **options):
    file = io.BytesIO()
    tk.save(state, file, format="tk", transforms=transforms, **options)
    return file.getvalue()


@pytest.mark.parametrize(("transforms", "options"), SETUPS.values(), ids=SETUPS)
def test_everything_works(tmp_path, transforms, options):
    state, path = make_state(), tmp_path / "m.tk"
    tk.save(state, path, transforms=transforms, metadata={"a": "b"})
    assert entries_of(path.read_bytes())["tensorkeep.json"]
    for source in (path, tmp_path, path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert_same(tk.load(source, framework="torch", **options), state)
    loaded = tk.load(path, framework="torch", mmap=True, **options)
    assert_same(loaded, state)
    assert loaded["tied"].untyped_storage().data_ptr() == loaded["big"].data_ptr()
    halved = tk.load(path, framework="torch", dtype="float16", **options)
    assert torch.equal(halved["big"], state["big"].half())

    with tk.open(path, framework="torch", **options) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("tk", {"a": "b"})
        for name, index in [("big", np.s_[100:400:7, 3::50]), ("transposed", np.s_[17:300, 400:])]:
            assert torch.equal(checkpoint.tensors[name][index].load(), state[name][index])
    destination = {"big": torch.empty(700, 901, dtype=torch.float64)}
    tk.load_into(destination, path, strict=False, **options)
    assert torch.equal(destination["big"], state["big"].double())

    report = tk.verify(path, **options)
    assert report.has_checksums and report.checksummed_bytes > state["big"].nbytes
    tk.convert(path, tmp_path / "m.pt", **options)
    assert_same(torch.load(tmp_path / "m.pt"), state)
    tk.convert(tmp_path / "m.pt", tmp_path / "again.tk", transforms=transforms, durable=False)
    assert tk.diff(path, tmp_path / "again.tk", **options).identical


def test_sequential_targets_and_repeatable_bytes(tmp_path):
    state, sink = {"w": weights(9_000_000)}, Sink(1 << 18)
    tk.save(state, sink, transforms=[FloatPack()])
    for durable in (True, False):
        tk.save(state, tmp_path / "m.tk", transforms=[FloatPack()], durable=durable)
        assert (tmp_path / "m.tk").read_bytes() == sink.data
    assert len(sink.data) < state["w"].nbytes / 1.5


def test_a_slice_reads_and_checks_only_its_chunks():
    array = weights(4_000_000).reshape(4000, 1000)
    data = bytearray(saved({"w": array}, SECRET))
    data[len(data) // 10] ^= 1
    source = Counting(data)
    lazy = tk.lazy_load(source, key=KEY)["w"]
    assert lazy[3000:3002].tobytes() == array[3000:3002].tobytes()
    assert source.count < 400_000
    for read in (lazy.load, lazy[:, 0].load, lambda: tk.load(bytes(data), key=KEY, verify=False)):
        with pytest.raises(tk.ChecksumError, match=r"'w'.*chunk 1"):
            read()
    with pytest.raises(tk.ChecksumError) as caught:
        tk.verify(bytes(data), key=KEY)
    assert list(caught.value.damaged) == ["w"]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of reads")
def test_threads_share_a_large_chunk(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    array, path, threads = weights(8 << 20), tmp_path / "m.tk", tk.get_num_threads()
    tk.save({"w": array}, path, transforms=[Pipeline([FloatPack()], chunk_size=16 << 20)])
    lazy = tk.lazy_load(path)["w"]
    tk.set_num_threads(8)
    try:
        before = bytes_read()
        assert lazy.tobytes() == array.tobytes()
        assert bytes_read() - before < 1.5 * path.stat().st_size
    finally:
        tk.set_num_threads(threads)


def test_the_index_is_no_larger_than_the_file_warrants():
    transforms = [Pipeline([ZStandard()], chunk_size=CHUNK)]
    sparse = saved({"w": np.zeros(1000 * CHUNK, "u1")}, transforms)
    assert not tk.load(sparse)["w"].any()
    entries = entries_of(saved({}, transforms))
    header, _ = split_stream(entries["index"])
    frames = [forged_frame(header, number, CHUNK, b"", number == 99) for number in range(100)]
    with pytest.raises(tk.LimitExceededError):
        tk.open(zipped(entries | {"index": header + b"".join(frames)}))


@pytest.mark.parametrize("weights_only", [True, False])
def test_torch_refuses_it(tmp_path, weights_only):
    tk.save({"w": torch.ones(3)}, tmp_path / "m.tk")
    with pytest.raises(RuntimeError, match=r"tensorkeep\.json"):
        torch.load(tmp_path / "m.tk", weights_only=weights_only)
    assert tensorkeep.torch.load(tmp_path / "m.tk")["w"].tolist() == [1, 1, 1]


def test_encryption_hides_names_and_values():
    state = {"secret_name": np.frombuffer(b"secret tensor", np.uint8), "note": "secret value"}
    assert saved(state, [], metadata={"secret": "too"}).count(b"secret") == 4
    assert b"secret" not in saved(state, [Encrypt(KEY)], metadata={"secret": "too"})


def test_keys(tmp_path):
    state = {"w": np.arange(5)}
    secret = saved(state, SECRET)
    with pytest.raises(tk.DecryptionKeyError, match="no key was given"):
        tk.open(secret)
    with pytest.raises(tk.DecryptionKeyError, match="key is wrong"):
        tk.open(secret, key=OTHER_KEY)
    for name in ("m.tk", "m.pt", "m.safetensors"):
        tk.save(state, tmp_path / name)
        for options in ({"key": KEY}, {"registry": registry()}):
            with pytest.raises(tk.UnsupportedFormatError, match="not encrypted"):
                tk.load(tmp_path / name, **options)
    with pytest.raises(tk.UnsupportedFormatError, match="not encrypted"):
        tk.diff(secret, tmp_path / "m.pt", key=KEY)
    assert tk.diff(secret, tmp_path / "m.pt", key=(KEY, None)).identical
    tk.convert(secret, tmp_path / "new.tk", key=KEY, transforms=[Encrypt(OTHER_KEY)])
    assert tk.diff(secret, tmp_path / "new.tk", key=(KEY, OTHER_KEY)).identical


@pytest.mark.parametrize(("transforms", "options"), [([], {}), (SECRET, {"key": KEY})])
def test_records_cannot_be_swapped_or_dropped(transforms, options):
    def entries(fill):
        state = {"a": np.full(4, fill), "b": np.full(4, fill + 1), "step": fill}
        return entries_of(saved(state, transforms, metadata={"fill": str(fill)}))

    ours, theirs = entries(1), entries(5)
    assert tk.load(zipped(ours), **options)["b"].tolist() == [2] * 4
    forgeries = [ours | {"data/0": ours["data/1"], "data/1": ours["data/0"]}]
    for name in list(ours)[1:]:
        forgeries.append(ours | {name: theirs[name]})
        forgeries.append({other: data for other, data in ours.items() if other != name})
    for forgery in forgeries:
        with pytest.raises(tk.CorruptCheckpointError):
            tk.load(zipped(forgery), **options)


@pytest.mark.parametrize(("transforms", "options"), [([Lz4()], {}), (SECRET, {"key": KEY})])
def test_no_flip_or_cut_gives_other_data(transforms, options):
    data = saved({"w": np.arange(6), "step": 3}, transforms, metadata={"a": "b"})
    payloads = [range(at := data.index(it), at + len(it)) for it in entries_of(data).values()]
    for at in range(len(data)):
        flipped = bytearray(data)
        flipped[at] ^= 1 << at % 8
        with pytest.raises(tk.CheckpointError):
            tk.load(data[:at], **options)
        try:
            with tk.open(flipped, **options) as checkpoint:
                tree = checkpoint.tree
                found = tree["w"].numpy().tolist(), tree["step"], checkpoint.metadata
        except tk.CheckpointError:
            continue
        # Only the zip's unused fields may change without an error.
        assert found == ([*range(6)], 3, {"a": "b"})
        assert not any(at in payload for payload in payloads)


def test_newer_versions_and_unknown_transforms():
    entries = entries_of(saved({"w": np.arange(3)}, SECRET))
    manifest = json.loads(entries["tensorkeep.json"])
    for change, text in [
        ({"version": 2, "transforms": None}, "version 2.*upgrade"),
        ({"transforms": ["stream.new/1"]}, r"unknown transform.*stream\.new"),
        ({"transforms": ["stream.zstd/2"]}, "unknown transform.*2"),
        ({"transforms": manifest["transforms"][:1]}, "not encrypted"),
    ]:
        changed = zipped(entries | {"tensorkeep.json": json.dumps(manifest | change)})
        for options in ({"key": KEY}, {"registry": registry()}):
            with pytest.raises(tk.UnsupportedFormatError, match=text):
                tk.open(changed, **options)


def test_sharded_sets_and_refused_requests(tmp_path):
    state = {name: weights(1000) for name in "abc"}
    tk.save(state, tmp_path / "set", format="tk", transforms=[FloatPack()], max_shard_size=2500)
    assert len(list((tmp_path / "set").glob("*.tk"))) == 3
    assert tk.load(tmp_path / "set")["c"].tobytes() == state["c"].tobytes()
    with pytest.raises(ValueError, match="cannot be encrypted"):
        tk.save(state, tmp_path / "m.tk", transforms=SECRET, max_shard_size=2500)
    with pytest.raises(ValueError, match="no transforms"):
        tk.save(state, tmp_path / "m.pt", transforms=SECRET)
    assert os.listdir(tmp_path) == ["set"]


def test_command_line(tmp_path):
    def run(line, status=0):
        command = [sys.executable, "-m", "tensorkeep", *line.split()]
        env = os.environ | {"MY_KEY": KEY.hex(), "PASSWORD": "p" * 31}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    tk.save({"layer": weights(100_000)}, tmp_path / "m.pt")
    (tmp_path / "raw").write_bytes(KEY)
    (tmp_path / "hex").write_text(KEY.hex() + "\n")
    run("convert m.pt m.tk --compress --encrypt --key-file raw")
    assert (tmp_path / "m.tk").stat().st_size < 140_000
    shown = run("inspect m.tk --key-env MY_KEY")
    assert "layer" in shown and "stream.encrypt@tensorkeep/1" in shown
    assert "match their checksums" in run("verify m.tk --key-file hex")
    run("convert m.tk again.tk --encrypt --key-file raw")
    run("diff again.tk m.pt --key-file raw --plain b")
    assert "no key was given" in run("inspect again.tk", 2)
    assert "--key-file" in run("convert m.pt x.tk --encrypt", 2)
    assert "hexadecimal" in run("convert m.pt x.tk --encrypt --key-env PASSWORD", 2)
    assert KEY.hex() not in run(f"verify m.tk --key-env {KEY.hex()}", 2)
