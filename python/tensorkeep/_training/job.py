"""`Checkpointer`'s saves and restores for all the ranks of a job."""

from __future__ import annotations

import errno
import logging
import os
import shutil
import time
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkeep import _native
from tensorkeep._distributed.writer import Writer, Written
from tensorkeep._errors import CheckpointError, CorruptCheckpointError, MismatchError, first_few
from tensorkeep._frameworks.generators import restore_globals
from tensorkeep._training import (
    capture,
    file_reading,
    live,
    step_folders,
    step_reading,
    step_writing,
)
from tensorkeep._training.background import Writer as Background
from tensorkeep._training.folder import Folder, StepFile
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.restore import Restoration
from tensorkeep._training.retention import Retention
from tensorkeep._training.snapshot import Piece, Snapshot
from tensorkeep._training.step_reading import Contents
from tensorkeep.metrics._library import report

if TYPE_CHECKING:
    from concurrent.futures import Future

# Why a step cannot be read, and whether that makes it ours to remove.
Damage = tuple[str, bool]


class Job:
    """Every rank makes the same calls. Rank 0 alone locks, lists, commits and prunes the folder.

    `alone` reads a job's steps in a process that has no process group.
    """

    def __init__(self, folder: Folder, retention: Retention, *, alone: bool) -> None:
        self.ranks = Ranks(alone=alone)
        self._folder = folder
        self._retention = retention
        self._is_claimed = False
        self._spare: dict[str, Piece] = {}

    def claim(self) -> None:
        if not self._is_claimed:
            self.ranks.decide("open the folder", _nothing, lambda _: self._folder.claim())
            self._is_claimed = True

    def close(self) -> None:
        self._spare = {}
        self.ranks.leave()

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        metadata: dict[str, str],
        transforms: Sequence[Any],
        background: Background,
    ) -> Future[str]:
        task, start = f"save step {step}", time.monotonic()
        path = self._folder.path_for(step, "")
        try:
            snapshot = Snapshot(state, self._spare)
        except Exception as error:
            # The other ranks are waiting to hear of this save.
            self.ranks.fail(task, error)
        self._spare = dict(snapshot.pieces)

        def write() -> str:
            try:
                written = self._write(task, step, snapshot, metadata, transforms)
            except Exception as error:
                error.add_note(f"The checkpoint of step {step} was not saved.")
                report("save.failure", 1)
                raise
            written.report(start)
            return path

        return background.start(write)

    def _write(
        self,
        task: str,
        step: int,
        snapshot: Snapshot,
        metadata: dict[str, str],
        transforms: Sequence[Any],
    ) -> Written:
        path, pieces = self._folder.path_for(step, ""), snapshot.pieces

        def prepare(offered: list[dict[str, step_writing.Offer]]) -> tuple[set[str], bool]:
            step_folders.sweep(self._folder.path)
            return step_writing.differing(offered), os.path.isdir(path)

        def publish() -> None:
            score = float(metadata.get(capture.SCORE_KEY, "nan"))
            obsolete = self._retention.obsolete(self._folder.files(), step, score)
            if target != path:
                os.rename(target, path)
                _native.sync_folder(self._folder.path)
            for leftover in step_folders.remove(old for old in obsolete if old != path):
                logging.getLogger("tensorkeep").warning("an old checkpoint stays: %s", leftover)

        ranks = self.ranks
        own, exists = ranks.decide(task, lambda: step_writing.offers(pieces, ranks), prepare)
        # `Writer` replaces an existing folder's contents atomically, which a rename cannot do.
        target = path if exists else step_folders.unfinished(path)
        stored = step_writing.to_store(pieces, own, ranks, metadata)
        try:
            writer = Writer(target, transforms=transforms)
            # Only the names that rank 0 has are stored at their own paths.
            writer._notes = snapshot.notes
            return step_writing.write(stored, writer, ranks, publish)
        except Exception:
            if ranks.rank == 0 and not exists:
                shutil.rmtree(target, ignore_errors=True)
            raise

    def restore(
        self,
        state: MutableMapping[Any, Any],
        step: int | None,
        strict: bool,
        generators: bool,
        options: dict[str, Any],
    ) -> int | None:
        found = self._read_newest(state, step, options)
        if found is None:
            return None
        file, contents = found
        following = {key: value for key, value in state.items() if key not in contents.left_out}

        def check() -> Restoration:
            try:
                self._report_what_stays(file, contents, strict, generators)
                return Restoration(following, contents.entries, strict)
            except MismatchError as error:
                error.file = file.path
                raise

        def apply() -> None:
            restoration.apply()
            for key, value in following.items():
                if key not in state or state[key] is not value:
                    state[key] = value
            if generators:
                restore_globals(contents.generators)

        restoration = self.ranks.each("check the state", check)
        self.ranks.each("load the state", apply)
        return file.step

    def _read_newest(
        self, state: Mapping[Any, Any], step: int | None, options: dict[str, Any]
    ) -> tuple[StepFile, Contents] | None:
        failures: dict[StepFile, Damage] = {}
        templates = None
        while file := self._choose(step, failures):
            if templates is None:
                templates = self.ranks.each("list tensors", lambda: live.templates_of(state))
            outcome = self._read(file, state, templates, step is None, options)
            if not isinstance(outcome, Contents):
                failures[file] = outcome
                continue
            for skipped, (cause, is_ours) in failures.items():
                warnings.warn(f"resuming step {file.step}: {cause}", stacklevel=4)
                if is_ours:
                    self._retention.damaged.add(skipped)
            return file, outcome
        if step is not None:
            path = self._folder.path_for(step, "")
            raise FileNotFoundError(errno.ENOENT, "no checkpoint of this step", path)
        if failures:
            newest, _ = next(iter(failures.values()))
            cause = f"none of its {len(failures)} checkpoints can be read; the newest: {newest}"
            raise CorruptCheckpointError(cause, self._folder.path)
        return None

    def _choose(self, step: int | None, tried: Mapping[StepFile, Damage]) -> StepFile | None:
        def newest(_: object) -> StepFile | None:
            wanted = (file for file in self._folder.files() if step in (None, file.step))
            return max((file for file in wanted if file not in tried), default=None)

        task = "restore" if step is None else f"restore step {step}"
        return self.ranks.decide(task, _nothing, newest)

    def _read(
        self,
        file: StepFile,
        state: Mapping[Any, Any],
        templates: dict[Any, Any],
        may_fall_back: bool,
        options: dict[str, Any],
    ) -> Contents | Damage:
        """The damage that any rank finds is the outcome on all."""
        read: list[Contents] = []
        # Each machine may have the folder mounted elsewhere.
        path = os.path.join(self._folder.path, os.path.basename(file.path))

        def attempt() -> Damage | None:
            try:
                read.append(step_reading.read(path, state, templates, self.ranks, **options))
            except (CheckpointError, OSError) as error:
                # A folder that lacks one of its files is damaged.
                is_damage = file_reading.is_damage(error) or isinstance(error, FileNotFoundError)
                if not (may_fall_back and is_damage):
                    raise
                is_ours = isinstance(error, CorruptCheckpointError)
                return f"on rank {self.ranks.rank}: {error}", is_ours
            return None

        damage = self.ranks.decide("read", attempt, lambda found: next(filter(None, found), None))
        return damage or read[0]

    def _report_what_stays(
        self, file: StepFile, contents: Contents, strict: bool, generators: bool
    ) -> None:
        if contents.world_size == self.ranks.size:
            return
        sizes = f"saved by {contents.world_size} ranks and is restored by {self.ranks.size}"
        if strict and contents.essential:
            raise MismatchError(
                f"it was {sizes}, but {_listed(contents.essential)} holds weights together with "
                "state of single ranks; make that state an entry of its own, or pass strict=False "
                "to restore the other entries"
            )
        staying = [*map(repr, contents.left_out), *["the global generators"] * generators]
        notes = [f"State of single ranks is not restored: {', '.join(staying)}."] * bool(staying)
        if contents.from_rank_zero:
            notes.append(f"Buffers that differed are rank 0's: {_listed(contents.from_rank_zero)}.")
        if notes:
            warnings.warn(f"step {file.step} was {sizes}. {' '.join(notes)}", stacklevel=2)


def _nothing() -> None:
    return None


def _listed(names: Sequence[Any]) -> str:
    return first_few(list(map(repr, names)), ", ")
