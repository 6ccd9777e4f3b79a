"""Saves one step, as a file or as a job's folder, and whole or as a delta of the step before."""

from __future__ import annotations

import functools
import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import CheckpointError
from tensorkeep._native import Chain, DeltaBase, NewStepFolder, StepDraft
from tensorkeep._operations.reading import Checkpoint, access_for
from tensorkeep._operations.saving import Saver, _chain_of
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._training import capture
from tensorkeep._training.background import Saved, Write, commit_file
from tensorkeep._training.copier import Copier
from tensorkeep._training.damage import Finding, finding_of
from tensorkeep._training.lineage import Lineage
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.retention import Retention
from tensorkeep._training.run import Run, Step, step_name
from tensorkeep._values import flat
from tensorkeep._values.tensor_loader import naming_errors


class NewStep(NamedTuple):
    """What one call of `save` asks for."""

    number: int
    state: Mapping[Any, Any]
    metadata: dict[str, str]
    cast: _native.dtype | None


class Prepared(NamedTuple):
    """`code` has what a resume would have to build, and `values` names the live tensors."""

    write: Write
    code: CodeRecorder
    values: Callable[[], Mapping[str, Any]]


class StepSaver:
    """`access` has the `key` and the `registry` that read what `transforms` write."""

    def __init__(
        self,
        run: Run,
        lineage: Lineage,
        retention: Retention,
        full_every: int | None,
        transforms: Sequence[Any],
        access: dict[str, Any],
    ) -> None:
        if full_every is not None and operator.index(full_every) < 1:
            raise ValueError(f"full_every must be at least 1, not {full_every}")
        self._run, self._lineage, self._retention = run, lineage, retention
        self._most_deltas = min(operator.index(full_every or 1) - 1, _native.MAX_DELTA_CHAIN)
        self._transforms, self._access = transforms, access
        # No step of the run is above this, once it is known.
        self._highest: int | None = None

    def whole_name(self, number: int, is_folder: bool) -> str:
        return step_name(number, "" if is_folder else ".tk" if self._transforms else ".pt")

    def prepare_file(self, step: NewStep, copier: Copier | None) -> Prepared:
        """A lone process writes a step as one file."""
        reducer = capture.TypeRecorder()
        chain = _chain_of(self._transforms) if self._transforms or self._most_deltas else None
        tree = capture.capture(step.state, reducer)
        number, obsolete = step.number, self._obsolete_after(step)
        with naming_errors(reducer.loaders):
            drafts = [StepDraft(tree, reducer, list(step.metadata.items()), step.cast)]
            if copier is not None:
                owners = functools.partial(capture.objects_in, step.state)
                copier.copy(drafts[0].move_into, tree, owners, step.cast)

        def write() -> Saved:
            # The next snapshot uses the arena's memory again only if nothing refers to it.
            draft = drafts.pop()
            if copier is not None:
                copier.finish()
            self._release_dependants(number)
            with naming_errors(reducer.loaders):
                return self._write_file(number, draft, chain, obsolete, copier is None)

        return Prepared(write, reducer, lambda: flat.leaves(tree))

    def _write_file(
        self,
        number: int,
        draft: StepDraft,
        chain: Chain | None,
        obsolete: Callable[..., list[str]],
        is_live: bool,
    ) -> Saved:
        folder = self._run.for_writing
        if chain is not None and (base := self._base_for(number, is_folder=False)):
            try:
                delta = draft.delta(chain, (self._open(base), base.name, {}))
                target = folder / step_name(number, ".tk")
                return commit_file(delta, target, obsolete(base), is_live, is_encoded=True)
            except (CheckpointError, OSError) as error:
                self._give_up(base, finding_of(error), str(error))
        is_encoded = bool(self._transforms)
        whole, name = draft.whole(chain if is_encoded else None), self.whole_name(number, False)
        return commit_file(whole, folder / name, obsolete(), is_live, is_encoded=is_encoded)

    def prepare_folder(self, step: NewStep, copier: Copier | None, ranks: Ranks) -> Prepared:
        """The ranks of a group write a step as a folder, which rank 0 begins and commits."""
        from tensorkeep._training import job_deltas, job_steps

        number, metadata, obsolete = step.number, step.metadata, self._obsolete_after(step)
        run, task, name = self._run, f"save step {number}", self.whole_name(number, True)
        try:
            snapshot, live_views = job_steps.take_snapshot(step.state, copier, step.cast)
        except Exception as error:
            # The other ranks are waiting to hear of this save.
            ranks.fail(task, error)

        def write() -> Saved:
            begun: list[NewStepFolder] = []
            leftovers: list[BaseException] = []

            def begin() -> tuple[str, Step | None]:
                self._release_dependants(number)
                base = self._base_for(number, is_folder=True)
                begun.append(NewStepFolder(run.for_writing / name))
                return begun[0].name, base

            def commit() -> None:
                if base and deltas and deltas.failure:
                    self._give_up(base, *deltas.failure)
                    leftovers.extend(begun[0].commit(obsolete()))
                else:
                    leftovers.extend(begun[0].commit(obsolete(base)))

            try:
                if copier is not None:
                    copier.finish()
            except Exception as error:
                snapshot.pieces.clear()
                ranks.fail(task, error)
            try:
                unfinished_name, base = ranks.on_first(task, begin)
                deltas = None
                if base:
                    opener = functools.partial(self._open, base)
                    deltas = job_deltas.Deltas(base.name, opener, _chain_of(self._transforms))
                folder = run.for_writing / unfinished_name
                sizes = job_steps.write(snapshot, folder, ranks, metadata, self._transforms, deltas)
                ranks.on_first("commit", commit)
            finally:
                for unfinished in begun:
                    unfinished.abandon()
            return Saved(str(run.folder / name), *sizes, leftovers)

        return Prepared(write, snapshot.code, lambda: live_views)

    def _obsolete_after(self, step: NewStep) -> Callable[..., list[str]]:
        score = float(step.metadata.get(capture.SCORE_KEY, math.nan))
        return functools.partial(self._retention.obsolete, step.number, score)

    def _base_for(self, number: int, *, is_folder: bool) -> Step | None:
        """The step before, unless it is time for a whole step or that one is not sound."""
        if not self._most_deltas:
            return None
        steps = [step for step in self._run.candidates() if step.number < number]
        before = next(filter(self._run.is_step, reversed(steps)), None)
        if before is None or before.is_folder != is_folder:
            return None
        chain = self._retention.sound_chain(before, steps)
        return before if chain and len(chain) <= self._most_deltas else None

    def _open(self, base: Step) -> DeltaBase:
        access = access_for(self._access.get("key"), self._access.get("registry"))
        return DeltaBase(self._run.folder / base.name, access)

    def _give_up(self, base: Step, finding: Finding, cause: str) -> None:
        message = "a step is saved whole, since no delta of %s could be made: %s"
        logging.getLogger("tensorkeep").warning(message, base.name, cause)
        if finding is Finding.DAMAGED:
            self._retention.damaged.add(base)

    def _release_dependants(self, number: int) -> None:
        """Makes whole the deltas of a step that is about to be replaced.

        Their values stay the same, so their own dependants need no change.
        """
        if self._highest is None or number <= self._highest:
            steps = self._run.candidates()
            for dependant in self._lineage.dependants(number, steps):
                self._make_whole(dependant, number)
            self._lineage.keep_only({step for step in steps if step.number != number})
            self._highest = steps[-1].number if steps else 0
        self._highest = max(self._highest, number)

    def _make_whole(self, step: Step, replaced: int) -> None:
        target, transforms = self._run.for_writing / step.name, self._transforms
        self._lineage.forget(step)
        try:
            if step.is_folder:
                from tensorkeep._training import job_deltas

                job_deltas.make_whole(target, transforms, self._access)
                return
            with Checkpoint(target, **self._access) as old:
                kept = {"keep_numpy": True, "keep_storages": True, "metadata": old.metadata}
                Saver(target, transforms=transforms, **kept).save_unreported(old.tree)  # type: ignore[arg-type]
        except (CheckpointError, OSError) as error:
            if finding_of(error) is not Finding.DAMAGED:
                error.add_note(f"{step.name} needs step {replaced}, and could not be made whole.")
                raise
            self._retention.damaged.add(step)
