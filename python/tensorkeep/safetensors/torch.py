"""`safetensors.torch`, with atomic saves and URLs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch

from tensorkeep import _torch_check  # noqa: F401
from tensorkeep._errors import MismatchError, UnsavableValueError, first_few
from tensorkeep._frameworks.views import wraps_tensors
from tensorkeep._operations.locations import Path, StorageOptions, shown
from tensorkeep.safetensors import _reading, _writing
from tensorkeep.safetensors._writing import Metadata

__all__ = [
    "load",
    "load_file",
    "load_model",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]

_Tensors = Mapping[str, torch.Tensor]


def save(tensors: _Tensors, metadata: Metadata = None) -> bytes:
    """The bytes of a file that holds the tensors, which must be contiguous and share no memory."""
    return _writing.to_bytes(_checked(tensors), metadata)


def save_file(
    tensors: _Tensors,
    filename: Path,
    metadata: Metadata = None,
    *,
    durable: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Saves to a path or a URL, atomically. `durable=False` skips the wait for the disk."""
    _writing.write(_checked(tensors), filename, metadata, durable, storage_options)


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: Metadata = None,
    force_contiguous: bool = True,
    *,
    durable: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Saves a module's state, each tie once. The metadata maps the other names to the kept one."""
    tensors = model.state_dict()
    if aliases := _aliases(tensors):
        metadata = {**aliases, **(metadata or {})}
    kept = {name: tensor for name, tensor in tensors.items() if name not in aliases}
    _check_kinds(kept, must_be_contiguous=not force_contiguous)
    _writing.write(kept, filename, metadata, durable, storage_options)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """The tensors in a file's bytes."""
    return _reading.from_bytes(data, "torch")


def load_file(
    filename: Path,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
    storage_options: StorageOptions = None,
) -> dict[str, torch.Tensor]:
    """The tensors in the file at a path or a URL. `backend` is as for `safe_open`."""
    return _reading.read(filename, "torch", device, backend, storage_options)


def load_model(
    model: torch.nn.Module,
    filename: Path,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
    storage_options: StorageOptions = None,
) -> tuple[set[str], list[str]]:
    """Loads what `save_model` saved, and gives the missing and the unexpected names.

    A second name of a tie is not missing, and is unexpected if the file has it.
    """
    saved = load_file(filename, device, backend=backend, storage_options=storage_options)
    aliases = _aliases(model.state_dict(), preferred=saved)
    absent, unexpected = model.load_state_dict(saved, strict=False)
    unexpected += [name for name in aliases if name not in absent]
    missing = set(absent) - aliases.keys()
    if strict and (missing or unexpected):
        faults = [
            f"{kind} key(s) in state_dict: " + first_few([f'"{n}"' for n in sorted(names)], ", ")
            for kind, names in (("Missing", missing), ("Unexpected", unexpected))
            if names
        ]
        cause = f"it does not fit the {type(model).__name__}. {'. '.join(faults)}"
        raise MismatchError(cause, shown(filename))
    return missing, unexpected


def storage_ptr(tensor: torch.Tensor) -> int:
    """The address of its storage, or 0 if that has no memory."""
    has_memory = tensor.layout == torch.strided and not wraps_tensors(tensor)
    return tensor.untyped_storage().data_ptr() if has_memory else 0


def storage_size(tensor: torch.Tensor) -> int:
    """The bytes of its storage."""
    return tensor.untyped_storage().nbytes()


def _checked(tensors: _Tensors) -> _Tensors:
    """Refuses what the safetensors package refuses."""
    if isinstance(tensors, Mapping):
        if groups := _overlapping(tensors):
            raise UnsavableValueError(
                f"these tensors share memory, which a load would not restore: "
                f"{first_few(list(map(str, groups)), ', ')}; use save_model, or clone them"
            )
        _check_kinds(tensors, must_be_contiguous=True)
    return tensors


def _check_kinds(tensors: Mapping[str, Any], must_be_contiguous: bool) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise UnsavableValueError(f"{name!r} is a {type(tensor).__name__}, not a torch.Tensor")
        if tensor.layout != torch.strided:
            raise UnsavableValueError(f"{name!r} is sparse; call to_dense() on it")
        if must_be_contiguous and not tensor.is_contiguous():
            raise UnsavableValueError(f"{name!r} is non contiguous; call contiguous() on it")


def _overlapping(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Each set of two or more names whose runs of memory overlap, sorted."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and tensor.numel() and (address := storage_ptr(tensor)):
            by_storage[tensor.device, address].append(name)
    groups: list[list[str]] = []
    for sharing in (names for names in by_storage.values() if len(names) > 1):
        reached = 0
        for start, end, name in sorted((*_extent(tensors[name]), name) for name in sharing):
            if start >= reached:
                groups.append([])
            groups[-1].append(name)
            reached = max(reached, end)
    return [sorted(group) for group in groups if len(group) > 1]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _aliases(tensors: _Tensors, preferred: Container[str] = ()) -> dict[str, str]:
    """The names that a file leaves out, each with the name that holds its values."""
    aliases: dict[str, str] = {}
    for group in _overlapping(tensors):
        covering = [name for name in group if _covers_storage(tensors[name])]
        if not covering:
            raise UnsavableValueError(f"{group} share memory, and none of them covers all of it")
        kept = next((name for name in covering if name in preferred), covering[0])
        aliases |= {name: kept for name in group if name != kept}
    return aliases


def _covers_storage(tensor: torch.Tensor) -> bool:
    start, size = storage_ptr(tensor), storage_size(tensor)
    return tensor.nbytes == size and _extent(tensor) == (start, start + size)
