"""A run's folder: the names of its steps, and the claim that admits one writer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorkeep import _native
from tensorkeep._errors import warn
from tensorkeep._native import Location, RunClaim

_PREFIX = "step-"
_STEP_NAME = re.compile(r"step-([0-9]+)(\.pt|\.tk|)")


class Step(NamedTuple):
    """A step's file or folder. Steps sort by number, and a replaced file is a new `Step`."""

    number: int
    modified: int
    name: str
    version: str
    is_folder: bool


def step_name(number: int, suffix: str) -> str:
    return f"{_PREFIX}{number:09}{suffix}"


class Run:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._claim: RunClaim | None = None
        self._folders_that_are_steps: set[Step] = set()

    def candidates(self) -> list[Step]:
        """All that has a step's name, oldest first, from one listing.

        A step has two files if a save in another format was cut short.
        """
        found = []
        for name, is_folder, modified, version in _native.run_entries(self.folder, _PREFIX):
            match = _STEP_NAME.fullmatch(name)
            if match and name == step_name(int(match[1]), match[2]) and (match[2] or is_folder):
                found.append(Step(int(match[1]), modified, name, version, is_folder))
        return sorted(found)

    def is_step(self, candidate: Step) -> bool:
        """False for a folder of other files, such as samples, that shares a step's name."""
        if (
            candidate.is_folder
            and "." not in candidate.name
            and candidate not in self._folders_that_are_steps
        ):
            try:
                if not _native.may_be_step(self.folder / candidate.name):
                    return False
            except OSError as error:
                # Any other error will come again, and be raised, when the step is read.
                return not isinstance(error, FileNotFoundError)
            self._folders_that_are_steps.add(candidate)
        return True

    def newest_first(self, number: int | None = None) -> Iterator[Step]:
        """All steps, or those with this number. A folder is listed only when its turn comes."""
        wanted = (step for step in reversed(self.candidates()) if number in (None, step.number))
        return filter(self.is_step, wanted)

    def claim(self) -> None:
        """Creates the folder, becomes its only writer, and clears up after killed ones."""
        if self._claim is not None:
            return
        self._claim = RunClaim(self.folder)
        if weakness := self._claim.weakness:
            warn(f"{self.folder} {weakness}")
        for leftover in self._claim.sweep():
            warn(f"a stale temporary file stays: {leftover}")

    @property
    def for_writing(self) -> Location:
        """The folder, in which a commit fails once another writer has taken the run over."""
        return self.folder if self._claim is None else self._claim.folder

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()
