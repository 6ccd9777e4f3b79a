"""Keeps live state at the newest step of a run that another process writes."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorkeep._errors import CheckpointError, CorruptCheckpointError, MismatchError, warn
from tensorkeep._training.lineage import Lineage
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.run import Run, Step

# The pause between two listings is a tenth of the time waited so far, within these seconds.
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5
# How often a read starts again because the writer has changed the run meanwhile.
_MAX_ATTEMPTS = 8


class Restored(NamedTuple):
    """`is_patch` says that some tensor was patched, and not read."""

    step: Step
    is_patch: bool


class Follower:
    """`restore` takes a step's number, or None for the newest sound one, and gives what it read."""

    def __init__(
        self, run: Run, ranks: Callable[[], Ranks], restore: Callable[[int | None], Restored | None]
    ) -> None:
        self._run, self._ranks, self._restore = run, ranks, restore
        self._lineage = Lineage(run)

    def steps(self, timeout: float | None) -> Iterator[int]:
        # The newest step that was listed may be damaged, and so not the one that the state holds.
        listed: Step | None = None
        held: Step | None = None
        while news := self._wait(listed, held, math.inf if timeout is None else timeout):
            listed, between = news
            passed = self._pass_through(between)
            try:
                found = self._restore_newest()
                if found and held and found.number < held.number:
                    # A listing that overlaps a save can miss both the new step and the pruned ones.
                    found = self._restore_newest()
            except CorruptCheckpointError as error:
                # An error of the whole folder says that no step is sound, and nothing was changed.
                if error.file != str(self._run.folder) or passed:
                    raise
                warn(f"waiting for a sound step: {error}")
                continue
            if found is None:
                listed = None
            elif found != held:
                held, listed = found, max(found, listed)
                yield found.number

    def _pass_through(self, numbers: list[int]) -> bool:
        """Patching these steps in reads less than a later step's whole chain, if patches fit.

        Returns whether any was restored.
        """
        restored = None
        with contextlib.suppress(CheckpointError, OSError):
            for number in numbers:
                restored = self._restore(number)
                if not self._ranks().any(bool(restored and restored.is_patch)):
                    break
        return restored is not None

    def _wait(
        self, listed: Step | None, held: Step | None, timeout: float
    ) -> tuple[Step, list[int]] | None:
        """A newest step other than `listed`, and the deltas that lie between `held` and it."""
        start = time.monotonic()

        def look() -> tuple[tuple[Step, list[int]] | None, float]:
            waited, steps = time.monotonic() - start, self._run.candidates()
            newest = next(filter(self._run.is_step, reversed(steps)), None)
            is_new = newest is not None and newest != listed
            return (
                newest,
                self._between(held, newest, steps),
            ) if newest and is_new else None, waited

        while True:
            news, waited = self._ranks().on_first("follow", look)
            if news or waited >= timeout:
                return news
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE, timeout - waited))

    def _between(self, held: Step | None, newest: Step, steps: list[Step]) -> list[int]:
        self._lineage.keep_only(set(steps))
        if held is None:
            return []
        try:
            chain = self._lineage.chain(newest, steps)
        except (CheckpointError, OSError):
            return []
        numbers = [step.number for step in reversed(chain)]
        return numbers[numbers.index(held.number) + 1 : -1] if held.number in numbers else []

    def _restore_newest(self) -> Step | None:
        for attempt in itertools.count(1):
            before = self._ranks().on_first("list", self._run.candidates)
            try:
                restored = self._restore(None)
                break
            except MismatchError:
                raise
            except (CheckpointError, OSError):
                after = self._ranks().on_first("list", self._run.candidates)
                if after == before or attempt == _MAX_ATTEMPTS:
                    raise
        return restored.step if restored else None
