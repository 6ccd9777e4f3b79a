"""The results of `diff`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorkeep._errors import printable


class Change(NamedTuple):
    """How one value differs. The numbers are given for tensors whose elements were compared."""

    description: str
    differing_elements: int | None = None
    max_abs_difference: float | None = None

    @property
    def relative_change(self) -> float | None:
        """The Euclidean norm of `b - a` over that of `a`, for a tensor whose numbers differ.

        It is infinite if `a` is all zeros, and NaN or infinite if `max_abs_difference` is.
        """
        return None


class TensorChange(Change):
    """Of a tensor whose numbers differ. It unpacks as any other change does.

    `elements` is the size of the tensor, and `remarks` says what else about it differs.
    """

    _relative_change: float | None = None
    elements: int = 0
    remarks: str = ""

    @property
    def relative_change(self) -> float | None:
        return self._relative_change


def with_remark(change: Change | None, remark: str) -> Change:
    """The change with one more thing in its description."""
    if change is None:
        return Change(remark)
    longer = change._replace(description=f"{change.description}, {remark}")
    if isinstance(change, TensorChange) and isinstance(longer, TensorChange):
        vars(longer).update(vars(change), remarks=", ".join(filter(None, [change.remarks, remark])))
    return longer


def largest_first(changes: dict[str, Change]) -> dict[str, Change]:
    """What has become NaN or infinite leads. What has no relative change keeps its order, last."""

    def magnitude(name: str) -> tuple[bool, float, float]:
        relative, distance = changes[name].relative_change, changes[name].max_abs_difference
        if relative is None or distance is None:
            return False, -1.0, 0.0
        return (False, relative, distance) if math.isfinite(distance) else (True, 0.0, 0.0)

    return {name: changes[name] for name in sorted(changes, key=magnitude, reverse=True)}


class Diff(NamedTuple):
    """The differences between two checkpoints, by dotted name. It is true if there are any.

    `changed` starts with the tensors whose relative change is the largest.
    """

    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, Change]

    @property
    def identical(self) -> bool:
        """Whether no difference was found."""
        return not self

    def __bool__(self) -> bool:
        return bool(self.only_in_a or self.only_in_b or self.changed)

    def __str__(self) -> str:
        lines = [f"- {name}" for name in self.only_in_a] + [f"+ {name}" for name in self.only_in_b]
        for name, change in self.changed.items():
            amount = change.relative_change
            relative = "" if amount is None else f" (relative change {amount:.3g})"
            lines.append(f"~ {name}: {change.description}{relative}")
        return "\n".join(map(printable, lines)) or "no differences"


class FolderDiff(Diff):
    """Of folders with further checkpoint files, whose paths are in `left_out`."""

    left_out: Sequence[str] = ()

    def __str__(self) -> str:
        lines = [printable(f"not compared: {path}") for path in self.left_out]
        return "\n".join([super().__str__() if self else "what was compared is equal", *lines])
