"""Statistics, the search for NaNs and relative changes download each byte once."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tensorkeep as tk
from tensorkeep import _native
from tensorkeep._cli.commands import tensorkeep

pytestmark = pytest.mark.server("any")


def received():
    return _native.remote_counts()[2]


def test_each_byte_is_downloaded_once(bucket, use, tmp_path):
    use(bucket)
    a = np.random.default_rng(0).standard_normal(1_000_000)
    b = np.append(a[:-1], a[-1] + 3)
    tk.save({"w": a}, url := bucket.url("a.pt"))
    tk.save({"w": b}, tmp_path / "b.pt")
    before = received()
    shown = CliRunner().invoke(tensorkeep, ["inspect", url, "--stats", "--json"]).stdout
    assert json.loads(shown)["stats"]["w"]["std"] == pytest.approx(a.std(), 1e-12)
    assert tk.verify(url, finite=True).has_checksums
    change = tk.diff(url, tmp_path / "b.pt").changed["w"]
    assert change.relative_change == pytest.approx(3 / np.linalg.norm(a))
    assert 3 * a.nbytes <= received() - before < 3.9 * a.nbytes
