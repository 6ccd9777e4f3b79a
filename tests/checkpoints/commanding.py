"""Runs the command line in this process, or in another one on a terminal."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import termios

from click.testing import CliRunner

from tensorkeep._cli.commands import tensorkeep

WITHOUT_TORCH = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('tensorkeep')"


def piped(*arguments):
    """What the command prints into a pipe. A failure is raised."""
    options = {"catch_exceptions": False, "standalone_mode": False}
    return CliRunner().invoke(tensorkeep, list(map(str, arguments)), **options).stdout


def as_json(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(piped(*arguments, "--json"), parse_constant=refuse)


def on_terminal(*arguments, columns=100, colours=False, cwd=None, env=()):
    """What the command shows on a terminal of that width. It cannot import torch."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR")}
    process = subprocess.Popen(
        [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)],
        stdout=terminal,
        cwd=cwd,
        env=inherited | {"TERM": "xterm", **dict(env)},
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while more := stream.read(1 << 16):
            shown += more
    process.wait()
    text = shown.decode().replace("\r\n", "\n")
    return text if colours else re.sub(r"\x1b\[[0-9;]*m", "", text)
