"""What the library reports on itself."""

from __future__ import annotations

import time

from tensorkeep import _forks, _native
from tensorkeep._errors import ChecksumError
from tensorkeep.metrics import api

GROUP = "tensorkeep"

# In the order of `_native.remote_counts()`.
_REMOTE_NAMES = ("requests.count", "retries.count", "received.bytes", "sent.bytes")

_failed_handlers: set[type] = set()
_counting = _forks.ProcessLock()
# The counts at the last report, by fork generation: a child counts from zero.
_counted: dict[int, tuple[int, ...]] = {}


def is_wanted() -> bool:
    return type(api._handler_of(GROUP)) is not api.NullMetricHandler


def report(name: str, value: float) -> None:
    """Reports a value. A handler's error is not raised, but logged the first time."""
    if name == "save.failure":
        report_requests()
    if not is_wanted():
        return
    try:
        api.put_metric(name, value, GROUP)
    except Exception:
        import logging

        kind = type(api._handler_of(GROUP))
        if kind not in _failed_handlers:
            _failed_handlers.add(kind)
            # Not a warning, which a filter could turn into an error.
            logging.getLogger(GROUP).exception("the metric handler %s failed", kind.__name__)


def report_since(name: str, start: float) -> None:
    """Reports the milliseconds since a reading of `time.monotonic()`."""
    report(name, 1000 * (time.monotonic() - start))


def report_transfer(operation: str, nbytes: int, start: float) -> None:
    report_since(f"{operation}.duration.ms", start)
    report(f"{operation}.bytes", nbytes)
    report_requests()


def report_requests() -> None:
    """Reports this process's traffic with servers since the last call, if there was any."""
    if not any(_native.remote_counts()):
        return
    with _counting.of_this_process():
        before = _counted.get(_forks.generation(), (0, 0, 0, 0))
        now = _counted[_forks.generation()] = _native.remote_counts()
    for name, count, earlier in zip(_REMOTE_NAMES, now, before, strict=True):
        if count > earlier:
            report(f"remote.{name}", count - earlier)


def report_compression(nbytes: int, stored: int | None) -> None:
    """`nbytes` went through the transforms, and `stored` came out."""
    if stored:
        report("save.compression.ratio", nbytes / stored)


def report_if_checksum(error: Exception) -> None:
    """Counts an error once, however many layers it passes through."""
    if isinstance(error, ChecksumError) and not vars(error).get("_is_counted"):
        vars(error)["_is_counted"] = True
        report("checksum.failures", 1)
