"""`tensorkeep.safetensors` gives the results and the bytes of the safetensors package."""

import inspect
import subprocess
import sys
import uuid

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors as real
import safetensors.flax
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
import tensorkeep.safetensors as ours
import tensorkeep.safetensors.flax
import tensorkeep.safetensors.numpy
import tensorkeep.safetensors.torch

assert safetensors is real and tensorkeep is tk

COMMON = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
NARROW = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
NAMES = ["z", "a.10", "a.9", "é", "\U0001f600", "\uffff", 'q"\\\n\x7f', ""]
FRAMEWORKS = {"torch": "pt", "numpy": "np", "flax": "flax"}


def sample(module):
    values = np.arange(24).reshape(2, 3, 4)
    arrays = {name: values.astype(name) for name in COMMON.split()}
    arrays |= {name: np.full(3, index, "f4") for index, name in enumerate(NAMES)}
    arrays |= {"scalar": np.array(2.5, "f4"), "empty": np.ones((0, 2), "i2")}
    if module != "torch":
        return arrays if module == "numpy" else {k: jnp.asarray(v) for k, v in arrays.items()}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for name in [*NARROW.split(), "float4_e2m1fn_x2"]:
        if hasattr(torch, name):
            tensors[name] = torch.arange(8, dtype=torch.uint8).view(getattr(torch, name))
    return tensors


def described(array):
    if isinstance(array, torch.Tensor):
        data = array.contiguous().reshape(-1).view(torch.uint8).tolist() if array.numel() else []
    else:
        data = np.asarray(array).tobytes()
    return type(array), array.dtype, array.shape, data


def all_described(arrays):
    return {name: described(array) for name, array in arrays.items()}


