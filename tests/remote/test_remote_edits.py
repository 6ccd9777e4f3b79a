"""`average` and conversions of folders, on URLs."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from relaying import Relay
from remote_states import MIB, bytes_sent, encoded, is_same, run_python, weights
from web_servers import Hub, serve

import tensorkeep as tk
from tensorkeep._cli.commands import tensorkeep
from tensorkeep.transforms import FloatPack

pytestmark = pytest.mark.server("any")


@pytest.mark.parametrize(
    ("format", "target"),
    [("torch", "m.safetensors"), ("safetensors", "m.tk"), ("tk", "m.pt"), ("torch", "dcp")],
)
def test_an_average_downloads_each_byte_once_and_in_parallel(tmp_path, format, target):
    def state(n):
        large = {"large": np.full(4 * MIB, n, "f4"), "count": np.array(n)}
        return {"half": np.full(MIB, n, "f2")} | large | weights(2 * MIB, n, count=40)

    options = {"transforms": [FloatPack()]} if format == "tk" else {}
    states = [state(n) for n in range(4)]
    files = {f"{n}": encoded(states[n], format, **options) for n in range(4)}
    with Relay(serve(files)) as web:
        web.delay = 0.02
        urls = [f"{web.endpoint}/{name}" for name in files]
        tk.average(urls, tmp_path / target, format="dcp" if target == "dcp" else None)
    assert bytes_sent(web.log) <= 1.05 * sum(map(len, files.values())) + MIB
    assert len(web.log) <= 200 and web.most_in_flight >= 4
    found = tk.load(tmp_path / target)
    assert found.pop("count") == 3
    for name, array in found.items():
        assert np.array_equal(
            array, (sum(s[name].astype("f8") for s in states) / 4).astype(array.dtype)
        )


def test_the_memory_of_an_average_of_many_urls(bucket, use):
    use(bucket)
    program = """
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
before = peak()
tk.average([sys.argv[1]] * 12, sys.argv[2])
print(peak() - before)
"""
    with Relay(serve({"a": encoded({"w": np.ones(10 * MIB, "f4")})})) as web:
        assert int(run_python(program, f"{web.endpoint}/a", bucket.url("mean.pt"))) <= 256 * MIB


def test_a_repository_converts_to_a_folder_in_a_bucket(bucket, monkeypatch, tmp_path):
    hub, state = Hub(), weights()
    config = json.dumps({"model_type": "gpt2"}).encode()
    files = {"config.json": config, "vocab.json": b"[1]", "model.safetensors": encoded(state)}
    hub.commit("org/repo", files | {"onnx/model.onnx": b"other", "flax_model.msgpack": b"other"})
    with Relay(hub.answer) as hub.site, Relay(hub.deliver) as hub.delivery:
        hub.delivery_endpoint = f"http://localhost:{hub.delivery.port}"
        monkeypatch.setenv("HF_ENDPOINT", hub.site.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        options = {"storage_options": bucket.options}
        tk.convert("hf://org/repo", bucket.url("out/"), dtype="float64", **options)
    assert json.loads(bucket.get("out/config.json")) == {"model_type": "gpt2", "dtype": "float64"}
    tk.convert(bucket.url("out"), f"file://{tmp_path}/back/", dtype="float32", **options)
    assert {path.name for path in (tmp_path / "back").iterdir()} == files.keys()
    assert is_same(tk.load(tmp_path / "back"), state)


@pytest.mark.parametrize("root", ["memory://edits", "tensorkeep-memory://edits"])
def test_a_slash_makes_a_folder_in_other_stores(root):
    tk.convert(encoded(weights()), f"{root}/out/")
    assert is_same(tk.load(f"{root}/out/model.safetensors"), weights())


def test_the_command_shares_its_settings_among_the_sources(bucket, tmp_path):
    for value in (1, 2):
        bucket.put(f"{value}.pt", encoded({"w": np.full(1, value, "f4")}, "torch"))
    flags = [f"--storage-option=source:{key}={value}" for key, value in bucket.options.items()]
    paths = [bucket.url("1.pt"), bucket.url("2.pt"), str(tmp_path / "m.pt")]
    assert CliRunner().invoke(tensorkeep, ["average", *paths, *flags]).exit_code == 0
    assert tk.load(tmp_path / "m.pt")["w"] == 1.5
