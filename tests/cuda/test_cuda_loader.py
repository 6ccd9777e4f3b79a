"""`pin_memory=True` pins the workers' arenas."""

from pathlib import Path

import pytest
import torch
from gpu import HAS_GPU

import tensorkeep as tk
from tensorkeep.data import StatefulDataLoader, _loader

WIDTH = 1 << 17


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.full((WIDTH,), index // 2, dtype=torch.uint8)


@pytest.fixture
def loader(monkeypatch):
    if not HAS_GPU:
        # torch's step copies what is not pinned yet, which here it cannot tell.
        monkeypatch.setattr(_loader, "_can_pin", lambda: True)
        monkeypatch.setattr(torch.utils.data._utils.pin_memory, "pin_memory", lambda batch: batch)
    return StatefulDataLoader(Rows(), batch_size=2, num_workers=1, pin_memory=True)


def mapping_of(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line
    return ""


def test_batches_arrive_pinned_in_slots_that_are_reused(loader):
    addresses = set()
    for index, batch in enumerate(loader):
        assert tk.as_storage(batch).is_pinned()
        assert (batch == index).all()
        # Not a copy by torch, which may make one of the first.
        assert index == 0 or "memfd:tensorkeep" in mapping_of(batch.data_ptr())
        addresses.add(batch.data_ptr())
    assert len(addresses) < 20


def test_a_slot_is_not_reused_while_a_copy_of_it_is_queued(driver, loader):
    stream, copies = driver.stream(), [tk.UntypedStorage(2 * WIDTH, device=0) for _ in range(40)]
    for copy, batch in zip(copies, loader, strict=True):
        stream.copy(copy, batch, "HtoD")
    stream.synchronize()
    assert [(copy[0], copy[-1]) for copy in copies] == [(index, index) for index in range(40)]


def test_an_arena_that_cannot_be_pinned_still_delivers(double, loader):
    double.fail("cuMemHostRegister_v2")
    batches = [(int(batch[0, 0]), tk.as_storage(batch).is_pinned()) for batch in loader]
    assert (batches[0], [value for value, _ in batches]) == ((0, False), list(range(40)))


class ChangingWidths(torch.utils.data.Dataset):
    """Each width lasts long enough for the worker to give up its memory for the one before."""

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return torch.full((WIDTH << 2 * (index // 75 % 2),), index % 251, dtype=torch.uint8)


@pytest.mark.usefixtures("loader")
def test_batches_of_varying_size_cost_no_wait_for_the_device(double):
    stream, copy = double.stream(), tk.UntypedStorage(WIDTH, device=0)
    batches = iter(StatefulDataLoader(ChangingWidths(), None, num_workers=1, pin_memory=True))
    with double.counting() as counts:
        for index in range(290):
            batch = next(batches)
            assert index == 0 or tk.as_storage(batch).is_pinned()
            assert (batch == index % 251).all()
            stream.copy(copy, batch, "HtoD")
            if index % 3 == 0:
                stream.synchronize()
    assert counts["unregistrations"] > 0
    assert (counts["device_waits"], counts["waits_with_gil"]) == (0, 0)
    assert counts["stream_waits"] == len(range(0, 290, 3))

    # A batch that outlives its loader stays pinned until its copy is done.
    with double.counting() as counts:
        stream.copy(copy, batch, "HtoD")
        assert sum(1 for _ in batches) == 10
        del batches, batch
    assert counts["waits_with_gil"] == 0
    assert copy[0] == 289 % 251
