"""The tolerances, the selection and the relative changes of `diff`."""

import io
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from checking import saved
from commanding import as_json, on_terminal, piped
from test_cli import run

import tensorkeep as tk


def diff(a, b, **options):
    return tk.diff(saved(a), saved(b), **options)


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "i1", "i4", "i8"])
@pytest.mark.parametrize(("rtol", "atol"), [(0, 0), (0.05, 0), (0, 1.5), (0.02, 0.5)])
def test_the_figures_are_those_of_numpy(dtype, rtol, atol):
    a = noise(5003) * 20 + (1j * noise(5003, 2) if dtype == "c8" else 0)
    a, b = a.astype(dtype), (a + noise(5003, 1)).astype(dtype)
    change = diff({"w": a}, {"w": b}, rtol=rtol, atol=atol).changed["w"]
    a, b = a.astype("c16"), b.astype("c16")
    assert change.differing_elements == (~np.isclose(a, b, rtol, atol)).sum()
    assert change.max_abs_difference == pytest.approx(abs(a - b).max())
    assert change.relative_change == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), 1e-12)


@pytest.mark.parametrize("position", [0, 400_000, -1])
@pytest.mark.parametrize("source", [bytes, io.BytesIO])
def test_equal_blocks_count_toward_the_norm(position, source):
    a = noise(800_000)
    b = a.copy()
    b[position] += 3
    change = tk.diff(source(saved({"w": a})), saved({"w": b})).changed["w"]
    assert change.relative_change == pytest.approx(3 / np.linalg.norm(a), 1e-12)


@pytest.mark.parametrize("scale", [1e307, 1e170, 1e-170, 1e-305])
def test_the_relative_change_does_not_depend_on_the_scale(scale):
    a = noise(3000) * scale
    assert diff([a], [a * 1.25]).changed["0"].relative_change == pytest.approx(0.25)


def test_values_that_are_not_finite():
    odd = np.array([np.nan, np.inf, -np.inf, 0.0, 4.0])
    close = np.array([-np.nan, np.inf, -np.inf, -0.0, 4.5])
    assert diff([odd], [close]).changed["0"].differing_elements == 3
    assert not diff([odd], [close], atol=0.5)
    assert diff([odd], [close], atol=0.1).changed["0"].relative_change == 0.125
    assert diff([odd], [np.roll(odd, 1)], rtol=1e9, atol=1e9).changed["0"].differing_elements == 4


def test_a_tolerance_is_for_numbers_alone():
    a = {"loss": 1.0, "scalar": np.float32(1), "step": 100, "best": 1.0, "w": np.ones(2, "f4")}
    b = {"loss": 1.001, "scalar": np.float32(1.001), "step": 101, "best": math.inf}
    found = diff(a, b | {"w": np.ones(2, "f2")}, rtol=0.1)
    assert list(found.changed) == ["step", "best", "w"]
    assert found.changed["w"].description == "dtype float32 -> float16"


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1", None])
def test_a_bad_tolerance(value):
    with pytest.raises((ValueError, TypeError), match="atol must be"):
        diff({}, {}, atol=value)


@pytest.fixture
def pair(tmp_path):
    ones = np.ones(4)
    a = {"step": 1, "slight": ones * 100, "same": ones, "far": ones, "zero": ones * 0, "nan": ones}
    b = a | {"step": 2, "slight": ones * 101, "far": ones * 1.5, "zero": ones, "nan": ones * np.nan}
    tk.save(a | {"old": 1}, tmp_path / "a.pt")
    tk.save(b | {"new": ones}, tmp_path / "b.pt")
    return tmp_path / "a.pt", tmp_path / "b.pt"


def test_the_largest_change_comes_first(pair):
    changed = tk.diff(*pair).changed
    assert list(changed) == ["nan", "zero", "far", "slight", "step"]
    assert [c.relative_change for c in changed.values()][1:] == [math.inf, 0.5, 0.01, None]


def test_results_still_unpack_and_pickle(pair):
    found = pickle.loads(pickle.dumps(tk.diff(*pair)))
    only_in_a, only_in_b, changed = found
    assert (only_in_a, only_in_b) == (["old"], ["new"])
    assert changed["far"] == ("4 of 4 elements differ, by up to 0.5", 4, 0.5)
    assert changed["far"].relative_change == 0.5


def test_select(pair):
    assert tk.diff(*pair, select="same") == ([], [], {})
    found = tk.diff(*pair, select=["s*", "new"])
    assert (found.only_in_a, found.only_in_b, list(found.changed)) == (
        [],
        ["new"],
        ["slight", "step"],
    )
    assert list(tk.diff(*pair, select=lambda name: name == "far").changed) == ["far"]
    for nothing in ("typo", ["same", "typo"], [], lambda name: False):
        with pytest.raises(tk.MismatchError, match="no name matches"):
            tk.diff(*pair, select=nothing)


def test_select_applies_to_the_form_of_a_tree():
    a, b = {"x": [1], "y": [1]}, {"x": (1,), "y": (1,)}
    assert list(diff(a, b, select="y").changed) == ["y"]


def test_what_is_not_selected_is_not_read():
    tree = {"w": np.full(9, 7.0), "v": np.ones(9)}
    damaged = saved(tree).replace(tree["w"].tobytes(), bytes(72))
    assert not tk.diff(damaged, saved(tree), select="v")


def test_the_command(pair):
    lines = piped("diff", *pair).splitlines()
    assert "~ far: 4 of 4 elements differ, by up to 0.5 (relative change 0.5)" in lines
    assert lines[-1] == "4 of 5 tensors changed, and 1 other value; 1 only in A; 1 only in B"
    changed = as_json("diff", *pair)["changed"]
    assert [c["relative_change"] for c in changed.values()] == ["nan", "inf", 0.5, 0.01, None]
    close = run("diff", *pair, "--select", "slight", "--rtol", "0.005", "--atol", "0.5")
    assert (close.returncode, close.stdout) == (0, "no differences beyond the tolerance\n")


def test_a_terminal_gets_the_largest_changes(tmp_path):
    tk.save({f"w{n}": np.ones(2) for n in range(30)}, tmp_path / "a.pt")
    tk.save({f"w{n}": np.ones(2) + n for n in range(30)}, tmp_path / "b.pt")
    lines = on_terminal("diff", "a.pt", "b.pt", cwd=tmp_path).splitlines()
    assert lines[1].split()[:3] == ["~", "w29", "2,900%"]
    assert lines[-3:] == ["  … 9 more (--all)", "", "29 of 30 tensors changed"]
    assert on_terminal("diff", "a.pt", "b.pt", "--all", cwd=tmp_path).count("~") == 29
