"""`Checkpointer`: its options, and the order of a save and of a restore."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import operator
import os
import sys
import time
import warnings
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from tensorkeep import _native
from tensorkeep._errors import (
    CheckpointError,
    CorruptCheckpointError,
    MismatchError,
)
from tensorkeep._forks import ProcessLock
from tensorkeep._frameworks.generators import restore_globals
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling.code_survey import code_in
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._training import capture, file_reading, step_folders
from tensorkeep._training.background import Pending, Writer
from tensorkeep._training.encoding import reconcile
from tensorkeep._training.folder import Folder, StepFile
from tensorkeep._training.restore import Restoration
from tensorkeep._training.resumable import ResumeCheck
from tensorkeep._training.retention import Retention
from tensorkeep._training.termination import TerminationFlag
from tensorkeep._values.tensor_loader import naming_errors
from tensorkeep.metrics._library import report_since

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tensorkeep._training.job import Job


class Checkpointer:
    """Saves a training run's state into `directory` in the background, and resumes from it.

    keep: how many of the latest steps stay. None keeps all.
    keep_every: steps that are multiples of it stay too.
    keep_best, best: so do this many steps with the lowest ("min") or highest ("max") `score`.
    transforms, key: write `.tk` files through them, encrypted with the key.
    registry, trusted: as for `tensorkeep.open`.
    handle_sigterm: SIGTERM sets `stop_requested` instead of ending the process.
    read_only: for reading beside a run that is writing.
    distributed: under a process group, all ranks make the same calls and a step is a folder.
        False makes this Checkpointer one rank's own.
    """

    __module__ = "tensorkeep"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        transforms: Sequence[Any] = (),
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        handle_sigterm: bool = False,
        read_only: bool = False,
        distributed: bool = True,
    ) -> None:
        self._folder = Folder(directory)
        self._transforms, self._access = reconcile(transforms, key, registry)
        self._suffix = ".tk" if self._transforms else ".pt"
        self._trusted = Trust.of(trusted)
        self._resume_check = ResumeCheck()
        self._initial_code: list[Any] | None = None
        read_metadata = functools.partial(_metadata, **self._access)
        self._retention = Retention(keep, keep_every, keep_best, best, read_metadata)
        self._read_only = read_only
        self._distributed = distributed
        # It holds the job once one has begun, and is shared with the finalizer.
        self._jobs: list[Job] = []
        self._arena: _native.SnapshotArena | None = _native.SnapshotArena()
        self._writer = Writer()
        self._turn = ProcessLock()
        self._has_saved = False
        self._last_score: dict[int, float] = {}
        self._termination = TerminationFlag() if handle_sigterm else None
        # This also runs when the interpreter exits, and then prints an unseen failure.
        self._finish = weakref.finalize(
            self, _finish, self._writer, self._folder, self._termination, self._jobs
        )

    @property
    def stop_requested(self) -> bool:
        """Whether SIGTERM has arrived, at any rank of a job. Needs `handle_sigterm=True`."""
        if self._termination is None:
            return False
        job = self._job()
        return job.ranks.any(self._termination.is_set) if job else self._termination.is_set

    def _job(self) -> Job | None:
        """None outside a process group."""
        if not self._jobs and self._arena is not None and self._is_in_group():
            self._jobs.append(self._new_job(alone=False))
        return self._jobs[0] if self._jobs else None

    def _is_in_group(self) -> bool:
        group = sys.modules.get("torch.distributed") if self._distributed else None
        return bool(group and group.is_available() and group.is_initialized())

    def _new_job(self, *, alone: bool) -> Job:
        from tensorkeep._training.job import Job

        return Job(self._folder, self._retention, alone=alone)

    def save(
        self, step: int, state: Mapping[Any, Any], *, score: SupportsFloat | None = None
    ) -> Future[str]:
        """Copies `state` and the global generators, and returns while the copy is being written.

        The future gives the file's path once it is durable. The call first waits for the save
        before it, and raises that one's failure.
        """
        called = time.monotonic()
        step = _checked_step(step)
        if not isinstance(state, Mapping):
            raise TypeError(f"the state must be a dict, not {type(state).__name__}")
        metadata = {capture.VERSION_KEY: str(capture.VERSION), capture.STEP_KEY: str(step)}
        # A last save before stopping often repeats the step, which must not cost it its place.
        score = self._last_score.get(step) if score is None else float(score)
        self._last_score = {} if score is None else {step: score}
        if score is not None:
            metadata[capture.SCORE_KEY] = repr(score)
        path = self._folder.path_for(step, self._suffix)
        with self._turn.of_this_process():
            arena = self._become_writer()
            self._writer.wait()
            start = time.monotonic()
            self._warn_of_later_steps(step)
            if job := self._job():
                future = job.save(step, state, metadata, self._transforms, self._writer)
                report_since("save.stall.ms", called)
                return future
            reducer = capture.TypeRecorder()
            saver = Saver(path, transforms=self._transforms, metadata=metadata, reducer=reducer)
            with naming_errors(reducer.loaders):
                draft = saver.draft(capture.capture(state, reducer))
                arena.snapshot(draft)
            pending = Pending(draft, path, step, math.nan if score is None else score, start)
            commit = functools.partial(pending.commit, self._folder, self._retention)
            future = self._writer.start(commit)
            self._check_resume(state, reducer)
        report_since("save.stall.ms", called)
        return future

    def _trust_with(self, objects: list[Any], values: list[Any]) -> Trust:
        return self._trusted.with_safe_globals().with_live(
            values, lambda: capture.states_of(objects)
        )

    def _check_resume(self, state: Mapping[Any, Any], saved: capture.TypeRecorder) -> None:
        """A resume starts from the values that this run gave to `restore`, not from today's."""
        objects, values = capture.split(state)
        trust = self._trust_with(
            objects, values if self._initial_code is None else self._initial_code
        )
        self._resume_check.warn_of_refusals(saved, trust)
        self._resume_check.warn_of_datasets(saved)
        self._resume_check.warn_of_copies(saved)

    def _become_writer(self) -> _native.SnapshotArena:
        if self._arena is None:
            raise ValueError("the Checkpointer is closed")
        if self._read_only:
            raise ValueError("the Checkpointer is read-only")
        if self._writer.is_inherited:
            raise RuntimeError("a Checkpointer saves only in the process that created it")
        (self._job() or self._folder).claim()
        return self._arena

    def _warn_of_later_steps(self, step: int) -> None:
        if self._has_saved:
            return
        self._has_saved = True
        sound = set(self._folder.files()) - self._retention.damaged
        if sound and (latest := max(sound)).step > step:
            warnings.warn(
                f"saving step {step}, but a restore will prefer {latest.path} until it is removed",
                stacklevel=3,
            )

    def restore(
        self,
        state: MutableMapping[Any, Any],
        *,
        step: int | None = None,
        strict: bool = True,
        generators: bool = True,
    ) -> int | None:
        """Loads the newest sound checkpoint, or `step`, into `state` and the global generators.

        Returns its step, or None if there is no checkpoint at all. Entries that only the
        checkpoint has are added to `state`; `strict=False` allows entries that only `state` has.
        """
        if not isinstance(state, MutableMapping):
            raise TypeError(f"the state must be a dict, not {type(state).__name__}")
        with self._turn.of_this_process():
            self._writer.wait()
            step = None if step is None else _checked_step(step)
            self._last_score = {}
            objects, values = capture.split(state)
            if self._initial_code is None:
                self._initial_code = list(code_in(values).values())
            trust = self._trust_with(objects, values)
            options = {"trusted": trust, **self._access}
            if self._arena is not None and (job := self._job()):
                return job.restore(state, step, strict, generators, options)
            in_group = self._is_in_group()
            if in_group or any(os.path.isdir(file.path) for file in self._folder.files()):
                with contextlib.closing(self._new_job(alone=not in_group)) as job:
                    return job.restore(state, step, strict, generators, options)
            found = self._read_newest(step, trust)
        if found is None:
            return None
        file, saved, generator_states = found
        try:
            restoration = Restoration(state, saved, strict)
        except MismatchError as error:
            error.file = file.path
            raise
        restoration.apply()
        if generators:
            restore_globals(generator_states)
        return file.step

    def _read_newest(self, step: int | None, trust: Trust) -> tuple[StepFile, Any, Any] | None:
        failures: dict[StepFile, Exception] = {}
        # The folder is listed anew each time, since its writer may be another process.
        while untried := [
            file
            for file in self._folder.files()
            if file not in failures and step in (None, file.step)
        ]:
            file = untried[-1]
            try:
                contents = file_reading.read(file.path, trusted=trust, **self._access)
            except (CheckpointError, OSError) as error:
                if isinstance(error, FileNotFoundError) and not os.path.lexists(file.path):
                    continue
                if step is not None or not file_reading.is_damage(error):
                    raise
                failures[file] = error.with_traceback(None)
                continue
            for skipped, cause in failures.items():
                warnings.warn(f"resuming step {file.step}: {cause}", stacklevel=3)
                if not isinstance(cause, OSError | file_reading.ForeignFileError):
                    self._retention.damaged.add(skipped)
            return file, *contents
        if step is not None:
            raise FileNotFoundError(errno.ENOENT, "no checkpoint of this step", self.path(step))
        if failures:
            newest = next(iter(failures.values()))
            summary = f"none of its {len(failures)} checkpoints can be read; the newest: {newest}"
            raise CorruptCheckpointError(summary, self._folder.path) from newest
        return None

    def wait(self) -> None:
        """Returns once the pending save is durable, or raises its failure."""
        self._writer.wait()

    def steps(self) -> list[int]:
        """The steps on disk, oldest first. Call `wait` first to count a pending save."""
        return sorted({file.step for file in self._folder.files()})

    def best_step(self) -> int | None:
        """The step on disk with the best `score`, if any has one."""
        return self._retention.best_step(self._folder.files())

    def path(self, step: int) -> str:
        """Where the step's file is, or would be."""
        step = _checked_step(step)
        existing = [file.path for file in self._folder.files() if file.step == step]
        suffix = "" if self._jobs or self._is_in_group() else self._suffix
        return existing[-1] if existing else self._folder.path_for(step, suffix)

    def close(self) -> None:
        """Waits as `wait` does, and gives up the folder, the arena and SIGTERM."""
        try:
            self.wait()
        finally:
            self._arena = None
            self._finish()

    def __enter__(self) -> Self:
        if not self._read_only:
            self._become_writer()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpointer {self._folder.path!r}>"


def _finish(
    writer: Writer, folder: Folder, termination: TerminationFlag | None, jobs: list[Job]
) -> None:
    try:
        writer.wait()
    finally:
        folder.release()
        if jobs and not writer.is_inherited:
            jobs[0].close()
        if termination is not None:
            termination.uninstall()


def _metadata(path: str, **access: Any) -> dict[str, str]:
    with Checkpoint(path, **access) as checkpoint:
        return step_folders.metadata_of(checkpoint) if os.path.isdir(path) else checkpoint.metadata


def _checked_step(step: int) -> int:
    if operator.index(step) < 0:
        raise ValueError(f"a step cannot be negative, and {step} is")
    return operator.index(step)
