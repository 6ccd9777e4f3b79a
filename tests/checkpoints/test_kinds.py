"""Every kind of awkward checkpoint, and a corpus of real ones where there is one."""

import json
import os
import pathlib

import awkward
import pytest
import torch
from checking import assert_meets, assert_same, run_python

import tensorkeep as tk
import tensorkeep.torch as tkt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

READABLE = [name for name, (*_, mentions) in awkward.KINDS.items() if not mentions]
# torch cannot read these, or builds classes that stay Opaque here.
NO_ORACLE = {"whole_module", "uninstalled_config_classes", "legacy_whole_module"}
NO_ORACLE |= {"torchscript_archive", "legacy_python2_string"}
TORCH_READS = [
    name
    for name, (_, suffix, holds, _) in awkward.KINDS.items()
    if name in READABLE and name not in NO_ORACLE and not holds and suffix != awkward.ST
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return {name: awkward.write(name, folder) for name in awkward.KINDS}


@pytest.mark.parametrize("name", awkward.KINDS)
def test_gives_the_right_tensors_or_the_right_error(written, name):
    assert_meets(*written[name])


@pytest.mark.parametrize("name", TORCH_READS)
def test_gives_torchs_result(written, name, tmp_path):
    path, _ = written[name]
    expected = torch.load(path, map_location={"cuda:3": "cpu"}, weights_only=False)
    assert_same(tk.load(path, framework="torch"), expected)
    assert_same(tk.load(path, framework="torch", mmap=True), expected)
    assert_same(tk.materialize_tensors(tkt.lazy_load(path)), expected)
    tk.convert(path, tmp_path / "converted.pt")
    assert_same(torch.load(tmp_path / "converted.pt", weights_only=False), expected)
    tkt.save(expected, tmp_path / "saved.pt")
    assert_same(torch.load(tmp_path / "saved.pt", weights_only=False), expected)


@pytest.mark.parametrize("name", READABLE)
def test_survives_conversion(written, name, tmp_path):
    path, case = written[name]
    tk.convert(path, tmp_path / "copy.pt")
    assert_meets(tmp_path / "copy.pt", case)
    assert name == "torchscript_archive" or not tk.diff(path, tmp_path / "copy.pt")


def test_all_load_and_save_again_without_torch(written, tmp_path):
    code = """
        for index, path in enumerate(sys.argv[2:]):
            tk.save(tk.load(path), f"{sys.argv[1]}/{index}.pt")
    """
    run_python(code, tmp_path, *(written[name][0] for name in READABLE))
    for index, name in enumerate(READABLE):
        assert_meets(tmp_path / f"{index}.pt", written[name][1])


def corpus():
    folder = os.environ.get("TENSORKEEP_CORPUS")
    cases = json.loads(pathlib.Path(folder, "expected.json").read_text()) if folder else {}
    return [pytest.param(pathlib.Path(folder, name), case, id=name) for name, case in cases.items()]


@pytest.mark.parametrize(("path", "case"), corpus())
def test_corpus(path, case, tmp_path):
    assert_meets(path, case)
    if "tensors" in case:
        tk.load(path, framework="torch")
        tk.save(tk.load(path), tmp_path / "resaved.pt")
        assert_meets(tmp_path / "resaved.pt", case)
        tk.convert(path, tmp_path / "converted.pt")
        assert_meets(tmp_path / "converted.pt", case)


def test_a_wrapper_subclass_loads_without_torch(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    torch.save({"w": TwoTensor(torch.ones(2), torch.zeros(2))}, tmp_path / "a.pt")
    code = "print(tk.load(sys.argv[1])['w'].parts['a'])"
    assert run_python(code, tmp_path / "a.pt") == "[1. 1.]\n"
