"""`save`, `load` and `lazy_load` with torch's signatures and torch's results.

import tensorkeep.torch as tkt

tkt.save(model.state_dict(), "model.pt")
model.load_state_dict(tkt.load("model.pt", map_location="cpu"))
"""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from mmap import MAP_PRIVATE
from typing import Any

from tensorkeep import _torch_check  # noqa: F401

# isort: split
import torch
from torch.utils.serialization import config

from tensorkeep._frameworks.placing import Place
from tensorkeep._operations.files import Source, Target
from tensorkeep._operations.formats import NumpyAs, WritableFormat
from tensorkeep._operations.locations import Path, StorageOptions
from tensorkeep._operations.reading import Checkpoint, UnbuiltPolicy
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling.trust import Trust, Trusted

__all__ = ["lazy_load", "load", "save"]

_MapLocation = str | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None


def save(
    obj: Any,
    f: Target,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    format: WritableFormat | None = None,
    transforms: Sequence[Any] = (),
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    numpy_as: NumpyAs = "numpy",
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> None:
    """`torch.save`, but atomic and durable. The keyword options are those of `tensorkeep.save`.

    The file is always a zip with a protocol 2 pickle, which `torch.load` reads in every mode.
    """
    _refuse_skip_data()
    if pickle_module.__name__ not in ("pickle", "_pickle"):
        raise ValueError(f"tensorkeep has its own pickler, and cannot use {pickle_module.__name__}")
    if not _use_new_zipfile_serialization:
        warnings.warn("tensorkeep writes the zip format only, one checkpoint a file", stacklevel=2)
    Saver(
        f,
        format=format,
        transforms=transforms,
        metadata=metadata,
        durable=durable,
        dtype=dtype,
        max_shard_size=max_shard_size,
        storage_options=storage_options,
        base=base,
        keep_numpy=numpy_as == "numpy",
        keep_storages=True,
    ).save(obj)


def load(
    f: Source,
    map_location: _MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    dtype: Any = None,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    fix_imports: bool = True,
    _unbuilt: UnbuiltPolicy = "warn",
) -> Any:
    """`torch.load`, for any format and with checksums checked.

    No code from the file runs, whatever `weights_only` and `pickle_module` say, unless it is in
    `trusted=` or was given to `add_safe_globals`. Other objects come back as `Opaque`, and an
    `UntrustedWarning` lists them.

    The unpickler's `encoding`, `errors` and `fix_imports` are accepted and not needed: Python 2
    strings lose nothing here. The other options are those of `tensorkeep.load`.
    """
    mmap = config.load.mmap if mmap is None else mmap
    if mmap and config.load.mmap_flags not in (None, MAP_PRIVATE):
        raise NotImplementedError(
            "tensorkeep maps files copy-on-write only, and set_default_mmap_options asks for a "
            "shared mapping; use torch.load, or tensorkeep.UntypedStorage.from_file"
        )
    with _open(
        f,
        map_location,
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
        storage_options=storage_options,
        base=base,
        _unbuilt=_unbuilt,
    ) as checkpoint:
        return checkpoint._load(dtype, bool(mmap))


def lazy_load(
    f: Source,
    map_location: _MapLocation = None,
    *,
    weights_only: bool | None = None,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    fix_imports: bool = True,
) -> Any:
    """The saved object with lazy tensors. They load onto `map_location`, or else the CPU."""
    with _open(
        f,
        map_location or "cpu",
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
        storage_options=storage_options,
        base=base,
    ) as checkpoint:
        return checkpoint.tree


def _open(
    source: Source,
    map_location: _MapLocation,
    *,
    trusted: Trusted = (),
    _unbuilt: UnbuiltPolicy = "warn",
    **options: Any,
) -> Checkpoint:
    _refuse_skip_data()
    trust, place = Trust.of(trusted).with_safe_globals(), Place(map_location)
    checkpoint = Checkpoint(
        source, framework="torch", trusted=trust, _place=place, _unbuilt=_unbuilt, **options
    )
    is_big = config.load.endianness == torch.serialization.LoadEndianness.BIG
    if is_big and checkpoint._parts[0].assumes_byte_order:
        raise NotImplementedError(
            "the file does not record its byte order, and tensorkeep reads such files as "
            "little-endian, not as set_default_load_endianness asks; use torch.load"
        )
    return checkpoint


def _refuse_skip_data() -> None:
    if torch.serialization._serialization_tls.skip_data:
        raise NotImplementedError(
            "tensorkeep does not follow torch.serialization.skip_data; use torch's own function, "
            "or lazy_load to read a file without its tensor data"
        )
