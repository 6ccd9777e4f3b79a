"""Where in its data a rank stood at a checkpoint. Each rank has a file of its own for that."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorkeep.torch
from tensorkeep._errors import IncompatibleError
from tensorkeep._native import Location
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._pickling.trust import Trust
from tensorkeep._training.resumable import ResumeCheck

_VERSION = 1


class Position(NamedTuple):
    epoch: int
    # The batches of this epoch that a resume is to count as done.
    batches: int
    # Whether the epoch's closing callbacks and evaluation are done too.
    is_over: bool
    # The settings under which the numbers above hold, by names that suit a message.
    settings: dict[str, Any]
    feed: dict[str, Any]


def _file(folder: Location, rank: int) -> Location:
    return folder / f"data_state_{rank}.pt"


def write(position: Position, folder: Location, rank: int, check: ResumeCheck) -> None:
    code = CodeRecorder(keep_numpy=True, keep_storages=True)
    folder.make_folder()
    saver = Saver(_file(folder, rank), durable=False, reducer=code)
    saver.save_unreported({"version": _VERSION, **position._asdict()})
    check.warn_of_refusals(code, Trust.of(()).with_safe_globals())


def read(folder: Location, rank: int) -> Position | None:
    """None for a checkpoint of the stock Trainer, or of fewer ranks."""
    if (file := _file(folder, rank)).kind() is None:
        return None
    fields = tensorkeep.torch.load(file, "cpu", _unbuilt="refuse")
    if (version := fields.pop("version", None)) != _VERSION:
        raise IncompatibleError(f"it has version {version!r}, not {_VERSION}", str(file))
    return Position(**fields)
