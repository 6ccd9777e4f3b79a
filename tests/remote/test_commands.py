"""The command line, on URLs."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from relaying import Relay, Reply

import tensorkeep as tk

pytestmark = pytest.mark.server("any")

COMMAND = [sys.executable, "-m", "tensorkeep"]
W = np.arange(12, dtype="f4")


def run(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def flags(options, side=""):
    return [f"--storage-option={side}{key}={value}" for key, value in options.items()]


@pytest.fixture
def local(tmp_path):
    tk.save({"w": W}, tmp_path / "m.pt")
    return tmp_path / "m.pt"


def test_every_command_takes_a_url(bucket, local):
    url, options = bucket.url("a b/#1.tk"), [*flags(bucket.options), "--json"]
    written = json.loads(run("convert", local, url, "--compress", *options).stdout)
    assert (written["target"], written["bytes"]) == (url, len(bucket.get("a b/#1.tk")))
    assert list(json.loads(run("inspect", url, *options).stdout)["tensors"]) == ["w"]
    assert json.loads(run("verify", bucket.url("a b"), *options).stdout)["ok"]
    assert json.loads(run("diff", url, local, *options).stdout)["identical"]


def test_an_option_for_one_side(bucket, relay, local, use):
    use(bucket)
    bucket.put("a.pt", local.read_bytes())
    done = run("convert", bucket.url("a.pt"), bucket.url("b.pt"), *flags(relay.options, "target:"))
    assert done.returncode == 0, done.stderr
    assert {request.path for request in relay.log} == {f"/{bucket.name}/b.pt"}


def test_a_failure_is_one_line_with_the_url(bucket, use):
    use(bucket)
    done = run("inspect", bucket.url("none.pt"))
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert done.stderr.startswith(f"tensorkeep: {bucket.url('none.pt')}: ")


def test_no_output_has_a_secret(local, tmp_path):
    files = {"/m.pt": local.read_bytes()}

    def answer(request):
        return (
            Reply(200, {"ETag": '"1"'}, files[request.path])
            if request.path in files
            else Reply(403)
        )

    with Relay(answer) as server:
        url = f"{server.endpoint}/m.pt?sig=hunter2"
        header = '--storage-option=headers={"X-Key": "hunter3"}'
        for status, *arguments in (
            (0, "inspect", url, header),
            (0, "verify", url),
            (0, "convert", url, tmp_path / "copy.pt", "--json"),
            (2, "convert", local, url),
            (2, "diff", url, url.replace("m.pt", "other.pt"), "--json"),
            (2, "inspect", local, url, "secret=hunter4"),
            (2, "inspect", url, "--storage-option", "hunter5"),
            (2, "inspect", url, "--storage-option", 'headers={"hunter6'),
        ):
            done = run(*arguments)
            assert done.returncode == status, done.stderr
            assert "hunter" not in done.stdout + done.stderr
        assert server.log[0].headers["X-Key"] == "hunter3"


def test_progress_is_drawn_on_a_terminal(bucket, use):
    use(bucket)
    tk.save({"w": np.ones(500_000, "f4")}, bucket.url("m.pt"))
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "convert", bucket.url("m.pt"), bucket.url("m.safetensors")],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while more := stream.read(4096):
            drawn += more
    assert process.wait() == 0
    assert b"converting" in drawn and b"2.0/2.0 MB" in drawn


def test_a_closed_pipe_ends_the_command_quietly(bucket, use, local):
    use(bucket)
    bucket.put("m.pt", local.read_bytes())
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, "inspect", bucket.url("m.pt")], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")
