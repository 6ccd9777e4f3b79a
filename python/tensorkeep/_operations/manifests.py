"""The checksums in a Trainer's checkpoint, whose safetensors and JSON files have none inside."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from tensorkeep._errors import ChecksumError, CorruptCheckpointError, IncompatibleError
from tensorkeep._native import Location

MANIFEST = "tensorkeep.json"
_VERSION = 1
_WEIGHTS = (".safetensors", ".safetensors.index.json")


def write(folder: Location, names: Iterable[str]) -> None:
    """Makes the files durable, and lists them."""
    files = {}
    for name in sorted(names):
        file = folder / name
        file.sync()
        if "/" in name:
            file.parent.sync()
        files[name] = {"size": file.size(), "crc32": file.crc32()}
    text = json.dumps({"version": _VERSION, "files": files}, indent=1)
    (folder / MANIFEST).write_bytes(text.encode())


def listed(folder: Location) -> dict[str, tuple[int, int]]:
    """Each file's size and CRC-32."""
    file = folder / MANIFEST
    manifest = json_in(file)
    try:
        version = manifest["version"]
        if version != _VERSION:
            raise IncompatibleError(f"it has version {version!r}, not {_VERSION}", str(file))
        return {name: (it["size"], it["crc32"]) for name, it in manifest["files"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"it is no manifest: {error!r}", str(file)) from error


def json_in(file: Location) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"it is not JSON: {error}", str(file)) from error


def check_weights(folder: Location) -> set[str]:
    """Checks only the weights, since an older checkpoint may have been stripped to save space.

    Returns the names of the files that were checked.
    """
    files = listed(folder) if (folder / MANIFEST).kind() else {}
    weights = [name for name in files if name.endswith(_WEIGHTS)]
    for name in weights:
        check_file(folder / name, *files[name])
    return set(weights)


def check_file(file: Location, size: int, crc32: int) -> None:
    if file.kind() != "file":
        raise CorruptCheckpointError("it is missing", str(file))
    if file.size() != size:
        raise CorruptCheckpointError(f"it has {file.size()} bytes, not {size}", str(file))
    if file.crc32() != crc32:
        raise ChecksumError(f"it does not match its checksum in {MANIFEST}", str(file))
