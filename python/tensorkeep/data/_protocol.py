"""What the parent and a worker say to each other.

A task is one byte of mode and a pickle: `(serial, Begin)` or `(serial, (index, number))`.
Under seeding="sample", the batch's `Places` follow the number.
A reply is the batch's parts if there is a batch, the state's delta, and a pickled
`(serial, outcome, Failure or None, number of samples)`.
"""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.data._plan import Epoch
from tensorkeep.data._state import FetcherState

# A task's mode. PLAIN: reply with the batch. CAPTURE: add the state after it. SILENT: only repeat
# the work, so that a restarted worker catches up.
PLAIN, CAPTURE, SILENT = b"p", b"c", b"s"

# Outcomes. After an ERROR the epoch can go on, and after FATAL it cannot.
READY, BATCH, EXHAUSTED, ERROR, FATAL = range(5)

# In place of a delta: the state is the one that was sent last.
UNCHANGED = b"="

# How long a worker may take to finish its batch and clean up, once it is not wanted.
GRACE_SECONDS = 2


class Begin(NamedTuple):
    epoch: Epoch
    saved: FetcherState | None


class _Unquoted(str):
    """`KeyError` shows its argument's repr, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """A worker's exception, in a form that can always be pickled."""

    kind: bytes
    message: str

    @classmethod
    def of(cls, error: BaseException, worker_id: int) -> Failure:
        kind = b""
        with suppress(Exception):
            kind = pickle.dumps(type(error))
        trace = "".join(traceback.format_exception(error))
        where = f"in DataLoader worker process {worker_id}"
        return cls(kind, f"Caught {type(error).__name__} {where}.\nOriginal {trace}")

    def exception(self) -> Exception:
        with suppress(Exception):
            kind = pickle.loads(self.kind)
            if not issubclass(kind, StopIteration):
                error: Exception = kind(
                    _Unquoted(self.message) if issubclass(kind, KeyError) else self.message
                )
                return error
        return RuntimeError(self.message)
