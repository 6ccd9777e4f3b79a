"""`save`, `load` and `lazy_load` with torch's signatures and torch's results.

import tensorkeep.torch as tkt

tkt.save(model.state_dict(), "model.pt")
model.load_state_dict(tkt.load("model.pt", map_location="cpu"))
"""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tensorkeep._checkpoint.files import Source, Target
from tensorkeep._checkpoint.placing import Place
from tensorkeep._checkpoint.reading import Checkpoint
from tensorkeep._checkpoint.saving import Saver

__all__ = ["lazy_load", "load", "save"]

_MapLocation = str | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None


def save(
    obj: Any,
    f: Target,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    **options: Any,
) -> None:
    """`torch.save`, but atomic and durable. `options` are those of `tensorkeep.save`.

    The file is always a zip with a protocol 2 pickle, which `torch.load` reads in every mode.
    """
    if pickle_module.__name__ not in ("pickle", "_pickle"):
        raise ValueError(f"tensorkeep has its own pickler, and cannot use {pickle_module.__name__}")
    if not _use_new_zipfile_serialization:
        warnings.warn("tensorkeep writes the zip format only, one checkpoint a file", stacklevel=2)
    keep_numpy = options.pop("numpy_as", "numpy") == "numpy"
    Saver(f, keep_numpy=keep_numpy, keep_storages=True, **options).save(obj)


def load(
    f: Source,
    map_location: _MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    dtype: Any = None,
    **options: Any,
) -> Any:
    """`torch.load`, for any format and with checksums checked.

    No code from the file runs, whatever `weights_only` and `pickle_module` say: objects come back
    as `Opaque` unless their class is in `trusted=` or was given to `add_safe_globals`.
    """
    with _open(f, map_location, **options) as checkpoint:
        return checkpoint._load(dtype, bool(mmap))


def lazy_load(f: Source, map_location: _MapLocation = None, **options: Any) -> Any:
    """The saved object with lazy tensors. They load onto `map_location`, or else the CPU."""
    with _open(f, map_location or "cpu", **options) as checkpoint:
        return checkpoint.tree


def _open(
    source: Source,
    map_location: _MapLocation,
    *,
    trusted: Iterable[type] = (),
    encoding: str | None = None,
    errors: str | None = None,
    fix_imports: bool = True,
    weights_only: bool | None = None,
    **options: Any,
) -> Checkpoint:
    """Accepts the unpickler's arguments and needs none: Python 2 strings lose nothing here."""
    registered = torch.serialization.get_safe_globals()
    named = (item[0] if isinstance(item, tuple) else item for item in registered)
    allowed = [item for item in named if isinstance(item, type)]
    # torch registers some of its own classes, and those are built here with more checks.
    allowed = [cls for cls in allowed if not cls.__module__.startswith(("torch.nested", "numpy"))]
    allowed += [trusted] if isinstance(trusted, type) else trusted
    return Checkpoint(
        source, framework="torch", trusted=allowed, _place=Place(map_location), **options
    )
