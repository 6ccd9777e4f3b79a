"""The command line, and the comparison behind its `diff`."""

import argparse
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from awkward import ramp
from checking import assert_same, saved

import tensorkeep as tk

WITHOUT_TORCH = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('tensorkeep')"


def run(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *map(str, args)], text=True, **options
    )


@pytest.fixture
def source(tmp_path):
    tree = {"model": {"w": ramp(300, 4) / 3}, "args": argparse.Namespace(lr=0.1)}
    torch.save(tree, tmp_path / "m.pt")
    return tmp_path / "m.pt"


def test_convert(source):
    target = source.with_suffix(".safetensors")
    refused = run("convert", source, target)
    assert refused.returncode == 2 and refused.stderr.count("\n") == 1
    assert "args.lr" in refused.stderr and "--drop-non-tensors" in refused.stderr
    done = run("convert", source, target, "--dtype", "bfloat16", "--drop-non-tensors", "--json")
    assert json.loads(done.stdout)["bytes"] == target.stat().st_size
    assert_same(safetensors.torch.load_file(target), {"model.w": (ramp(300, 4) / 3).bfloat16()})


def test_a_terminal_gets_a_progress_bar(source):
    controller, terminal = pty.openpty()
    done = run("convert", source, source, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    shown = os.read(controller, 1 << 16).decode()
    os.close(controller), os.close(terminal)
    assert done.returncode == 0 and "converting" in shown and "━" in shown


def test_inspect(source):
    text = run("inspect", source).stdout
    assert "w: float32 [300, 4]  4.8 kB" in text and "argparse.Namespace" in text
    found = json.loads(run("inspect", source, "--json").stdout)
    assert found["tensors"] == {"model.w": {"dtype": "float32", "shape": [300, 4], "nbytes": 4800}}


def test_verify(source):
    assert "match their checksums" in run("verify", source).stdout
    source.write_bytes(source.read_bytes().replace(np.float32(2).tobytes(), b"oops"))
    failed = run("verify", source, "--json")
    assert failed.returncode == 2 and list(json.loads(failed.stdout)["damaged"]) == ["model.w"]


def test_diff(source, tmp_path):
    tk.convert(source, other := tmp_path / "half.pt", dtype="float16")
    assert run("diff", source, source).returncode == 0
    found = run("diff", source, other, "--json")
    assert found.returncode == 1 and list(json.loads(found.stdout)["changed"]) == ["model.w"]


@pytest.mark.parametrize(
    "command", ["convert gone x", "inspect gone", "verify gone", "diff gone x"]
)
def test_a_failure_is_json_too(command, tmp_path):
    failed = run(*command.split(), "--json", cwd=tmp_path)
    answer = json.loads(failed.stdout)
    assert failed.returncode == 2 and not answer["ok"] and "gone: No such file" in answer["error"]


def test_a_compressed_target_reports_its_own_size(tmp_path):
    tk.save({"w": np.zeros(1 << 20, "f4")}, tmp_path / "zeros.pt")
    done = run("convert", "zeros.pt", "zeros.tk", "--compress", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["bytes"] == (tmp_path / "zeros.tk").stat().st_size < 1 << 20


def test_what_diff_reports():
    nan = torch.tensor([float("nan")])
    a = {
        "same": nan,
        "t": ramp(2, 3),
        "values": ramp(600_000),
        "shape": ramp(2),
        "lr": 1,
        "gone": 1,
    }
    b = a | {
        "t": ramp(2, 3).t().contiguous().t(),
        "values": ramp(600_000),
        "shape": ramp(3),
        "lr": 1.0,
        "new": 1,
    }
    b["values"][[0, -1]] += torch.tensor([0.5, 2])
    del b["gone"]
    found = tk.diff(saved(a), saved(b))
    assert (found.only_in_a, found.only_in_b, list(found.changed)) == (
        ["gone"],
        ["new"],
        ["values", "shape", "lr"],
    )
    assert found.changed["values"][1:] == (2, 2.0)


def test_names_cannot_send_escape_codes(tmp_path):
    name = "\x1b[2J\x9b\u202e"
    tk.save(
        {name: ramp(2), "note": name, "x": {name: 1}}, a := tmp_path / "a.pt", metadata={name: name}
    )
    tk.save({}, b := tmp_path / "b.pt")
    for args in (["inspect", a], ["diff", a, b], ["convert", a, tmp_path / "c.safetensors"]):
        result = run(*args)
        shown = result.stdout + result.stderr
        assert shown and not set(shown) & set("\x1b\x9b\u202e")


@pytest.mark.parametrize("args", [["inspect", "absent.pt"], ["convert", "only-one"], ["nonsense"]])
def test_a_failure_is_one_line(args):
    failed = run(*args)
    assert failed.returncode == 2 and failed.stderr.count("\n") == 1


def test_diff_sees_large_integers_and_empty_containers():
    found = tk.diff(
        saved({"n": torch.tensor(2**60), "e": {}}), saved({"n": torch.tensor(2**60 + 1)})
    )
    assert (found.only_in_a, found.changed["n"].max_abs_difference) == (["e"], 1)


def test_a_foreign_suffix_is_refused(source):
    assert "--format" in run("convert", source, source.with_suffix(".gguf")).stderr
