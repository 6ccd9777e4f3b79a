"""States to store, and small tools that the tests of remote files share."""

import contextlib
import io
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import tensorkeep as tk

KIB, MIB = 1 << 10, 1 << 20
# Large enough for an upload in several parts.
MULTIPART = 11 * MIB


def weights(size=MIB, seed=0, count=8):
    """`count` matrices of `size` bytes in all, which share no block with another seed's."""
    generator = np.random.default_rng(seed)
    shape = (size // count // KIB, 256)
    return {f"w{n}": generator.random(shape, np.float32) for n in range(count)}


def is_same(ours, expected):
    return ours.keys() == expected.keys() and all(
        np.array_equal(ours[name], expected[name]) for name in expected
    )


def blank(state):
    return {name: np.zeros_like(value) for name, value in state.items()}


def encoded(state, format="safetensors", **options):
    file = io.BytesIO()
    tk.save(state, file, format=format, **options)
    return file.getvalue()


def bytes_sent(log):
    return sum(request.sent for request in log)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextlib.contextmanager
def python(code, *args, **options):
    """An interpreter that has `np`, `tk` and these tools, and is killed at the end."""
    prelude = (
        f"import os, sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from remote_states import *\n"
    )
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors[-3000:]
    return output


def run_python(code, *args, **options):
    with python(code, *args, **options) as process:
        return output_of(process)
