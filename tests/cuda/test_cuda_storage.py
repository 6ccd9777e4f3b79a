"""CUDA storages and pinned memory."""

import copy
import ctypes
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu import DEVICES, HAS_GPU, MIB, OUT_OF_MEMORY, Foreign, MutableUnversioned, on_cpu, on_gpu

import tensorkeep as tk

U = tk.UntypedStorage


def put(storage, index, value):
    storage[index] = value


def record(storage):
    storage._write_file(file := io.BytesIO(), False, True, 4)
    storage.fill_(0)._set_from_file(io.BytesIO(file.getvalue()), None, False, 4)
    return file.getvalue()


CALLS = """
s[2]; s[-1]; s[5]; list(s); list(reversed(s)); s.fill_(1.5); s.fill_(0); s.clone(); s.new(); len(s)
put(s, 1, 9); put(s, slice(1, 4), -2); put(s, slice(0, 5, 2), 7); put(s, slice(2), np.array([8, 9]))
put(s, 5, 1); s.resize_(2); s.resize_(9); s.resize_(0); s.resizable(); s.half(); s.long()
s.nbytes(); s.cast('int32', out=tk.TypedStorage(5, dtype='int32', device=s.device))
s.cast('int8', out=U(5)).tolist(); s.untyped().byteswap('float32'); s.untyped()[4:8]
s.untyped()[4:8].fill_(1); s.untyped()[4:].resize_(1); s.untyped()[4:].copy_(s.untyped()[:16])
s.untyped()[:4].resizable(); s.copy_(np.ones(5, 'f4')); s.copy_(U(3)); s.copy_(U(20, device='meta'))
U(20).copy_(s).tolist(); s.to(device='meta').nbytes(); copy.deepcopy(s)
pickle.loads(pickle.dumps(s)); pickle.loads(pickle.dumps(s.untyped(), 5)); record(s)
U([1, 2], device=s.device); U(3, device=s.device); U(device=s.device).clone(); s.is_pinned()
tk.TypedStorage(3, dtype='complex128', device=s.device).fill_(1 - 2j); U(-1, device=s.device)
"""


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_a_call_does_what_it_does_on_the_cpu(call):
    def outcome(device):
        storage = tk.TypedStorage([1, 2, 3, 4, 5], dtype="float32", device=device)
        try:
            result = eval(call, globals() | {"s": storage, "copy": copy, "pickle": pickle})
        except (RuntimeError, IndexError) as error:
            result = type(error)
        if hasattr(result, "untyped"):
            assert result.device == storage.device
            result = type(result), result.tolist()
        return result, storage.tolist()

    assert outcome("cuda") == outcome("cpu")


def test_a_storage_knows_its_device():
    storage = tk.FloatStorage([1]).cuda()
    assert (storage.is_cuda, storage.get_device(), storage.device) == (
        True,
        0,
        torch.device("cuda:0"),
    )
    assert storage.cuda() is storage.to(device="cuda:0") is storage.share_memory_() is storage
    assert storage.is_shared()
    assert "device=cuda:0" in repr(storage)
    assert isinstance(storage.cpu(), tk.FloatStorage)
    for host_only in (memoryview, tk.TypedStorage.numpy):
        with pytest.raises(BufferError, match=r"cpu\(\)"):
            host_only(storage)
    with pytest.raises(TypeError):
        storage.pin_memory()
    with pytest.raises(RuntimeError, match="no CUDA device"):
        storage.cuda(DEVICES)
    with pytest.raises(MemoryError):
        U(1 << 50, device="cuda")


@pytest.mark.skipif(DEVICES < 2, reason="needs two devices")
def test_copies_between_devices(driver):
    source = U(4, device="cuda:0")
    driver.stream(1).fill(source, 3)
    assert (source.cuda(1).get_device(), source.cuda(1).tolist()) == (1, [3] * 4)
    with driver.context(1):
        assert U(1, device="cuda").get_device() == (0 if torch.cuda.is_initialized() else 1)


def test_pinned_memory():
    storage = tk.IntStorage([1, 2])
    pinned = storage.pin_memory()
    assert (storage.is_pinned(), pinned.is_pinned(), pinned.tolist()) == (False, True, [1, 2])
    assert pinned.pin_memory() is pinned
    assert pinned.untyped()[4:].is_pinned()
    assert tk.as_storage(pinned.numpy()).is_pinned()
    assert not pinned.clone().is_pinned()
    if HAS_GPU:
        assert pinned.to_torch().is_pinned()


def test_non_blocking_copies_keep_their_order_and_their_memory(side_stream):
    first = U([1, 2]).pin_memory().cuda(non_blocking=True)
    second = U(2, device="cuda").copy_(first, non_blocking=True)
    del first
    back = second.to(device="cpu", non_blocking=True)
    side_stream.synchronize()
    assert (back.tolist(), back.is_pinned()) == ([1, 2], True)


def test_only_copies_between_our_own_pinned_and_device_memory_are_deferred(double, side_stream):
    source, pinned, pageable = U([5]).cuda(), U(1).pin_memory(), U(1)
    pinned.copy_(source, non_blocking=True)
    assert pinned[0] == 0
    assert (pageable.copy_(source, non_blocking=True)[0], pinned[0]) == (5, 5)


def test_calls_follow_the_work_on_the_current_stream(side_stream):
    storage = U(MIB, device="cuda")
    for value, read in enumerate([U.cpu, U.clone, lambda s: s.resize_(9), lambda s: s], 1):
        side_stream.fill(storage, value)
        assert read(storage)[8] == value


