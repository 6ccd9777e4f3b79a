"""Progress bars, warnings, failures and JSON."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import click

from tensorkeep._errors import CheckpointError, CorruptCheckpointError, printable
from tensorkeep._native import Progress
from tensorkeep._operations.wording import size as size

# As for diff(1) and cmp(1), 1 is an answer ("they differ") and 2 is a failure.
FAILURE = 2
# These are reported in one line. Any other exception is a bug, and keeps its traceback.
FAILURES = (OSError, CheckpointError, ValueError, TypeError, MemoryError, ImportError)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """A counter for native work, drawn on standard error if that is a terminal."""
    counter = Progress()
    if not sys.stderr.isatty():
        yield counter
        return
    from rich import console, progress

    class Bar(progress.Progress):
        def get_renderables(self) -> Iterable[console.RenderableType]:
            for task in self.task_ids:
                self.update(task, completed=counter.done, total=counter.total or None)
            return super().get_renderables()

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with Bar(label, *columns, console=console.Console(stderr=True), transient=True) as bar:
        bar.add_task(label, total=None)
        yield counter


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    def show(message: object, *_: object) -> None:
        click.echo(f"tensorkeep: warning: {printable(str(message))}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def describe_failure(error: object) -> dict[str, Any]:
    """What the JSON of a command that failed says."""
    damaged = error.damaged if isinstance(error, CorruptCheckpointError) else {}
    if isinstance(error, OSError) and error.filename:
        error = f"{os.fsdecode(error.filename)}: {error.strerror}"
    return {"ok": False, "error": str(error), "damaged": damaged}


def finite(number: float | None) -> float | str | None:
    """JSON has no NaN or infinity."""
    return number if number is None or math.isfinite(number) else str(number)


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))
