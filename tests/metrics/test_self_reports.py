"""What the library says about itself."""

import os
import signal

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import metrics
from tensorkeep.data import StatefulDataLoader
from tensorkeep.transforms import Lz4, ZStandard

STATE = {"w": np.full(100_000, 7, np.uint8)}


def test_saves_and_loads(tmp_path, recorder):
    tk.save(STATE, path := tmp_path / "a.pt")
    tk.load(path)
    tk.load_into({"w": np.zeros_like(STATE["w"])}, path)
    tk.lazy_load(path)["w"][:10].load()
    with pytest.raises(FileNotFoundError):
        tk.save(STATE, tmp_path / "missing" / "a.pt")
    assert recorder.values("save.bytes") == [path.stat().st_size]
    assert recorder.values("load.bytes") == [100_000, 100_000, 10]
    assert len(recorder.values("save.duration.ms") + recorder.values("load.duration.ms")) == 4
    assert recorder.values("save.failure") == [1]
    assert {data.group_name for data in recorder.seen} == {"tensorkeep"}


def test_the_checkpointer_and_compression(tmp_path, recorder):
    with tk.Checkpointer(tmp_path, transforms=[ZStandard()]) as checkpoints:
        size = os.path.getsize(checkpoints.save(1, STATE).result())
        checkpoints.restore({})
    assert sorted(recorder.names()) == [
        *("load.bytes", "load.duration.ms", "save.bytes", "save.compression.ratio"),
        *("save.duration.ms", "save.stall.ms"),
    ]
    tk.save(STATE, path := tmp_path / "a.tk", transforms=[ZStandard()])
    first, second = recorder.values("save.bytes")
    ratios = [first / size, second / path.stat().st_size]
    assert recorder.values("save.compression.ratio") == ratios and min(ratios) > 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_distributed_writer_and_the_lightning_plugin(tmp_path, recorder):
    import torch
    import torch.distributed.checkpoint as dcp

    from tensorkeep.distributed import Writer
    from tensorkeep.lightning import CheckpointIO

    state = {"w": torch.from_numpy(STATE["w"])}
    dcp.save(state, storage_writer=Writer(tmp_path / "dcp", transforms=[ZStandard()]))
    plugin = CheckpointIO(asynchronous=True, transforms=[ZStandard()])
    plugin.save_checkpoint(state, tmp_path / "a.ckpt")
    plugin.teardown()
    assert [size // 10_000 for size in recorder.values("save.bytes")] == [10, 10]
    assert [ratio > 3 for ratio in recorder.values("save.compression.ratio")] == [True, True]
    assert len(recorder.values("save.stall.ms")) == 1


@pytest.mark.parametrize(
    "read", [tk.load, tk.verify, lambda path: tk.lazy_load(path)["w"].tobytes()]
)
@pytest.mark.parametrize(("name", "transforms"), [("a.pt", []), ("a.tk", [Lz4()])])
def test_a_checksum_failure_counts_once(tmp_path, recorder, read, name, transforms):
    noise = np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint8)
    tk.save({"w": noise}, path := tmp_path / name, transforms=transforms)
    data = bytearray(path.read_bytes())
    data[50_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(tk.ChecksumError):
        read(path)
    assert recorder.values("checksum.failures") == [1]


class DiesOnce:
    def __init__(self, marker):
        self.marker = marker

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2 and not self.marker.exists():
            self.marker.touch()
            signal.raise_signal(signal.SIGKILL)
        return index


def test_the_loader(tmp_path, recorder):
    dataset = DiesOnce(tmp_path / "died")
    assert len(list(StatefulDataLoader(dataset, num_workers=1, max_worker_restarts=1))) == 4
    assert len(recorder.values("loader.wait.ms")) == 4
    assert recorder.values("loader.worker.restarts") == [1]


def test_a_failing_handler_fails_nothing_and_is_logged_once(tmp_path, caplog):
    class Failing(metrics.MetricHandler):
        def emit(self, metric_data):
            raise ConnectionError

    metrics.configure(Failing(), "tensorkeep")
    tk.save(STATE, tmp_path / "a.pt")
    with tk.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, tk.load(tmp_path / "a.pt"))
        assert checkpoints.restore({}) == 1
    assert caplog.messages == ["the metric handler Failing failed"]
