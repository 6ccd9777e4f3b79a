"""Every walk of a tree ends, and none depends on Python's recursion limit."""

import numpy as np
import pytest
from checking import saved

import tensorkeep as tk
from tensorkeep._values import names


def doubled(leaf, wrap=lambda value: [value, value]):
    for _ in range(60):
        leaf = wrap(leaf)
    return leaf


def nested(leaf, depth):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


@pytest.mark.parametrize(
    "tree", [doubled([np.ones(1)]), doubled({}, lambda value: {0: value, "b": value})]
)
def test_shared_references_end_a_conversion_to_dcp(tmp_path, tree):
    with pytest.raises(tk.LimitExceededError, match="shared references"):
        tk.convert(saved({"x": tree}), tmp_path / "out", format="dcp")
    assert not (tmp_path / "out").exists()


def test_a_list_without_tensors_stays_one_value_however_it_is_shared(tmp_path):
    cycle = [1]
    cycle.append(cycle)
    tk.save({"x": doubled([1]), "cycle": cycle}, tmp_path, format="dcp")
    loaded = tk.load(tmp_path)
    assert loaded["x"][0] is loaded["x"][1] and loaded["cycle"][1] is loaded["cycle"]


def test_dcp_refuses_cycles_and_depth(tmp_path):
    cycle = {"w": np.ones(1)}
    cycle["self"] = [cycle]
    for tree in (cycle, {"x": nested(np.ones(1), 5000)}):
        with pytest.raises(tk.UnsavableValueError, match="cycle, or is nested too deeply"):
            tk.save(tree, tmp_path, format="dcp")


def test_the_deepest_file_materializes():
    tree = tk.materialize_tensors(tk.lazy_load(saved(nested(np.ones(1), 950))))
    for _ in range(950):
        (tree,) = tree
    assert tree.tolist() == [1]


def test_fold_has_the_limits_of_walk():
    def count(node, _):
        return names.Branch(((item, None) for item in node), sum) if type(node) is list else 1

    assert names.fold(nested(0, 3000), None, count) == 1
    with pytest.raises(tk.LimitExceededError):
        names.fold(doubled(0), None, count)


def test_paths_keep_their_keys():
    found = names.walk_paths({0: {"a.b": [1.5]}}, lambda node: type(node) is float)
    assert list(found) == [((0, "a.b", 0), 1.5)]
