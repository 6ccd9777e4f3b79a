"""Which steps of a run are deltas, and of which others."""

from __future__ import annotations

import logging
from collections.abc import Collection

from tensorkeep import _native
from tensorkeep._errors import CheckpointError, CorruptCheckpointError
from tensorkeep._training.damage import Finding, finding_of
from tensorkeep._training.run import Run, Step


class Lineage:
    """It asks the store about each step once.

    With `writes_whole_tk`, the name of a `.tk` step is no sign that the run has deltas.
    """

    def __init__(self, run: Run, *, writes_whole_tk: bool = False) -> None:
        self._run = run
        self._writes_whole_tk = writes_whole_tk
        self._bases: dict[Step, str | None] = {}

    def base_of(self, step: Step) -> str | None:
        """The name of the step's base, or None if it is whole. Raises if it cannot tell."""
        if step.name.endswith(".pt"):
            return None
        if step not in self._bases:
            self._bases[step] = _native.base_of_step(self._run.folder / step.name, step.is_folder)
        return self._bases[step]

    def keep_only(self, steps: Collection[Step]) -> None:
        """Forgets all other steps."""
        self._bases = {step: base for step, base in self._bases.items() if step in steps}

    def forget(self, step: Step) -> None:
        """A folder in a bucket has no version, so nothing else shows that it was written again."""
        self._bases.pop(step, None)

    def chain(self, step: Step, steps: list[Step]) -> list[Step]:
        """The step, its base, and so on to a whole step."""
        chain, by_name = [step], dict[str, Step]()
        while name := self.base_of(chain[-1]):
            by_name = by_name or {other.name: other for other in steps}
            if name not in by_name or by_name[name].number >= chain[-1].number:
                delta = str(self._run.folder / chain[-1].name)
                raise CorruptCheckpointError(f"its base {name} is missing", delta)
            chain.append(by_name[name])
        return chain

    def dependants(self, number: int, steps: list[Step]) -> list[Step]:
        """The steps that are deltas of step `number`."""
        names = {step.name for step in steps if step.number == number}
        found = []
        for step in (step for step in steps if names and step.number > number):
            try:
                found += [step] * (self.base_of(step) in names)
            except (CheckpointError, OSError) as error:
                if (
                    finding_of(error) is not Finding.DAMAGED
                    and type(error) is not FileNotFoundError
                ):
                    raise
        return found

    def removable(self, doomed: list[Step], steps: list[Step], new_base: Step | None) -> list[Step]:
        """Those of `doomed` that no step which stays needs, each before its own base."""
        going, removable = set(doomed), list[Step]()
        needed = {new_base.name if new_base else None}
        oldest = min(doomed, default=None)
        for step in reversed(steps):
            if step in going and step.name not in needed:
                removable.append(step)
            elif oldest and step.number > oldest.number:
                try:
                    needed.add(self.base_of(step))
                except (CheckpointError, OSError) as error:
                    if self._may_be_delta(step, error):
                        message = "the steps before %s stay, since it may need them: %s"
                        logging.getLogger("tensorkeep").warning(message, step.name, error)
                        break
        return removable

    def _may_be_delta(self, step: Step, error: Exception) -> bool:
        if isinstance(error, FileNotFoundError):
            return False
        has_no_deltas = self._writes_whole_tk and not any(self._bases.values())
        return step.is_folder or not has_no_deltas or finding_of(error) is not Finding.DAMAGED
