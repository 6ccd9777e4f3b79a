"""`Checkpointer`: its options, and the order of a save and of a restore."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from tensorkeep._errors import warn
from tensorkeep._forks import ProcessLock
from tensorkeep._native import NewStepFolder, SnapshotArena
from tensorkeep._operations.locations import Path, StorageOptions, locate
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._training import capture, fallback, restoring, step_folders
from tensorkeep._training.background import BackgroundSaver, Saved, Write, prepare_file
from tensorkeep._training.ranks import Ranks, is_in_group
from tensorkeep._training.resumable import LiveTrust
from tensorkeep._training.retention import Retention
from tensorkeep._training.run import Run, Step, step_name
from tensorkeep._training.termination import TerminationFlag
from tensorkeep._transforms.encoding import reconcile

if TYPE_CHECKING:
    from concurrent.futures import Future


class Checkpointer:
    """Saves a training run's state into `directory` in the background, and resumes from it.

    keep: how many of the latest steps stay. None keeps all.
    keep_every: also keep the steps that are multiples of this.
    keep_best: also keep this many steps with the best `score`.
    best: whether the lowest ("min") or the highest ("max") score is the best.
    snapshot: with "copy", `save` returns once the state is copied. With "none" it holds no copy,
        and returns once the state is written.
    transforms, key: write `.tk` files through the transforms, encrypted with the key.
    registry, trusted: as for `tensorkeep.open`.
    handle_sigterm: SIGTERM sets `stop_requested` instead of ending the process.
    read_only: for reading beside a run that is writing.
    distributed: under a process group, all ranks make the same calls and a step is a folder.
        False makes this Checkpointer one rank's own.
    storage_options: the credentials and settings for a `directory` that is a URL.
    """

    __module__ = "tensorkeep"

    def __init__(
        self,
        directory: Path,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        snapshot: Literal["copy", "none"] = "copy",
        transforms: Sequence[Any] = (),
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        handle_sigterm: bool = False,
        read_only: bool = False,
        distributed: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        if snapshot not in ("copy", "none"):
            raise ValueError(f"snapshot must be 'copy' or 'none', not {snapshot!r}")
        self._run = Run(locate(directory, storage_options, absolute=True))
        self._copies = snapshot == "copy"
        self._transforms, self._access = reconcile(transforms, key, registry)
        self._trust = LiveTrust(Trust.of(trusted))
        read_metadata = functools.partial(_metadata, self._run, self._access)
        self._retention = Retention(self._run, keep, keep_every, keep_best, best, read_metadata)
        self._read_only = read_only
        self._distributed = distributed
        # It has the job's ranks once they have met, and is shared with the finalizer.
        self._group: list[Ranks] = []
        self._claimed_by: bool | None = None
        self._saver = BackgroundSaver()
        self._turn = ProcessLock()
        self._is_restoring = False
        self._has_saved = False
        self._last_score: dict[int, float] = {}
        self._termination = TerminationFlag() if handle_sigterm else None
        # This also runs when the interpreter exits, and then prints an unseen failure.
        self._finish = weakref.finalize(
            self, _finish, self._saver, self._run, self._termination, self._group
        )
        self._is_closed = False

    @property
    def stop_requested(self) -> bool:
        """Whether SIGTERM has arrived, at any rank of a job. Needs `handle_sigterm=True`."""
        return self._termination is not None and self._ranks().any(self._termination.is_set)

    def _ranks(self) -> Ranks:
        """The program may start its process group after it has made the Checkpointer."""
        if not self._group and not self._is_closed and self._distributed and is_in_group():
            self._group.append(_group_ranks())
        return self._group[0] if self._group else Ranks()

    def save(
        self, step: int, state: Mapping[Any, Any], *, score: SupportsFloat | None = None
    ) -> Future[str]:
        """Saves `state` and the global generators as `step`.

        The future gives the step's path once it is durable. The call first waits for the save
        before it, and raises that one's failure.
        """
        step = _checked_step(step)
        if not isinstance(state, Mapping):
            raise TypeError(f"the state must be a dict, not {type(state).__name__}")
        metadata = {capture.VERSION_KEY: str(capture.VERSION), capture.STEP_KEY: str(step)}
        # A last save before stopping often repeats the step, which must not lose its score.
        score = self._last_score.get(step) if score is None else float(score)
        self._last_score = {} if score is None else {step: score}
        if score is not None:
            metadata[capture.SCORE_KEY] = repr(score)
        with self._turn.of_this_process():
            if self._is_restoring:
                raise RuntimeError("the state is half restored, so a signal handler cannot save it")
            ranks = self._become_writer()
            prepare_step = self._prepare_folder if ranks.is_group else self._prepare_file
            recorders: list[CodeRecorder] = []

            def prepare(arena: SnapshotArena | None) -> Write:
                self._warn_of_later_steps(step)
                write, recorder = prepare_step(step, state, metadata, arena)
                recorders.append(recorder)
                return write

            note = f"The checkpoint of step {step} was not saved."
            future = self._saver.save(
                prepare, copies=self._copies, on_failure=lambda error: error.add_note(note)
            )
            self._trust.check_resume(state, recorders[0])
        return future

    def _prepare_file(
        self,
        step: int,
        state: Mapping[Any, Any],
        metadata: dict[str, str],
        arena: SnapshotArena | None,
    ) -> tuple[Write, CodeRecorder]:
        """A lone process writes a step as one file."""
        target, reducer = self._run.for_writing / self._name_of(step), capture.TypeRecorder()
        saver = Saver(target, transforms=self._transforms, metadata=metadata, reducer=reducer)
        obsolete = functools.partial(self._retention.obsolete, step, _score_in(metadata))
        return prepare_file(
            saver, capture.capture(state, reducer), target, arena, obsolete
        ), reducer

    def _prepare_folder(
        self,
        step: int,
        state: Mapping[Any, Any],
        metadata: dict[str, str],
        arena: SnapshotArena | None,
    ) -> tuple[Write, CodeRecorder]:
        """The ranks of a group write a step as a folder, which rank 0 begins and commits."""
        from tensorkeep._training import job_steps

        ranks, task, name = self._ranks(), f"save step {step}", self._name_of(step)
        run, retention, transforms = self._run, self._retention, self._transforms
        try:
            snapshot = job_steps.take_snapshot(state, arena)
        except Exception as error:
            # The other ranks are waiting to hear of this save.
            ranks.fail(task, error)

        def write() -> Saved:
            begun: list[NewStepFolder] = []
            leftovers: list[BaseException] = []

            def begin() -> str:
                begun.append(NewStepFolder(run.for_writing / name))
                return begun[0].name

            def commit() -> None:
                leftovers.extend(begun[0].commit(retention.obsolete(step, _score_in(metadata))))

            try:
                folder = run.for_writing / ranks.on_first(task, begin)
                nbytes, stored = job_steps.write(snapshot, folder, ranks, metadata, transforms)
                ranks.on_first("commit", commit)
            finally:
                for unfinished in begun:
                    unfinished.abandon()
            return Saved(str(run.folder / name), nbytes, stored, leftovers)

        return write, snapshot.code

    def _name_of(self, step: int) -> str:
        is_folder = self._group or (self._distributed and is_in_group())
        return step_name(step, "" if is_folder else ".tk" if self._transforms else ".pt")

    def _become_writer(self) -> Ranks:
        if self._is_closed:
            raise ValueError("the Checkpointer is closed")
        if self._read_only:
            raise ValueError("the Checkpointer is read-only")
        if self._saver.is_inherited:
            raise RuntimeError("a Checkpointer saves only in the process that created it")
        ranks = self._ranks()
        if self._claimed_by != ranks.is_group:
            ranks.on_first("open the folder", self._run.claim)
            self._claimed_by = ranks.is_group
        return ranks

    def _warn_of_later_steps(self, number: int) -> None:
        if self._has_saved:
            return
        self._has_saved = True
        later = (step for step in reversed(self._run.candidates()) if step.number > number)
        sound = (step for step in later if step not in self._retention.damaged)
        if latest := next(filter(self._run.is_step, sound), None):
            path = self._run.folder / latest.name
            warn(f"saving step {number}, but a restore will prefer {path} until it is removed")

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
        with self._turn.of_this_process(), self._ranks_for_reading() as ranks:
            self._saver.wait()
            step = None if step is None else _checked_step(step)
            self._last_score = {}
            options = {"trusted": self._trust.for_restoring(state), **self._access}
            # It runs only once a step is found, since `state_dict()` may change a fresh object.
            survey = functools.cache(
                lambda: ranks.each("list tensors", lambda: restoring.survey(state, ranks))
            )

            def read(found: Step) -> restoring.Plan:
                source = self._run.folder / found.name
                return restoring.prepare(
                    source,
                    found.is_folder,
                    state,
                    survey(),
                    ranks,
                    strict=strict,
                    generators=generators,
                    step=found.number,
                    **options,
                )

            found = fallback.read_newest(self._run, ranks, step, read, self._retention.damaged)
            if found is None:
                return None
            self._is_restoring = True
            try:
                ranks.each("load the state", found[1].apply)
            finally:
                self._is_restoring = False
            return found[0].number

    @contextlib.contextmanager
    def _ranks_for_reading(self) -> Iterator[Ranks]:
        """A closed Checkpointer still restores. A job's ranks then meet for that one call."""
        if not self._is_closed:
            yield self._ranks()
            return
        ranks = _group_ranks() if self._distributed and is_in_group() else Ranks()
        try:
            yield ranks
        finally:
            ranks.leave()

    def wait(self) -> None:
        """Returns once the pending save is durable, or raises its failure."""
        self._saver.wait()

    def steps(self) -> list[int]:
        """The steps that are saved, oldest first. Call `wait` first to count a pending save."""
        return sorted({step.number for step in self._run.newest_first()})

    def best_step(self) -> int | None:
        """The saved step with the best `score`, if any has one."""
        return self._retention.best_step()

    def path(self, step: int) -> str:
        """Where the step's file or folder is, or would be."""
        existing = next(self._run.newest_first(step := _checked_step(step)), None)
        return str(self._run.folder / (existing.name if existing else self._name_of(step)))

    def close(self) -> None:
        """Waits as `wait` does, and gives up the folder, the copy's memory and SIGTERM."""
        try:
            self.wait()
        finally:
            self._is_closed = True
            self._finish()

    def __enter__(self) -> Self:
        if not self._read_only:
            self._become_writer()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpointer {str(self._run.folder)!r}>"


def _group_ranks() -> Ranks:
    from tensorkeep._training.group_ranks import GroupRanks

    return GroupRanks()


def _finish(
    saver: BackgroundSaver, run: Run, termination: TerminationFlag | None, group: list[Ranks]
) -> None:
    try:
        saver.close()
    finally:
        run.release()
        if group and not saver.is_inherited:
            group[0].leave()
        if termination is not None:
            termination.uninstall()


def _metadata(run: Run, access: dict[str, Any], step: Step) -> dict[str, str]:
    with Checkpoint(run.folder / step.name, **access) as checkpoint:
        return step_folders.metadata_of(checkpoint) if step.is_folder else checkpoint.metadata


def _score_in(metadata: Mapping[str, str]) -> float:
    return float(metadata.get(capture.SCORE_KEY, math.nan))


def _checked_step(step: int) -> int:
    if operator.index(step) < 0:
        raise ValueError(f"a step cannot be negative, and {step} is")
    return operator.index(step)
