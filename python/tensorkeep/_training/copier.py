"""Copies the live state for a save: at once, or partly after `save` has returned."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tensorkeep._errors import CheckpointError, first_few, warn
from tensorkeep._native import LateCopies, SnapshotArena, dtype

if TYPE_CHECKING:
    from tensorkeep._training.overlap import Kept, Overlap

# It copies into the arena, and leaves the kept storages to the result.
Take = Callable[[SnapshotArena, "list[Kept]"], LateCopies | None]


def checked_mode(snapshot: str, modes: tuple[str, ...] = ("copy", "overlap", "none")) -> str:
    if snapshot not in modes:
        listed = f"{', '.join(map(repr, modes[:-1]))} or {modes[-1]!r}"
        raise ValueError(f"snapshot must be {listed}, not {snapshot!r}")
    return snapshot


def settle() -> None:
    """Returns once no save of this process has live tensors left to copy."""
    if overlap := sys.modules.get("tensorkeep._training.overlap"):
        # Another thread may be importing the module, and then nothing is held yet.
        getattr(overlap, "settle", bool)()


class Copier:
    """Serves one save at a time. Each arena's memory is used again by the next save."""

    def __init__(self) -> None:
        self.arenas: dict[str, SnapshotArena] = defaultdict(SnapshotArena)
        self._overlaps = False
        self._unfinished: list[tuple[Overlap, dtype | None]] = []
        self._warnings: list[str] = []

    def begin(self, overlaps: bool) -> None:
        """Starts a save, and drops what the one before left unfinished."""
        self._overlaps, self._unfinished, self._warnings = overlaps, [], []

    def copy(
        self,
        take: Take,
        tree: Any,
        owners: Callable[[], Iterable[Any]] = tuple,
        cast: dtype | None = None,
        arena: str = "",
    ) -> None:
        """Has `take` copy the tensors of `tree`. `owners` gives the objects that they came from.

        Nothing may be written before `finish` has returned.
        """
        if not (self._overlaps and "torch" in sys.modules):
            take(self.arenas[arena], [])
            return
        from tensorkeep._training.overlap import Overlap

        overlap = Overlap(lambda kept: take(self.arenas[arena], kept), tree, owners())
        self._unfinished.append((overlap, cast))

    def finish(self) -> None:
        """Copies what is left. It raises unless the copy has the values of the moment of `copy`."""
        while self._unfinished:
            overlap, cast = self._unfinished.pop(0)
            changed, overflowed = overlap.finish()
            if changed:
                raise CheckpointError(
                    f"{first_few(changed, ', ')} changed through a raw address before the copy was "
                    'done; save such a state with snapshot="copy"'
                )
            if cast and overflowed:
                names = first_few(overflowed, ", ")
                self._warnings.append(
                    f"the cast to {cast.name} made finite values infinite in {names}"
                )

    def warn_of_overflow(self) -> None:
        """Apart from `finish`, since a warning may be an error and must not cost the save."""
        while self._warnings:
            warn(self._warnings.pop(0))
