"""`convert`'s options that pick, rename and spare tensors."""

import argparse
import json
import pickle
import re
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from awkward import ramp
from checking import assert_same, saved
from click.testing import CliRunner

import tensorkeep as tk
from tensorkeep._cli.commands import tensorkeep

WEIGHTS = {"module.fc.weight": ramp(2, 3) / 3, "module.norm.weight": ramp(3) / 7, "head": ramp(1)}
TREE = {
    "state_dict": WEIGHTS,
    "state_dict_ema": {"head": ramp(1) + 1},
    "optimizer": {"state": {0: {"m": ramp(2)}}, "param_groups": [{"lr": 0.1}]},
    "args": argparse.Namespace(lr=0.1),
}
SOURCE = saved(TREE)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "m.safetensors"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {name: name for name in WEIGHTS}),
        ({"prefix": "state_dict.module."}, {k[7:]: k for k in WEIGHTS if k != "head"}),
        ({"select": "head"}, {"head": "head"}),
        ({"exclude": "module"}, {"head": "head"}),
        ({"exclude": lambda name: "." in name}, {"head": "head"}),
        ({"select": "module", "exclude": ["*.fc", "head"]}, {"module.norm.weight": None}),
        (
            {"select": "*.fc", "rename": {r"^module\.": "", r"^(\w+)\.weight": r"\1.w"}},
            {"fc.w": "module.fc.weight"},
        ),
        ({"select": "head", "rename": [(re.compile("HE", re.I), "le")]}, {"lead": "head"}),
        ({"select": "head", "rename": str.upper}, {"HEAD": "head"}),
    ],
)
def test_the_names(target, options, expected):
    with warnings.catch_warnings(action="error"):
        tk.convert(SOURCE, target, **{"prefix": "state_dict", **options})
    found = safetensors.torch.load_file(target)
    assert found.keys() == expected.keys()
    for new, old in expected.items():
        assert_same(found[new], WEIGHTS[old or new])


def test_a_prefix_keeps_the_dict_that_it_names(tmp_path):
    tk.convert(SOURCE, tmp_path / "m.pt", prefix="optimizer")
    assert_same(torch.load(tmp_path / "m.pt"), TREE["optimizer"])
    tk.convert(saved({"a": {"b": ramp(1)}, "a.c": ramp(2)}), tmp_path / "m.pt", prefix="a")
    assert_same(torch.load(tmp_path / "m.pt"), {"b": ramp(1), "c": ramp(2)})


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_a_prefix_takes_the_weights_out_of_a_pickled_module(tmp_path, name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    tk.convert(saved({"ema": model}), tmp_path / name, prefix="ema")
    torch.testing.assert_close(tk.load(tmp_path / name, framework="torch"), model.state_dict())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"prefix": "state"}, tk.MismatchError, "prefix='state'.*'state_dict'"),
        ({"prefix": "state_dict", "select": "state_dict"}, tk.MismatchError, "no tensor matches"),
        ({"exclude": "*"}, tk.MismatchError, "no tensor would be left"),
        ({"rename": {"_ema": ""}}, tk.MismatchError, "'state_dict_ema.head' would both be named"),
        ({"rename": lambda name: "x"}, tk.MismatchError, "collide"),
        ({"rename": {".*": ""}}, tk.MismatchError, "without a name"),
        ({"rename": lambda name: None}, TypeError, "gave None"),
        ({"rename": {"(": ""}}, ValueError, "cannot rename"),
        ({"rename": {"a": r"\2"}}, ValueError, "cannot rename"),
        ({"rename": "ab"}, TypeError, "rename takes"),
        ({"exclude": 3}, TypeError, "exclude takes"),
        ({"prefix": ["a"]}, TypeError, "prefix must be text"),
    ],
)
def test_a_bad_edit_writes_nothing(target, options, error, words):
    with pytest.raises(error, match=words):
        tk.convert(SOURCE, target, **options)
    assert not list(target.parent.iterdir())


