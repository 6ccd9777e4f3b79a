"""Tells whether a Trainer's checkpoint is whole.

safetensors and JSON have no checksums, so each of our checkpoints has a manifest that holds them.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from tensorkeep._errors import ChecksumError, CorruptCheckpointError, IncompatibleError
from tensorkeep._native import Location
from tensorkeep._operations.verify import verify

MANIFEST = "tensorkeep.json"
STATE = "trainer_state.json"
OPTIMIZER = "optimizer.pt"
# The stock Trainer leaves this in a checkpoint while it saves on a signal.
INCOMPLETE = "checkpoint-is-incomplete.txt"
_VERSION = 1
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
    _write_manifest(folder, [name for name in files_in(folder) if name != MANIFEST])


def seal_again(folder: Location) -> None:
    """Accepts what callbacks have done to the listed files. Files that they added stay unlisted."""
    # A callback may upload the checkpoint and remove it.
    with contextlib.suppress(FileNotFoundError):
        _write_manifest(folder, [name for name in _listed(folder) if (folder / name).kind()])


def _write_manifest(folder: Location, names: Iterable[str]) -> None:
    files = {}
    for name in sorted(names):
        file = folder / name
        file.sync()
        if "/" in name:
            file.parent.sync()
        files[name] = {"size": file.size(), "crc32": file.crc32()}
    text = json.dumps({"version": _VERSION, "files": files}, indent=1)
    (folder / MANIFEST).write_bytes(text.encode())


def _listed(folder: Location) -> dict[str, tuple[int, int]]:
    file = folder / MANIFEST
    manifest = _json_in(file)
    try:
        version = manifest["version"]
        if version != _VERSION:
            raise IncompatibleError(f"it has version {version!r}, not {_VERSION}", str(file))
        return {name: (it["size"], it["crc32"]) for name, it in manifest["files"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"it is no manifest: {error!r}", str(file)) from error


def _json_in(file: Location) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"it is not JSON: {error}", str(file)) from error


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
    for name, (size, crc32) in _listed(folder).items():
        _check_file(folder / name, size, crc32)


def check_weights(folder: Location) -> None:
    """Checks only the weights, since an older checkpoint may have been stripped to save space."""
    listed = _listed(folder) if (folder / MANIFEST).kind() else {}
    for name, (size, crc32) in listed.items():
        if name.endswith(".safetensors"):
            _check_file(folder / name, size, crc32)


def _check_file(file: Location, size: int, crc32: int) -> None:
    if file.kind() != "file":
        raise CorruptCheckpointError("it is missing", str(file))
    if file.size() != size:
        raise CorruptCheckpointError(f"it has {file.size()} bytes, not {size}", str(file))
    if file.crc32() != crc32:
        raise ChecksumError(f"it does not match its checksum in {MANIFEST}", str(file))


def _check_stock(folder: Location) -> None:
    """Checks what the files themselves give the means to check."""
    _json_in(folder / STATE)
    names = list(files_in(folder))
    if not any(name.rpartition("/")[2].startswith(_WEIGHTS) for name in names):
        raise CorruptCheckpointError("it holds no weights", str(folder))
    if (OPTIMIZER in names) != ("scheduler.pt" in names):
        cause = f"it has only one of {OPTIMIZER} and scheduler.pt, so neither would be loaded"
        raise CorruptCheckpointError(cause, str(folder))
    if OPTIMIZER in names and not any(name.startswith("rng_state") for name in names):
        raise CorruptCheckpointError("its random generators' states are missing", str(folder))
    verify(folder)
