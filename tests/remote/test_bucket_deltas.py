"""Deltas in a bucket."""

import json
import subprocess
import sys

import numpy as np
import pytest
from remote_states import MIB, bytes_sent, encoded, is_same, weights

import tensorkeep as tk
from tensorkeep.transforms import Encrypt

pytestmark = pytest.mark.server("any")

OLD = weights(16 * MIB, count=4)
NEW = {name: np.where(old > 0.99, np.nextafter(old, 2), old) for name, old in OLD.items()}
BASE = "run/whole/base.safetensors"


@pytest.fixture
def delta(bucket, relay, use):
    use(relay)
    bucket.put(BASE, encoded(OLD))
    tk.save(NEW, bucket.url("run/deltas/1.tk"), base=bucket.url(BASE))
    relay.take_log()
    return bucket.url("run/deltas/1.tk")


def test_a_load_fetches_the_base_as_a_load_of_that_does(delta, bucket, relay):
    tk.load(bucket.url(BASE))
    plain = len(relay.take_log())
    assert is_same(tk.load(delta, framework="numpy"), NEW)
    assert bytes_sent(relay.log) < 17 * MIB and len(relay.log) <= plain + 4


def test_a_slice_fetches_one_block_of_the_base(delta, relay):
    with tk.open(delta) as checkpoint:
        assert np.array_equal(checkpoint.tensors["w2"][900:903].load(), NEW["w2"][900:903])
    assert bytes_sent(relay.log) < 2 * MIB


def test_a_patch_fetches_the_delta_alone(delta, relay):
    tk.patch(live := {name: old.copy() for name, old in OLD.items()}, delta)
    assert is_same(live, NEW) and len(relay.log) <= 3
    assert all(request.path.endswith("/1.tk") for request in relay.log)


def test_a_folder_moves_from_a_bucket_to_a_disk(delta, bucket, tmp_path):
    bucket.get_folder("run", tmp_path)
    assert is_same(tk.load(tmp_path / "deltas/1.tk", framework="numpy"), NEW)


def test_the_base_is_guarded_and_named(delta, bucket):
    with pytest.raises(ValueError, match="needs as a base"):
        tk.save(NEW, bucket.url(BASE), format="tk", base=delta)
    bucket.put(BASE, encoded(NEW))
    with pytest.raises(tk.CorruptCheckpointError, match=f"{BASE} does not hold"):
        tk.load(delta)
    bucket.delete(BASE)
    with pytest.raises(tk.CorruptCheckpointError, match=f"{BASE} is missing"):
        tk.load(delta)


def test_an_encrypted_delta_is_uploaded_against_a_local_base(bucket, tmp_path):
    key, url, base = bytes(32), bucket.url("1.tk"), tmp_path / "base.pt"
    tk.save(OLD, base, durable=False)
    with pytest.warns(UserWarning, match="not in the store"):
        tk.save(NEW, url, base=base, transforms=[Encrypt(key)], storage_options=bucket.options)
    loaded = tk.load(url, base=base, key=key, framework="numpy", storage_options=bucket.options)
    assert is_same(loaded, NEW)


def test_the_commands_give_a_base_the_settings_of_its_file(bucket, tmp_path):
    def run(*args):
        settings = [f"--storage-option={key}={value}" for key, value in bucket.options.items()]
        command = [sys.executable, "-m", "tensorkeep", *map(str, args), "--json", *settings]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    bucket.put(BASE, encoded(OLD))
    tk.save(NEW, tmp_path / "new.pt", durable=False)
    written = run("convert", tmp_path / "new.pt", bucket.url("1.tk"), "--base", bucket.url(BASE))
    assert written["bytes"] == len(bucket.get("1.tk"))
    (tmp_path / "1.tk").write_bytes(bucket.get("1.tk"))
    assert run("inspect", tmp_path / "1.tk", "--base", bucket.url(BASE))["bases"] == [
        bucket.url(BASE)
    ]
