"""Finds the newest step that every rank can read."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tensorkeep._errors import CheckpointError, CorruptCheckpointError, MismatchError, warn
from tensorkeep._training.damage import Finding, finding_of
from tensorkeep._training.ranks import Ranks
from tensorkeep._training.run import Run, Step, step_name

T = TypeVar("T")

# How often a restore starts again because a writer changed or removed the step that it was reading.
_MAX_DISTURBANCES = 16


class _Failure(NamedTuple):
    finding: Finding
    cause: str


def read_newest(
    run: Run, ranks: Ranks, number: int | None, read: Callable[[Step], T], damaged: set[Step]
) -> tuple[Step, T] | None:
    """Reads the newest sound step, or step `number`, and adds those it skipped to `damaged`.

    The folder is listed anew for each attempt, since its writer may be another process.
    """
    skipped: dict[Step, _Failure] = {}
    errors: list[Exception] = []
    disturbances = 0

    def choose() -> Step | None:
        return next((step for step in run.newest_first(number) if step not in skipped), None)

    task = "restore" if number is None else f"restore step {number}"
    while step := ranks.on_first(task, choose):
        outcome, failure = _attempt(run, ranks, step, read)
        if failure is None and not isinstance(outcome, Exception):
            for passed, (finding, cause) in skipped.items():
                warn(f"resuming step {step.number}: {cause}")
                if finding is Finding.DAMAGED:
                    damaged.add(passed)
            return step, outcome
        if failure and failure.finding is Finding.DISTURBED and disturbances < _MAX_DISTURBANCES:
            disturbances += 1
        elif failure and failure.finding in (Finding.DAMAGED, Finding.FOREIGN) and number is None:
            skipped[step] = failure
            errors += [outcome.with_traceback(None)] if isinstance(outcome, Exception) else []
        else:
            ranks.each("give up", lambda: _raise_if_error(outcome))  # noqa: B023 (called at once)
    if number is not None:
        path = run.folder / step_name(number, "")
        raise FileNotFoundError(errno.ENOENT, "no checkpoint of this step", str(path))
    if skipped:
        newest = next(iter(skipped.values())).cause
        cause = f"none of its {len(skipped)} checkpoints can be read; the newest: {newest}"
        raise CorruptCheckpointError(cause, str(run.folder)) from next(iter(errors), None)
    return None


def _attempt(
    run: Run, ranks: Ranks, step: Step, read: Callable[[Step], T]
) -> tuple[T | Exception, _Failure | None]:
    """This rank's result or error, and the failure that all ranks go by."""
    outcomes: list[T | Exception] = []

    def attempt() -> _Failure | None:
        try:
            outcomes.append(read(step))
        except (CheckpointError, OSError) as error:
            outcomes.append(error)
            where = f"on rank {ranks.rank}: " if ranks.is_group else ""
            return _Failure(finding_of(error), f"{where}{error}")
        return None

    def judge(failures: list[_Failure | None]) -> _Failure | None:
        # Damage comes first, since it may be the cause of another rank's misfit.
        failure = min(filter(None, failures), key=lambda found: found.finding.value, default=None)
        if failure and not isinstance(outcomes[0], MismatchError) and step not in run.candidates():
            return failure._replace(finding=Finding.DISTURBED)
        return failure

    failure = ranks.decide("read", attempt, judge)
    return outcomes[0], failure


def _raise_if_error(outcome: object) -> None:
    if isinstance(outcome, Exception):
        raise outcome
