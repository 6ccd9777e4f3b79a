"""What is saved opens in stock torch and safetensors, with the same values and sharing."""

import collections
import io
import os
import zipfile

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from awkward import ramp
from checking import assert_same, raw, run_python, saved, shares_memory, torch_load

import tensorkeep as tk
from torch_features import PACKED

FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(700, 900), torch.nn.BatchNorm1d(900))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("durable", [False, True])
def test_torch_reads_a_state_dict(tmp_path, mmap, durable):
    state = model().state_dict()
    state["large"] = torch.rand(5_000_001)
    tk.save(state, tmp_path / "m.pt", durable=durable)
    assert_same(torch.load(tmp_path / "m.pt", weights_only=True, mmap=mmap), state)
    assert zipfile.ZipFile(tmp_path / "m.pt").testzip() is None


def test_keeps_key_order_key_types_and_plain_values():
    tree = {2: None, "1": (1.5, True), 0.5: [b"", b"\xff", -(2**70)], (1, "a"): {3, 1}, None: 1j}
    tree["p"] = torch.nn.Parameter(ramp(2), requires_grad=False)
    tree["o"] = collections.OrderedDict(b=torch.Size([2]), a=torch.device("cuda", 1), d=torch.half)
    assert_same(torch_load(saved(tree)), tree)


def test_ties_and_views_keep_sharing():
    base = ramp(6, 4)
    tree = {
        "base": base,
        "tied": base,
        "t": base.t(),
        "col": base[:, 1],
        "bits": base.view(torch.int16),
    }
    loaded = torch_load(saved(tree))
    assert_same(loaded, tree)
    assert loaded["tied"] is loaded["base"]
    assert all(shares_memory(loaded["base"], view) for view in loaded.values())


def test_numpy_views_keep_sharing():
    base = np.arange(24.0).reshape(6, 4)
    loaded = torch_load(saved({"rows": base[2:], "t": base.T}))
    assert shares_memory(loaded["rows"], loaded["t"])
    assert np.array_equal(loaded["rows"], base[2:]) and np.array_equal(loaded["t"], base.T)


@pytest.mark.parametrize(
    "pick", [lambda x: [x[7]], lambda x: [x[:, 7]], lambda x: [x[0], x[-1], x[:, 3]]]
)
def test_a_small_view_leaves_its_storage_behind(pick):
    views = pick(ramp(500, 500))
    data = saved(views)
    assert len(data) < 10_000
    assert_same(torch_load(data), views)


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_awkward_inputs_keep_their_values(format):
    z = torch.complex(ramp(3, 2), ramp(3, 2) * 2)
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    records = np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "u1"), ("b", "f4")])
    tree = {
        "conj": z.conj(),
        "neg": z.conj().imag,
        "expanded": ramp(3).expand(4, 3),
        "windows": ramp(9).unfold(0, 3, 2),
        "large_transpose": ramp(2100, 2300).t(),
        "reversed": grid[::-1, ::2],
        "fortran": np.asfortranarray(grid),
        "big_endian": grid.astype(">f4"),
        "field": records["b"],
        "broadcast": np.broadcast_to(grid[1], (2, 6)),
        "strided": np.lib.stride_tricks.as_strided(grid, (3, 2), (8, 4)),
        "misaligned": np.frombuffer(bytes(range(17)), np.int32, offset=1),
        "scalar": np.array(7),
        "bfloat16": grid.astype(ml_dtypes.bfloat16)[:, 1:],
        "jax": jax.numpy.arange(5),
    }
    data = saved(tree, format=format)
    loaded = torch_load(data) if format == "torch" else safetensors.torch.load(data)
    for name, value in tree.items():
        if not isinstance(value, torch.Tensor):
            value = np.asarray(value)
            expected = value.astype(
                value.dtype.newbyteorder("=") if name == "big_endian" else value.dtype
            ).tobytes()
        else:
            expected = raw(value)
        assert (loaded[name].shape, raw(loaded[name])) == (value.shape, expected), name


def test_the_same_input_gives_the_same_bytes_in_any_process(tmp_path):
    code = """
        tree = {"w": np.arange(5e5), "tags": {"a", "b", "c", "d"}}
        tk.save(tree, sys.argv[1])
    """
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed, "TENSORKEEP_NUM_THREADS": seed}
        run_python(code, tmp_path / f"{seed}.pt", env=env)
    assert (tmp_path / "1.pt").read_bytes() == (tmp_path / "2.pt").read_bytes()


def test_what_stays_numpy():
    tree = {
        "array": np.ones(2),
        "scalar": np.float32(2),
        "text": np.array(["a"]),
        "rng": np.random.RandomState(0),
    }
    loaded = torch_load(saved(tree), weights_only=False)
    assert [type(value) for value in loaded.values()] == [
        torch.Tensor,
        np.float32,
        np.ndarray,
        np.random.RandomState,
    ]
    assert loaded["rng"].rand() == np.random.RandomState(0).rand()
    assert_same(torch_load(saved([np.ones(2)], numpy_as="numpy"), weights_only=False), [np.ones(2)])


