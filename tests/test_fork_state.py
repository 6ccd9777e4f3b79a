"""What a forked child finds of its parent's locks and garbage collector."""

import contextlib
import gc
import os
import threading

import pytest

from tensorkeep import _forks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

CHOSEN = (50, 11, 12)


@pytest.fixture(autouse=True)
def chosen_threshold():
    before = gc.get_threshold()
    gc.set_threshold(*CHOSEN)
    yield
    gc.set_threshold(*before)
    gc.enable()


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            os._exit(not check())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def on_another_thread(manager):
    entered, leave = threading.Event(), threading.Event()

    def stay_inside():
        with manager:
            entered.set()
            leave.wait()

    (thread := threading.Thread(target=stay_inside)).start()
    entered.wait()
    try:
        yield
    finally:
        leave.set()
        thread.join()


def collects():
    runs = []
    gc.callbacks.append(lambda *_: runs.append(True))
    try:
        _kept = [[] for _ in range(5000)]
    finally:
        gc.callbacks.pop()
    return bool(runs)


def test_each_descendant_has_a_generation_of_its_own():
    parent = _forks.generation()

    def in_child():
        child = _forks.generation()
        return child != parent and holds_in_a_child(
            lambda: _forks.generation() not in (parent, child)
        )

    assert holds_in_a_child(in_child)
    assert _forks.generation() == parent


def test_a_lock_held_by_another_thread_is_free_in_a_child():
    lock = _forks.ProcessLock()
    with on_another_thread(lock.of_this_process()):
        assert not lock.of_this_process().acquire(blocking=False)
        assert holds_in_a_child(lambda: lock.of_this_process().acquire(blocking=False))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_child_forked_during_a_pause_has_the_users_settings(enabled):
    (gc.enable if enabled else gc.disable)()
    with on_another_thread(_forks.without_collection()):
        assert not collects()
        assert holds_in_a_child(
            lambda: (gc.isenabled(), collects(), gc.get_threshold()) == (enabled, enabled, CHOSEN)
        )
    assert (gc.isenabled(), gc.get_threshold()) == (enabled, CHOSEN)


def test_collection_resumes_when_the_last_overlapping_pause_ends():
    with contextlib.ExitStack() as second:
        with on_another_thread(_forks.without_collection()):
            second.enter_context(_forks.without_collection())
        assert not collects()
    assert collects()
    assert gc.get_threshold() == CHOSEN


def test_settings_changed_during_a_pause_stay():
    with _forks.without_collection():
        gc.disable()
        gc.set_threshold(77)
    assert (gc.isenabled(), gc.get_threshold()) == (False, (77, *CHOSEN[1:]))
