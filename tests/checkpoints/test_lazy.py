"""Lazy tensors, and the functions over trees of them."""

import collections
import dataclasses
import gc
import io
import os
import pickle
import signal
import threading
import time
import zipfile

import fsspec
import numpy as np
import pytest
import torch
from awkward import members, ramp, rezip
from checking import CountingFile, assert_same, saved, shares_memory
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorkeep as tk
import tensorkeep.torch as tkt

CUBE = np.arange(7 * 50 * 3, dtype=np.int32).reshape(7, 50, 3)
CUBES = tk.lazy_load(saved([CUBE, CUBE.transpose(1, 2, 0)]))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.booleans())
def test_slices_match_numpy(data, permuted):
    lazy, array = CUBES[permuted], CUBE.transpose(1, 2, 0) if permuted else CUBE
    for _ in range(2):
        index = data.draw(basic_indices(array.shape, allow_newaxis=True))
        lazy, array = lazy[index], array[index]
        assert lazy.shape == array.shape and lazy.tobytes() == array.tobytes()
        assert np.array_equal(np.asarray(lazy), array)


def test_other_indices():
    assert np.array_equal(CUBES[0][[2, 0], 1], CUBE[[2, 0], 1])
    for index in (7, (0, 0, 0, 0), (..., ...)):
        with pytest.raises(IndexError):
            CUBES[0][index]


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_only_the_needed_bytes_are_read(format):
    file = CountingFile(saved({"w": ramp(1000, 1000)}, format=format))
    lazy = tk.lazy_load(file)["w"]
    assert file.bytes_read < 5000
    for index in (np.s_[5], np.s_[10:20], np.s_[:, 100:110], np.s_[::100, ::500]):
        file.bytes_read = 0
        values = lazy[index].load()
        assert np.array_equal(values, ramp(1000, 1000)[index])
        assert file.bytes_read <= values.nbytes + 100


def test_what_is_verified(tmp_path):
    data = bytearray(saved({"w": np.zeros((1000, 100)).T}))
    data[700_000] ^= 1
    (path := tmp_path / "m.pt").write_bytes(data)
    lazy = tk.lazy_load(path)["w"]
    checked = [lazy.load, lazy.tobytes, lambda: tk.load(path, mmap=True, verify=True)]
    for read in [*checked, tk.lazy_load(path, verify=True)["w"][0].load]:
        with pytest.raises(tk.ChecksumError, match=r"m\.pt: tensor 'w'"):
            read()
    assert not lazy[:, 0].load().any()
    assert tk.load(path, verify=False)["w"].any() and tk.load(path, mmap=True)["w"].any()


def test_metadata_and_exports():
    tree = {
        "p": torch.nn.Parameter(ramp(2, 3, dtype=torch.bfloat16)),
        "m": torch.empty(2, device="meta"),
    }
    lazy = tk.lazy_load(saved(tree))
    p = lazy["p"]
    assert (p.shape, p.dtype, p.ndim, p.nbytes, p.requires_grad) == (
        (2, 3),
        tk.bfloat16,
        2,
        12,
        True,
    )
    assert (str(p.device), p.has_data, lazy["m"].has_data) == ("cpu", True, False)
    assert_same(p.to_torch(), tree["p"])
    assert_same(torch.from_dlpack(p[:, 1:]), tree["p"].data[:, 1:])
    assert np.array_equal(np.from_dlpack(CUBES[1]), CUBE.transpose(1, 2, 0))
    assert np.array_equal(pickle.loads(pickle.dumps(CUBES[0])), CUBE)
    with pytest.raises(ValueError, match="meta"):
        lazy["m"].tobytes()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_torch_takes_lazy_tensors(framework):
    source, target = (
        torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)) for _ in "ab"
    )
    lazy = tk.lazy_load(saved(source.state_dict()), framework=framework)
    target.load_state_dict(lazy)
    assert_same(target.state_dict(), source.state_dict())
    weight = source[0].weight.data
    assert_same(torch.cat([lazy["0.weight"], lazy["0.weight"]]), torch.cat([weight, weight]))
    assert_same(lazy["0.weight"].to(torch.float16), weight.half())


def test_torch_attributes_load_and_forward():
    file = CountingFile(saved(ramp(2, 3)))
    lazy = tkt.lazy_load(file)
    file.bytes_read = 0
    assert_same([lazy.shape, lazy.dtype, lazy.size(1)], [torch.Size([2, 3]), torch.float32, 3])
    assert file.bytes_read == 0
    assert_same([lazy.t().contiguous(), 1 - lazy], [ramp(2, 3).t(), 1 - ramp(2, 3)])


