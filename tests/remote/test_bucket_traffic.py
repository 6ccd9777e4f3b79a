"""What a read asks of the server, and what it makes of a server that changes or falls short."""

import itertools

import numpy as np
import pytest
from remote_states import KIB, MIB, blank, bytes_sent, encoded, is_same, weights

import tensorkeep as tk
from tensorkeep.transforms import FloatPack

STATE = weights(16 * MIB, count=64)
FORMATS = ["torch", "safetensors", "tk"]
pytestmark = pytest.mark.server("any")


def store(bucket, state, format):
    data = encoded(state, format, **({"transforms": [FloatPack()]} if format == "tk" else {}))
    bucket.put("file", data)
    return bucket.url("file"), len(data)


def bytes_sent_twice(log):
    spans = sorted((r.path, r.offset, r.offset + r.sent) for r in log if r.status == 206)
    return sum(
        max(0, min(end, next_end) - next_start)
        for (path, _, end), (next_path, next_start, next_end) in itertools.pairwise(spans)
        if path == next_path
    )


@pytest.mark.parametrize("format", FORMATS)
def test_opening_and_slicing_fetch_little(bucket, relay, format):
    url, _ = store(bucket, STATE, format)
    with tk.open(url, storage_options=relay.options) as checkpoint:
        assert [tensor.shape for tensor in checkpoint.tensors.values()] == [(256, 256)] * 64
        opening = relay.take_log()
        assert len(opening) <= 2 and bytes_sent(opening) <= 300 * KIB
        assert np.array_equal(checkpoint.tensors["w40"][100:110].load(), STATE["w40"][100:110])
        assert len(relay.log) <= 2 and bytes_sent(opening + relay.log) <= 1_000_000


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("operation", ["load", "load_into", "verify", "convert"])
def test_a_whole_read_fetches_each_byte_once(bucket, relay, use, tmp_path, format, operation):
    use(relay)
    # A thread that falls more than 12 MiB behind the others has its bytes fetched again.
    state = weights(12 * MIB, count=48)
    url, size = store(bucket, state, format)
    # Long enough for the requests to pile up, also on a busy machine.
    relay.delay = 0.15
    {
        "load": lambda: tk.load(url),
        "load_into": lambda: tk.load_into(blank(state), url),
        "verify": lambda: tk.verify(url),
        "convert": lambda: tk.convert(url, tmp_path / "a.safetensors", durable=False),
    }[operation]()
    assert bytes_sent_twice(relay.log) == 0
    assert bytes_sent(relay.log) <= size
    assert len(relay.log) <= 60 and relay.most_in_flight >= 8


@pytest.mark.parametrize("format", FORMATS)
def test_small_tensors_share_requests(bucket, relay, format):
    state = weights(5000 * KIB, count=5000)
    url, size = store(bucket, state, format)
    assert is_same(tk.load(url, storage_options=relay.options), state)
    assert len(relay.log) <= 25 and bytes_sent(relay.log) <= 1.2 * size


@pytest.mark.parametrize("options", [{"max_shard_size": "3MB"}, {"format": "dcp"}])
def test_a_folder_is_fetched_once(bucket, relay, options):
    tk.save(STATE, bucket.url("m"), storage_options=bucket.options, **options)
    assert is_same(tk.load(bucket.url("m"), storage_options=relay.options), STATE)
    assert bytes_sent(relay.log) <= 1.1 * 16 * MIB and len(relay.log) <= 150


@pytest.mark.parametrize("format", FORMATS)
def test_a_part_costs_its_own_bytes(bucket, relay, format):
    url, _ = store(bucket, STATE, format)
    part = {name: STATE[name] for name in ("w7", "w50")}
    tk.load_into(target := blank(part), url, strict=False, storage_options=relay.options)
    assert is_same(target, part) and bytes_sent(relay.log) <= 2 * MIB


@pytest.mark.server("moto", "seaweedfs")
@pytest.mark.parametrize("ignores_conditions", [False, True])
@pytest.mark.parametrize("when", ["after opening", "while loading"])
def test_a_replaced_object_is_an_error(bucket, relay, when, ignores_conditions):
    url, _ = store(bucket, weights(8 * MIB), "safetensors")
    relay.ignore_conditions = ignores_conditions

    def replace(*_):
        store(bucket, weights(8 * MIB, seed=1), "safetensors")

    with pytest.raises(tk.CheckpointError, match="after it was opened") as caught:
        if when == "after opening":
            lazy = tk.lazy_load(url, storage_options=relay.options)
            replace()
            lazy["w5"].load()
        else:
            relay.inject(replace, skip=4, times=1)
            tk.load(url, storage_options=relay.options)
    assert url in str(caught.value)


def test_a_removed_object_is_an_error(bucket):
    url, _ = store(bucket, STATE, "safetensors")
    lazy = tk.lazy_load(url, storage_options=bucket.options)
    bucket.delete("file")
    with pytest.raises(tk.CheckpointError, match="after it was opened"):
        lazy["w5"].load()


@pytest.mark.parametrize("format", FORMATS)
def test_a_server_that_ignores_ranges_gives_right_values(bucket, relay, format):
    state = weights(8 * MIB)
    url, size = store(bucket, state, format)
    relay.ignore_ranges = True
    assert is_same(tk.load(url, storage_options=relay.options), state)
    assert bytes_sent(relay.log) <= 3 * size
    lazy = tk.lazy_load(url, storage_options=relay.options)
    assert np.array_equal(lazy["w5"][3:9].load(), state["w5"][3:9])
