"""A type checker accepts right calls, and catches misspelt ones."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

from tensorkeep._operations.formats import WRITABLE, WritableFormat

# `strict` makes an error of a `type: ignore` that is not needed. The frameworks' own types take
# minutes to read, and many users have none of them installed.
CONFIG = """
[mypy]
strict = True
follow_imports = silent

[mypy-torch.*,jax.*,flax.*,botocore.*,fsspec.*,prometheus_client.*,opentelemetry.*]
follow_imports = skip
"""


def test_a_users_script_type_checks(tmp_path):
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", Path(__file__).with_name("user_script.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_type_of_format_names_every_writable_one():
    assert set(get_args(WritableFormat)) == set(WRITABLE)
