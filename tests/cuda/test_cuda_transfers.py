"""How many transfers and waits a save takes, and memory that is managed or held for a late copy."""

import ctypes
import threading

import pytest
import torch
from gpu import HAS_GPU, MIB, MutableUnversioned, on_cpu, on_gpu

import tensorkeep as tk
from tensorkeep._training import overlap, unshared
from tensorkeep._training.copier import Copier
from tensorkeep.transforms import Lz4

# In float32 elements. The largest tensor takes several slots of the staging ring.
SIZES = {"large": 3 * MIB + 5, "medium": MIB // 2 + 1, "small": 1000}
TOTAL = 4 * sum(SIZES.values())


def values(shift=0):
    return {name: torch.arange(size, dtype=torch.float32) + shift for name, size in SIZES.items()}


def uploaded(tensors):
    return {name: on_gpu(tensor) for name, tensor in tensors.items()}


def assert_holds(path, expected):
    found = tk.load(path, framework="torch")
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".tk"])
def test_a_save_takes_few_large_transfers(double, tmp_path, suffix):
    state, path = uploaded(values()), tmp_path / f"model{suffix}"
    with double.counting() as counts:
        tk.save(state, path, durable=False)
    assert_holds(path, values())
    assert (counts["downloads"], counts["downloaded_bytes"]) == (4 + 1 + 1, TOTAL)
    assert counts["stream_waits"] <= counts["downloads"]
    assert counts["device_waits"] == counts["waits_with_gil"] == counts["pageable_bytes"] == 0


