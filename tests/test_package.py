"""What importing the package does, and what it leaves for later."""

import functools
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkeep as tk
from tensorkeep import _native


def test_submodules_are_imported_on_first_use():
    program = """
import sys, tensorkeep as tk
assert not {"numpy", "torch", "click", "tensorkeep.transforms"} & set(sys.modules)
assert tk.transforms.FloatPack and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_listed_name_exists():
    assert [name for name in tk.__all__ if not hasattr(tk, name)] == []


def test_torch_arguments_lead_to_the_torch_module():
    with pytest.raises(TypeError, match=r"tensorkeep\.torch\.load"):
        tk.load(b"", map_location="cpu")


@pytest.mark.parametrize(("module", "name"), _native._python_names())
def test_every_name_that_rust_uses_exists(module, name):
    *owners, last = name.split(".")
    assert hasattr(functools.reduce(getattr, owners, importlib.import_module(module)), last)


def test_rust_imports_python_modules_only_through_its_table():
    sources = (Path(__file__).parents[1] / "rust/bindings/src").rglob("*.rs")
    by_string = re.compile(r'import\("tensorkeep|Imported::new\(')
    found = [path.name for path in sources if by_string.search(path.read_text())]
    assert found == ["python_names.rs"]


def test_a_torch_that_is_too_old_is_named():
    program = """
import io, numpy, pytest, torch
torch.__version__ = "2.6.0+cpu"
import tensorkeep as tk
tk.save({"a": numpy.ones(1)}, file := io.BytesIO())
assert tk.load(file.getvalue())["a"] == 1
for use in (
    "tk.torch", "tk.distributed", "tk.data", "import tensorkeep.safetensors.torch",
    "tk.load(file.getvalue(), framework='torch')", "tk.save(torch.ones(1), io.BytesIO())",
):
    with pytest.raises(ImportError, match="needs torch 2.7 or later, and this is torch 2.6.0"):
        exec(use)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
