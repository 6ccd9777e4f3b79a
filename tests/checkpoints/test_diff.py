"""`diff` finds each difference, and none where there is none."""

import argparse
import collections
import datetime
import functools

import numpy as np
import pytest
import torch
from awkward import ramp
from checking import saved
from test_hidden_tensors import Box, Call, by_torch, converted, with_attribute

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


class Quiet:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Quiet"


class Tagged(torch.Tensor):
    pass


def shared(last):
    objects = [Quiet(1), Quiet(2)]
    return [*objects, objects[last]]


def cyclic(level):
    outer = [[]]
    outer[0].append([outer, outer[0]][level])
    return outer


def owned_set(value):
    owner = Quiet(None)
    owner.value = {Quiet((owner, value)), Quiet((owner, 0))}
    return owner


def with_version(version):
    state = torch.nn.BatchNorm1d(2).state_dict()
    state._metadata[""]["version"] = version
    return state


PAIRS = {
    "integer key": lambda: ({0: ramp(2)}, {"0": ramp(2)}),
    "key of a container": lambda: ({0: {"a": 1}}, {"0": {"a": 1}}),
    "dotted key": lambda: ({"a.b": 1}, {"a": {"b": 1}}),
    "dot elsewhere": lambda: ({"a": {"b.c": ramp(2)}}, {"a.b": {"c": ramp(2)}}),
    "module version": lambda: (with_version(1), with_version(2)),
    "None key": lambda: ({None: 1}, {"None": 1}),
    "swapped keys": lambda: ({0: 1, "0": 2}, {"0": 1, 0: 2}),
    "object key": lambda: ({Quiet(1): 1}, {Quiet(2): 1}),
    "list for dict": lambda: ([1], {"0": 1}),
    "list for tuple": lambda: ([1], (1,)),
    "namespace": lambda: (argparse.Namespace(a=1), {"a": 1}),
    "maxlen": lambda: (collections.deque([1], 2), collections.deque([1], 3)),
    "factory": lambda: tuple(collections.defaultdict(kind, a=1) for kind in (int, list)),
    "object array": lambda: (np.full((2, 3), None), np.full((3, 2), None)),
    "strings": lambda: (np.array(["a"] * 2000), np.array(["a"] * 999 + ["b"] + ["a"] * 1000)),
    "class": lambda: (np.float32, np.float64),
    "generator": lambda: (np.random.default_rng(1), np.random.default_rng(2)),
    "fold": lambda: (datetime.time(1), datetime.time(2)),
    "hidden by repr": lambda: (Quiet(1), Quiet(2)),
    "callable": lambda: (functools.partial(min, 1), functools.partial(max, 1)),
    "arguments": lambda: (Call(Box, (0, 0, 0, 0, [1])), Call(Box, (0, 0, 0, 0, [2]))),
    "setter": lambda: tuple(Call(Box, (), {"a": 1}, None, None, to) for to in (min, max)),
    "attribute": lambda: (with_attribute("a"), with_attribute("b")),
    "subclass": lambda: (ramp(2), ramp(2).as_subclass(Tagged)),
    "sparse": lambda: (ramp(2).to_sparse(), (-ramp(2)).to_sparse()),
    "quantized": lambda: tuple(
        torch.quantize_per_tensor(ramp(2) * scale, scale, 0, torch.qint8) for scale in (1.0, 2.0)
    ),
    "set of objects": lambda: tuple({Quiet(n) for n in (*range(20), last)} for last in (-1, -2)),
    "set of tensors": lambda: tuple({ramp(2) * n for n in (1, 2, 3, last)} for last in (4, 5)),
    "set of long integers": lambda: ({10**5000}, {10**5000 + 1}),
    "set in a cycle": lambda: (owned_set(1), owned_set(2)),
    "shared object": lambda: (shared(0), shared(1)),
    "cycle": lambda: (cyclic(0), cyclic(1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_difference_is_found(name):
    (a, b), (again, _) = ([by_torch({"x": value}) for value in PAIRS[name]()] for _ in "12")
    for options in ({}, {"trusted": [Quiet], "framework": "torch"}):
        found = tk.diff(a, b, **options)
        assert found and "x" in str(found)
        assert str(tk.diff(a, again, **options)) == "no differences"


def test_a_key_is_shown_with_its_type():
    assert str(tk.diff(saved({"s": {0: 1}}), saved({"s": {"0": 1}}))) == "~ s.0: key 0 -> '0'"


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_a_tree_equals_its_flat_form(format):
    nested = by_torch({"a": {0: with_attribute("note")}, "b": [ramp(2)], "c": {"d": ramp(3)}})
    assert not tk.diff(nested, converted(nested, format=format, drop_non_tensors=True))


def test_a_flat_format_has_only_text_keys():
    assert not tk.diff(saved({0: ramp(2)}), saved({"0": ramp(2)}, format="safetensors"))


def test_a_whole_model_equals_itself_in_another_protocol():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    model(ramp(3, 2)).sum().backward()
    state["optimizer"].step()
    assert not tk.diff(by_torch(state), by_torch(state, pickle_protocol=4))


def test_versions_count_only_where_both_sides_have_them():
    assert not tk.diff(saved(with_version(2)), saved(dict(with_version(2))))
    found = tk.diff(saved(with_version(2)), saved(with_version(1)))
    assert str(found) == "~ _metadata: version of '' 2 -> 1"


def test_nesting_is_shown():
    assert str(tk.diff(saved({"a.b": 1}), saved({"a": {"b": 1}}))) == "~ a: dotted keys -> dict"
