"""Saving deltas from CUDA memory, and patching it."""

import pytest
import torch
from gpu import MIB, Foreign, on_cpu, on_gpu

import tensorkeep as tk
from tensorkeep._operations import patch

OLD = torch.randn(900, 701, generator=torch.Generator().manual_seed(0))
NEW = torch.where(OLD > 2, OLD.nextafter(OLD + 1), OLD)


@pytest.fixture
def delta_of(tmp_path, monkeypatch):
    monkeypatch.setattr(patch, "_STAGE_SIZE", MIB)

    def make(new):
        tk.save({"w": OLD}, tmp_path / "base.pt", durable=False)
        tk.save({"w": on_gpu(new)}, tmp_path / "delta.tk", base=tmp_path / "base.pt", durable=False)
        assert (tmp_path / "delta.tk").stat().st_size < OLD.nbytes / 50
        return tmp_path / "delta.tk"

    return make


@pytest.mark.parametrize("wrap", [Foreign, lambda tensor: tensor], ids=["dlpack", "torch"])
@pytest.mark.parametrize("start", [OLD, OLD.t().contiguous().t()], ids=["rows", "columns"])
def test_a_patch_changes_device_memory(delta_of, wrap, start):
    live, delta = on_gpu(start), delta_of(NEW)
    for _ in range(2):
        tk.patch({"w": wrap(live)}, delta)
        assert torch.equal(on_cpu(live), NEW)


def test_a_tensor_that_has_grown_is_patched(delta_of):
    live, grown = on_gpu(torch.cat([OLD, OLD[:400] * 0])), torch.cat([NEW, OLD[:400] * 0 + 1])
    tk.patch({"w": live}, delta_of(grown))
    assert torch.equal(on_cpu(live), grown)


def test_a_wrong_value_in_the_last_part_writes_nothing(delta_of):
    wrong = OLD.clone()
    wrong[-1, -1] += 1
    live = on_gpu(wrong)
    with pytest.raises(tk.MismatchError, match="does not hold its base"):
        tk.patch({"w": live}, delta_of(NEW))
    assert torch.equal(on_cpu(live), wrong)