def test_memory_is_freed_only_after_the_work_of_any_stream(driver):
    stream, source, target = driver.stream(), U([7]).cuda(), U(1, device="cuda")
    stream.copy(target, source)
    del source
    stream.synchronize()
    assert target[0] == 7


def test_a_dlpack_consumer_waits_for_the_current_stream(driver, side_stream):
    storage, target, consumer = U(MIB, device="cuda"), U(MIB, device="cuda"), driver.stream()
    side_stream.fill(storage, 4)
    capsule = storage.__dlpack__(stream=consumer.cuda_stream, max_version=(1, 0))
    consumer.copy(target, storage)
    consumer.synchronize()
    assert target[-1] == 4
    with pytest.raises(BufferError):
        storage.resize_(1)
    view = tk.as_storage(capsule)
    assert (view.data_ptr(), view.device) == (storage.data_ptr(), storage.device)
    del storage
    assert view.fill_(6)[0] == 6


def test_dlpack_arguments():
    storage = tk.IntStorage([1, 2]).cuda()
    assert storage.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(storage, device="cpu").tolist() == [1, 2]
    copied = tk.as_storage(storage.__dlpack__(stream=-1, copy=True))
    assert (copied.tolist(), copied.is_cuda) == ([1, 2], True)
    assert copied.data_ptr() != storage.data_ptr()
    with pytest.raises(BufferError, match="read-only"):
        copied.fill_(0)
    with pytest.raises(ValueError, match="stream 0"):
        storage.__dlpack__(stream=0)
    for refused in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError):
            storage.__dlpack__(**refused)


def test_a_dlpack_producer_is_waited_for(driver, side_stream):
    tensor, producer = on_gpu(torch.zeros(2, 3, dtype=torch.uint8)), driver.stream()
    producer.fill(tensor.untyped_storage(), 9)
    assert tk.as_storage(Foreign(tensor, producer)).tolist() == [9] * 6


@pytest.mark.parametrize("wrap", [Foreign, lambda tensor: tensor])
def test_other_libraries_memory_is_borrowed(wrap):
    values = torch.arange(6.0).view(2, 3)
    whole, row, transposed = on_gpu(values, values[1], values.t())
    storage = tk.as_storage(wrap(row))
    assert (storage.dtype, storage.tolist(), storage.resizable()) == (tk.float32, [3, 4, 5], False)
    assert tk.FloatStorage(3).copy_(wrap(row)).tolist() == [3, 4, 5]
    storage.fill_(1)
    assert on_cpu(whole).tolist() == [[0, 1, 2], [1, 1, 1]]
    with pytest.raises(BufferError, match="contiguous"):
        tk.as_storage(wrap(transposed))
    with pytest.raises(BufferError, match="borrowed"):
        storage.resize_(1)


def test_a_jax_array_is_borrowed_read_only(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=MutableUnversioned))
    storage = tk.as_storage(MutableUnversioned(on_gpu(torch.ones(1))))
    assert storage.tolist() == [1]
    with pytest.raises(BufferError, match="read-only"):
        storage.fill_(0)


@pytest.mark.skipif(not HAS_GPU, reason="torch cannot use the double")
def test_torch_shares_our_memory_and_may_move_its_own():
    storage = tk.FloatStorage([1, 2]).cuda()
    storage.to_torch().mul_(2)
    torch.from_dlpack(storage).add_(1)
    assert storage.tolist() == [3, 5]
    tensor = torch.ones(2, device="cuda")
    borrowed = tk.as_storage(tensor)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(BufferError, match="moved"):
        borrowed.tolist()


def test_threads_race_moves_against_reads():
    storage = U(4096, device="cuda").fill_(1)

    def work(step):
        return storage.resize_(4096 + step)[4095] if step % 2 else storage.clone()[4095]

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(60))) == {1}


def test_threads_that_write_alternate_elements_lose_nothing():
    storage = tk.TypedStorage(MIB, dtype="uint8", device="cuda")

    def write(start):
        for value in range(1, 30):
            storage[start::2] = value
            assert storage[start] == value

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write, range(2)))
    assert (storage.cpu().numpy() == 29).all()


def test_other_threads_run_while_a_call_waits_for_the_device(double):
    storage = U(4).pin_memory().cuda()
    capsule = storage.clone().__dlpack__()
    assert storage.resize_(5).to(device="cpu", non_blocking=True).nbytes() == 5
    del storage, capsule
    assert double.count("waits_with_gil") == 0


def test_a_full_device_gets_back_what_torch_has_cached(double, side_stream, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    double.fail("cuMemAlloc_v2", code=OUT_OF_MEMORY)
    assert (U([1]).cuda().tolist(), emptied) == ([1], [True])


def test_a_driver_error_names_its_call(double):
    double.fail("cuMemcpyHtoDAsync_v2")
    with pytest.raises(RuntimeError, match="719 in cuMemcpyHtoD"):
        U(4).cuda()


def test_the_double_notices_misuse(double):
    storage, stream = U(4, device="cuda"), double.stream()
    stream.fill(storage, 1)
    address = ctypes.c_uint64(storage.data_ptr())
    assert double.library.cuMemFree_v2(address) != 0
    with double.context():
        assert double.library.cuMemFree_v2(address) != 0
        assert double.library.cuMemsetD8Async(address, 0, 5, None) != 0
    assert len(double.misuses().splitlines()) == 3
    double.library.double_reset()