@pytest.fixture(params=FRAMEWORKS)
def module(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("metadata", [None, {}, {"format": "é\n"}])
@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.tk", "a", "a.safetensors.index.json"])
def test_the_same_bytes_under_any_name(module, metadata, name, tmp_path):
    expected = getattr(real, module).save(sample(module), metadata)
    assert getattr(ours, module).save(sample(module), metadata) == expected
    getattr(ours, module).save_file(sample(module), tmp_path / name, metadata)
    assert (tmp_path / name).read_bytes() == expected
    assert [file.name for file in tmp_path.iterdir()] == [name]
    with ours.safe_open(tmp_path / name, FRAMEWORKS[module]) as file:
        assert file.metadata() == metadata


def test_no_tensors(path):
    assert ours.numpy.save({}) == real.numpy.save({})
    ours.numpy.save_file({}, path, {})
    assert real.numpy.load_file(path) == ours.numpy.load_file(path) == {}


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_the_same_tensors(module, backend, path):
    getattr(real, module).save_file(sample(module), path)
    expected = getattr(real, module).load_file(path)
    loaded = getattr(ours, module).load_file(path, backend=backend)
    assert list(loaded) == list(expected)
    assert all_described(loaded) == all_described(expected)
    assert all_described(getattr(ours, module).load(path.read_bytes())) == all_described(expected)


@pytest.mark.parametrize("writer", [real.numpy.save_file, tk.save])
def test_safe_open(module, writer, path):
    writer({k: v for k, v in sample("numpy").items() if v.size}, path, metadata={"format": "np"})
    with (
        ours.safe_open(path, FRAMEWORKS[module]) as a,
        real.safe_open(path, FRAMEWORKS[module]) as b,
    ):
        assert (a.keys(), a.offset_keys(), a.metadata()) == (
            b.keys(),
            b.offset_keys(),
            b.metadata(),
        )
        for name in b.offset_keys():
            assert described(a.get_tensor(name)) == described(b.get_tensor(name))
            assert a.get_slice(name).get_shape() == b.get_slice(name).get_shape()
            assert a.get_slice(name).get_dtype() == b.get_slice(name).get_dtype()
        part, expected = a.get_slice("int64"), b.get_slice("int64")
        with pytest.raises(ours.SafetensorError, match="does not contain tensor 'absent'"):
            a.get_tensor("absent")
    at = np.s_
    indices = [
        at[:],
        at[...],
        0,
        -1,
        (1, 2, 3),
        at[:, 1:],
        at[..., ::2],
        at[1, :, 1:3],
        (),
    ]
    if module == "torch":
        indices += [None, at[-1:], [1, 0], at[1:99], at[2:1], torch.tensor([1]), at[:, None, 0]]
    for index in indices:
        assert described(part[index]) == described(expected[index]), index
    with pytest.raises(IndexError if module == "torch" else ours.SafetensorError):
        part[5]
    with pytest.raises(ours.SafetensorError, match="closed"):
        a.keys()


def test_a_loaded_tensor_is_its_own(path):
    ours.torch.save_file({"a": torch.zeros(4)}, path)
    with ours.safe_open(path, "pt") as file:
        tensor = file.get_tensor("a").add_(1)
        assert file.get_tensor("a").tolist() == file.get_slice("a")[:].tolist() == [0] * 4
    ours.torch.save_file({"a": tensor * 2}, path)
    assert tensor.tolist() == [1] * 4
    assert ours.numpy.load_file(path)["a"].flags.writeable


@pytest.mark.parametrize("module", FRAMEWORKS)
def test_tensors_that_are_read_ahead(module, path):
    tensors = {f"{index:02}": torch.full([3], index, dtype=torch.int32) for index in range(40)}
    tensors["large"] = torch.arange(10_000, dtype=torch.int32)
    # NumPy has no such dtype, which must not keep it from the other tensors.
    unread = {"packed": sample("torch").get("float4_e2m1fn_x2", torch.ones(1))}
    ours.torch.save_file(tensors | unread, path)
    with ours.safe_open(path, FRAMEWORKS[module], backend="pread") as file:
        first = file.get_tensor("39")
        for name, tensor in tensors.items():
            found = file.get_tensor(name)
            assert type(found) is type(first) and found.tolist() == tensor.tolist()
            found += 1
            assert file.get_tensor(name).tolist() == tensor.tolist()


def test_many_tensors_take_few_mappings(path):
    ours.torch.save_file({str(index): torch.tensor([index]) for index in range(500)}, path)
    with ours.safe_open(path, "pt") as file:
        tensors = [file.get_tensor(str(index)).add_(1) for index in range(500)]
        assert file.get_tensor("99").item() == 99
    assert torch.cat(tensors).tolist() == list(range(1, 501))
    with open("/proc/self/maps") as mappings:
        assert mappings.read().count(str(path)) < 20


def test_arrays_that_are_not_row_major_or_native_keep_their_values():
    values = np.arange(6, dtype="i4").reshape(2, 3)
    arrays = {"t": values.T, "big": values.astype(">i4"), "bf": values.astype(ml_dtypes.bfloat16)}
    for name, array in ours.numpy.load(ours.numpy.save(arrays)).items():
        assert array.tolist() == arrays[name].tolist()


def tied(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"out": nn.Linear(3, 4), "embed": nn.Embedding(4, 3)})
    model.out.weight = model.embed.weight
    model.register_buffer("turned", torch.randn(3, 2).T.clone())
    return model


@pytest.mark.parametrize("loader", [ours, real])
def test_a_tie_is_stored_once(loader, path):
    real.torch.save_model(tied(1), path)
    expected = path.read_bytes()
    ours.torch.save_model(tied(1), path, metadata := {})
    assert path.read_bytes() == expected and metadata == {}
    assert loader.torch.load_model(model := tied(2), path) == (set(), [])
    assert all_described(model.state_dict()) == all_described(tied(1).state_dict())
    with pytest.raises(ValueError, match="contiguous"):
        loader.torch.save_model(tied(1), path, force_contiguous=False)


@pytest.mark.parametrize(
    "names",
    [["out.weight"], ["embed.weight", "out.weight", "turned"], ["other"], ["out.bias", "turned"]],
)
def test_load_model_reports_the_same_names(names, path):
    state = tied(1).state_dict() | {"other": torch.ones(1)}
    real.torch.save_file({name: state[name].contiguous().clone() for name in names}, path)
    expected = real.torch.load_model(tied(2), path, strict=False)
    assert ours.torch.load_model(tied(2), path, strict=False) == expected
    with pytest.raises(RuntimeError, match="Missing key"):
        ours.torch.load_model(tied(2), path)


