"""Saving from CUDA memory and loading into it."""

import io

import pytest
import safetensors.torch
import torch
from gpu import (
    DEVICES,
    HAS_GPU,
    MIB,
    Foreign,
    MutableUnversioned,
    Unversioned,
    on_cpu,
    on_gpu,
    tensor_over,
    torch_storage,
)

import tensorkeep as tk
import tensorkeep.torch as tkt
from tensorkeep._dtypes import torch_dtype
from tensorkeep._frameworks import placing
from tensorkeep._values import torch_loader

SUFFIXES = [".pt", ".safetensors", ".tk"]
WRAPS = pytest.mark.parametrize("wrap", [Foreign, lambda tensor: tensor], ids=["dlpack", "torch"])


@pytest.fixture
def torch_allocator(monkeypatch):
    """Stands in for the two steps of a load that need torch's own CUDA runtime."""
    if HAS_GPU:
        return

    def allocate(nbytes, index):
        return torch_storage(tk.UntypedStorage(nbytes, device=index))

    def make_tensor(view, placement, storage, on_host=torch_loader._torch_tensor):
        if not storage.is_cuda:
            return on_host(view, placement, storage)
        _, dtype, offset, strides = placement
        return tensor_over(storage, torch_dtype(dtype), view.shape, strides, offset)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(placing, "_allocate", allocate)
    monkeypatch.setattr(torch_loader, "_torch_tensor", make_tensor)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def views():
    base = random(1100, 1201)
    return {
        "base": base,
        "turned": base.t(),
        "row": base[7],
        "column": base[:50, 3],
        "one": base[1, 1],
    }


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert torch.equal(on_cpu(tensor) if tensor.is_cuda else tensor, expected[name]), name


@WRAPS
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_save(wrap, suffix, tmp_path):
    expected, path = views(), tmp_path / f"model{suffix}"
    tk.save(dict(zip(expected, map(wrap, on_gpu(*expected.values())), strict=True)), path)
    read = {
        ".pt": lambda: torch.load(path, map_location="cpu"),
        ".safetensors": lambda: safetensors.torch.load_file(path),
        ".tk": lambda: tk.load(path, framework="torch"),
    }
    assert_equal(read[suffix](), expected)


def test_a_save_keeps_sharing_and_devices():
    base = random(4, 4)
    whole, row = on_gpu(base, base[1])
    state = [torch.nn.Parameter(whole), row, tk.IntStorage([5]).cuda(), on_gpu(torch.ones(0))]
    tkt.save(state, file := io.BytesIO())
    file.seek(0)
    locations = set()
    whole, row, storage, _ = torch.load(file, lambda storage, at: locations.add(at) or storage)
    assert locations == {"cuda:0"}
    assert (type(whole), row.data_ptr()) == (torch.nn.Parameter, whole[1].data_ptr())
    assert tk.as_storage(storage).tolist() == [5]


def test_a_save_follows_the_work_on_the_current_stream(side_stream, tmp_path):
    tensor, storage = on_gpu(torch.zeros(MIB, dtype=torch.uint8)), tk.UntypedStorage(MIB, device=0)
    for value in (tensor, storage):
        side_stream.fill(tk.as_storage(value), 3)
        tk.save(value, tmp_path / "saved.pt")
        assert (tk.load(tmp_path / "saved.pt") == 3).all()


@pytest.mark.usefixtures("torch_allocator")
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_load(suffix, dtype, tmp_path):
    expected, path = views() | {"empty": torch.ones(0, 2)}, tmp_path / f"model{suffix}"
    tk.save(expected, path)
    loaded = tk.load(path, framework="torch", device="cuda", dtype=dtype)
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert loaded.pop("empty").shape == expected.pop("empty").shape
    assert_equal(loaded, {name: tensor.to(dtype) for name, tensor in expected.items()})
    if suffix != ".safetensors":
        assert loaded["base"].data_ptr() == loaded["turned"].data_ptr()


