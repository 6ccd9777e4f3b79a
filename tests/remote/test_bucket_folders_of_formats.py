"""A bucket's folders of NumPy's and DeepSpeed's files."""

import pytest
from remote_states import KIB, encoded, is_same, weights
from test_bucket_zero import zero_files

import tensorkeep as tk

pytestmark = pytest.mark.server("any")


def test_a_folder_opens_as_its_only_npz(bucket):
    state = weights(64 * KIB, count=4)
    bucket.put("model/params.npz", encoded(state, "npz"))
    assert is_same(tk.load(bucket.url("model"), storage_options=bucket.options), state)


def test_a_runs_step_converts_with_its_config_and_a_missing_rank_is_found(bucket, tmp_path):
    state, options = weights(64 * KIB, count=4), {"storage_options": bucket.options}
    bucket.put("run/1/huggingface/config.json", b"{}")
    for name, content in zero_files(state, 2):
        bucket.put(f"run/1/{name}", encoded(content, "torch"))
        if "rank_1" not in name:
            bucket.put(f"run/2/{name}", encoded(content, "torch"))
    tk.convert(bucket.url("run/1"), f"{tmp_path}/out/", **options)
    assert is_same(tk.load(tmp_path / "out"), state) and (tmp_path / "out/config.json").exists()
    with pytest.raises(tk.CorruptCheckpointError, match=r"rank 1.* is missing") as caught:
        tk.verify(bucket.url("run"), **options)
    assert list(caught.value.damaged) == ["2"]
