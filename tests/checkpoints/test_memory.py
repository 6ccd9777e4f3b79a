"""Tensors that are loaded together share pages, and one of them must not keep the rest alive."""

import numpy as np
import pytest
from checking import run_python

import tensorkeep as tk

MIB = 1 << 20

PRELUDE = """
import resource

def mapped():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

path = sys.argv[1]
tk.load(path, framework="numpy")
tk.empty_cache()
start = mapped()
"""


@pytest.fixture
def growth(tmp_path):
    """Runs code that keeps some of 128 tensors of 1 MiB, and says what it left mapped."""
    path = tmp_path / "model.pt"
    tk.save({index: np.full(MIB, index, np.uint8) for index in range(128)}, path, durable=False)

    return lambda code: int(run_python(PRELUDE + code + "print(mapped() - start)", path))


def test_empty_cache_returns_the_neighbours_of_a_kept_tensor(growth):
    code = """
kept = tk.load(path, framework="numpy")[5]
tk.empty_cache()
assert (kept == 5).all()
"""
    assert growth(code) < 16 * MIB


def test_keeping_one_tensor_of_each_load_does_not_pile_up_the_rest(growth):
    code = """
kept = [tk.load(path, framework="numpy")[index] for index in range(12)]
assert all((tensor == index).all() for index, tensor in enumerate(kept))
"""
    assert growth(code) < (128 + 12 * 2 + 16) * MIB


def test_the_last_tensor_takes_the_rest_of_its_pages_along(growth):
    code = """
for _ in range(12):
    kept = tk.load(path, framework="numpy")[5]
    tk.empty_cache()
del kept
tk.empty_cache()
"""
    assert growth(code) < 16 * MIB
