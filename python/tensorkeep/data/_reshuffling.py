"""Notices a resumed dataset that shuffles anew, and so applies its position to another order."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from tensorkeep.data._randomness import capture_globals

# Enough to tell a draw at the start from an augmentation that only some samples get.
_WATCHED_SAMPLES = 16


def watch(samples: Iterator[Any], dataset: object) -> Iterator[Any]:
    """Yields the first few samples, and warns if only the first drew from a global generator.

    A generator function's set-up runs in one call with its first sample, so the two cannot be given
    different generator states. The sample gets the right one.
    """
    suspects: set[str] = set()
    before, count = capture_globals(), 0
    for count, sample in enumerate(samples, 1):
        used = {name for name, state in capture_globals().items() if state != before[name]}
        suspects = used if count == 1 else suspects - used
        if count == _WATCHED_SAMPLES:
            _warn(suspects, dataset)
        yield sample
        if not suspects or count == _WATCHED_SAMPLES:
            return
        before = capture_globals()
    if count > 1:
        _warn(suspects, dataset)


def _warn(suspects: set[str], dataset: object) -> None:
    if suspects:
        logging.getLogger("tensorkeep.data").warning(
            "%s.__iter__ drew from the global generator of %s as it resumed. If that was a shuffle "
            "which its state does not cover, samples will be repeated and lost. Keep the seed in "
            "its state, or shuffle in an __iter__ that returns an iterator and does not yield.",
            type(dataset).__name__,
            " and ".join(sorted(suspects)),
        )
