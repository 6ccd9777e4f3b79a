"""Checks a whole checkpoint."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import (
    CheckpointError,
    ChecksumError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    first_few,
    printable,
    warn,
)
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._native import Progress, TensorView
from tensorkeep._operations import folders, manifests, wording
from tensorkeep._operations.files import Source, name_of
from tensorkeep._operations.folders import Member
from tensorkeep._operations.formats import FORMATS
from tensorkeep._operations.locations import Path, StorageOptions, locate_with_base
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.subtrees import dense_view_in_file
from tensorkeep._pickling.trust import Trusted
from tensorkeep._values import contents, names
from tensorkeep._values.lazy import LazyTensor
from tensorkeep.metrics._library import report_if_checksum

_RANK = re.compile(r"(rank|shard)[-_=.]*[0-9]", re.IGNORECASE)


class NonFiniteError(CorruptCheckpointError):
    """The file is sound, but the tensors in `damaged` hold NaN or infinity."""


class VerifyReport(NamedTuple):
    """What `verify` checked. Bytes with no checksum were readable and in bounds, and no more."""

    format: str
    tensors: int
    checksummed_bytes: int
    unchecked_bytes: int

    @property
    def has_checksums(self) -> bool:
        """Whether every byte of tensor data was held against a checksum."""
        has_any = FORMATS[self.format].has_checksums or self.checksummed_bytes > 0
        return has_any and self.unchecked_bytes == 0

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
    finite: bool = False,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    storage_options: StorageOptions = None,
    base: Path | None = None,
    _progress: Progress | None = None,
) -> VerifyReport:
    """Reads all of a checkpoint in bounded memory, and checks its structure and its checksums.

    Raises `CorruptCheckpointError`, whose `damaged` maps each damaged tensor's name to the cause.
    With `finite=True`, a tensor that holds NaN or infinity counts as damaged too.
    Of a folder, every checkpoint in it and below it is checked, and the report gives their totals.
    """
    source, base = locate_with_base(source, base, storage_options)

    def check(part: Source) -> VerifyReport:
        with Checkpoint(part, key=key, registry=registry, trusted=trusted, base=base) as checkpoint:
            return (_verify_finite if finite else verify_opened)(checkpoint, _progress)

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
    # A Trainer's checkpoint has the checksums of its safetensors files beside them.
    parents = {name.rpartition("/")[0]: path.parent for name, path, _ in members if name}
    checked_by_manifest = functools.cache(lambda under: manifests.check_weights(parents[under]))
    for name, path, standing in members:
        if standing == "foreign":
            skipped[name] = "it is not a checkpoint"
            continue
        try:
            own = check(source if standing == "main" else path)
            under, _, file = name.rpartition("/")
            is_listed = ".safetensors" in name and file in checked_by_manifest(under)
            checked[name or "."] = _all_checksummed(own) if is_listed else own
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
    if not damaged:
        damaged = _sets_that_lack_a_rank(members)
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


def _all_checksummed(report: VerifyReport) -> VerifyReport:
    checksummed = report.checksummed_bytes + report.unchecked_bytes
    return report._replace(checksummed_bytes=checksummed, unchecked_bytes=0)


def _sets_that_lack_a_rank(members: list[Member]) -> dict[str, CorruptCheckpointError]:
    """A subfolder's files are checked one by one, which does not show whether they fit together."""
    places = ((name.rpartition("/"), path) for name, path, _ in members)
    subfolders = {under: path.parent for (under, _, file), path in places if _RANK.search(file)}
    subfolders.pop("", None)
    incomplete = {}
    for name, path in subfolders.items():
        try:
            Checkpoint(path).close()
        except CorruptCheckpointError as error:
            if "the file of rank" in error.cause:
                incomplete[name] = error
            else:
                warn(printable(f"the files in {path} do not open as one: {error.cause}"))
        except (CheckpointError, OSError):
            continue
    return incomplete


def _joined(errors: dict[str, CorruptCheckpointError], main: str | None) -> CorruptCheckpointError:
    """The gravest error, with all the damage. A name outside the main file starts with its own."""
    damaged: dict[str, str] = {}
    for file, error in errors.items():
        prefix = "" if file == main else f"{file}: "
        tensors = {prefix + name: cause for name, cause in error.damaged.items()}
        damaged |= tensors if tensors or file == main else {file: error.cause}
    first, *others = sorted(errors, key=lambda file: isinstance(errors[file], NonFiniteError))
    error = errors[first]
    error.damaged = damaged
    if others:
        error.cause += f"; also damaged: {first_few(others, ', ')}"
    return error


def verify_opened(checkpoint: Checkpoint, progress: Progress | None = None) -> VerifyReport:
    tensors = checkpoint.tensors
    return _report(checkpoint, tensors, *checkpoint._parts[0].verify(progress or Progress()))


def _verify_finite(checkpoint: Checkpoint, progress: Progress | None) -> VerifyReport:
    tensors, searched = checkpoint.tensors, _views_of_floats(checkpoint)
    views = list(searched.values())
    firsts = _native.first_of_ties(views)
    distinct = {first: views[first] for first in firsts}
    with checkpoint._blaming():
        checksummed, unchecked, failures, counts = _native.verify_finite(
            checkpoint._parts[0].views(), list(distinct.values()), progress or Progress()
        )
    report = _report(checkpoint, tensors, checksummed, unchecked, failures)
    found = dict(zip(distinct, counts, strict=True))
    causes = {
        name: f"{wording.non_finite(*found[first])} in shape {list(view.shape)}"
        for (name, view), first in zip(searched.items(), firsts, strict=True)
        if any(found[first])
    }
    if not causes:
        return report
    where = f"{wording.counted(len(causes), 'tensor')}: {_listed(causes)}"
    error = NonFiniteError(f"values are not finite in {where}", checkpoint._name)
    error.damaged = causes
    raise error


def _views_of_floats(checkpoint: Checkpoint) -> dict[str, TensorView]:
    """Of the tensors, and of the NumPy arrays that were pickled with their numbers."""
    with checkpoint._blaming():
        arrays = names.walk(checkpoint._unbuilt_tree(), is_numpy, contents.everything_in)
        values = names.unique([*checkpoint.tensors.items(), *arrays])
    views = ((name, dense_view_in_file(value)) for name, value in values.items())
    return {
        name: view
        for name, view in views
        if view and view.has_data and (view.dtype.is_floating_point or view.dtype.is_complex)
    }


def _listed(damaged: dict[str, str]) -> str:
    return ", ".join(map(repr, list(damaged)[:20])) + (", ..." if len(damaged) > 20 else "")


def _report(
    checkpoint: Checkpoint,
    tensors: dict[str, LazyTensor],
    checksummed: int,
    unchecked: int,
    failures: list[tuple[int, Any]],
) -> VerifyReport:
    """Raises if there are failures, each of which is a storage's id and its error."""
    if not failures:
        return VerifyReport(checkpoint.format, len(tensors), checksummed, unchecked)

    errors: dict[Any, Any] = dict(failures)
    causes = {name: errors.get(tensor._view.storage_id) for name, tensor in tensors.items()}
    damaged = {name: error.cause for name, error in causes.items() if error}
    first = failures[0][1]
    kind = ChecksumError if isinstance(first, ChecksumError) else CorruptCheckpointError
    error = kind(
        f"{first.cause}; {len(damaged)} of {len(tensors)} tensors are damaged: {_listed(damaged)}",
        first.file or checkpoint._name,
    )
    error.damaged = damaged
    report_if_checksum(error)
    raise error