@pytest.mark.usefixtures("torch_allocator")
def test_map_location():
    values = {"host": random(3), "device": random(4)}
    tkt.save({"host": values["host"], "device": on_gpu(values["device"])}, file := io.BytesIO())
    last = f"cuda:{DEVICES - 1}"
    for map_location, devices in [
        (None, ["cpu", "cuda:0"]),
        ("cpu", ["cpu", "cpu"]),
        (torch.device(last), [last, last]),
        ({"cpu": last, "cuda:0": "cpu"}, [last, "cpu"]),
    ]:
        lazy = tkt.lazy_load(file.getvalue(), map_location or {"cpu": "cpu"})
        file.seek(0)
        for loaded in (tkt.load(file, map_location), tk.materialize_tensors(lazy)):
            assert [str(tensor.device) for tensor in loaded.values()] == devices
            assert_equal(loaded, values)


def test_a_device_needs_torch_tensors():
    with pytest.raises(ValueError, match="framework='torch'"):
        tk.load(b"", device="cuda")
    with pytest.raises(RuntimeError, match="no CUDA device"):
        tk.load(b"", framework="torch", device=DEVICES)


@WRAPS
def test_load_into(wrap, side_stream, tmp_path):
    saved = {"same": random(900, 700), "cast": random(5, 7), "turned": random(900, 800)}
    tk.save(saved | {"storage": random(3), "host": random(2)}, tmp_path / "model.pt")
    tensors = {
        "same": on_gpu(torch.zeros(901, 700)[1:]),
        "cast": on_gpu(torch.zeros(5, 7, dtype=torch.float16)),
        "turned": on_gpu(torch.zeros(800, 900).t()),
    }
    others = {"storage": tk.FloatStorage(3).cuda(), "host": torch.zeros(2)}
    side_stream.fill(tensors["same"].untyped_storage(), 1)
    tk.load_into({name: wrap(t) for name, t in tensors.items()} | others, tmp_path / "model.pt")
    assert_equal(tensors, saved | {"cast": saved["cast"].half()})
    assert (others["storage"].tolist(), others["host"].tolist()) == (
        random(3).tolist(),
        random(2).tolist(),
    )


def test_load_into_a_module_with_tied_weights(tmp_path):
    model = torch.nn.Module()
    model.first = model.second = torch.nn.Parameter(on_gpu(torch.zeros(3)))
    tk.save({"first": random(3), "second": random(3)}, tmp_path / "model.pt")
    tk.load_into(model, tmp_path / "model.pt")
    assert torch.equal(on_cpu(model.first.detach()), random(3))


def test_destinations_are_checked_before_any_is_written(tmp_path):
    tk.save({"a": random(2), "b": random(2)}, tmp_path / "model.pt")
    first = tk.FloatStorage(2).cuda()
    for second in (tk.FloatStorage(3).cuda(), Foreign(on_gpu(torch.zeros(4)[::2]))):
        with pytest.raises(tk.MismatchError):
            tk.load_into({"a": first, "b": second}, tmp_path / "model.pt")
    assert first.tolist() == [0, 0]


