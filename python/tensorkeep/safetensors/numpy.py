"""`safetensors.numpy`, with atomic saves and URLs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep.safetensors import _reading, _writing
from tensorkeep.safetensors._writing import Metadata

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensor_dict: Mapping[str, Any], metadata: Metadata = None) -> bytes:
    """The bytes of a file that holds the arrays."""
    return _writing.to_bytes(tensor_dict, metadata)


def save_file(
    tensor_dict: Mapping[str, Any],
    filename: Path,
    metadata: Metadata = None,
    *,
    durable: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Saves to a path or a URL, atomically. `durable=False` skips the wait for the disk."""
    _writing.write(tensor_dict, filename, metadata, durable, storage_options)


def load(data: bytes) -> dict[str, Any]:
    """The NumPy arrays in a file's bytes."""
    return _reading.from_bytes(data, "numpy")


def load_file(
    filename: Path, *, backend: str = "mmap", storage_options: StorageOptions = None
) -> dict[str, Any]:
    """The NumPy arrays in the file at a path or a URL."""
    return _reading.read(filename, "numpy", "cpu", backend, storage_options)
