"""NumPy's files, GGUF and archives, read from a web server."""

import tarfile
import zipfile

import gguf
import numpy as np
import pytest
from relaying import Relay
from remote_states import MIB, bytes_sent
from web_servers import serve

import tensorkeep as tk

NOISE = np.random.default_rng(0)
STATE = {f"w{number}": NOISE.random((256, 1024), "f4") for number in range(8)}


def write_gguf(folder):
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama", split_max_tensors=4)
    for name, array in STATE.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    np.savez(folder / "a.npz", **STATE)
    np.savez_compressed(folder / "deflated.npz", **STATE)
    write_gguf(folder)
    tk.save(STATE, folder / "a.pt", durable=False)
    with tarfile.open(folder / "a.nemo", "w") as tar, zipfile.ZipFile(folder / "a.zip", "w") as zip:
        tar.add(folder / "a.pt", "a.pt")
        zip.write(folder / "a.pt", "a.pt")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "name", ["a.npz", "deflated.npz", "a-00001-of-00002.gguf", "a.nemo", "a.zip"]
)
def test_opening_fetches_little_and_loading_fetches_once(files, name):
    with Relay(serve(files)) as web:
        tree = tk.lazy_load(f"{web.endpoint}/{name}")
        assert bytes_sent(web.log) < MIB
        loaded = tk.materialize_tensors(tree.get("a.pt", tree))
        assert all(np.array_equal(loaded[key], array) for key, array in STATE.items())
        assert bytes_sent(web.log) < 10 * MIB