@pytest.mark.parametrize(
    "options",
    [{"exclude": ["head", "typo"]}, {"rename": {"typo": ""}}, {"keep_dtype": ["head", "typo"]}],
)
def test_a_pattern_that_matches_nothing_is_reported(target, options):
    [option] = options
    with pytest.warns(UserWarning, match=f"{option}: no tensor's name matches 'typo'$") as w:
        tk.convert(SOURCE, target, prefix="state_dict", **options)
    assert w[0].filename == __file__ and target.exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.safetensors", {}),
        ("m.safetensors", {"max_shard_size": 10}),
        ("m.pt", {}),
        ("m.tk", {}),
        ("m", {"format": "dcp"}),
    ],
)
@pytest.mark.parametrize("pattern", ["*.norm", "ln"])
def test_keep_dtype_takes_the_old_or_the_new_name(tmp_path, name, options, pattern):
    edits = {"prefix": "state_dict", "rename": {"module.norm": "ln"}, "keep_dtype": pattern}
    tk.convert(SOURCE, tmp_path / name, dtype="bfloat16", **edits, **options)
    found = tk.load(tmp_path / name, framework="torch")
    assert_same(found["ln.weight"], WEIGHTS["module.norm.weight"])
    assert_same(found["module.fc.weight"], WEIGHTS["module.fc.weight"].bfloat16())


@pytest.mark.parametrize("trusted", [(), "all"])
def test_keep_dtype_keeps_the_tree_and_its_ties(tmp_path, trusted):
    tied, shared, module = ramp(2, 3) / 3, ramp(4) / 3, torch.nn.Linear(2, 2)
    tree = {"a": tied, "b": tied.t(), "c": shared[:2], "d": shared[2:], "step": 7, "m": module}
    options = {"dtype": "float16", "keep_dtype": ["a", "c", "m.bias"], "trusted": trusted}
    tk.convert(saved(tree), tmp_path / "m.pt", **options)
    found = torch.load(tmp_path / "m.pt", weights_only=False)
    assert found["a"].data_ptr() == found["b"].data_ptr()
    built = found.pop("m")
    assert (built.weight.dtype, built.bias.dtype) == (torch.float16, torch.float32)
    del tree["m"]
    assert_same(found, tree | {"d": tree["d"].half()})


def test_keep_dtype_spares_pickled_arrays(target):
    source = pickle.dumps({"a": np.ones(2), "b": np.ones(2)})
    tk.convert(source, target, dtype="float16", keep_dtype="a")
    assert {name: array.dtype for name, array in tk.load(target).items()} == {"a": "f8", "b": "f2"}


def command(*args):
    return CliRunner().invoke(tensorkeep, list(map(str, args)))


def test_each_edit_is_a_flag(target):
    (source := target.with_name("last.ckpt")).write_bytes(SOURCE)
    flags = ["--prefix", "state_dict", "--exclude", "head", "--exclude", "typo", "--dtype", "bf16"]
    flags += ["--rename", r"^module\.(?=fc)=", "--keep-dtype", "*.norm"]
    shown = command("convert", source, target, *flags, "--dry-run")
    assert shown.stdout.splitlines() == [
        "state_dict.module.fc.weight -> fc.weight: bfloat16 [2, 3]",
        "state_dict.module.norm.weight -> module.norm.weight: float32 [3]",
    ]
    assert "tensorkeep: warning: exclude: no tensor's name matches 'typo'" in shown.stderr
    planned = json.loads(command("convert", source, target, *flags, "--dry-run", "--json").stdout)
    assert not target.exists()
    done = json.loads(command("convert", source, target, *flags, "--json").stdout)
    assert list(done) == ["source", "target", "bytes", "seconds"]
    assert {t["name"]: t["dtype"] for t in planned["tensors"]} == {
        name: tensor.dtype.name for name, tensor in tk.open(target).tensors.items()
    }


def test_a_dry_run_finds_what_the_target_cannot_hold(target):
    (source := target.with_name("last.ckpt")).write_bytes(SOURCE)
    refused = command("convert", source, target, "--dry-run").exception
    assert isinstance(refused, tk.UnsavableValueError)


@pytest.mark.parametrize("name", ["convert", "average"])
def test_the_help_has_examples(name):
    assert f"  tensorkeep {name} " in command(name, "--help").stdout.partition("Examples:")[2]


def test_an_empty_pattern_is_refused(tmp_path):
    with pytest.raises(ValueError, match="adds a prefix"):
        tk.convert(tmp_path / "a.pt", tmp_path / "b.pt", rename={"": "model."})
