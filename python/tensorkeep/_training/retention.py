"""Decides which checkpoints a new one makes obsolete."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._training.capture import SCORE_KEY, VERSION_KEY
from tensorkeep._training.folder import StepFile


def _count(name: str, value: Any, least: int) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


class Retention:
    """`read_metadata` gives a file's metadata, which says whether it is ours and has its score."""

    def __init__(
        self,
        keep: int | None,
        keep_every: int | None,
        keep_best: int,
        best: str,
        read_metadata: Callable[[str], Mapping[str, str]],
    ) -> None:
        if best not in ("min", "max"):
            raise ValueError(f"best must be 'min' or 'max', not {best!r}")
        self._keep = None if keep is None else _count("keep", keep, 1)
        self._every = None if keep_every is None else _count("keep_every", keep_every, 1)
        self._keep_best = _count("keep_best", keep_best, 0)
        self._sign = 1 if best == "min" else -1
        self._read_metadata = read_metadata
        self._scores: dict[StepFile, float] = {}
        # They take no place from a sound checkpoint.
        self.damaged: set[StepFile] = set()

    def _sound(self, files: Iterable[StepFile]) -> dict[StepFile, float]:
        """The files that are known to be ours, with their scores. NaN stands for none."""
        scores = {}
        for file in files:
            try:
                if file in self._scores:
                    scores[file] = self._scores[file]
                elif VERSION_KEY in (metadata := self._read_metadata(file.path)):
                    scores[file] = float(metadata.get(SCORE_KEY, "nan"))
            except CorruptCheckpointError:
                self.damaged.add(file)
            except (CheckpointError, OSError, ValueError):
                continue
        self._scores = scores
        return {file: score for file, score in scores.items() if file not in self.damaged}

    def _best_first(self, scores: Mapping[int, float]) -> list[int]:
        scored = (step for step, score in scores.items() if not math.isnan(score))
        return sorted(scored, key=lambda step: (self._sign * scores[step], step))

    def best_step(self, files: Iterable[StepFile]) -> int | None:
        scores = {file.step: score for file, score in self._sound(files).items()}
        return next(iter(self._best_first(scores)), None)

    def obsolete(self, files: list[StepFile], step: int, score: float) -> list[str]:
        """What may go once `step` is durable. Later steps, from before a rewind, are left alone."""
        same = [file for file in files if file.step == step]
        earlier = [file for file in files if file.step < step and self._keep is not None]
        sound = self._sound(earlier + same)
        replaced = [file.path for file in same if file in sound or file in self.damaged]
        if self._keep is None:
            return replaced
        scores = {file.step: score for file, score in sound.items()} | {step: score}
        kept = {*sorted(scores)[-self._keep :], *self._best_first(scores)[: self._keep_best]}
        oldest_recent = sorted(scores)[-self._keep :][0]
        return replaced + [
            file.path
            for file in earlier
            if file.step not in kept
            and not (self._every and file.step % self._every == 0)
            and (file in sound or (file in self.damaged and file.step < oldest_recent))
        ]