def test_bytes_that_were_fetched_ahead_never_reach_a_later_save(double, tmp_path):
    whole, start = on_gpu(tensor := torch.zeros(3 * MIB), tensor[: MIB // 2])
    # It keeps the record of the memory alive from one save to the next.
    view = tk._frameworks.views.view_of(whole)
    tk.save({"start": start}, tmp_path / "start.pt")
    tk.as_storage(whole).fill_(1)
    tk.save({"whole": view}, tmp_path / "whole.pt")
    assert_holds(tmp_path / "whole.pt", {"whole": tensor + 1})
    double.fail("cuMemcpyDtoHAsync_v2", after=1)
    with pytest.raises(RuntimeError, match="CUDA error"):
        tk.save({"whole": whole}, tmp_path / "whole.pt")
    tk.as_storage(whole).fill_(2)
    tk.save({"whole": whole}, tmp_path / "whole.pt")
    assert_holds(tmp_path / "whole.pt", {"whole": tensor + 2})


@pytest.mark.parametrize("options", [{}, {"full_every": 2}, {"transforms": [Lz4()]}])
def test_snapshots_go_straight_into_memory_that_is_pinned_once(double, tmp_path, options):
    with tk.Checkpointer(tmp_path, **options) as checkpoints:
        for step in range(3):
            state = uploaded(values(step)) | {"host": torch.ones(3)}
            with double.counting() as counts:
                path = checkpoints.save(step, state).result()
            assert_holds(path, values(step) | {"host": torch.ones(3)})
            assert {name: count for name, count in counts.items() if count} == {
                "downloads": len(SIZES),
                "downloaded_bytes": TOTAL,
                "stream_waits": 1,
                **({"registrations": 1} if step == 0 else {}),
            }
    assert double.count("registered_bytes") == 0
    assert double.count("waits_with_gil") == 0


def test_a_snapshot_that_cannot_be_pinned_or_is_cast_is_staged(double, tmp_path):
    state = uploaded(values())
    with tk.Checkpointer(tmp_path) as checkpoints:
        double.fail("cuMemHostRegister_v2")
        for step, dtype in enumerate([torch.float32, torch.bfloat16]):
            with double.counting() as counts:
                path = checkpoints.save(step, state, dtype=dtype).result()
            assert_holds(path, {name: tensor.to(dtype) for name, tensor in values().items()})
            assert (counts["downloads"], counts["staged_bytes"]) == (4 + 1 + 1, TOTAL)


def test_a_failed_transfer_fails_the_snapshot(double, tmp_path):
    state = uploaded(values())
    with tk.Checkpointer(tmp_path) as checkpoints:
        double.fail("cuMemcpyDtoHAsync_v2", after=1)
        with pytest.raises(RuntimeError, match="CUDA error 719"):
            checkpoints.save(1, state)
        assert checkpoints.steps() == []
        assert_holds(checkpoints.save(1, state).result(), values())


@pytest.fixture
def may_copy(monkeypatch):
    """The writing thread begins to copy once this is set."""
    event, finish = threading.Event(), Copier.finish
    monkeypatch.setattr(Copier, "finish", lambda self: event.wait(60) and finish(self))
    if not HAS_GPU:
        # torch can clone only what it has allocated, and it cannot allocate through the double.
        monkeypatch.setattr(unshared.Candidate, "is_unshared", lambda _: True)
        monkeypatch.setattr(overlap, "_clone_at", lambda tensor, _: tensor.untyped_storage())
    return event


def test_an_overlapping_save_transfers_after_it_has_returned(double, may_copy, tmp_path):
    state = uploaded(values())
    with tk.Checkpointer(tmp_path, snapshot="overlap") as checkpoints:
        with double.counting() as counts:
            future = checkpoints.save(1, state)
        assert counts["downloaded_bytes"] == 4 * SIZES["small"]
        with double.counting() as counts:
            torch.optim.SGD([torch.zeros(1)]).step()
        for tensor in state.values():
            tk.as_storage(tensor).fill_(0)
        may_copy.set()
        assert_holds(future.result(), values())
        assert {name: count for name, count in counts.items() if count} == {
            "downloads": 2,
            "downloaded_bytes": TOTAL - 4 * SIZES["small"],
            "stream_waits": 1,
        }

        may_copy.clear()
        checkpoints.save(2, state)
        double.fail("cuMemcpyDtoHAsync_v2")
        torch.optim.SGD([torch.zeros(1)]).step()
        may_copy.set()
        with pytest.raises(RuntimeError, match="CUDA error 719"):
            checkpoints.wait()
        assert checkpoints.steps() == [1]


@pytest.mark.skipif(not HAS_GPU, reason="torch must allocate the memory")
def test_a_write_on_the_device_does_not_reach_an_overlapping_save(may_copy, tmp_path):
    state = {name: tensor.cuda() for name, tensor in values().items()}
    with tk.Checkpointer(tmp_path, snapshot="overlap") as checkpoints:
        future = checkpoints.save(1, state)
        assert torch._C._is_cow_tensor(state["large"])
        state["large"].data.zero_()
        torch._foreach_mul_([state["medium"]], 2)
        may_copy.set()
        assert_holds(future.result(), values())


class Managed(MutableUnversioned):
    """Says that its memory is CUDA's managed kind, as CuPy's arrays may."""

    MANAGED, DEVICE_TYPE_OFFSET = 13, 8

    def __dlpack_device__(self):
        return self.MANAGED, 0

    def __dlpack__(self, *, stream=None):
        capsule = super().__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        device_type = ctypes.c_int.from_address(start + self.DEVICE_TYPE_OFFSET)
        assert device_type.value == 2
        device_type.value = self.MANAGED
        return capsule


def test_managed_memory_is_cuda_memory(tmp_path):
    source, target = on_gpu(torch.arange(5.0)), on_gpu(torch.zeros(5))
    storage = tk.as_storage(Managed(source))
    assert (storage.is_cuda, storage.data_ptr()) == (True, source.data_ptr())
    assert tk.as_storage(Managed(source).__dlpack__()).tolist() == list(range(5))
    tk.save({"weight": Managed(source)}, tmp_path / "model.pt")
    tk.load_into({"weight": Managed(target)}, tmp_path / "model.pt")
    assert torch.equal(on_cpu(target), torch.arange(5.0))
