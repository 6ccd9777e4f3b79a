"""Progress bars, sizes and JSON."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import click

from tensorkeep._native import Progress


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


def size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{count} B"


def finite(number: float | None) -> float | str | None:
    """JSON has no NaN or infinity."""
    return number if number is None or math.isfinite(number) else str(number)


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))
