"""The ways to save, and a process that stops in the middle of one until it is told to go on."""

import contextlib
import os
import subprocess
import sys

import numpy as np

import tensorkeep as tk

OPTIONS = {
    "file": {},
    "set": {"max_shard_size": 1},
    "dcp": {"format": "dcp"},
}

_PROGRAM = """
import io, sys, numpy as np, tensorkeep as tk

class Stalling(io.BytesIO):
    is_armed = False

    def read(self, size=-1):
        if self.is_armed:
            self.is_armed = False
            print("stalled", flush=True)
            sys.stdin.readline()
        return super().read(size)

tk.save({{"b": np.full(1 << 18, {value}, "f4")}}, source := Stalling())
source.seek(0)
state = {{"a": np.full(1 << 18, {value}, "f4"), **tk.lazy_load(source)}}
source.is_armed = True
tk.save(state, sys.argv[1], **{options})
"""


def state_of(value):
    return {name: np.full(1 << 18, value, "f4") for name in "ab"}


def value_in(source):
    """The one value that a whole save has everywhere."""
    state = tk.load(source)
    assert list(state) == ["a", "b"]
    (value,) = np.unique(np.concatenate(list(state.values())))
    return value


def target_in(folder, kind):
    return folder / "model.pt" if kind == "file" else folder


def tidy_count(kind):
    """How many files one save consists of."""
    return {"file": 1, "set": 3, "dcp": 2}[kind]


@contextlib.contextmanager
def stalled_save(target, kind, value):
    """Closing the process's `stdin` lets it finish. It is killed at the end of the block."""
    program = _PROGRAM.format(value=value, options=OPTIONS[kind])
    command = [sys.executable, "-c", program, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline() == b"stalled\n"
            yield writer
        finally:
            writer.kill()


def check_killed_and_live_writers(folder, kind):
    """The next save removes what a killed one left, and nothing of a live one."""
    target = target_in(folder, kind)
    tk.save(state_of(1), target, **OPTIONS[kind])
    with stalled_save(target, kind, 2) as live:
        before = set(os.listdir(folder))
        with stalled_save(target, kind, 3):
            pass
        of_the_killed = set(os.listdir(folder)) - before
        assert value_in(target) == 1
        tk.save(state_of(4), target, **OPTIONS[kind])
        assert value_in(target) == 4 and not of_the_killed.intersection(os.listdir(folder))
        live.stdin.close()
        assert live.wait() == 0
    assert value_in(target) == 2 and len(os.listdir(folder)) == tidy_count(kind)
    return of_the_killed
