"""Errors in workers, and the deaths of workers and parents."""

import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest
from loading import (
    FORKING,
    WITHOUT_TORCH,
    Indexed,
    Stream,
    draw_recipe,
    is_running,
    plain,
    start_script,
    take,
)

from tensorkeep.data import StatefulDataLoader


class Calling(Indexed):
    """Calls `action` in place of giving sample 3."""

    def __init__(self, action):
        super().__init__(6)
        self.action = action

    def __getitem__(self, index):
        return self.action() if index == 3 else index


def raising(error):
    def action(*_):
        raise error

    return action


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("action", "kind", "text"),
    [
        (raising(KeyError("k")), KeyError, r"^Caught KeyError in DataLoader worker process 1\.\n"),
        (raising(OSError("disk")), OSError, r"(?s)Traceback.*in __getitem__.*OSError: disk"),
        (lambda: b"\xff".decode(), RuntimeError, "Caught UnicodeDecodeError"),
        (raising(StopIteration()), RuntimeError, "raised StopIteration"),
        (threading.Lock, TypeError, "cannot pickle"),
    ],
)
@pytest.mark.usefixtures("forking")
def test_an_error_takes_the_place_of_its_batch(action, kind, text):
    iterator = iter(StatefulDataLoader(Calling(action), None, num_workers=2))
    assert take(iterator, 3) == [0, 1, 2]
    with pytest.raises(kind, match=text):
        next(iterator)
    assert take(iterator) == [4, 5]


def test_stop_iteration_from_a_dataset_does_not_end_the_loop_without_workers():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(StatefulDataLoader(Calling(raising(StopIteration()))))


class Unopenable(Stream):
    __iter__ = raising(OSError("no stream"))


class Unsavable(Indexed):
    load_state_dict = print

    def state_dict(self):
        return {"lock": threading.Lock()}


@pytest.mark.parametrize(
    ("dataset", "init", "kind"),
    [
        (Indexed(2), raising(KeyError()), KeyError),
        (Indexed(2), die, RuntimeError),
        (Unopenable(2), None, OSError),
        (Unsavable(2), None, TypeError),
    ],
)
@pytest.mark.usefixtures("forking")
def test_a_failure_to_start_comes_from_iter(dataset, init, kind):
    before = set(multiprocessing.active_children())
    with pytest.raises(kind):
        iter(StatefulDataLoader(dataset, num_workers=2, worker_init_fn=init))
    assert set(multiprocessing.active_children()) <= before


def test_a_samplers_error_comes_after_the_batches_before_it():
    sampler = (1 // (3 - index) for index in range(5))
    iterator = iter(StatefulDataLoader(Indexed(5), None, sampler=sampler, num_workers=1))
    assert take(iterator, 3) == [0, 0, 1]
    with pytest.raises(ZeroDivisionError):
        next(iterator)


def test_a_timeout_loses_no_batch():
    release = multiprocessing.Event()
    loader = StatefulDataLoader(Calling(release.wait), None, num_workers=1, timeout=1)
    iterator = iter(loader)
    take(iterator, 3)
    with pytest.raises(RuntimeError, match="DataLoader timed out after 1 seconds"):
        next(iterator)
    release.set()
    assert take(iterator) == [True, 4, 5]


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_death_is_reported_and_the_state_survives_it(restarts):
    loader = StatefulDataLoader(Calling(die), None, num_workers=2, max_worker_restarts=restarts)
    iterator = iter(loader)
    assert take(iterator, 3) == [0, 1, 2]
    report = r"^DataLoader worker \(pid \d+\).* worker 1 .*SIGKILL.* batch 3"
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=report + (", after 2 restarts" if restarts else "$")
        ):
            next(iterator)
    resumed = StatefulDataLoader(Indexed(6), None, num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == [3, 4, 5]


@pytest.mark.parametrize("seed", range(12))
def test_restarts_leave_the_stream_unchanged(seed):
    rng = random.Random(seed)
    recipe = draw_recipe(rng, workers=2)
    loader = recipe.build()
    unbroken = take(loader) + take(loader)
    loader = recipe.build(max_worker_restarts=4)
    others = set(multiprocessing.active_children())
    kills, batches = rng.choices(range(len(unbroken)), k=4), []
    for _ in range(2):
        for batch in loader:
            if len(batches) in kills:
                for victim in list(set(multiprocessing.active_children()) - others)[:1]:
                    victim.kill()
                    victim.join()
            batches.append(plain(batch))
    assert batches == unbroken, recipe


def test_dropping_the_loader_ends_its_workers():
    loader = StatefulDataLoader(Calling(os.getpid), None, num_workers=1, persistent_workers=True)
    pid = take(loader)[3]
    assert take(loader)[3] == pid
    del loader
    assert not is_running(pid)


@pytest.mark.parametrize("end", ["kill", "ctrl-c", "interrupt the parent"])
def test_busy_workers_end_with_their_parent(end):
    parent = start_script(
        WITHOUT_TORCH
        + FORKING
        + """if True:
        import os, signal, time
        from tensorkeep.data import StatefulDataLoader

        def hang(batch):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(100)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: None)
        loader = StatefulDataLoader(range(9), num_workers=2, collate_fn=hang)
        iterator = iter(loader)
        try:
            os.write(1, b"%d\\n" % os.getpid())
            next(iterator)
        except KeyboardInterrupt:
            print(loader.state_dict()["_snapshot"]["_snapshot_step"])
        """
    )
    try:
        pids = [int(parent.stdout.readline()) for _ in range(3)]
        if end == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            parent.send_signal(signal.SIGKILL if end == "kill" else signal.SIGINT)
        # The workers hold the pipes too, so this waits for them.
        assert parent.communicate(timeout=30) == ("" if end == "kill" else "0\n", "")
        while any(map(is_running, pids)):
            time.sleep(0.01)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
