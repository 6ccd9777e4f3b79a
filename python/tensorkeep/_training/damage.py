"""What an error in reading a step says of that step. Restoring and pruning both go by this."""

from __future__ import annotations

import enum

from tensorkeep._errors import (
    ConflictError,
    CorruptCheckpointError,
    IncompatibleError,
    ModifiedError,
    UnsupportedFormatError,
)


class Finding(enum.Enum):
    # A restore uses the step before, and retention may remove this one.
    DAMAGED = enum.auto()
    # It is nothing that a Checkpointer reads. A restore uses the step before, and this one stays.
    FOREIGN = enum.auto()
    # Something changed while it was read, so reading it again may work.
    DISTURBED = enum.auto()
    # The fault lies with the system, the options or the release, and the step may well be sound.
    UNKNOWN = enum.auto()


def finding_of(error: BaseException) -> Finding:
    if isinstance(error, ModifiedError | ConflictError):
        return Finding.DISTURBED
    if isinstance(error, CorruptCheckpointError):
        return Finding.DAMAGED
    is_unreadable = isinstance(error, UnsupportedFormatError)
    return (
        Finding.FOREIGN
        if is_unreadable and not isinstance(error, IncompatibleError)
        else Finding.UNKNOWN
    )