def open_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def test_the_file_is_open_while_a_leaf_lives(tmp_path):
    tk.save({"w": ramp(3)}, path := tmp_path / "m.pt")
    before = open_descriptors()
    with tk.open(path) as checkpoint:
        leaf = checkpoint.tensors["w"]
    tk.save({"w": -ramp(3)}, path)
    assert leaf.load().tolist() == [1, 2, 3]
    del leaf
    assert open_descriptors() == before
    with pytest.raises(ValueError, match="closed"):
        _ = checkpoint.tree


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_rewrite_in_place_is_an_error(tmp_path, suffix):
    tk.save({"w": ramp(300)}, path := tmp_path / f"m{suffix}")
    os.utime(path, (0, 0))
    leaf = tk.lazy_load(path)["w"]
    path.write_bytes(saved({"w": -ramp(300)}, format=tk.open(path).format))
    with pytest.raises(tk.CorruptCheckpointError, match="modified"):
        leaf[:2].load()


def test_fsspec_files():
    with fsspec.open("memory://tensorkeep/m.pt", "wb") as file:
        tk.save({"w": ramp(3)}, file)
    with fsspec.open("memory://tensorkeep/m.pt", "rb") as file:
        assert tk.lazy_load(file)["w"][1:].load().tolist() == [2, 3]


def test_a_file_objects_error_comes_through():
    class Flaky(CountingFile):
        def read(self, size=-1):
            if self.bytes_read > 600:
                raise ConnectionResetError("gone")
            return super().read(size)

    with pytest.raises(ConnectionResetError, match="gone"):
        tk.load(Flaky(saved(ramp(1000))))


def test_materialize_goes_through_containers():
    @dataclasses.dataclass(frozen=True)
    class Holder:
        value: object

    base = ramp(4)
    lazy = tkt.lazy_load(saved({"a": base, "b": base[1:]}))
    untouched = [object()]
    pair = collections.namedtuple("Pair", "x y")(lazy["a"], untouched)
    result = tk.materialize_tensors(
        {"pair": pair, "holder": Holder([(lazy["b"],)]), "a": lazy["a"]}
    )
    assert_same(result["holder"].value, [(base[1:],)])
    assert result["pair"].x is result["a"] and result["pair"].y is untouched
    assert shares_memory(result["a"], result["holder"].value[0][0])
    assert isinstance(pair.x, tk.LazyTensor)


def test_move_state_into():
    net, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer, fresh = torch.optim.Adam(net.parameters()), torch.optim.Adam(other.parameters())
    net(ramp(1, 2)).sum().backward()
    optimizer.step()
    source = tkt.lazy_load(
        saved({"net": net.state_dict(), "opt": optimizer.state_dict(), "step": 3, "rest": 1})
    )
    destination = {"net": other, "opt": fresh, "step": 0}
    tk.move_state_into(source, destination, keys={"net", "opt", "step", "absent"})
    assert (source, destination["step"]) == ({"rest": 1}, 3)
    assert_same(
        [other.state_dict(), fresh.state_dict()], [net.state_dict(), optimizer.state_dict()]
    )


def exit_code_in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_plain_file_object_is_as_good_as_its_path(tmp_path):
    (path := tmp_path / "m").write_bytes(b"junk" + saved({"w": ramp(300)}, format="safetensors"))
    os.utime(path, (0, 0))
    with path.open("rb") as file:
        file.seek(4)
        leaf = tk.lazy_load(file)["w"]
    assert exit_code_in_child(lambda: leaf[7].load() == 8) == 0
    path.write_bytes(path.read_bytes())
    with pytest.raises(tk.CorruptCheckpointError, match="modified"):
        leaf.load()


def test_another_file_object_refuses_to_share_its_offset_with_a_child():
    leaf = tk.lazy_load(io.BufferedReader(io.BytesIO(saved(ramp(3)))))
    assert exit_code_in_child(lambda: leaf.load().any()) == 2
    assert leaf.load().tolist() == [1, 2, 3]


def test_a_fork_during_a_decode_does_not_hang_the_child(tmp_path):
    values = torch.rand(3_000_000)
    rezip(path := tmp_path / "m.pt", members(values), zipfile.ZIP_DEFLATED)
    leaf = tk.lazy_load(path)
    reader = threading.Thread(target=leaf.load)
    reader.start()
    time.sleep(0.01)
    assert exit_code_in_child(lambda: leaf[-1].load() == values[-1].item()) == 0
    reader.join()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_move_state_into_gives_torch_objects_torch_values(framework):
    source, target = (
        torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 2)))
        for _ in "ab"
    )
    lazy = tkt.lazy_load(saved({"net": source.state_dict()}))
    tk.move_state_into(lazy, {"net": target})
    assert_same(target(ramp(1, 2)), source(ramp(1, 2)))

    weight = torch.nn.Parameter(ramp(2))
    weight.grad = ramp(2)
    stepped, fresh = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    stepped.step()
    lazy = tk.lazy_load(saved({"opt": stepped.state_dict()}), framework=framework)
    tk.move_state_into(lazy, {"opt": fresh})
    assert_same(fresh.state_dict(), stepped.state_dict())
