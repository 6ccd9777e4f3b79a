"""The classes and functions that tensorkeep builds with its own code, and so needs no trust for."""

from __future__ import annotations

import importlib
import sys
import typing
from typing import Any

from tensorkeep import _native
from tensorkeep._pickling import (
    npy_arrays,
    numpy_generators,
    numpy_types,
    standard_types,
    typing_names,
)

MAKERS = standard_types.MAKERS | numpy_types.MAKERS | numpy_generators.MAKERS | typing_names.MAKERS
MAKERS |= npy_arrays.MAKERS
FINISHERS = standard_types.FINISHERS | numpy_types.FINISHERS | numpy_generators.FINISHERS

# Helpers that a pickle calls only to reach or create another object.
SPELLINGS = frozenset({"builtins.getattr", "copyreg._reconstructor", "copyreg.__newobj_ex__"})

_TORCH_PREFIXES = (
    *(
        "torch._utils._rebuild_",
        "torch._tensor.<",
        "torch._tensor._rebuild_from_type",
        "torch.nested._internal.nested_tensor.",
    ),
    *("torch.per_tensor_", "torch.per_channel_"),
)
_TORCH_NAMES = frozenset(
    {"torch.Tensor", "torch.Size", "torch.device", "torch.serialization._get_layout"}
    | {"torch.torch_version.TorchVersion", "torch.nn.parameter.Parameter"}
)
_OTHERS = frozenset(
    {*MAKERS, *FINISHERS, *standard_types.PLAIN_CLASSES, *numpy_generators.CLASSES}
    | {"builtins.Ellipsis", "zoneinfo.ZoneInfo", "numpy.ndarray", *numpy_types.CHARACTER_ARRAYS}
)


# Classes of plain data, by module. Objects name them as defaults and in annotations.
_DATA_TYPES = {
    "builtins": ("object", "range", "slice", "type"),
    "collections": ("defaultdict",),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("Path", "PosixPath", "PurePath", "PurePosixPath"),
    "uuid": ("UUID",),
    "argparse": ("Namespace",),
    "types": ("SimpleNamespace",),
    "typing": [name for name in typing.__all__ if name != "ForwardRef"],
    "numpy": ("dtype", "ndarray"),
    "torch": ("Size", "Tensor", "device", "dtype"),
    "torch.nn.parameter": ("Parameter",),
}


def referable(module: str, name: str) -> Any:
    """A data type or one of `typing`'s types, which a file may refer to but not call; else None."""
    module = module.replace("pathlib._local", "pathlib")
    if name not in _DATA_TYPES.get(module, ()) or (
        "torch" in module and "torch" not in sys.modules
    ):
        return None
    found = getattr(importlib.import_module(module), name, None)
    return found if isinstance(found, type) or type(found).__module__ == "typing" else None


def is_torch_spelling(qualname: str) -> bool:
    """Whether torch writes this name to describe a tensor or one of its properties."""
    return qualname in _TORCH_NAMES or qualname.startswith(_TORCH_PREFIXES)


def has(qualname: str) -> bool:
    if qualname in _OTHERS or qualname in SPELLINGS or is_torch_spelling(qualname):
        return True
    module, _, name = qualname.rpartition(".")
    if module != "torch":
        return numpy_types.scalar_type(module, name) is not None
    try:
        return _native._as_dtype(name).name == name
    except (TypeError, ValueError):
        return False
