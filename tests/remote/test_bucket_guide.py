"""The examples of the guide to buckets run."""

import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs/guides/buckets.md"


@pytest.mark.server("any")
def test_the_guide_keeps_a_run_in_a_bucket(bucket, use, tmp_path, monkeypatch):
    use(bucket)
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE)
    exec("\n".join(examples).replace("my-bucket", bucket.name), variables := {})
    assert variables["checkpoints"].steps() == [2, 3]
