"""The exceptions and warnings of the checkpoint API."""

from __future__ import annotations

import sys
import warnings

_LONGEST_TEXT = 1000
# `contextlib` runs our context managers.
_OWN_FRAMES = ("tensorkeep", "contextlib")


def printable(text: str) -> str:
    """Text from a file, made safe for a terminal: no control codes, and of bounded length."""
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read or written. `file` and `tensor` say where, when that is known."""

    __module__ = "tensorkeep"

    def __init__(
        self,
        cause: str,
        file: str | None = None,
        tensor: str | None = None,
        _storage: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.tensor = tensor
        self._storage = _storage

    def __str__(self) -> str:
        tensor = None if self.tensor is None else f"tensor {self.tensor!r}"
        return ": ".join(printable(part) for part in (self.file, tensor, self.cause) if part)


class UnsupportedFormatError(CheckpointError):
    """The source is no checkpoint, or one with a feature that cannot be read."""

    __module__ = "tensorkeep"


class IncompatibleError(UnsupportedFormatError):
    """A sound file that other options or another release would read."""


class CorruptCheckpointError(CheckpointError):
    """The checkpoint is damaged or incomplete.

    When `verify` raises it, `damaged` maps each damaged tensor's name to the cause.
    """

    __module__ = "tensorkeep"
    damaged: dict[str, str] = {}  # noqa: RUF012 (replaced, never changed in place)


class ChecksumError(CorruptCheckpointError):
    """Data does not match its checksum."""

    __module__ = "tensorkeep"


class ModifiedError(CorruptCheckpointError):
    """A file was written to after it was opened. What it holds now may well be sound."""


class ConflictError(CheckpointError):
    """Another writer is at work on the checkpoint, or was a moment ago. Nothing is damaged."""


class LimitExceededError(CheckpointError):
    """The checkpoint is past a limit on nesting, counts or expansion."""

    __module__ = "tensorkeep"


class DecryptionKeyError(CheckpointError, ValueError):
    """The data is encrypted, and the key is missing or wrong."""

    __module__ = "tensorkeep"


class UnsavableValueError(CheckpointError, TypeError, ValueError):
    """The format cannot hold one of the values. Nothing was written."""

    __module__ = "tensorkeep"


class MismatchError(CheckpointError, ValueError):
    """The checkpoint's names or shapes do not fit the destination. Nothing was written."""

    __module__ = "tensorkeep"


class UntrustedWarning(UserWarning):
    """Objects were left unbuilt, or will be at a resume, because their code is not trusted."""

    __module__ = "tensorkeep"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into tensorkeep, however deep in it this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_FRAMES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def first_few(items: list[str], separator: str) -> str:
    """For a message that could otherwise list thousands of names."""
    return separator.join(items[:6]) + (f" and {len(items) - 6} more" if len(items) > 6 else "")