WHOLE = torch.zeros(4, 4)


@pytest.mark.parametrize(
    "tensors",
    [
        {"a": WHOLE, "b": WHOLE[1]},
        {"a": WHOLE.T},
        {"a": WHOLE.to_sparse()},
        {"a": 1},
        {"a": {"b": WHOLE}},
        {1: WHOLE},
        [WHOLE],
    ],
)
def test_the_same_refusals_leave_the_old_file(tensors, path):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as refusal:
        real.torch.save_file(tensors, path)
    path.write_bytes(b"old")
    with pytest.raises(refusal.type):
        ours.torch.save_file(tensors, path)
    assert path.read_bytes() == b"old"


def test_parts_of_one_storage_that_do_not_overlap():
    halves = {"a": WHOLE[:2], "b": WHOLE[2:]}
    assert ours.torch.save(halves) == real.torch.save(halves)


def test_bad_files_and_arguments(path):
    with pytest.raises(FileNotFoundError):
        ours.safe_open(path, "pt")
    torch.save({"a": WHOLE}, path)
    with pytest.raises(ours.SafetensorError, match="not safetensors"):
        ours.torch.load_file(path)
    with pytest.raises(ours.SafetensorError, match="truncated"):
        ours.torch.load(ours.torch.save({"a": WHOLE})[:-1])
    with pytest.raises(ours.SafetensorError, match="complex128"):
        ours.numpy.save({"a": np.ones(1, "c16")})
    for arguments in ({"framework": "x"}, {"framework": "np", "device": 0}):
        with pytest.raises(ours.SafetensorError, match="framework"):
            ours.safe_open(path, **arguments)


def test_a_save_that_fails_halfway_leaves_the_old_file(path):
    ours.numpy.save_file({"a": np.ones(1)}, path)
    program = f"""
import resource, numpy, tensorkeep.safetensors.numpy as ours
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
ours.save_file({{"a": numpy.zeros(100_000)}}, {str(path)!r})
"""
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "File too large" in failed.stderr
    assert real.numpy.load_file(path)["a"].tolist() == [1]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("root", ["tensorkeep-memory://", "memory://", "file://{folder}/"])
def test_urls(module, root, tmp_path):
    url = root.format(folder=tmp_path) + uuid.uuid4().hex + ("" if "file" in root else "/weights")
    getattr(ours, module).save_file(sample(module), url)
    assert all_described(getattr(ours, module).load_file(url)) == all_described(sample(module))
    with ours.safe_open(url, FRAMEWORKS[module]) as file:
        assert file.get_slice("int32")[1, 0].tolist() == [12, 13, 14, 15]


def test_raw_memory(path):
    array = np.arange(6, dtype="u1")
    where = {"shape": [2, 3], "data_ptr": array.ctypes.data, "data_len": 6}
    a, b = (
        {kind: package.TensorSpec(dtype=kind, **where) for kind in ("uint8", "float4_e2m1fn_x2")}
        for package in (ours, real)
    )
    assert [(it.dtype, it.shape) for it in a.values()] == [
        (it.dtype, it.shape) for it in b.values()
    ]
    ours.serialize_file(a, path)
    assert ours.serialize(a) == path.read_bytes() == (data := real.serialize(b))
    assert dict(ours.deserialize(data)) == dict(real.deserialize(data))
    with pytest.raises(ours.SafetensorError, match="6 bytes"):
        ours.TensorSpec(dtype="int16", **where)


def test_the_same_parameters(module):
    for name in getattr(ours, module).__all__:
        own, theirs = (
            inspect.signature(getattr(getattr(package, module), name)).parameters.values()
            for package in (ours, real)
        )
        assert [(p.name, p.default) for p in own][: len(theirs)] == [
            (p.name, p.default) for p in theirs
        ]
