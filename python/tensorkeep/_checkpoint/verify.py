"""Checks a whole checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorkeep._checkpoint.files import Source
from tensorkeep._checkpoint.reading import Checkpoint
from tensorkeep._errors import ChecksumError, CorruptCheckpointError
from tensorkeep._native import Progress
from tensorkeep.metrics._library import report_if_checksum


class VerifyReport(NamedTuple):
    """What `verify` checked. Bytes with no checksum were readable and in bounds, and no more."""

    format: str
    tensors: int
    checksummed_bytes: int
    unchecked_bytes: int

    @property
    def has_checksums(self) -> bool:
        """Whether every byte of tensor data was held against a checksum."""
        never = self.format in ("safetensors", "legacy", "tar", "pickle")
        return not never and self.unchecked_bytes == 0

    def __str__(self) -> str:
        summary = f"{self.format}, {self.tensors} tensors"
        if self.has_checksums:
            note = " (.metadata itself has none)" if self.format == "dcp" else ""
            return f"{summary}: all {self.checksummed_bytes:,} bytes match their checksums{note}"
        scope = f"{self.unchecked_bytes:,} bytes have" if self.checksummed_bytes else "it has"
        return (
            f"{summary}: the structure is sound, but {scope} no checksums to check values against"
        )


def verify(
    source: Source,
    *,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Iterable[type] = (),
    _progress: Progress | None = None,
) -> VerifyReport:
    """Reads all of a checkpoint in bounded memory, and checks its structure and its checksums.

    Raises `CorruptCheckpointError`, whose `damaged` maps each damaged tensor's name to the cause.
    """
    with Checkpoint(source, key=key, registry=registry, trusted=trusted) as checkpoint:
        return verify_opened(checkpoint, _progress)


def verify_opened(checkpoint: Checkpoint, progress: Progress | None = None) -> VerifyReport:
    tensors = checkpoint.tensors
    checksummed, unchecked, failures = checkpoint._parts[0].verify(progress or Progress())
    if not failures:
        return VerifyReport(checkpoint.format, len(tensors), checksummed, unchecked)

    errors: dict[Any, Any] = dict(failures)
    causes = {name: errors.get(tensor._view.storage_id) for name, tensor in tensors.items()}
    damaged = {name: error.cause for name, error in causes.items() if error}
    first = failures[0][1]
    listed = ", ".join(map(repr, list(damaged)[:20])) + (", ..." if len(damaged) > 20 else "")
    kind = ChecksumError if isinstance(first, ChecksumError) else CorruptCheckpointError
    error = kind(
        f"{first.cause}; {len(damaged)} of {len(tensors)} tensors are damaged: {listed}",
        first.file or checkpoint._name,
    )
    error.damaged = damaged
    report_if_checksum(error)
    raise error
