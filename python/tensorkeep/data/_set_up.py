"""Repeats the draws that a Stateful dataset's generator function makes before its first sample.

Such a dataset often shuffles with a global generator and then skips to its saved position. A resume
must give that shuffle the state it had when the epoch began, and the samples the saved state. But
set-up and first sample run in one call, so this works only for a generator that no later sample
draws from. For any other, all that can be done is to notice.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from tensorkeep.data._randomness import States, capture_globals, restore_globals, words_drawn
from tensorkeep.data._sampling import up_to

SET_UP = "set-up"
# Enough to tell a draw at the start from an augmentation that only some samples get.
_WATCHED_SAMPLES = 16


class SetUpReplay:
    """Takes a dataset's samples, and records or replays the draws made before the first one."""

    def __init__(self, dataset_name: str, moments: dict[str, States], *, resumes: bool) -> None:
        """`moments` gets the starting state of each generator that only the set-up draws from."""
        self._dataset_name = dataset_name
        self._moments = moments
        self._resumes = resumes
        self._states = dict(moments.get(SET_UP, {}))
        self._taken = 0
        # After a resume: for each generator that was not replayed, how much each sample drew.
        self._draws: dict[str, list[int]] = {}

    def take(self, samples: Iterator[Any], count: int) -> list[Any]:
        """The next `count` samples, or as many as are left."""
        taken = [] if self._taken else self._take_first(samples)
        if not self._taken or len(taken) == count:
            return taken
        before = capture_globals(self._states)
        while self._draws and len(taken) < count and (one := self._take_watched(samples)):
            taken += one
        taken += up_to(samples, count - len(taken))
        # What a dataset draws as it ends has no bearing on this epoch.
        if self._states and len(taken) == count:
            after = capture_globals(before)
            self._keep_all_but([name for name in before if before[name] != after[name]])
        return taken

    def _take_first(self, samples: Iterator[Any]) -> list[Any]:
        before = capture_globals()
        restore_globals(self._states)
        try:
            taken = list(up_to(samples, 1))
        finally:
            restore_globals({name: before[name] for name in self._states})
        self._taken = len(taken)
        after = capture_globals()
        used = {name: state for name, state in before.items() if state != after[name]}
        if self._resumes:
            self._draws = {name: [words_drawn(name, used[name], after[name])] for name in used}
        else:
            self._states = used
        return taken

    def _take_watched(self, samples: Iterator[Any]) -> list[Any]:
        before = capture_globals(self._draws)
        taken = list(up_to(samples, 1))
        self._taken += len(taken)
        if taken:
            for name, state in capture_globals(before).items():
                self._draws[name].append(words_drawn(name, before[name], state))
        if not taken or self._taken == _WATCHED_SAMPLES:
            self._warn([name for name, draws in self._draws.items() if _first_stands_out(draws)])
            self._draws = {}
        return taken

    def _keep_all_but(self, drawn_again: list[str]) -> None:
        if self._resumes:
            self._warn(drawn_again)
        self._states = {k: state for k, state in self._states.items() if k not in drawn_again}
        if self._states:
            self._moments[SET_UP] = self._states
        else:
            self._moments.pop(SET_UP, None)

    def _warn(self, generators: list[str]) -> None:
        if generators:
            logging.getLogger("tensorkeep.data").warning(
                "%s.__iter__ seems to draw from the global generator of %s both as it starts and "
                "later, so this resume may not be exact. If it shuffles, samples can be repeated "
                "and lost. Shuffle with a generator whose seed is in the dataset's state, or in "
                "an __iter__ that returns an iterator and does not yield.",
                self._dataset_name,
                " and ".join(generators),
            )


def _first_stands_out(draws: list[int]) -> bool:
    first, *others = draws
    if not others:
        return False
    # Rejection sampling makes the counts vary by a few words.
    return first > 2 * max(others) + 8 or not any(others)
