"""What importing the package does, and what it leaves for later."""

import subprocess
import sys

import pytest

import tensorkeep as tk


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
