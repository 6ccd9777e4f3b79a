"""`average`, beside the same sums in torch."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from checking import assert_same, run_python, saved
from click.testing import CliRunner

import tensorkeep as tk
from tensorkeep._cli.commands import tensorkeep
from tensorkeep.transforms import Encrypt, FloatPack
from torch_features import rounded_once

MIB = 1 << 20


def noise(seed, *shape, dtype=torch.float32):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=wide).to(dtype)


def mean(tensors, weights=None, dtype=None):
    weights = weights or [1] * len(tensors)
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    total = sum(t.to(wide) * (w / sum(weights)) for t, w in zip(tensors, weights, strict=True))
    return rounded_once(total, dtype or tensors[-1].dtype)


@pytest.fixture
def average(tmp_path):
    def run(trees, name="mean.pt", **options):
        sources = [tree if isinstance(tree, bytes) else saved(tree) for tree in trees]
        tk.average(sources, tmp_path / name, **options)
        return tk.load(tmp_path / name, framework="torch", trusted="all")

    return run


@pytest.mark.parametrize(
    "name",
    ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"],
)
def test_every_dtype_is_summed_wide_and_rounded_once(average, name):
    tensors = [noise(seed, 301, 523, dtype=getattr(torch, name)) for seed in range(5)]
    weights = [1, 2, 3, 4, 7]
    found = average([{"w": tensor} for tensor in tensors], weights=weights)
    assert_same(found, {"w": mean(tensors, weights)})


def test_the_mean_of_equal_values_is_that_value(average):
    edges = torch.tensor([torch.finfo(torch.float32).max, -0.0, 1e-45, float("inf")])
    tree = {"w": noise(0, 1000), "edges": edges, "half": torch.tensor([65504.0]).half()}
    tree |= {"empty": torch.empty(0, 3), "scalar": torch.tensor(0.1)}
    assert_same(average([tree] * 7), tree)


def test_a_cast_starts_from_the_wide_mean(average):
    tensors = [noise(seed, 100, dtype=torch.bfloat16) for seed in range(3)]
    trees = [{"a": tensor, "b": tensor.clone()} for tensor in tensors]
    found = average(trees, dtype="float32", keep_dtype="b")
    assert_same(found, {"a": mean(tensors, dtype=torch.float32), "b": mean(tensors)})
    with pytest.warns(UserWarning, match="infinite in 'w'"):
        average([{"w": torch.tensor([1e6])}] * 2, dtype="float16")


@pytest.mark.parametrize(
    ("first", "wide"), [(torch.float16, torch.float32), (torch.float64, torch.float64)]
)
def test_differing_dtypes_give_a_wide_one(average, first, wide):
    tensors = [noise(0, 9, dtype=first), noise(1, 9, dtype=torch.bfloat16)]
    assert_same(average(tensors), mean(tensors, dtype=wide))


def test_all_else_comes_from_the_last_source(average):
    def tree(n):
        rest = {"count": torch.tensor(n), "mask": torch.tensor([n > 1]), "lr": n / 10, "epoch": n}
        return {"model": [torch.nn.Parameter(torch.full((2,), float(n)))], **rest}

    assert_same(average([tree(1), tree(3)]), tree(3) | {"model": tree(2)["model"]})


def test_a_weight_of_zero_leaves_its_source_out(average):
    trees = [{"w": noise(0, 3), "n": torch.tensor(1)}, {"w": torch.full((3,), torch.nan)}]
    trees[1]["n"] = torch.tensor(2)
    assert_same(average(trees, weights=np.array([2, 0])), trees[1] | {"w": trees[0]["w"]})


@pytest.mark.parametrize("trusted", [(), "all"])
def test_pickled_modules(average, trusted):
    models = [torch.nn.Linear(3, 2) for _ in range(2)]
    found = average([{"ema": model} for model in models], trusted=trusted)["ema"]
    assert_same(found.weight.data, mean([model.weight.data for model in models]))


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_arrays(tmp_path, protocol):
    def source(value):
        array = np.full((2, 3), value, order="F")
        array.flags.writeable = protocol == 2
        return pickle.dumps({"a": array, "b": array, "n": np.array([int(value)])}, protocol)

    tk.average([source(1.0), source(4.0)], tmp_path / "m.pt")
    found = tk.load(tmp_path / "m.pt")
    assert (found["a"] == 2.5).all() and (found["b"] == 2.5).all() and found["n"] == 4


def test_ties_stay(average):
    tensors = [noise(seed, 4, 3) for seed in range(2)]
    found = average([{"a": t, "same": t, "view": t.detach(), "flipped": t.t()} for t in tensors])
    assert len({tensor.data_ptr() for tensor in found.values()}) == 1
    assert_same(found["flipped"], mean(tensors).t())


def test_a_tie_that_one_source_lacks_is_undone(average):
    a, b, tied = (noise(seed, 4) for seed in range(3))
    expected = {"a": mean([a, tied]), "b": mean([b, tied])}
    for last in ({"a": tied, "b": tied}, {"a": tied, "b": tied.detach()}):
        assert_same(average([{"a": a, "b": b}, last]), expected)
        assert_same(average([last, {"a": a, "b": b}]), expected)
    with pytest.raises(tk.MismatchError, match="tie"):
        average([(a, b), (tied, tied)])


VIEWS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.t().contiguous().t(),
    "gapped": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "inside": lambda t: torch.cat([t, t])[len(t) :],
}


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
@pytest.mark.parametrize("last", VIEWS)
def test_strided_views(tmp_path, name, last):
    tensors = [noise(seed, 900, 1001) for seed in range(5)]
    sources = [tmp_path / f"{number}.pt" for number in range(5)]
    for source, tensor, view in zip(sources, tensors, [*VIEWS, last], strict=True):
        torch.save({"w": VIEWS[view](tensor), "row": tensor[0].expand(3, -1)}, source)
    tk.average(sources, tmp_path / name)
    found = tk.load(tmp_path / name, framework="torch")
    assert_same(found, {"w": mean(tensors), "row": mean(tensors)[0].expand(3, -1)})


def test_a_transposed_source_of_several_blocks(average):
    tensors = [noise(seed, 2100, 1600) for seed in range(2)]
    assert_same(average([VIEWS["transposed"](tensors[0]), tensors[1]]), mean(tensors))


TARGETS = {
    "m.safetensors": {},
    "m.tk": {"transforms": [FloatPack()]},
    "set": {"max_shard_size": 500},
    "dcp": {"format": "dcp"},
    "delta.tk": {"base": None},
}


@pytest.mark.parametrize("name", TARGETS)
def test_any_format_on_either_side(tmp_path, name):
    def options_for(kind):
        return {"base": tmp_path / "m.safetensors"} if "base" in TARGETS[kind] else TARGETS[kind]

    trees = [{"a": noise(n, 100), "b": noise(-n, 9, 9), "n": torch.tensor(n)} for n in range(5)]
    for tree, kind in zip(trees, TARGETS, strict=True):
        tk.save(tree, tmp_path / kind, **options_for(kind))
    tk.average([tmp_path / kind for kind in TARGETS], tmp_path / f"to-{name}", **options_for(name))
    expected = trees[-1] | {key: mean([tree[key] for tree in trees]) for key in "ab"}
    assert_same(dict(tk.load(tmp_path / f"to-{name}", framework="torch")), expected)


def test_the_edits_apply_to_every_source(average):
    first = {"model": {"module.w": torch.ones(2), "head": torch.ones(5), "old": torch.ones(1)}}
    last = {"model": {"module.w": torch.zeros(2), "head": torch.ones(7)}, "opt": torch.ones(1)}
    edits = {"prefix": "model", "exclude": ["head", "old"], "rename": {r"^module\.": ""}}
    assert_same(average([first, last], **edits), {"w": torch.full((2,), 0.5)})


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"w": torch.ones(2)}, "'n' is missing"),
        ({"w": torch.ones(2), "n": torch.tensor(1), "x": torch.ones(1)}, "'x' is not in the other"),
        ({"w": torch.ones(1, 2), "n": torch.tensor(1)}, r"'w' has shape \(1, 2\), and \(2,\)"),
        ({"w": torch.ones(2), "n": torch.tensor([1, 2])}, "'n' has shape"),
        ({"w": torch.ones(2).int(), "n": torch.tensor(1)}, "'w' is not floating-point"),
        ({"w": torch.ones(2), "n": torch.tensor(1.0)}, "'n' is floating-point"),
        ({"w": torch.ones(2, device="meta"), "n": torch.tensor(1)}, "'w' is a meta tensor"),
        ({"w": torch.ones(2).to_sparse(), "n": torch.tensor(1)}, "'w' is sparse or packed"),
    ],
)
def test_a_misfit_names_its_source(tmp_path, other, words):
    torch.save(other, source := tmp_path / "other.pt")
    with pytest.raises(tk.MismatchError, match=f"other.pt: .*{words}"):
        tk.average([source, saved({"w": torch.ones(2), "n": torch.tensor(1)})], tmp_path / "m.pt")
    assert list(tmp_path.iterdir()) == [source]


def test_sparse_tensors_are_refused(average):
    with pytest.raises(tk.MismatchError, match="cannot be averaged: 's'"):
        average([{"s": torch.eye(2).to_sparse()}] * 2)


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantize_per)")
def test_quantized_tensors_come_whole_from_the_last_source(average):
    scales, zeros = torch.tensor([0.1, 0.2]), torch.zeros(2, dtype=torch.long)
    trees = [
        {"q": torch.quantize_per_channel(noise(n, 2, 3), scales * n, zeros, 0, torch.qint8)}
        for n in (1, 2)
    ]
    with pytest.warns(UserWarning, match="taken from the last source: 'q'"):
        assert_same(average(trees), trees[1])


@pytest.mark.parametrize(
    "weights", [[1], [1, 2, 3], [0, 0], [2, -1], [1, np.nan], [1, np.inf], ["1", "2"], [1, None]]
)
def test_bad_weights(average, weights):
    with pytest.raises((ValueError, TypeError), match="weights"):
        average([torch.ones(1)] * 2, weights=weights)


@pytest.mark.parametrize("scale", [1e308, 5e-324])
def test_only_the_ratio_of_the_weights_counts(average, scale):
    assert average([torch.ones(1), torch.zeros(1)], weights=[scale, scale]) == 0.5


@pytest.mark.parametrize("sources", [[], "a.pt", b"PK", {"a.pt", "b.pt"}])
def test_sources_must_be_a_list(tmp_path, sources):
    with pytest.raises((ValueError, TypeError), match="source"):
        tk.average(sources, tmp_path / "m.pt")


@pytest.mark.parametrize("name", ["m.pt", *TARGETS])
def test_damage_in_any_source_is_named_and_nothing_is_written(tmp_path, name):
    tree = {"a": noise(0, 50), "b": torch.full((50,), 1.5), "c": noise(1, 50)}
    damaged = saved(tree).replace(tree["b"].numpy().tobytes(), bytes(200))
    (tmp_path / "bad.pt").write_bytes(damaged)
    tk.save(tree, good := tmp_path / "good.pt")
    options = {"base": good} if "base" in TARGETS.get(name, ()) else TARGETS.get(name, {})
    with pytest.raises(tk.ChecksumError, match=r"bad\.pt: tensor 'b'"):
        tk.average([tmp_path / "bad.pt", good], tmp_path / name, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.pt", "good.pt"]


def test_encrypted_sources_and_a_target_that_is_one_of_them(tmp_path):
    key, paths = bytes(range(32)), [tmp_path / "a.tk", tmp_path / "b.tk"]
    for value, path in enumerate(paths):
        tk.save({"w": np.full(3, value, "f4")}, path, transforms=[Encrypt(key)])
    tk.average(paths, paths[0], key=key)
    assert tk.load(paths[0])["w"].tolist() == [0.5] * 3


def test_the_command(tmp_path):
    def command(*args):
        return CliRunner().invoke(tensorkeep, ["average", *map(str, args)])

    steps = [tmp_path / f"step-{step}.pt" for step in (8, 9, 10)]
    for value, step in enumerate(steps):
        tk.save({"model": {"w": np.full(2, value, "f4")}}, step)
    flags = [target := tmp_path / "m.safetensors", "--weights", "1,1,2", "--prefix", "model"]
    assert command(*steps, *flags, "--dry-run").stdout == "model.w -> w: float32 [2]\n"
    assert not target.exists()
    assert json.loads(command(*steps, *flags, "--json").stdout)["bytes"] == target.stat().st_size
    assert tk.load(target)["w"].tolist() == [1.25, 1.25]
    assert "--weights takes" in command(*steps, target, "--weights", "a").stderr
    assert "name the target last" in command(*steps).stderr
    assert tk.load(steps[-1])["model"]["w"].tolist() == [2, 2]


def deflated(tree, path):
    tk.save(tree, path, durable=False)
    with zipfile.ZipFile(path) as plain:
        members = {name: plain.read(name) for name in plain.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for name, content in members.items():
            packed.writestr(name, content)


@pytest.mark.parametrize("kind", ["large", "compressed", "deflated"])
def test_memory_is_bounded_at_any_size_and_count_without_torch(tmp_path, kind):
    source, count = tmp_path / ("a.tk" if kind == "compressed" else "a.pt"), 12
    tree = {number: np.ones(MIB // 4, "f4") for number in range(32)}
    if kind == "large":
        tk.save({0: np.broadcast_to(np.float32(1), 75 * MIB)}, source, durable=False)
        count = 2
    elif kind == "compressed":
        tk.save(tree, source, transforms=[FloatPack()], durable=False)
    else:
        deflated(tree, source)
    program = """
        def peak():
            lines = open("/proc/self/status")
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
        before = peak()
        tk.average([sys.argv[1]] * int(sys.argv[2]), "/dev/null", dtype="float16")
        print(peak() - before)
    """
    assert int(run_python(program, source, count)) < 128 * MIB
    source.unlink()


@pytest.mark.parametrize(
    "names", [["base.pt", "tuned.pt"], ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]]
)
def test_a_forgotten_target_costs_no_source(tmp_path, names):
    paths = [str(tmp_path / name) for name in names]
    for value, path in enumerate(paths):
        tk.save({"w": np.full(2, value, "f4")}, path, durable=False)
    assert "name the target last" in CliRunner().invoke(tensorkeep, ["average", *paths]).stderr
    assert tk.load(paths[-1])["w"][0] == len(paths) - 1


@pytest.mark.parametrize(
    ("codes", "dtype", "scales"),
    [
        ("qweight", "i4", "scales"),
        ("weight", "i1", "weight_scale"),
        ("weight", "u1", "weight.absmax"),
    ],
)
def test_weights_that_are_codes_beside_scales_get_a_warning(tmp_path, codes, dtype, scales):
    state = {f"fc.{codes}": np.ones((2, 2), dtype), f"fc.{scales}": np.ones(2, "f4")}
    state |= {"fc.index": np.ones((2, 2), "i4"), "other.weight": np.ones((2, 2), "i1")}
    tk.save(state, source := tmp_path / "a.safetensors", durable=False)
    with pytest.warns(UserWarning, match=f"codes and scales: 'fc.{codes}'$"):
        tk.average([source, source], tmp_path / "mean.pt", durable=False)
