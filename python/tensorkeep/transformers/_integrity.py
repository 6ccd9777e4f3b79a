"""Tells whether a Trainer's checkpoint is whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._native import Location
from tensorkeep._operations import manifests
from tensorkeep._operations.manifests import MANIFEST
from tensorkeep._operations.verify import verify

STATE = "trainer_state.json"
OPTIMIZER = "optimizer.pt"
# The stock Trainer leaves this in a checkpoint while it saves on a signal.
INCOMPLETE = "checkpoint-is-incomplete.txt"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.")


def files_in(folder: Location) -> Iterator[str]:
    """The paths of the files in and below the folder, relative to it."""
    for name in folder.names():
        if (folder / name).kind() == "folder":
            yield from (f"{name}/{inner}" for inner in files_in(folder / name))
        else:
            yield name


def seal(folder: Location) -> None:
    """Makes every file durable, and lists it in the manifest."""
    manifests.write(folder, [name for name in files_in(folder) if name != MANIFEST])


def seal_again(folder: Location) -> None:
    """Accepts what callbacks have done to the listed files. Files that they added stay unlisted."""
    # A callback may upload the checkpoint and remove it.
    with contextlib.suppress(FileNotFoundError):
        manifests.write(
            folder, [name for name in manifests.listed(folder) if (folder / name).kind()]
        )


def is_finished(folder: Location) -> bool:
    """Whether its save came to an end, as far as the names in it tell."""
    names = folder.names()
    return MANIFEST in names or (STATE in names and INCOMPLETE not in names)


def check(folder: Location) -> None:
    """Reads the whole checkpoint, and raises `CorruptCheckpointError` unless it is sound."""
    if not is_finished(folder):
        raise CorruptCheckpointError("its save was never finished", str(folder))
    if (folder / MANIFEST).kind() is None:
        return _check_stock(folder)
    for name, (size, crc32) in manifests.listed(folder).items():
        manifests.check_file(folder / name, size, crc32)


def _check_stock(folder: Location) -> None:
    """Checks what the files themselves give the means to check."""
    manifests.json_in(folder / STATE)
    names = list(files_in(folder))
    if not any(name.rpartition("/")[2].startswith(_WEIGHTS) for name in names):
        raise CorruptCheckpointError("it holds no weights", str(folder))
    if (OPTIMIZER in names) != ("scheduler.pt" in names):
        cause = f"it has only one of {OPTIMIZER} and scheduler.pt, so neither would be loaded"
        raise CorruptCheckpointError(cause, str(folder))
    if OPTIMIZER in names and not any(name.startswith("rng_state") for name in names):
        raise CorruptCheckpointError("its random generators' states are missing", str(folder))
    verify(folder)
