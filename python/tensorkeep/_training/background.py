"""Runs one write at a time in the background, and lets no failure go unseen."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tensorkeep import _native
from tensorkeep._training import step_folders
from tensorkeep._training.folder import Folder
from tensorkeep._training.retention import Retention
from tensorkeep.metrics._library import report, report_compression, report_transfer

if TYPE_CHECKING:
    from concurrent.futures import Future


class Pending(NamedTuple):
    """A step whose snapshot is taken. `score` is NaN for none, and `start` is monotonic."""

    draft: _native.Draft
    path: str
    step: int
    score: float
    start: float

    def commit(self, folder: Folder, retention: Retention) -> str:
        """Writes, syncs and prunes in one native call, which never needs the GIL."""
        progress = _native.Progress()
        try:
            obsolete = retention.obsolete(folder.files(), self.step, self.score)
            folders = set(filter(os.path.isdir, obsolete))
            files = [path for path in obsolete if path not in folders]
            leftovers = _native.commit_draft(self.draft, self.path, files, progress)
            leftovers += step_folders.remove(folders)
        except Exception as error:
            error.add_note(f"The checkpoint of step {self.step} was not saved.")
            report("save.failure", 1)
            raise
        report_transfer("save", progress.done, self.start)
        if self.path.endswith(".tk"):
            report_compression(progress.done, self.path)
        for leftover in leftovers:
            import logging

            logging.getLogger("tensorkeep").warning("an old checkpoint stays: %s", leftover)
        return self.path


class Writer:
    def __init__(self) -> None:
        self._pending: Future[str] | None = None
        self._writing_thread: int | None = None
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has neither the thread nor the snapshot."""
        return os.getpid() != self._process

    def start(self, write: Callable[[], str]) -> Future[str]:
        """Call `wait` first."""
        from concurrent.futures import Future

        future: Future[str] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            self._writing_thread = threading.get_ident()
            try:
                path = write()
            except BaseException as error:
                self._writing_thread = None
                future.set_exception(error)
            else:
                self._writing_thread = None
                future.set_result(path)

        try:
            # Exit waits for a thread that is no daemon, in a `multiprocessing` child too.
            threading.Thread(target=run, name="tensorkeep-checkpoint", daemon=False).start()
        except RuntimeError:
            run()
        self._pending = future
        if not threading.main_thread().is_alive():
            # It is past that point: this is an `atexit` function, say.
            self.wait()
        return future

    def wait(self) -> None:
        """Raises the pending write's failure, once."""
        # A garbage collection can run a finalizer, and so this, on the writing thread itself.
        is_own_thread = self._writing_thread == threading.get_ident()
        if (pending := self._pending) is None or self.is_inherited or is_own_thread:
            return
        error = pending.exception()
        if self._pending is pending:
            self._pending = None
        if error is not None:
            raise error
