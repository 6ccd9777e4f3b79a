"""Tensors in unusual places, and saved in unusual ways."""

import collections
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from awkward import ramp
from checking import assert_same, saved, torch_load

import tensorkeep as tk
import tensorkeep.torch as tkt
from tensorkeep._cli.outline import outline
from tensorkeep._values import contents

pytestmark = pytest.mark.filterwarnings("ignore")


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def by_torch(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


def converted(data, **options):
    tk.convert(data, stream := io.BytesIO(), **options)
    return stream.getvalue()


def from_numpy(array, dtype, grad=False):
    return Call(torch._utils._rebuild_device_tensor_from_numpy, (array, dtype, "xla:0", grad))


CUBE = np.arange(24, dtype="f4").reshape(2, 3, 4)
ON_DEVICES = [
    from_numpy(CUBE, torch.bfloat16, True),
    from_numpy(np.asfortranarray(CUBE), torch.float32),
    from_numpy(CUBE.transpose(1, 2, 0), torch.float16),
    from_numpy(np.array(True), torch.bool),
    from_numpy(np.zeros((0, 2), "i8"), torch.int64),
    from_numpy(CUBE.astype("c8"), torch.complex64),
    *(
        Call(torch._utils._rebuild_device_tensor_from_cpu_tensor, (ramp(2, 3), dtype, "hpu", True))
        for dtype in (torch.float32, torch.bfloat16)
    ),
]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("call", ON_DEVICES)
def test_a_devices_tensor_is_a_tensor(call, protocol):
    data = by_torch({"w": call}, pickle_protocol=protocol)
    expected = torch_load(data, weights_only=False, map_location="cpu")
    assert_same(tkt.load(data), expected)
    assert_same(tkt.load(data, map_location="cpu"), expected)
    assert_same(tk.open(data).tensors["w"].to_torch(), expected["w"])
    assert_same(torch_load(converted(data)), expected)
    assert not tk.diff(data, by_torch(expected)) and tk.verify(data).has_checksums
    if expected["w"].is_floating_point():
        assert tk.load(data, dtype="float64")["w"].tolist() == expected["w"].tolist()
        assert torch_load(converted(data, dtype="float64"))["w"].dtype == torch.float64


def test_a_devices_tensor_keeps_its_attributes_and_byte_order():
    function, args = from_numpy(CUBE.astype(">f4"), torch.bfloat16).reduced
    call = Call(torch._tensor._rebuild_from_type_v2, (function, torch.Tensor, args, {"note": 1}))
    found = tkt.load(by_torch(call))
    assert (found.dtype, found.note, found.tolist()) == (torch.bfloat16, 1, CUBE.tolist())


@pytest.mark.parametrize("mmap", [False, True])
def test_each_read_of_a_devices_tensor_is_a_copy(mmap, tmp_path):
    torch.save([from_numpy(CUBE, torch.float32) for _ in "ab"], path := tmp_path / "m.pt")
    first, second = tk.load(path, mmap=mmap)
    lazy = tk.lazy_load(path)[0]
    first[:] = lazy.load()[:] = 0
    assert second.tolist() == lazy.load().tolist() == CUBE.tolist()


def test_one_array_cannot_become_countless_tensors():
    array = np.zeros(1 << 16, "f4")
    with pytest.raises(tk.LimitExceededError):
        tk.open(pickle.dumps([from_numpy(array, torch.float32) for _ in range(100)]))


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    from torch.distributed._shard import sharded_tensor as st

    def make(values):
        shard = st.Shard(values, st.ShardMetadata([0, 0], [3, 2], "rank:0/cpu"))
        return by_torch({"w": st.init_from_local_shards([shard], 3, 2)})

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    yield make
    dist.destroy_process_group()


def test_the_shards_of_a_sharded_tensor(sharded):
    data = sharded(ramp(3, 2))
    ((name, shard),) = tk.open(data).tensors.items()
    assert_same(shard.to_torch(), ramp(3, 2))
    assert_same(tkt.load(converted(data, select=name, format="safetensors")), {name: ramp(3, 2)})
    assert not tk.diff(data, converted(data))
    assert tk.diff(data, sharded(-ramp(3, 2))).changed[name].differing_elements == 6
    for half in (converted(data, dtype="float16"), saved(tk.load(data, dtype="float16"))):
        found = torch_load(half, weights_only=False)["w"]
        assert found.dtype == found.metadata().tensor_properties.dtype == torch.float16
        assert_same(found.local_shards()[0].tensor, ramp(3, 2).half())


class Box:
    pass


def with_attribute(value):
    tensor = torch.zeros(1)
    tensor.extra = value
    return tensor


def with_metadata(value):
    state = collections.OrderedDict()
    state._metadata = {"": value}
    return state


PLACES = {
    "key": lambda t: {t: 1},
    "in a key": lambda t: {(0, t): 1},
    "set": lambda t: {t},
    "state": lambda t: Call(Box, (), t),
    "args": lambda t: Call(Box, ([t],)),
    "setter": lambda t: Call(Box, (), t, None, None, setattr),
    "in an attribute": lambda t: with_attribute({"deep": [t]}),
    "metadata": with_metadata,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_tensor_is_found_wherever_it_is(place):
    data, other = (by_torch({"x": PLACES[place](ramp(7) * sign)}) for sign in (1, -1))
    tree = tk.lazy_load(data)
    (name,) = [name for name, t in contents.lazy_tensors(tree).items() if t.shape == (7,)]
    assert "float32 [7]" in "".join(outline(tree))
    flat = converted(data, drop_non_tensors=True, format="safetensors")
    assert_same(tkt.load(flat)[name], ramp(7))
    assert tk.diff(data, other) and not tk.diff(data, converted(data))
