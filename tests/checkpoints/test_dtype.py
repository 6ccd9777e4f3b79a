"""What `dtype=` spares, and what it warns of."""

import warnings

import numpy as np
import pytest
import torch

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("error")

TARGETS = {
    "b.pt": {},
    "b.tk": {},
    "b.safetensors": {},
    "set": {"max_shard_size": 8},
    "dcp": {"format": "dcp"},
}


def optimizer_state():
    state = {0: {"step": torch.tensor(301.0), "exp_avg": torch.ones(2)}}
    return {"optimizer": {"state": state}, "model": {"quantizer.step": torch.tensor(0.5)}}


def dtypes_in(path):
    return {name: tensor.dtype.name for name, tensor in tk.open(path).tensors.items()}


@pytest.mark.parametrize("target", TARGETS)
def test_step_counters_keep_their_dtype(tmp_path, target):
    right = {
        "optimizer.state.0.step": "float32",
        "optimizer.state.0.exp_avg": "bfloat16",
        "model.quantizer.step": "bfloat16",
    }
    path, options = tmp_path / target, TARGETS[target]
    tk.save(optimizer_state(), path, dtype="bfloat16", **options)
    assert dtypes_in(path) == right
    tk.save(optimizer_state(), path, **options)
    tk.save(tk.load(path, dtype="bfloat16"), tmp_path / "loaded.pt")
    tk.convert(path, tmp_path / "converted.pt", dtype="bfloat16")
    assert dtypes_in(tmp_path / "loaded.pt") == dtypes_in(tmp_path / "converted.pt") == right
    assert tk.open(tmp_path / "converted.pt").tensors["optimizer.state.0.step"].load() == 301


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 1e5), ("bfloat16", np.finfo("f4").min), ("float8_e5m2", 1e6), ("float32", 1e300)],
)
def test_an_overflow_is_named(tmp_path, target, dtype, value):
    flat = np.array([np.inf, 1, value, 1], "f8" if dtype == "float32" else "f4")
    tree = {"already": flat[:2], "layer": {"large": flat[2:]}}
    source, path, options = tmp_path / "a.pt", tmp_path / target, TARGETS[target]
    tk.save(tree, source)
    for cast in (
        lambda: tk.save(tree, path, dtype=dtype, **options),
        lambda: tk.convert(source, path, dtype=dtype, **options),
        lambda: tk.load(source, dtype=dtype),
    ):
        with pytest.warns(UserWarning, match=rf"{dtype} .* infinite in 'layer\.large'$") as seen:
            cast()
        assert [warning.filename for warning in seen] == [__file__]
    tk.save({"already": flat[:2]}, path, dtype=dtype, **options)


def test_safetensors_metadata_always_names_a_format(tmp_path):
    for given, format in (({"a": "b"}, "pt"), ({"format": "flax"}, "flax")):
        tk.save({"w": np.ones(1)}, tmp_path / "a.safetensors", metadata=given)
        assert tk.open(tmp_path / "a.safetensors").metadata == given | {"format": format}


@pytest.mark.parametrize("target", TARGETS)
def test_a_group_s_step_counter_keeps_its_dtype(tmp_path, target):
    groups = [{"step": torch.tensor(257.0), "scale": torch.ones(1)}]
    tk.save({"param_groups": groups}, tmp_path / target, dtype="bfloat16", **TARGETS[target])
    right = {"param_groups.0.step": "float32", "param_groups.0.scale": "bfloat16"}
    assert dtypes_in(tmp_path / target) == right


@pytest.mark.parametrize("source", ["live", "loaded as arrays"])
def test_the_inner_tensors_of_encoded_tensors_keep_their_dtypes(tmp_path, source):
    warnings.simplefilter("ignore")
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    model = torch.nn.Sequential(torch.nn.Linear(64, 32))
    quantize_(model, Float8WeightOnlyConfig())
    scales, zeros = torch.tensor([0.1, 0.3], dtype=torch.float64), torch.zeros(2, dtype=torch.long)
    state = model.state_dict()
    state["q"] = torch.quantize_per_channel(torch.ones(2, 2), scales, zeros, 0, torch.qint8)
    tk.save(state, tmp_path / "a.pt")
    value = state if source == "live" else tk.load(tmp_path / "a.pt")
    tk.save(value, tmp_path / "b.pt", dtype="bfloat16")
    assert dtypes_in(tmp_path / "b.pt") == dtypes_in(tmp_path / "a.pt") | {"0.bias": "bfloat16"}
    loaded = torch.load(tmp_path / "b.pt")
    assert torch.equal(loaded["0.weight"].dequantize(), model[0].weight.dequantize())
