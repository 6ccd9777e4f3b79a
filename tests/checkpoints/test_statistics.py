"""`inspect --stats` and `verify --finite` agree with NumPy in float64."""

import json
import math
import statistics

import ml_dtypes
import numpy as np
import pytest
import torch
from checking import saved
from commanding import as_json, piped
from test_cli import run

import tensorkeep as tk

SMALL_FLOATS = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
FLOATS = ["float16", "bfloat16", "float32", "float64", *SMALL_FLOATS]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture
def stats_of(tmp_path):
    def measure(tree):
        tk.save(tree, tmp_path / "m.pt")
        return as_json("inspect", tmp_path / "m.pt", "--stats")["stats"]

    return measure


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_describes(found, values):
    with np.errstate(invalid="ignore"):
        values = np.asarray(values).astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    assert (found["nans"], found["infinities"]) == (np.isnan(values).sum(), np.isinf(values).sum())
    if not finite.size:
        assert found["min"] is found["std"] is None and found["histogram"]["counts"] == []
        return
    assert (found["min"], found["max"]) == (finite.min(), finite.max())
    assert found["mean"] == pytest.approx(finite.mean(), rel=1e-12, abs=1e-13 * finite.std())
    assert found["std"] == pytest.approx(finite.std(), rel=1e-9, abs=0)
    edges, counts = found["histogram"]["edges"], found["histogram"]["counts"]
    assert counts == np.histogram(finite, edges)[0].tolist()
    assert sum(counts) == finite.size and len(counts) <= 16 and counts[0] and counts[-1]


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, "bool"])
def test_every_real_dtype(name, stats_of, tmp_path):
    dtype, random = np.dtype(getattr(ml_dtypes, name, name)), np.random.default_rng(1)
    tree = {}
    for size in (0, 1, 5, 1027, 70_001):
        tree[f"usual{size}"] = np.abs(noise(size) * 30).astype(dtype)
        if name not in ("bool", "float64"):
            tree[f"bits{size}"] = np.frombuffer(random.bytes(size * dtype.itemsize), dtype)
    found = stats_of(tree)
    for key, values in tree.items():
        assert_describes(found[key], values)
    unsound = [key for key in tree if found[key]["nans"] or found[key]["infinities"]]
    assert list(not_finite_in(tmp_path / "m.pt")) == unsound


def not_finite_in(source, **options):
    try:
        tk.verify(source, finite=True, **options)
    except tk.CorruptCheckpointError as error:
        return error.damaged
    return {}


