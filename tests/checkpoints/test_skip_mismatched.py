"""`load_into` with a new head."""

import pickle

import numpy as np
import pytest
import torch
from checking import saved

import tensorkeep as tk


def network(classes):
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, classes))


def test_a_new_head_is_left_alone_and_reported():
    old, new = network(10), network(2)
    head, source = new[1].weight.detach().clone(), saved({"model": old.state_dict()})
    with pytest.raises(tk.MismatchError, match="has shape"):
        tk.load_into(new, source, prefix="model", strict=False)
    result = tk.load_into(new, source, prefix="model", skip_mismatched=True)
    assert torch.equal(new[0].weight, old[0].weight) and torch.equal(new[1].weight, head)
    missing, unexpected = result
    assert (missing, unexpected) == result == ([], [])
    assert pickle.loads(pickle.dumps(result)).mismatched_keys == ["1.weight", "1.bias"]
    assert repr(result).endswith("unexpected_keys=[], mismatched_keys=['1.weight', '1.bias'])")


def test_other_misfits_are_still_errors():
    live = {"a": np.zeros(2), "b": np.zeros(2)}
    for tree in ({"a": np.ones(3)}, {"a": np.ones(3), "b": np.ones(2, complex)}):
        with pytest.raises(tk.MismatchError, match="'b'"):
            tk.load_into(live, saved(tree), skip_mismatched=True)
    assert tk.load_into(live, saved(live)).mismatched_keys == []


def test_a_tie_of_another_size_is_skipped_under_each_name():
    tied, old = torch.zeros(5, 2), torch.ones(4, 2)
    live = {"embed": tied, "head": tied}
    result = tk.load_into(live, saved({"embed": old, "head": old}), skip_mismatched=True)
    assert result.mismatched_keys == ["embed", "head"] and not tied.any()
