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
from tensorkeep._training.file_reading import ForeignFileError


class Finding(enum.Enum):
    # A restore uses the step before, and retention may remove this one.
    DAMAGED = enum.auto()
    # It is sound, but no Checkpointer wrote it. A restore uses the step before, and this one stays.
    FOREIGN = enum.auto()
    # Something changed while it was read, so reading it again may work.
    DISTURBED = enum.auto()
    # The fault lies with the system, the options or the release, and the step may well be sound.
    UNKNOWN = enum.auto()


def finding_of(error: BaseException) -> Finding:
    if isinstance(error, ModifiedError | ConflictError):
        return Finding.DISTURBED
    if isinstance(error, ForeignFileError):
        return Finding.FOREIGN
    if isinstance(error, IncompatibleError):
        return Finding.UNKNOWN
    # A step whose first bytes are ruined has no known format.
    is_ruined = isinstance(error, CorruptCheckpointError | UnsupportedFormatError)
    return Finding.DAMAGED if is_ruined else Finding.UNKNOWN
