"""Checks a whole checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep._errors import (
    CheckpointError,
    ChecksumError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    first_few,
    printable,
    warn,
)
from tensorkeep._native import Progress
from tensorkeep._operations import folders
from tensorkeep._operations.files import Source, name_of
from tensorkeep._operations.folders import Member
from tensorkeep._operations.formats import FORMATS
from tensorkeep._operations.locations import Path, StorageOptions, locate_with_base
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.trust import Trusted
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
        return FORMATS[self.format].has_checksums and self.unchecked_bytes == 0

    def __str__(self) -> str:
        summary = f"{self.format}, {self.tensors} tensors"
        if self.has_checksums:
            note = " (.metadata itself has none)" if self.format == "dcp" else ""
            return f"{summary}: all {self.checksummed_bytes:,} bytes match their checksums{note}"
        scope = f"{self.unchecked_bytes:,} bytes have" if self.checksummed_bytes else "it has"
        return (
            f"{summary}: the structure is sound, but {scope} no checksums to check values against"
        )


class FolderReport(VerifyReport):
    """The totals of a folder, with each file's report, and the cause for each that was skipped."""

    checked: dict[str, VerifyReport]
    skipped: dict[str, str]

    @property
    def has_checksums(self) -> bool:
        return all(report.has_checksums for report in self.checked.values())

    def __str__(self) -> str:
        lines = [f"{name}: {report}" for name, report in self.checked.items()]
        lines += [f"{name}: not checked: {cause}" for name, cause in self.skipped.items()]
        summary = f"{len(self.checked)} of {len(lines)} files checked"
        return "\n  ".join([summary, *map(printable, lines)])


def verify(
    source: Source,
    *,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    storage_options: StorageOptions = None,
    base: Path | None = None,
    _progress: Progress | None = None,
) -> VerifyReport:
    """Reads all of a checkpoint in bounded memory, and checks its structure and its checksums.

    Raises `CorruptCheckpointError`, whose `damaged` maps each damaged tensor's name to the cause.
    Of a folder, every checkpoint in it and below it is checked, and the report gives their totals.
    """
    source, base = locate_with_base(source, base, storage_options)

    def check(part: Source) -> VerifyReport:
        with Checkpoint(part, key=key, registry=registry, trusted=trusted, base=base) as checkpoint:
            return verify_opened(checkpoint, _progress)

    members = folders.members_of(source)
    if all(member.standing == "main" for member in members):
        return check(source)
    return _verify_folder(source, members, check)


def _verify_folder(
    source: Source, members: list[Member], check: Callable[[Source], VerifyReport]
) -> FolderReport:
    checked, skipped, damaged = {}, {}, {}
    if members[0].standing != "main":
        # The folder itself may be damaged, as when its shards have lost their index.
        with contextlib.suppress(UnsupportedFormatError):
            check(source)
    for name, path, standing in members:
        if standing == "foreign":
            skipped[name] = "it is not a checkpoint"
            continue
        try:
            checked[name or "."] = check(source if standing == "main" else path)
        except CorruptCheckpointError as error:
            damaged[name] = error
        except (CheckpointError, OSError) as error:
            if standing == "main":
                raise
            cause = error.cause if isinstance(error, CheckpointError) else str(error)
            if standing == "ruined" and type(error) is UnsupportedFormatError:
                damaged[name] = CorruptCheckpointError(cause, str(path))
            else:
                skipped[name] = cause
                warn(printable(f"verify did not check {path}: {cause}"))
    if damaged:
        raise _joined(damaged, members[0].name if members[0].standing == "main" else None)
    if not checked:
        causes = first_few([f"{name}: {cause}" for name, cause in skipped.items()], "; ")
        cause = f"the folder holds no checkpoint that can be opened ({causes})"
        raise UnsupportedFormatError(cause, name_of(source))
    formats, *counts = zip(*checked.values(), strict=True)
    report = FolderReport(formats[0], *map(sum, counts))
    report.checked, report.skipped = checked, skipped
    return report


def _joined(errors: dict[str, CorruptCheckpointError], main: str | None) -> CorruptCheckpointError:
    """The first error, with all the damage. Outside the main file, a name starts with its file."""
    damaged: dict[str, str] = {}
    for file, error in errors.items():
        prefix = "" if file == main else f"{file}: "
        tensors = {prefix + name: cause for name, cause in error.damaged.items()}
        damaged |= tensors if tensors or file == main else {file: error.cause}
    first, *others = errors
    error = errors[first]
    error.damaged = damaged
    if others:
        error.cause += f"; also damaged: {first_few(others, ', ')}"
    return error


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
