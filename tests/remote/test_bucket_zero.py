"""What consolidating a ZeRO checkpoint downloads, and how much memory it holds."""

import numpy as np
import pytest
from remote_states import KIB, MIB, bytes_sent, encoded, is_same, weights
from test_remote_memory import BOUND, growth

import tensorkeep as tk

RANKS = 2


def zero_files(state, stage):
    """The files as DeepSpeed lays them out, with one moment as large as the weights."""
    model = {"module": {}, "buffer_names": [], "shared_params": {}}
    model["param_shapes"] = [{name: weight.shape for name, weight in state.items()}]
    flat = [weight.reshape(-1) for weight in state.values()]
    for rank in range(RANKS):
        if stage == 3:
            key, shares = "fp32_flat_groups", [np.split(each, RANKS)[rank] for each in flat]
        else:
            key, count = "single_partition_of_fp32_groups", len(flat) // RANKS
            shares = flat[rank * count :][:count]
        partition = np.concatenate(shares)
        saved = {"zero_stage": stage, "partition_count": RANKS, key: [partition]}
        saved["base_optimizer_state"] = {"state": {0: {"exp_avg": -partition[: 4 * MIB]}}}
        prefix = f"zero_pp_rank_{rank}_"
        yield f"{prefix}mp_rank_00_optim_states.pt", {"optimizer_state_dict": saved}
        yield f"{prefix if stage == 3 else ''}mp_rank_00_model_states.pt", model


@pytest.mark.server("any")
@pytest.mark.parametrize("stage", [2, 3])
def test_only_the_weights_are_downloaded(bucket, relay, use, tmp_path, stage):
    use(relay)
    state = weights(size := 16 * MIB, count=64)
    bucket.put("run/latest", b"step")
    for name, content in zero_files(state, stage):
        bucket.put(f"run/step/{name}", encoded(content, "torch"))
    url = bucket.url("run")

    def traffic():
        log = relay.take_log()
        return bytes_sent(log), len(log)

    with tk.open(url, framework="numpy") as checkpoint:
        assert np.array_equal(checkpoint.tensors["w40"][100:110].load(), state["w40"][100:110])
    assert traffic()[0] <= 1500 * KIB
    assert is_same(tk.load(url, framework="numpy"), state)
    sent, requests = traffic()
    assert sent <= size + 1500 * KIB and requests <= 70
    tk.convert(url, tmp_path / "out.safetensors", durable=False)
    sent, requests = traffic()
    assert sent <= size + 1500 * KIB and requests <= 70
    assert not tk.diff(url, tmp_path / "out.safetensors")
    assert traffic()[0] <= 2.5 * size
    assert tk.verify(url).checksummed_bytes == 2 * size
    assert traffic()[0] <= 2 * size + 3 * MIB


def test_memory_is_bounded(tmp_path):
    state = dict.fromkeys(("a", "b"), np.ones(40 * MIB, "f4"))
    for name, content in zero_files(state, 3):
        tk.save(content, tmp_path / name, durable=False)
    calls = (
        "tk.verify(url); tk.diff(url, url); tk.convert(url, open(os.devnull, 'wb'), format='torch')"
    )
    assert growth(calls, tmp_path) <= BOUND / 4
    for path in tmp_path.iterdir():
        path.unlink()
