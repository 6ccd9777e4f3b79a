"""Turns SIGTERM into a flag, so that the loop can save before it stops."""

from __future__ import annotations

import signal
import threading

from tensorkeep import _forks


class TerminationFlag:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("handle_sigterm works only in the main thread")
        self.is_set = False
        self._generation = _forks.generation()
        self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def _handle(self, *_details: object) -> None:
        if _forks.generation() == self._generation:
            self.is_set = True
        else:
            # A forked child must still end when it is told to.
            signal.signal(signal.SIGTERM, self._previous)
            signal.raise_signal(signal.SIGTERM)

    def uninstall(self) -> None:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
