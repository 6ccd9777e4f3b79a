"""Decides which checkpoints a new one makes obsolete."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._training.capture import SCORE_KEY, VERSION_KEY
from tensorkeep._training.damage import Finding, finding_of
from tensorkeep._training.lineage import Lineage
from tensorkeep._training.run import Run, Step


def _count(name: str, value: Any, least: int) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


class Retention:
    """`read_metadata` gives a step's metadata, which says whether it is ours and has its score."""

    def __init__(
        self,
        run: Run,
        lineage: Lineage,
        keep: int | None,
        keep_every: int | None,
        keep_best: int,
        best: str,
        read_metadata: Callable[[Step], Mapping[str, str]],
    ) -> None:
        if best not in ("min", "max"):
            raise ValueError(f"best must be 'min' or 'max', not {best!r}")
        self._run = run
        self._lineage = lineage
        self._keep = None if keep is None else _count("keep", keep, 1)
        self._every = None if keep_every is None else _count("keep_every", keep_every, 1)
        self._keep_best = _count("keep_best", keep_best, 0)
        self._sign = 1 if best == "min" else -1
        self._read_metadata = read_metadata
        self._scores: dict[Step, float] = {}
        # Damaged steps do not count toward `keep`.
        self.damaged: set[Step] = set()

    def _score(self, step: Step) -> float | None:
        """None unless the step is known to be ours and sound. NaN if it has no score."""
        if step not in self._scores and step not in self.damaged and self._run.is_step(step):
            try:
                if VERSION_KEY in (metadata := self._read_metadata(step)):
                    self._scores[step] = float(metadata.get(SCORE_KEY, "nan"))
            except (CheckpointError, OSError, ValueError) as error:
                # A file of no known format may be the user's. It stays unless a restore skips it.
                is_corrupt = isinstance(error, CorruptCheckpointError)
                if is_corrupt and finding_of(error) is Finding.DAMAGED:
                    self.damaged.add(step)
        return None if step in self.damaged else self._scores.get(step)

    def sound_chain(self, step: Step, steps: list[Step]) -> list[Step] | None:
        """The step and its bases, if it is ours and none of them is known to be damaged."""
        if self._score(step) is None:
            return None
        try:
            chain = self._lineage.chain(step, steps)
        except (CheckpointError, OSError) as error:
            if finding_of(error) is Finding.DAMAGED:
                self.damaged.add(step)
            return None
        if self.damaged.isdisjoint(chain):
            return chain
        self.damaged.add(step)
        return None

    def _may_be_sound(self, step: Step, steps: list[Step]) -> bool:
        """A chain that cannot be looked at for now is not thereby damaged."""
        return bool(self.sound_chain(step, steps)) or self._score(step) is not None

    def _best_first(self, steps: list[Step], new: Mapping[int, float]) -> list[int]:
        known = {step.number: self._score(step) for step in steps} | dict(new)
        ranked = (
            (self._sign * score, number)
            for number, score in known.items()
            if score is not None and not math.isnan(score)
        )
        return [number for _, number in sorted(ranked)]

    def best_step(self) -> int | None:
        return next(iter(self._best_first(self._run.candidates(), {})), None)

    def obsolete(self, number: int, score: float, base: Step | None = None) -> list[str]:
        """What may go once step `number` is durable. Later steps, from before a rewind, stay.

        `base` is what the new step is a delta of. A delta comes before its base in the list.
        It reads no step that is older than all that may go, so a long run costs no more.
        """
        steps = self._run.candidates()
        same = [step for step in steps if step.number == number]
        doomed = [step for step in same if self._score(step) is not None or step in self.damaged]
        if self._keep is not None:
            doomed += self._expired([step for step in steps if step.number < number], number, score)
        doomed = self._lineage.removable(doomed, steps, base)
        # A folder in a bucket has no version, so what is known of one that is saved again must go.
        lasting = set(steps).difference(same)
        self._lineage.keep_only(lasting)
        # `best_step` may add to the scores from another thread, so this walks a copy.
        scores = self._scores.copy()
        self._scores = {step: score for step, score in scores.items() if step in lasting}
        self.damaged = self.damaged.difference(step for step in same if not step.version)
        return [step.name for step in doomed]

    def _expired(self, earlier: list[Step], number: int, score: float) -> list[Step]:
        recent = {number}
        for step in reversed(earlier):
            if len(recent) != self._keep and self._may_be_sound(step, earlier):
                recent.add(step.number)
        best = self._best_first(earlier, {number: score}) if self._keep_best else []
        kept = recent.union(best[: self._keep_best])
        return [
            step
            for step in earlier
            if step.number not in kept
            and not (self._every and step.number % self._every == 0)
            and (
                self._score(step) is not None
                or (step in self.damaged and step.number < min(recent))
            )
        ]
