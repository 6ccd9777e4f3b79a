"""Every format and operation gives in a bucket what it gives on a disk."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from remote_states import MULTIPART, blank, encoded, is_same, weights

import tensorkeep as tk
from tensorkeep.transforms import Encrypt, FloatPack

STATE = weights()
KEY = bytes(range(32))
on_one_server = pytest.mark.server("moto")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.tk"])
def test_a_file_has_the_bytes_that_it_has_on_a_disk(bucket, tmp_path, name):
    state = weights(MULTIPART)
    options = {"transforms": [FloatPack()]} if name == "a.tk" else {}
    tk.save(state, bucket.url(name), storage_options=bucket.options, **options)
    tk.save(state, tmp_path / name, durable=False, **options)
    assert bucket.keys() == [name] and not bucket.unfinished_uploads()
    assert bucket.get(name) == (tmp_path / name).read_bytes()
    assert is_same(tk.load(bucket.url(name), storage_options=bucket.options), state)


def from_torch(**options):
    file = io.BytesIO()
    torch.save({name: torch.from_numpy(value) for name, value in STATE.items()}, file, **options)
    return file.getvalue()


def deflated():
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(from_torch())) as source,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return file.getvalue()


WRITTEN_BY_OTHERS = {
    "torch": from_torch,
    "legacy": lambda: from_torch(_use_new_zipfile_serialization=False),
    "deflated": deflated,
    "gzipped": lambda: gzip.compress(from_torch(), 1),
    "safetensors": lambda: safetensors.numpy.save(STATE),
    "pickle": lambda: pickle.dumps(STATE),
}


@on_one_server
@pytest.mark.parametrize("kind", WRITTEN_BY_OTHERS)
def test_files_that_others_wrote_load(bucket, use, kind):
    use(bucket)
    bucket.put("file", WRITTEN_BY_OTHERS[kind]())
    assert is_same(tk.load(bucket.url("file")), STATE)


@on_one_server
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.tk", "set", "dcp"])
def test_every_operation_takes_a_url(bucket, use, tmp_path, name):
    use(bucket)
    url = bucket.url(name)
    options = {"set": {"max_shard_size": "300KB"}, "dcp": {"format": "dcp"}}.get(name, {})
    tk.save(STATE, url, **options)

    assert is_same(tk.load(url), STATE)
    assert is_same(tk.load(url, mmap=True), STATE)
    assert is_same(tk.load(url, framework="torch"), STATE)
    assert is_same(tk.load(url, dtype="float16"), {k: v.astype("f2") for k, v in STATE.items()})
    assert is_same(tk.materialize_tensors(tk.lazy_load(url)), STATE)
    tk.load_into(target := blank(STATE), url)
    assert is_same(target, STATE)
    with tk.open(url) as checkpoint:
        assert np.array_equal(checkpoint.tensors["w3"][5:90:7, 3:].load(), STATE["w3"][5:90:7, 3:])
    assert tk.verify(url).tensors == len(STATE)

    tk.convert(url, tmp_path / "local.pt")
    tk.convert(tmp_path / "local.pt", bucket.url("up.safetensors"))
    tk.convert(url, bucket.url("across.pt"), select="w1")
    assert not tk.diff(url, tmp_path / "local.pt")
    assert not tk.diff(url, bucket.url("up.safetensors"))
    assert len(tk.diff(url, bucket.url("across.pt")).only_in_a) == len(STATE) - 1


@on_one_server
def test_an_encrypted_file_loads_with_its_key(bucket, use):
    use(bucket)
    tk.save(STATE, bucket.url("a.tk"), transforms=[FloatPack(), Encrypt(KEY)])
    assert is_same(tk.load(bucket.url("a.tk"), key=KEY), STATE)
    with pytest.raises(tk.DecryptionKeyError):
        tk.load(bucket.url("a.tk"))


@pytest.mark.server("any")
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_file_converts_onto_itself(bucket, use, name):
    use(bucket)
    state = weights(MULTIPART)
    tk.save(state, bucket.url(name))
    tk.convert(bucket.url(name), bucket.url(name), dtype="float16")
    assert is_same(tk.load(bucket.url(name)), {k: v.astype("f2") for k, v in state.items()})


def test_a_sharded_set_replaces_a_set_and_a_single_file(bucket, use, tmp_path):
    use(bucket)
    url = bucket.url("m/model.safetensors")
    tk.save(weights(seed=1), url)
    tk.save(weights(seed=2), url, max_shard_size="300KB")
    assert is_same(tk.load(url), weights(seed=2))
    tk.save(STATE, url, max_shard_size="600KB")
    assert len(bucket.keys()) == 3
    for source in (url, f"{url}.index.json", bucket.url("m"), bucket.url("m/")):
        assert is_same(tk.load(source), STATE)
    assert is_same(tk.load(bucket.get_folder("m", tmp_path)), STATE)


def test_a_dcp_folder_replaces_one(bucket, use):
    use(bucket)
    tk.save(weights(seed=1), bucket.url("d"), format="dcp")
    count = len(bucket.keys())
    tk.save(STATE, bucket.url("d"), format="dcp")
    assert len(bucket.keys()) == count
    assert is_same(tk.load_distributed_checkpoint(bucket.url("d")), STATE)


def test_a_folder_is_not_confused_with_a_longer_name(bucket, use):
    use(bucket)
    tk.save(STATE, bucket.url("model"), max_shard_size="600KB")
    tk.save(weights(seed=1), bucket.url("model-2"), max_shard_size="600KB")
    assert is_same(tk.load(bucket.url("model")), STATE)
    with pytest.raises(FileNotFoundError):
        tk.load(bucket.url("mod"))


def test_the_top_of_a_bucket_is_a_folder(bucket, use):
    use(bucket)
    tk.save(STATE, bucket.url("model.safetensors"))
    assert is_same(tk.load(bucket.url()), STATE)
    assert is_same(tk.load(f"s3://{bucket.name}"), STATE)


def test_a_folder_marker_of_another_tool_is_passed_over(bucket, use):
    use(bucket)
    bucket.put("m/", b"")
    tk.save(STATE, bucket.url("m"), max_shard_size="600KB")
    assert is_same(tk.load(bucket.url("m")), STATE)
    assert tk.verify(bucket.url("m")).tensors == len(STATE)


ODD_NAMES = ["a b", "100%", "a%20b", "a%2Fb", "a#b", "a?b=c", "a+b&c", "модель 模型", "[x]{y}*~'<"]


def test_a_key_means_what_it_says(bucket, use):
    use(bucket)
    for seed, name in enumerate(ODD_NAMES):
        state = weights(64 << 10, seed)
        tk.save(state, bucket.url(f"{name}/{name}.safetensors"))
        assert bucket.get(f"{name}/{name}.safetensors") == encoded(state)
        assert is_same(tk.load(bucket.url(f"{name}/{name}.safetensors")), state)
        for _ in range(2):
            tk.save(state, bucket.url(f"{name}/set/{name}.pt"), max_shard_size="40KB")
        assert len(bucket.keys(f"{name}/set/{name}")) == 3
        assert is_same(tk.load(bucket.url(f"{name}/set")), state)


@on_one_server
@pytest.mark.parametrize("stray", ["m/logs//a", "m//a", "m/tab\there", "m/../a", "m/./a"])
def test_an_odd_key_nearby_does_not_hide_a_model(bucket, use, stray):
    use(bucket)
    tk.save(STATE, bucket.url("m/model.safetensors"))
    bucket.put(stray, b"notes")
    assert is_same(tk.load(bucket.url("m")), STATE)
    assert tk.Checkpointer(bucket.url("m"), read_only=True).steps() == []


@on_one_server
def test_damage_is_still_damage(bucket, use):
    use(bucket)
    data = bytearray(encoded(STATE, "torch"))
    data[len(data) // 3] ^= 1
    bucket.put("flipped.pt", bytes(data))
    bucket.put("short.safetensors", encoded(STATE)[:-9])
    with pytest.raises(tk.ChecksumError, match=bucket.url("flipped.pt")):
        tk.load(bucket.url("flipped.pt"))
    with pytest.raises(tk.CorruptCheckpointError):
        tk.load(bucket.url("short.safetensors"))


def test_an_empty_object_is_no_checkpoint(bucket, use):
    use(bucket)
    bucket.put("empty.pt", b"")
    with pytest.raises(tk.CheckpointError, match="empty"):
        tk.load(bucket.url("empty.pt"))
