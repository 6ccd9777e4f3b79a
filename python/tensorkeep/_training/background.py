"""Saves in two halves: a quick copy now, and the writing on another thread."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from tensorkeep import _forks, _native
from tensorkeep._native import Draft, Location
from tensorkeep._operations.saving import Saver
from tensorkeep._training.copier import Copier, settle
from tensorkeep.metrics._library import (
    is_wanted,
    report,
    report_compression,
    report_since,
    report_transfer,
)


class Saved(NamedTuple):
    """A save that is durable. `stored` is its size after the transforms, if it had any."""

    path: str
    nbytes: int
    stored: int | None = None
    # The errors of removing older checkpoints.
    leftovers: Sequence[BaseException] = ()


Write = Callable[[], Saved]
# Given a copier, it copies the state, and its `Write` first finishes that copy. Given None, its
# `Write` reads the live state.
Prepare = Callable[[Copier | None], Write]


def prepare_file(saver: Saver, tree: Any, target: Location, copier: Copier | None) -> Write:
    """The save of one file."""
    with saver.naming_errors():
        draft = saver.draft(tree)
        if copier is not None:
            copier.copy(lambda arena, kept: arena.snapshot(draft, kept), tree)

    def write() -> Saved:
        with saver.naming_errors():
            if copier is not None:
                copier.finish()
            return commit_file(draft, target, [], copier is None, is_encoded=saver.format == "tk")

    return write


def commit_file(
    draft: Draft, target: Location, obsolete: list[str], is_live: bool, *, is_encoded: bool
) -> Saved:
    """`is_live` says that the draft reads the live state, while the program waits for it."""
    progress, stored = _native.Progress(), None
    # One native call writes, syncs and prunes. In the background it never needs the GIL.
    leftovers = _native.commit_draft(draft, target, obsolete, is_live, progress)
    if is_encoded and is_wanted():
        with contextlib.suppress(OSError):
            stored = target.size()
    return Saved(str(target), progress.done, stored, leftovers)


class _BackgroundFuture(Future[str]):
    """Background work keeps to a few threads, unless someone is waiting for it."""

    def result(self, timeout: float | None = None) -> str:
        path: str = _native.call_hurrying(functools.partial(super().result, timeout))
        return path

    def exception(self, timeout: float | None = None) -> BaseException | None:
        wait = functools.partial(super().exception, timeout)
        error: BaseException | None = _native.call_hurrying(wait)
        return error


class BackgroundSaver:
    """Runs one write at a time, reuses the memory of the copy, and lets no failure go unseen."""

    def __init__(self) -> None:
        self._copier = Copier()
        self._pending: Future[str] | None = None
        self._writing_thread: int | None = None
        self._turn = _forks.ProcessLock()
        self._is_saving = False
        self._generation = _forks.generation()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has neither the thread nor the copy."""
        return _forks.generation() != self._generation

    def save(
        self,
        prepare: Prepare,
        *,
        copies: bool,
        on_failure: Callable[[Exception], None],
        overlaps: bool = False,
    ) -> Future[str]:
        """Waits for the save before, and starts this one. Unless it `copies`, it finishes too."""
        called = time.monotonic()
        with self._turn.of_this_process():
            # A signal handler may save in the middle of another save, which is using the arena.
            was_saving, self._is_saving = self._is_saving, True
            try:
                self.wait()
                start = time.monotonic()
                if copies and not was_saving:
                    self._copier.begin(overlaps)
                    future = self._start_copied(prepare, start, on_failure)
                else:
                    future = Future()
                    future.set_result(_reported(prepare(None), start, on_failure))
            finally:
                self._is_saving = was_saving
        if copies:
            report_since("save.stall.ms", called)
        return future

    def _start_copied(
        self, prepare: Prepare, start: float, on_failure: Callable[[Exception], None]
    ) -> Future[str]:
        write = prepare(copier := self._copier)

        def write_and_warn() -> str:
            path = _reported(write, start, on_failure)
            copier.warn_of_overflow()
            return path

        return self._start(write_and_warn)

    def afterwards(self, work: Callable[[], None]) -> None:
        """Does `work` in the background, once the pending save has succeeded."""
        earlier = self._pending

        def run() -> str:
            # Nobody is waiting for this thread, so it does not hurry the save.
            path = "" if earlier is None else Future.result(earlier)
            work()
            return path

        self._start(run)

    def _start(self, write: Callable[[], str]) -> Future[str]:
        future = _BackgroundFuture()
        future.set_running_or_notify_cancel()

        def run() -> None:
            self._writing_thread = threading.get_ident()
            # A loader's worker may be forked at any moment, and must hold none of our files.
            _native.keep_reads_private(True)
            _native.set_background(True)
            try:
                path = write()
            except BaseException as error:
                self._writing_thread = None
                future.set_exception(error)
            else:
                self._writing_thread = None
                future.set_result(path)
            finally:
                _native.set_background(False)
                _native.keep_reads_private(False)

        try:
            # Exit waits for a thread that is no daemon, in a `multiprocessing` child too.
            threading.Thread(target=run, name="tensorkeep-checkpoint", daemon=False).start()
        except RuntimeError:
            run()
        self._pending = future
        if not threading.main_thread().is_alive():
            # Exit no longer waits for new threads, as in an `atexit` function.
            self.wait()
        return future

    def wait(self) -> None:
        """Returns once the pending write is over. Raises its failure, once."""
        # A garbage collection can run a finalizer, and so this, on the writing thread itself.
        is_own_thread = self._writing_thread == threading.get_ident()
        if (pending := self._pending) is None or self.is_inherited or is_own_thread:
            return
        error = pending.exception()
        if self._pending is pending:
            self._pending = None
        settle()
        if error is not None:
            raise error

    def close(self) -> None:
        """Waits, and frees the memory of the copy."""
        try:
            self.wait()
        finally:
            self._copier = Copier()
            if not self.is_inherited:
                settle()


def _reported(write: Write, start: float, on_failure: Callable[[Exception], None]) -> str:
    try:
        saved = write()
    except Exception as error:
        on_failure(error)
        report("save.failure", 1)
        raise
    report_transfer("save", saved.nbytes, start)
    report_compression(saved.nbytes, saved.stored)
    for leftover in saved.leftovers:
        logging.getLogger("tensorkeep").warning("an old checkpoint stays: %s", leftover)
    return saved.path
