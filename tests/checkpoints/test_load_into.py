"""Reading straight into tensors that exist."""

import collections

import numpy as np
import pytest
import torch
from awkward import ramp
from checking import assert_same, saved

import tensorkeep as tk


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 2)
        self.norm = torch.nn.BatchNorm2d(3)
        self.embed, self.head = torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4, bias=False)
        self.head.weight = self.embed.weight
        self.extra = {"scale": torch.rand(1), "name": str(id(self))}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_a_module_is_filled_in_place_with_casts():
    source, target = Net(), Net().to(torch.bfloat16, memory_format=torch.channels_last)
    address = target.conv.weight.data_ptr()
    assert tk.load_into(target, saved({"net": source.state_dict(), "step": 1}), prefix="net") == (
        [],
        [],
    )
    assert_same(target.state_dict(), source.bfloat16().state_dict())
    assert target.conv.weight.data_ptr() == address


def test_a_tied_weight_needs_only_one_of_its_names():
    source, target = Net(), Net()
    state = source.state_dict()
    del state["head.weight"]
    tk.load_into(target, saved(state))
    assert_same(target.head.weight, source.head.weight)


def test_a_tree_of_arrays_with_any_strides():
    grid, storage = np.zeros((3, 8), np.float16), tk.FloatStorage(2)
    tree = {
        "a": [grid[:, ::2], np.zeros((4, 3)).T, torch.zeros(3, 8)[:, 1::2]],
        "s": storage,
        "lr": 1,
    }
    tk.load_into(tree, saved({"a": [ramp(3, 4)] * 3, "s": ramp(2)}, format="safetensors"))
    assert all(part.tolist() == ramp(3, 4).tolist() for part in tree["a"])
    assert not grid[:, 1::2].any() and storage.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"b": torch.zeros(3)}, r"'b' has shape \(2,\)"),
        ({}, "1 unexpected: 'b'"),
        ({"b": torch.zeros(2), "c": torch.zeros(1)}, "1 missing: 'c'"),
        ({"b": torch.empty(2, device="meta")}, "meta"),
        ({"b": torch.zeros(1).expand(2)}, "expanded"),
        ({"b": np.frombuffer(bytes(8), np.float32)}, "read-only"),
        ({"b": torch.empty(2, dtype=torch.bits8)}, "cannot be cast"),
    ],
)
def test_nothing_is_written_unless_everything_fits(second, words):
    first = torch.zeros(2)
    with pytest.raises(tk.MismatchError, match=words):
        tk.load_into({"a": first, **second}, saved({"a": ramp(2), "b": ramp(2)}))
    assert not first.any()


def test_not_strict():
    tree = {"a": torch.zeros(2), "c": torch.zeros(1)}
    assert tk.load_into(tree, saved({"a": ramp(2), "b": ramp(2)}), strict=False) == (["c"], ["b"])
    assert tree["a"].tolist() == [1, 2]


def test_damage_is_found_and_verify_finds_it_first():
    data = bytearray(saved({"w": torch.ones(10_000)}))
    data[20_000] ^= 1
    tree = {"w": torch.zeros(10_000)}
    with pytest.raises(tk.ChecksumError):
        tk.load_into(tree, data, verify=True)
    assert not tree["w"].any()
    with pytest.raises(tk.ChecksumError, match="'w'"):
        tk.load_into(tree, data)


def test_autograd_notices_the_write():
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    tk.load_into({"w": weight}, saved({"w": ramp(2)}))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


class Average:
    def __init__(self, value):
        self.weights = torch.full((2,), value)

    def state_dict(self):
        return {"weights": self.weights.clone()}

    def load_state_dict(self, state):
        self.weights = torch.as_tensor(state["weights"])