@pytest.mark.parametrize("name", ["float16", "bfloat16", *SMALL_FLOATS])
def test_each_pattern_alone_is_judged(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    step = 1 if dtype.itemsize == 1 else 64
    values = np.arange(0, 256**dtype.itemsize, step).astype(f"u{dtype.itemsize}").view(dtype)
    tree = {str(index): values[index : index + 1].copy() for index in range(len(values))}
    with np.errstate(invalid="ignore"):
        expected = np.flatnonzero(~np.isfinite(values.astype("f8")))
    assert list(not_finite_in(saved(tree))) == list(map(str, expected))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
def test_a_complex_element_counts_as_its_magnitude(dtype, stats_of, tmp_path):
    values = torch.tensor([3 + 4j, -12 + 5j, complex(math.inf, math.nan), complex(0, math.inf)])
    assert_describes(stats_of({"z": values.to(dtype).conj()})["z"], [5, 13, math.nan, math.inf])
    assert not_finite_in(tmp_path / "m.pt") == {"z": "1 NaN and 1 infinity in shape [4]"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_packed_and_quantized_dtypes(stats_of):
    raw = torch.tensor([0x10, 0x7F, 0x9A, 0xFF], dtype=torch.uint8)
    quantized = torch.quantize_per_tensor(torch.tensor([-1.0, 2.0]), 0.5, 0, torch.qint8)
    views = {"four": torch.float4_e2m1fn_x2, "bits": torch.bits8, "wide": torch.bits16}
    found = stats_of({name: raw.clone().view(to) for name, to in views.items()} | {"q": quantized})
    assert_describes(found["four"], [0, 0.5, -6, 6, -1, -0.5, -6, -6])
    assert_describes(found["bits"], raw)
    assert_describes(found["wide"], [0x7F10, 0xFF9A])
    assert_describes(found["q.storage"], [-2, 4])


def test_awkward_distributions(stats_of):
    tree = {
        "offset": 1e9 + noise(300_000) * 1e-2,
        "growing": np.geomspace(1e-30, 1e30, 50_000) * np.resize([1, -1, 1], 50_000),
        "sorted": np.sort(noise(1_200_000)),
        "outlier": np.append(noise(5000) * 1e-9, -1e12),
        "neighbours": np.array([1, np.nextafter(1, 2, dtype="f4")] * 999, "f4"),
        "late": np.append(np.full(5000, np.nan), [1, 2]),
        "nothing": np.array([np.nan, np.inf, -np.inf]),
        "tiny beside large": np.array([-1e-320, 1e150]),
    }
    for name, found in stats_of(tree).items():
        assert_describes(found, tree[name])


@pytest.mark.parametrize("scale", [1.7e308, 1e200, 1e-200, 1e-310])
def test_nothing_overflows_or_vanishes(scale, stats_of):
    values = (np.sort(np.random.default_rng(2).uniform(-1, 1, 3000)) * scale).tolist()
    found = stats_of({"x": np.array(values)})["x"]
    assert found["mean"] == pytest.approx(statistics.mean(values), rel=1e-9, abs=0)
    assert found["std"] == pytest.approx(statistics.pstdev(values), rel=1e-9, abs=0)
    assert sum(found["histogram"]["counts"]) == 3000


def test_a_constant_has_no_deviation(stats_of):
    tree = {"a": np.full(9999, 0.1), "b": np.full(99_999, 0.1, "f2"), "c": np.zeros(7)}
    for name, found in stats_of(tree).items():
        assert (found["mean"], found["std"]) == (float(tree[name][0]), 0)


def test_only_the_elements_of_a_view_count(stats_of, tmp_path):
    base = torch.from_numpy(noise(600, 500)).float()
    base[1, 1] = math.nan
    tree = {
        "transposed": base.t(),
        "stepped": base[::2, 3::7],
        "column": base[:, 1],
        "windows": base.flatten()[:40].unfold(0, 8, 3),
        "expanded": base[1, :9].expand(4, 9),
        "scalar": base[5, 5],
    }
    found = stats_of(tree | {"negated": base[2]._neg_view(), "meta": base.to("meta")})
    assert_describes(found.pop("negated"), -base[2])
    assert list(found) == list(tree)
    for name, view in tree.items():
        assert_describes(found[name], view)
    assert list(not_finite_in(tmp_path / "m.pt")) == ["transposed", "column", "expanded"]


def test_an_expanded_view_is_not_read_at_its_full_size(tmp_path):
    torch.save({"x": torch.tensor([1, 3, math.nan]).expand(10**12, 3)}, tmp_path / "m.pt")
    found = as_json("inspect", tmp_path / "m.pt", "--stats")["stats"]["x"]
    assert (found["mean"], found["std"], found["nans"]) == (2, 1, 10**12)


@pytest.fixture
def weights():
    tree = {"big": noise(2100, 1100).astype("f4"), "half": noise(999).astype(ml_dtypes.bfloat16)}
    tree["big"][-1, -1] = np.inf
    return tree | {"steps": np.arange(5)}


def written(kind, tree, folder):
    """Saves the tree in one of the ways there are, and gives its path."""
    from tensorkeep.transforms import FloatPack

    name, options = {
        "zip": ("m.pt", {}),
        "safetensors": ("m.safetensors", {}),
        "sharded": ("m.safetensors", {"max_shard_size": 1000}),
        "dcp": ("m", {"format": "dcp"}),
        "compressed": ("m.tk", {"transforms": [FloatPack()]}),
        "delta": ("m.tk", {"base": folder / "base.pt"}),
    }[kind]
    if kind == "delta":
        tk.save(tree | {"half": -tree["half"]}, options["base"])
    tk.save(tree, folder / name, **options)
    return folder if kind == "sharded" else folder / name


@pytest.mark.parametrize("kind", ["zip", "safetensors", "sharded", "dcp", "compressed", "delta"])
def test_every_kind_of_source(kind, weights, tmp_path):
    path = written(kind, weights, tmp_path)
    found = as_json("inspect", path, "--stats")["stats"]
    for name, values in weights.items():
        assert_describes(found[name], values)
    assert not_finite_in(path) == {"big": "1 infinity in shape [2100, 1100]"}
    weights["big"][-1, -1] = 0
    path = written(kind, weights, tmp_path)
    assert tk.verify(path, finite=True) == tk.verify(path)


def test_the_number_of_threads_changes_no_digit(stats_of):
    tree, before = {"x": noise(3_300_000)}, tk.get_num_threads()
    try:
        found = [tk.set_num_threads(threads) or stats_of(tree) for threads in (1, 4)]
    finally:
        tk.set_num_threads(before)
    assert found[0] == found[1]


def test_finite_reads_a_file_once(weights):
    weights["big"][-1, -1] = 0
    progress = tk._native.Progress()
    tk.verify(saved(weights), finite=True, _progress=progress)
    assert progress.done == progress.total == sum(value.nbytes for value in weights.values())


def test_finite_looks_everywhere_but_in_python_floats(tmp_path):
    bad = torch.tensor([1, math.nan])
    tree = {"tie": bad, "state": [{"m": bad}], "sparse": bad.to_sparse(), "best": math.inf}
    torch.save(tree | {"array": np.array([np.inf]), "sound": torch.ones(2)}, tmp_path / "m.pt")
    assert tk.verify(tmp_path / "m.pt").has_checksums
    with pytest.raises(
        tk.CorruptCheckpointError, match=r"4 tensors: 'tie', 'state\.0\.m'"
    ) as caught:
        tk.verify(tmp_path / "m.pt", finite=True)
    assert list(caught.value.damaged) == ["tie", "state.0.m", "sparse.values", "array"]


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_damage_is_not_taken_for_values(dtype, tmp_path):
    tree = {"w": np.full(9, 7, dtype), "v": np.ones(9, "f4")}
    damaged = saved(tree).replace(tree["w"].tobytes(), b"\xff" * 36)
    (tmp_path / "m.pt").write_bytes(damaged)
    with pytest.raises(tk.ChecksumError) as caught:
        tk.verify(damaged, finite=True)
    assert list(caught.value.damaged) == ["w"]
    with pytest.raises(tk.ChecksumError, match="'w'"):
        piped("inspect", tmp_path / "m.pt", "--stats")


def test_finite_in_a_folder(tmp_path):
    tk.save({"w": np.ones(3)}, tmp_path / "model.safetensors")
    tk.save({"m": np.array([np.nan])}, tmp_path / "optimizer.pt")
    assert list(not_finite_in(tmp_path)) == ["optimizer.pt: m"]


def test_the_command_verifies_several_sources(tmp_path):
    tk.save({"w": np.ones(3)}, tmp_path / "epoch=1.pt")
    tk.save({"w": np.array([np.nan])}, tmp_path / "nan.pt")
    done = run("verify", "epoch=1.pt", "nan.pt", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.endswith("all 2 sources passed\n")
    failed = run("verify", "gone", "nan.pt", "epoch=1.pt", "--finite", "--json", cwd=tmp_path)
    answer = json.loads(failed.stdout)
    assert failed.returncode == 2 and not answer["ok"] and failed.stderr.count("\n") == 2
    assert [(each["source"], each["ok"], each.get("damaged")) for each in answer["sources"]] == [
        ("gone", False, {}),
        ("nan.pt", False, {"w": "1 NaN in shape [1]"}),
        ("epoch=1.pt", True, None),
    ]
    alone = run("verify", "nan.pt", "--finite", cwd=tmp_path)
    assert (alone.returncode, alone.stdout) == (2, "not finite: w: 1 NaN in shape [1]\n")


def test_a_stray_setting_is_not_repeated(tmp_path):
    failed = run("verify", tmp_path, "secret=hunter2")
    assert failed.returncode == 2 and "hunter" not in failed.stdout + failed.stderr