def test_storages_and_lazy_tensors_are_saved_as_tensors():
    lazy = tk.lazy_load(saved(ramp(3, 2)))
    loaded = torch_load(saved([tk.as_storage(ramp(3)), lazy, lazy[1:, 0]]))
    assert_same(loaded, [ramp(3), ramp(3, 2), ramp(3, 2)[1:, 0]])


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_metadata_round_trips(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    tk.save({"w": ramp(2)}, path, metadata={"step": "7", "é": "\n"})
    tk.convert(path, tmp_path / "copy.pt")
    added = {"format": "pt"} if suffix == ".safetensors" else {}
    assert tk.open(tmp_path / "copy.pt").metadata == {"step": "7", "é": "\n"} | added
    assert_same(load_by_peer(path), {"w": ramp(2)})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("suffixes", [(".safetensors", ".pt"), (".pt", ".safetensors")])
def test_convert_casts_as_torch_does(tmp_path, dtype, suffixes):
    state = dict(model().state_dict()) | {"z": torch.ones(2, dtype=torch.complex64)}
    source, target = (tmp_path / f"m{suffix}" for suffix in suffixes)
    (torch.save if source.suffix == ".pt" else safetensors.torch.save_file)(state, source)
    tk.convert(source, target, dtype=dtype)
    for loaded in (load_by_peer(target), tk.load(source, framework="torch", dtype=dtype)):
        for name, value in state.items():
            assert_same(
                loaded[name],
                value.to(getattr(torch, dtype)) if value.is_floating_point() else value,
            )


def load_by_peer(path):
    """An older `torch.load` does not read safetensors."""
    is_too_old = path.suffix == ".safetensors" and torch.__version__ < "2.13"
    return safetensors.torch.load_file(path) if is_too_old else torch.load(path)


def test_a_cast_keeps_ties_and_spares_quantization_scales(tmp_path):
    base = ramp(4, 4) / 7
    quantized = torch.quantize_per_channel(
        base, torch.rand(4) + 0.1, torch.zeros(4).long(), 0, torch.qint8
    )
    tk.convert(
        saved({"a": base, "b": base.t()[1:], "q": quantized}), tmp_path / "m.pt", dtype="bfloat16"
    )
    loaded = torch.load(tmp_path / "m.pt")
    assert_same(loaded, {"a": base.bfloat16(), "b": base.bfloat16().t()[1:], "q": quantized})
    assert shares_memory(loaded["a"], loaded["b"])


def test_safetensors_flattens_and_repeats_ties(tmp_path):
    w = ramp(3)
    packed = ramp(2, 2, dtype=torch.uint8).view(PACKED)
    tree = {"z": {"b": ramp(1, dtype=torch.int8), 0: [w, w]}, "a": packed}
    tk.save(tree, tmp_path / "m.safetensors")
    expected = {"z.b": tree["z"]["b"], "z.0.0": w, "z.0.1": w, "a": packed}
    assert_same(tk.load(tmp_path / "m.safetensors", framework="torch"), expected)
    theirs = safetensors.torch.load_file(tmp_path / "m.safetensors")
    assert_same({name: theirs[name] for name in expected}, expected)


@pytest.mark.parametrize(
    "value",
    [
        0.1,
        None,
        "adam",
        ramp(2).to_sparse(),
        ramp(2, dtype=torch.complex128),
        torch.empty(2, device="meta"),
    ],
    ids=["float", "none", "str", "sparse", "complex128", "meta"],
)
def test_safetensors_names_what_it_cannot_hold(tmp_path, value):
    with pytest.raises(tk.UnsavableValueError, match=r"hold .opt\.lr"):
        tk.save({"w": ramp(2), "opt": {"lr": value}}, tmp_path / "m.safetensors")
    assert not list(tmp_path.iterdir())


def test_select_and_drop_non_tensors(tmp_path):
    source = saved({"model": {"a": ramp(1), "b": ramp(2)}, "opt": {"m": ramp(3), "lr": 0.1}})
    target = tmp_path / "m.safetensors"
    for options, names in [
        ({"drop_non_tensors": True}, ["model.a", "model.b", "opt.m"]),
        ({"select": "model"}, ["model.a", "model.b"]),
        ({"select": ["*.b", "opt.*"]}, ["model.b", "opt.m"]),
        ({"select": lambda name: name.endswith("a")}, ["model.a"]),
    ]:
        tk.convert(source, target, **options)
        assert sorted(safetensors.torch.load_file(target)) == names
    with pytest.raises(tk.MismatchError, match="modle"):
        tk.convert(source, target, select="modle")


def test_a_file_object_may_take_short_writes():
    class Trickle(io.RawIOBase):
        data = b""

        def write(self, block):
            self.data += block[:100]
            return min(100, len(block))

    target = Trickle()
    tk.save({"w": ramp(500)}, target)
    assert target.data == saved({"w": ramp(500)})


def test_more_entries_than_a_plain_zip_can_count():
    data = saved([np.array([index]) for index in range(66_000)])
    assert len(zipfile.ZipFile(io.BytesIO(data)).namelist()) == 66_003
    assert tk.lazy_load(data)[-1].numpy() == 65_999


def test_a_tensors_tensor_attributes_reach_safetensors(tmp_path):
    weight = ramp(2)
    weight.scale, weight.note = ramp(1), "left out"
    tk.convert(saved({"w": weight}), tmp_path / "m.safetensors")
    for data in (
        saved({"w": weight}, format="safetensors"),
        (tmp_path / "m.safetensors").read_bytes(),
    ):
        assert sorted(safetensors.torch.load(data)) == ["w", "w.scale"]


def test_an_empty_selection_replaces_nothing(tmp_path):
    with pytest.raises(tk.MismatchError, match="no tensor"):
        tk.convert(saved({"lr": 1}), tmp_path / "m.pt", drop_non_tensors=True)