def test_an_old_dlpack_array_is_filled_only_if_it_takes_assignments(tmp_path):
    tk.save({"host": random(2), "device": random(3)}, tmp_path / "model.pt")
    host, device = torch.zeros(2), on_gpu(torch.zeros(3))
    for frozen in (Unversioned(device), tk.as_storage(Unversioned(device))):
        with pytest.raises(tk.MismatchError, match="read-only"):
            tk.load_into({"host": host, "device": frozen}, tmp_path / "model.pt")
    assert not host.any()
    tk.load_into({"host": host, "device": MutableUnversioned(device)}, tmp_path / "model.pt")
    assert torch.equal(on_cpu(device), random(3))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_checkpointer_replaces_jax_arrays(is_sharded, tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    saved, state = {"weight": jnp.ones(3)}, {"weight": jnp.zeros(3)}
    memory = on_gpu(torch.zeros(3))

    def device(_):
        if is_sharded:
            raise BufferError("only unsharded arrays are exported")
        return 2, 0

    cls = type(state["weight"])
    with pytest.MonkeyPatch.context() as patch, tk.Checkpointer(tmp_path) as checkpoints:
        patch.setattr(cls, "__dlpack_device__", device)
        patch.setattr(cls, "__dlpack__", lambda *_, **__: Foreign(memory).__dlpack__())
        checkpoints.save(1, saved).result()
        checkpoints.restore(state)
    assert (state["weight"].tolist(), on_cpu(memory).tolist()) == ([1] * 3, [0] * 3)


def test_damage_is_found_on_the_way_to_the_device():
    tk.save({"weight": random(MIB)}, file := io.BytesIO())
    damaged = bytearray(file.getvalue())
    damaged[3 * MIB] ^= 1
    with pytest.raises(tk.ChecksumError, match="weight"):
        tk.load_into({"weight": tk.FloatStorage(MIB).cuda()}, bytes(damaged))


def test_transfers_overlap_in_a_small_pinned_ring(double, tmp_path):
    values = random(16 * MIB)
    tk.save(values, tmp_path / "large.pt", durable=False)
    storage = tk.TypedStorage(len(values), dtype="float32", device="cuda")
    tk.load_into(storage, tmp_path / "large.pt")
    tk.save(storage, tmp_path / "again.pt", durable=False)
    assert double.count("pageable_bytes") == 0
    assert double.count("most_queued") >= 4
    assert double.count("pinned_bytes") <= 2 * (8 + tk.get_num_threads()) * 2 * MIB
    assert torch.equal(tk.load(tmp_path / "again.pt", framework="torch"), values)


def test_a_failed_transfer_is_an_error_and_spares_the_old_file(double, tmp_path):
    path, storage = tmp_path / "model.pt", tk.FloatStorage(4 * MIB).cuda()
    tk.save(random(4 * MIB), path)
    double.fail("cuMemcpyDtoHAsync_v2", after=2)
    with pytest.raises(RuntimeError, match="CUDA error 719"):
        tk.save(storage, path)
    double.fail("cuMemcpyHtoDAsync_v2", after=2)
    with pytest.raises(RuntimeError, match="CUDA error 719"):
        tk.load_into(storage, path)
    tk.load_into(storage, path)
    assert torch.equal(storage.cpu().to_torch(), random(4 * MIB))


def test_a_checkpointer_snapshots_and_restores_in_place(driver, tmp_path):
    storage, tensor = tk.ByteStorage(MIB).cuda(), on_gpu(random(2, 3))
    state = {"storage": storage, "array": Foreign(tensor)}
    with tk.Checkpointer(tmp_path) as checkpoints:
        driver.stream(1).fill(storage, 5)
        checkpoints.save(1, state | {"tensor": tensor})
        storage.fill_(0)
        tk.as_storage(tensor).fill_(0)
        checkpoints.wait()
        assert checkpoints.restore(state) == 1
    assert state["storage"] is storage
    assert (storage.cpu().numpy() == 5).all()
    assert_equal({"a": tensor, "b": state["tensor"]}, dict.fromkeys("ab", random(2, 3)))


def test_a_checkpointer_keeps_cuda_generators(monkeypatch, tmp_path):
    if not HAS_GPU:
        monkeypatch.setattr(
            torch.cuda, "default_generators", (torch.Generator(), torch.Generator())
        )
        for name in ("is_initialized", "is_available", "init"):
            monkeypatch.setattr(torch.cuda, name, lambda: True)
    torch.cuda.init()

    def draw():
        generators = torch.cuda.default_generators
        return [torch.rand(2, generator=each, device=each.device).tolist() for each in generators]

    with tk.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {})
        expected = draw()
        checkpoints.wait()
        checkpoints.restore({})
    assert draw() == expected
