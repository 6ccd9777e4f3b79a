"""Expanded views from a worker: they cost no memory, and behave as dense ones do."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.data import StatefulDataLoader

pytestmark = pytest.mark.usefixtures("forking")


def through_a_worker(values):
    (batch,) = StatefulDataLoader([0], num_workers=1, collate_fn=lambda _: values)
    return batch


def test_an_expanded_tensor_arrives_expanded_and_reading_leaves_it_so():
    base = torch.arange(24.0).view(2, 1, 3, 4)
    views = [
        base.expand(2, 5000, 3, 4),
        base.expand(2, 5000, 3, 4).permute(3, 1, 0, 2),
        base[..., ::2].bfloat16().expand(7, 2, 5000, 3, 2),
        base[..., ::3].expand(2, 5000, 3, 2),
    ]
    for view, expected in zip(through_a_worker(views), views, strict=True):
        assert torch.equal(view, expected) and view[1][-1].tolist() == expected[1][-1].tolist()
        assert type(view * 2) is type(torch.cat([view, view])) is torch.Tensor
        torch.empty(view.shape).copy_(view)
        first = (0,) * view.dim()
        assert (f"{view[first]:.1f}", repr(view)) == ("0.0", repr(expected))
        assert view.untyped_storage().nbytes() <= 24 * 4


def test_views_larger_than_any_memory_arrive():
    tensor, array = through_a_worker(
        [torch.ones(()).expand(1 << 44), np.broadcast_to(np.arange(6)[::-1], (1 << 40, 6))]
    )
    assert (tensor.shape, tensor.stride(), tensor[-1].item()) == ((1 << 44,), (0,), 1)
    assert (array.shape, array[-1].tolist()) == ((1 << 40, 6), [5, 4, 3, 2, 1, 0])
    assert not array.flags.writeable


class Other(torch.Tensor):
    pass


def in_inference_mode(x):
    with torch.inference_mode():
        x[0].add_(1)
    return x.mul_(2)


def through_an_earlier_view(x):
    row, cell = x[2], x[1:][1][3]
    x.mul_(2)
    row += 1
    return cell


def with_a_gradient(x):
    weight = torch.ones(()).requires_grad_()
    (x * weight).sum().backward()
    x.requires_grad = True
    x.sum().backward()
    return x.grad + weight.grad


USES = [
    lambda x: x.add_(1),
    lambda x: x.__imul__(2),
    lambda x: x.__itruediv__(2),
    lambda x: x.__setitem__((0, 1), -1) or x,
    lambda x: x[1].zero_(),
    lambda x: x[1][2:].fill_(7),
    lambda x: next(iter(x)).zero_(),
    lambda x: x.T[:, 0].zero_(),
    lambda x: x.data[0].zero_(),
    lambda x: x.detach()[0].zero_(),
    lambda x: x.view(-1)[:3].zero_(),
    lambda x: x.reshape(-1)[:3].zero_(),
    lambda x: x.contiguous()[0].zero_(),
    lambda x: x.to("cpu")[0].zero_(),
    lambda x: torch.from_numpy(x.numpy())[0].zero_(),
    lambda x: torch.from_numpy(np.asarray(x))[0].zero_(),
    lambda x: torch.from_dlpack(x)[0].zero_(),
    lambda x: torch.add(x, 1, out=x),
    lambda x: torch.nn.functional.hardtanh(x, inplace=True),
    lambda x: torch.nn.init.constant_(x, 3),
    lambda x: torch.ops.aten.add_.Tensor(x, 1),
    lambda x: torch._foreach_add_([x], 1)[0],
    lambda x: torch.nn.Parameter(x).detach(),
    lambda x: copy.deepcopy(x).add_(1),
    lambda x: pickle.loads(pickle.dumps(x)).add_(1),
    lambda x: x + torch.ones(()).as_subclass(Other),
    in_inference_mode,
    through_an_earlier_view,
    with_a_gradient,
]


@pytest.mark.parametrize("rows", [3, 5000])
def test_an_expanded_tensor_does_what_a_dense_one_does(rows):
    views = [torch.arange(8.0).expand(rows, 8) for _ in USES]
    for number, (use, view) in enumerate(zip(USES, through_a_worker(views), strict=True)):
        dense = views[number].contiguous()
        result, expected = use(view), use(dense)
        assert type(result) is type(expected), number
        assert torch.equal(result, expected) and torch.equal(view, dense), number


@pytest.mark.parametrize("name", ["batch.pt", "batch.safetensors"])
def test_an_expanded_tensor_is_saved_as_a_plain_one(name, tmp_path):
    expected = torch.arange(8.0).expand(5000, 8)
    tk.save({"batch": through_a_worker(expected)}, tmp_path / name)
    loaded = tk.load(tmp_path / name, framework="torch")["batch"]
    assert type(loaded) is torch.Tensor and torch.equal(loaded, expected)


def test_a_compiled_function_can_write_to_an_expanded_tensor():
    compiled = torch.compile(lambda x: x[0].add_(1), backend="eager")
    compiled(view := through_a_worker(torch.zeros(8).expand(5000, 8)))
    assert view.sum() == 8


@pytest.mark.parametrize("rows", [3, 5000])
def test_a_broadcast_array_can_be_written_to(rows):
    array = through_a_worker(np.broadcast_to(np.arange(8)[::-1], (rows, 8)))
    array[0] += 1
    assert array[:, 0].tolist() == [8] + [7] * (rows - 1)
