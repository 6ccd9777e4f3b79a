"""The `checkpoint-N` folders of a run: choosing one to resume, publishing one, and pruning."""

from __future__ import annotations

import re

from tensorkeep._errors import CheckpointError, CorruptCheckpointError, warn
from tensorkeep._native import Location, NewStepFolder
from tensorkeep._training.damage import Finding, finding_of
from tensorkeep.transformers import _integrity

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_REPLACED = re.compile(r"\.(checkpoint-[0-9]+)\.replaced")
# What a save writes. Left from an earlier save of the step, it would be taken for this one's.
_SAVED_FILE = re.compile(
    r"((pytorch_|adapter_)?model|optimizer|scheduler|scaler|(rng|data)_state)([-_][-0-9of]+)?"
    rf"\.(safetensors|bin|pt|pth)(\.index\.json)?|{re.escape(_integrity.INCOMPLETE)}"
)


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def oldest_first(run: Location) -> list[str]:
    names = run.names() if run.kind() == "folder" else []
    steps = [(int(found[1]), name) for name in names if (found := _CHECKPOINT.fullmatch(name))]
    return [name for _, name in sorted(steps) if (run / name).kind() == "folder"]


class Workspace:
    """A hidden folder in the run's. A later one removes it if its process is killed."""

    _NAME = "workspace"

    def __init__(self, run: Location) -> None:
        run.make_folder()
        self._unfinished = NewStepFolder(run / self._NAME)
        self.folder = run / self._unfinished.name

    @property
    def is_hidden(self) -> bool:
        """It is not where the file system cannot rename a folder."""
        return self.folder.name != self._NAME

    def discard(self, folder: Location) -> None:
        """Takes the folder out of the run in one step. Its files go with the workspace."""
        folder.rename(self.folder / f"old-{folder.name}")

    def remove(self) -> None:
        self._unfinished.abandon()


def publish(workspace: Workspace, name: str) -> None:
    """Moves a checkpoint from the workspace into the run.

    A folder of that name is first moved aside, from where `recover` brings it back after a kill.
    Its other files, such as those of a callback, go into the new one.
    """
    run = workspace.folder.parent
    target, replaced = run / name, run / f".{name}.replaced"
    recover(run)
    if target.kind() is not None:
        target.rename(replaced)
    try:
        (workspace.folder / name).rename(target)
    finally:
        recover(run)


def recover(run: Location) -> None:
    """Finishes or undoes each replacement of a checkpoint."""
    for found in filter(None, map(_REPLACED.fullmatch, run.names())):
        replaced, target = run / found[0], run / found[1]
        if target.kind() is None:
            replaced.rename(target)
            continue
        for name in replaced.names():
            if not _SAVED_FILE.fullmatch(name) and (target / name).kind() is None:
                (replaced / name).rename(target / name)
        replaced.remove()


def newest_sound(run: Location) -> tuple[str | None, dict[str, str]]:
    """The name of the newest sound checkpoint, and what is wrong with each later one."""
    damaged: dict[str, str] = {}
    if run.kind() == "folder":
        recover(run)
    for name in reversed(oldest_first(run)):
        try:
            _integrity.check(run / name)
        except CheckpointError as error:
            if finding_of(error) is not Finding.DAMAGED:
                raise
            damaged[name] = str(error)
        else:
            for cause in damaged.values():
                warn(f"resuming from {name}: {cause}")
            return name, damaged
    if damaged:
        newest = next(iter(damaged.values()))
        cause = f"none of its {len(damaged)} checkpoints can be read; the newest: {newest}"
        raise CorruptCheckpointError(cause, str(run))
    return None, damaged


def obsolete(
    run: Location, limit: int, protected: set[str], written: set[str], damaged: set[str]
) -> list[str]:
    """The checkpoints over the limit.

    Damaged and unfinished ones go first, then those of earlier runs, then the `written` ones.
    """
    names = oldest_first(run)

    def worth(name: str) -> tuple[bool, bool]:
        is_sound = name not in damaged and _integrity.is_finished(run / name)
        return name in written, is_sound

    candidates = sorted((name for name in names if name not in protected), key=worth)
    return candidates[: max(len(names) - limit, 0)]
