"""Only real damage makes a restore fall back, or lets retention remove a step."""

import errno
import itertools
import os

import numpy as np
import pytest
from places import Place

import tensorkeep as tk
from tensorkeep._operations import reading

pytestmark = pytest.mark.filterwarnings("error")


def state_of(step):
    return {"values": np.full(5000, step, np.uint8)}


def save_steps(place, *steps, **options):
    with tk.Checkpointer(place, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_of(step))
    return checkpoints.steps()


def resumed(checkpoints):
    step = checkpoints.restore(state := state_of(0))
    assert (state["values"] == step).all()
    return step


@pytest.fixture
def on_opening(monkeypatch):
    """`on_opening(2, before=f, after=g)` calls them with the path whenever step 2 is opened."""
    open_native = reading.open_native

    def install(step, before=lambda _: None, after=lambda _: None):
        def opening(source, access):
            if f"step-{step:09}" not in (path := str(source)):
                return open_native(source, access)
            before(path)
            opened = open_native(source, access)
            after(path)
            return opened

        monkeypatch.setattr(reading, "open_native", opening)

    return install


@pytest.mark.parametrize("options", [{}, {"key": bytes(32)}], ids=["pt", "tk"])
def test_a_time_that_moves_at_every_read(tmp_path, on_opening, options):
    save_steps(tmp_path, 1, 2, **options)
    times = itertools.count()
    on_opening(2, after=lambda path: os.utime(path, (0, next(times))))
    with tk.Checkpointer(tmp_path, keep=2, **options) as checkpoints:
        assert resumed(checkpoints) == 2
        checkpoints.save(3, state_of(3))
    assert checkpoints.steps() == [2, 3] and next(times) > 0


def test_a_step_that_its_writer_prunes_gives_way_to_the_newer_one(place, on_opening):
    save_steps(place, 1, 2)

    def go_on(path):
        save_steps(place, 3)
        Place(path).remove()

    on_opening(2, before=go_on)
    assert resumed(tk.Checkpointer(place, read_only=True)) == 3


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES, errno.EMFILE, errno.ENOENT])
def test_an_error_of_the_system_is_raised_and_the_step_stays(place, on_opening, number):
    save_steps(place, 1, 2)

    def fail(path):
        raise OSError(number, os.strerror(number), path)

    on_opening(2, before=fail)
    with tk.Checkpointer(place, keep=1) as checkpoints:
        with pytest.raises(OSError) as raised:
            checkpoints.restore(state := state_of(0))
        assert raised.value.errno == number and not state["values"].any()
        checkpoints.save(3, state_of(3)).result()
        assert checkpoints.steps() == [2, 3]
        on_opening(2)
        checkpoints.save(4, state_of(4))
    assert checkpoints.steps() == [4]


def test_a_step_that_needs_another_key_stays(place):
    save_steps(place, 1, key=bytes(32))
    assert save_steps(place, 2, 3, keep=1) == [1, 3]


@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_a_checkpoint_of_the_user_s_is_passed_over_and_stays(place, format):
    save_steps(place, 1)
    tk.save(state_of(2), place / f"step-000000002{'.pt' * (format == 'torch')}", format=format)
    with tk.Checkpointer(place, keep=1) as checkpoints:
        with pytest.warns(UserWarning, match="resuming step 1.*no Checkpointer wrote it"):
            assert resumed(checkpoints) == 1
        checkpoints.save(3, state_of(3))
    assert checkpoints.steps() == [2, 3]


def test_a_file_of_no_known_format_stays(place):
    (place / "step-000000001.pt").write_bytes(b"notes on the first step")
    assert save_steps(place, 2, 3, keep=1) == [1, 3]


def test_a_truncated_step_takes_no_place_from_a_sound_one(place):
    save_steps(place, 1, 2)
    damaged = place / "step-000000002.pt"
    damaged.write_bytes(damaged.read_bytes()[:4000])
    assert save_steps(place, 3, keep=2) == [1, 2, 3]
    assert save_steps(place, 4, keep=2) == [3, 4]
