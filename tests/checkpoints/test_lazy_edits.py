"""Edits of lazy tensors, and their assignment to modules."""

import operator

import pytest
import torch
from awkward import ramp
from checking import assert_same, saved, shares_memory

import tensorkeep as tk
import tensorkeep.torch as tkt

EDITS = [
    lambda t: t.add_(1),
    lambda t: t[0].zero_(),
    lambda t: t.requires_grad_(),
    lambda t: operator.iadd(t, 1),
    lambda t: operator.itruediv(t, t),
    lambda t: torch.add(ramp(2, 2), 1, out=t),
    lambda t: torch.relu_(t),
    lambda t: torch._foreach_mul_([t], 2),
    lambda t: torch.ops.aten.add_.Scalar(t, 1),
    lambda t: torch.nn.functional.relu(t, inplace=True),
    torch.nn.init.zeros_,
    torch.nn.init.normal_,
    torch.nn.init.xavier_uniform_,
    torch.nn.init.eye_,
    lambda t: t.data.mul_(2) is None,
    lambda t: t.data[0].zero_() is None,
    lambda t: operator.setitem(t.data, 0, 1),
    lambda t: t.detach().zero_() is None,
    lambda t: t.view(-1).zero_() is None,
    lambda t: torch.nn.init.ones_(t.data) is None,
]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_warns(edit):
    lazy = tkt.lazy_load(saved(ramp(2, 2)))
    with pytest.warns(UserWarning, match="does not edit a lazy tensor"):
        edit(lazy)
    assert_same(lazy.load(), ramp(2, 2))


@pytest.mark.filterwarnings("error")
def test_other_uses_do_not_warn():
    lazy, target = tkt.lazy_load(saved(ramp(2))), torch.zeros(2)
    target.copy_(lazy).add_(lazy.data)
    target += lazy
    torch.add(target, lazy.float().mul_(2), out=target)
    kept = lazy.data
    kept.mul_(5)
    assert_same(kept, target)
    del kept
    with torch.inference_mode():
        assert_same(lazy.detach(), ramp(2))


def network(device):
    with torch.device(device):
        layers = [torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)]
    layers[2].weight = layers[0].weight
    layers[0].bias.requires_grad_(False)
    return torch.nn.Sequential(*layers)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_assigning_gives_real_tensors(framework, keep_vars):
    source, target = network("cpu"), network("meta")
    lazy = tk.lazy_load(saved(source.state_dict(keep_vars=keep_vars)), framework=framework)
    target.load_state_dict(lazy, assign=True)
    assert_same(*(dict(net.state_dict(keep_vars=True)) for net in (target, source)))
    assert shares_memory(target[0].weight, target[2].weight)
    assert {type(value) for value in lazy.values()} == {tk.LazyTensor}
    assert_same(target(ramp(3, 2)), source(ramp(3, 2)))


def test_assigning_buffers_alone():
    source, target = (torch.nn.BatchNorm1d(2, affine=False, device=at) for at in ("cpu", "meta"))
    target.load_state_dict(tkt.lazy_load(saved(source.state_dict())), assign=True)
    assert_same(dict(target.named_buffers()), dict(source.named_buffers()))


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("keep_vars", [False, True])
def test_assigning_sparse_tensors(framework, keep_vars):
    def holder(values):
        module = torch.nn.Module()
        module.register_buffer("mask", values.to_sparse())
        module.weight = torch.nn.Parameter(values.to_sparse())
        return module

    source, target = holder(ramp(2, 2)), holder(torch.eye(2))
    lazy = tk.lazy_load(saved(source.state_dict(keep_vars=keep_vars)), framework=framework)
    target.load_state_dict(lazy, assign=True)
    assert (type(target.mask), type(target.weight)) == (torch.Tensor, torch.nn.Parameter)
    assert target.weight.requires_grad and type(lazy["weight"]) is tk.TensorParts
    for tensor in target.state_dict().values():
        assert_same(tensor.to_dense(), ramp(2, 2))


def test_assigning_a_wrapper_subclass():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    source = torch.nn.Sequential(torch.nn.Linear(64, 32))
    target = torch.nn.Sequential(torch.nn.Linear(64, 32, device="meta")).requires_grad_(False)
    quantize_(source, Float8WeightOnlyConfig())
    target.load_state_dict(tkt.lazy_load(saved(source.state_dict()), trusted="all"), assign=True)
    assert type(target[0].weight) is type(source[0].weight)
    assert torch.equal(target(ramp(2, 64)), source(ramp(2, 64)))


def test_assigning_to_a_recurrent_layer():
    source, target = torch.nn.LSTM(2, 2), torch.nn.LSTM(2, 2, device="meta")
    target.load_state_dict(tkt.lazy_load(saved(source.state_dict())), assign=True)
    assert all(map(operator.is_, target._flat_weights, target.parameters()))
    assert torch.equal(target(ramp(3, 2))[0], source(ramp(3, 2))[0])
