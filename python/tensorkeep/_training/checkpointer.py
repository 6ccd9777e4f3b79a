"""`Checkpointer`: its options, and the order of a save and of a restore."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from tensorkeep._errors import warn
from tensorkeep._forks import ProcessLock
from tensorkeep._operations.casting import watching_overflow
from tensorkeep._operations.locations import Path, StorageOptions, locate
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._training import capture, fallback, restoring, step_folders
from tensorkeep._training.background import BackgroundSaver, Write
from tensorkeep._training.copier import Copier, checked_mode, settle
from tensorkeep._training.following import Follower, Restored
from tensorkeep._training.lineage import Lineage
from tensorkeep._training.ranks import Ranks, is_in_group
from tensorkeep._training.resumable import LiveTrust
from tensorkeep._training.retention import Retention
from tensorkeep._training.run import Run, Step
from tensorkeep._training.step_saving import NewStep, Prepared, StepSaver
from tensorkeep._training.termination import TerminationFlag
from tensorkeep._transforms.encoding import reconcile
from tensorkeep._values.tensor_loader import float_dtype

if TYPE_CHECKING:
    from concurrent.futures import Future


class Checkpointer:
    """Saves a training run's state into `directory` in the background, and resumes from it.

    keep: how many of the latest steps stay. None keeps all.
    keep_every: also keep the steps that are multiples of this.
    keep_best: also keep this many steps with the best `score`.
    best: whether the lowest ("min") or the highest ("max") score is the best.
    full_every: of this many saves, one is whole and the others are deltas of the step before.
    snapshot: with "copy", `save` returns once the state is copied. With "overlap" it returns
        sooner, and torch's tensors are copied during the next forward and backward pass. With
        "none" it holds no copy, and returns once the state is written.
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
        full_every: int | None = None,
        snapshot: Literal["copy", "overlap", "none"] = "copy",
        transforms: Sequence[Any] = (),
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        handle_sigterm: bool = False,
        read_only: bool = False,
        distributed: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        self._snapshot = checked_mode(snapshot)
        self._run = Run(locate(directory, storage_options, absolute=True))
        transforms, self._access = reconcile(transforms, key, registry)
        self._trust = LiveTrust(Trust.of(trusted))
        read_metadata = functools.partial(_metadata, self._run, self._access)
        self._lineage = Lineage(self._run, writes_whole_tk=bool(transforms) and not full_every)
        self._retention = Retention(
            self._run, self._lineage, keep, keep_every, keep_best, best, read_metadata
        )
        self._steps = StepSaver(
            self._run, self._lineage, self._retention, full_every, transforms, self._access
        )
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
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        score: SupportsFloat | None = None,
        dtype: Any = None,
    ) -> Future[str]:
        """Saves `state` and the global generators as `step`.

        The future gives the step's path once it is durable. The call first waits for the save
        before it, and raises that one's failure. `dtype` casts the real floating-point tensors as
        they are copied.
        """
        step = _checked_step(step)
        if not isinstance(state, Mapping):
            raise TypeError(f"the state must be a dict, not {type(state).__name__}")
        cast = float_dtype(dtype)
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
            new = NewStep(step, state, metadata, cast)
            prepared: list[Prepared] = []

            def prepare(copier: Copier | None) -> Write:
                settle()
                self._warn_of_later_steps(step)
                if ranks.is_group:
                    prepared.append(self._steps.prepare_folder(new, copier, ranks))
                else:
                    prepared.append(self._steps.prepare_file(new, copier))
                return prepared[0].write

            note = f"The checkpoint of step {step} was not saved."
            with watching_overflow(cast, lambda: prepared[0].values()):
                future = self._saver.save(
                    prepare,
                    copies=self._snapshot != "none",
                    overlaps=self._snapshot == "overlap",
                    on_failure=lambda error: error.add_note(note),
                )
            self._trust.check_resume(state, prepared[0].code)
        return future

    def _name_of(self, step: int) -> str:
        is_folder = self._group or (self._distributed and is_in_group())
        return self._steps.whole_name(step, bool(is_folder))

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
        found = self._restore(_checked_state(state), step, strict=strict, generators=generators)
        return None if found is None else found.step.number

    def follow(
        self, state: MutableMapping[Any, Any], timeout: float | None = None, *, strict: bool = True
    ) -> Iterator[int]:
        """Brings `state` to the newest step whenever the run has a new one, and yields its number.

        Tensors that hold a delta's base are patched. Steps that came while the caller was busy are
        not yielded. It ends after waiting `timeout` seconds for a step, and leaves the global
        generators alone.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or at least 0, not {timeout}")
        restore = functools.partial(
            self._restore, _checked_state(state), strict=strict, generators=False, patches=True
        )
        return Follower(self._run, self._ranks_at_rest, restore).steps(timeout)

    def _ranks_at_rest(self) -> Ranks:
        """A job's ranks take part in one task at a time, and a pending save is one."""
        if self._is_closed:
            raise ValueError("the Checkpointer is closed")
        self._saver.wait()
        return self._ranks()

    def _restore(
        self,
        state: MutableMapping[Any, Any],
        step: int | None,
        *,
        strict: bool,
        generators: bool,
        patches: bool = False,
    ) -> Restored | None:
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
                    patches=patches and not found.name.endswith(".pt"),
                    in_torch_memory=self._snapshot == "overlap",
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
            return Restored(found[0], found[1].is_patch)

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
    with Checkpoint(run.folder / step.name, _opens_base=False, **access) as checkpoint:
        return step_folders.metadata_of(checkpoint) if step.is_folder else checkpoint.metadata


def _checked_state(state: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    if not isinstance(state, MutableMapping):
        raise TypeError(f"the state must be a dict, not {type(state).__name__}")
    return state


def _checked_step(step: int) -> int:
    if operator.index(step) < 0:
        raise ValueError(f"a step cannot be negative, and {step} is")
    return operator.index(step)