def test_other_stateful_objects_load_themselves():
    def training(value):
        net = torch.nn.LazyLinear(2) if value == 0 else torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(net.parameters(), lr=value)
        return {"net": net, "opt": optimizer, "average": Average(value)}

    source, target = training(1.0), training(0.0)
    source["net"](ramp(1, 3)).sum().backward()
    source["opt"].step()
    states = {name: part.state_dict() for name, part in source.items()}
    assert tk.load_into(target, saved(states)) == ([], [])
    assert_same({name: part.state_dict() for name, part in target.items()}, states)
    tk.load_into(average := Average(0.0), saved(states), prefix="average")
    assert average.weights.tolist() == [1, 1]


Moments = collections.namedtuple("Moments", "mean variance")


def test_named_tuples_fit_their_own_checkpoints():
    tk.load_into(moments := Moments(np.zeros(1), np.zeros(2)), saved(Moments(ramp(1), ramp(2))))
    assert moments.variance.tolist() == [1, 2]


def test_an_imaginary_part_is_not_dropped():
    with pytest.raises(tk.MismatchError, match="cannot be cast"):
        tk.load_into([torch.zeros(1)], saved([torch.tensor([1j])]))


def test_a_misfit_that_is_only_a_prefix_says_what_to_try():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(tk.MismatchError, match=r"try prefix='run\.model'"):
        tk.load_into(layer, saved({"run": {"model": layer.state_dict()}}), prefix="run")
    with pytest.raises(tk.MismatchError, match="try loading into its part 'body'"):
        tk.load_into({"body": layer}, saved(layer.state_dict()))
    with pytest.raises(tk.MismatchError, match="destination: 2 missing"):
        tk.load_into(layer, saved({"other": layer.weight}))


def tied_pair(tie=lambda weight: weight):
    first = torch.zeros(2, 2)
    return {"other": torch.zeros(1), "a": first, "b": tie(first)}


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_a_tie_takes_equal_values_only(format):
    values = torch.tensor([[1.0, 2], [3, torch.nan]])
    for tie in (lambda weight: weight, torch.t, torch.detach):
        state = {"other": ramp(1), "a": values, "b": tie(values).clone()}
        tk.load_into(tree := tied_pair(tie), saved(state, format=format))
        torch.testing.assert_close(tree, state, equal_nan=True)

        state["b"] = tie(values).t().clone()
        with pytest.raises(tk.MismatchError, match="'a' and 'b' are tied"):
            tk.load_into(tree := tied_pair(tie), saved(state, format=format), strict=False)
        assert not any(tensor.any() for tensor in tree.values())


def test_two_parts_of_one_saved_storage_are_no_tie():
    array, both = np.zeros(2), ramp(4)
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.load_into([array, array[:]], saved([both[:2], both[2:]]))


def test_a_prefix_that_matches_nothing_warns():
    layer = torch.nn.Linear(2, 2)
    data = saved({"model": layer.state_dict()})
    with pytest.warns(UserWarning, match="prefix='modle'"):
        assert tk.load_into(layer, data, prefix="modle", strict=False) == (["weight", "bias"], [])
    with pytest.raises(tk.MismatchError, match="2 missing"):
        tk.load_into(layer, data, prefix="modle")


def test_an_optimizer_of_other_parameters_is_refused_before_any_write():
    layer = torch.nn.Linear(2, 2)
    state = {"w": ramp(2), "opt": torch.optim.SGD([layer.weight]).state_dict()}
    with pytest.raises(tk.MismatchError, match=r"groups of \[1\] parameters, not of \[2\]"):
        tk.load_into(
            tree := {"w": torch.zeros(2), "opt": torch.optim.SGD(layer.parameters())}, saved(state)
        )
    assert not tree["w"].any()


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_is_compared_in_the_destination_s_dtype(order):
    exact = ramp(3, 3) / 7
    data = saved([exact, exact.bfloat16()][::order])
    tk.load_into([weight := torch.zeros(3, 3, dtype=torch.bfloat16), weight], data)
    assert torch.equal(weight, exact.bfloat16())
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.load_into([weight, weight], saved([exact + 1, exact.bfloat16()]))
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.load_into([wide := torch.zeros(3, 3), wide], data)
