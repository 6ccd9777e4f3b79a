"""Questions to the native table of formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from tensorkeep import _native

# `WRITABLE`, for type checkers.
WritableFormat = Literal["torch", "safetensors", "tk", "dcp", "npz", "npy"]
NumpyAs = Literal["numpy", "tensor"]

FORMATS = {format.name: format for format in _native.formats()}
WRITABLE = tuple(name for name, format in FORMATS.items() if format.is_writable)
# Their suffixes only suggest them, since any tree can be saved under such a name.
NUMPY_FORMATS = ("npz", "npy")
_OTHERS = tuple(name for name in FORMATS if name not in NUMPY_FORMATS)


def by_suffix(name: str, among: tuple[str, ...] = _OTHERS) -> str | None:
    """The format that a file of this name is saved in, if its suffix is a checkpoint's."""
    return next((key for key in among if name.endswith(tuple(FORMATS[key].suffixes))), None)


def is_utf8(value: Any) -> bool:
    """Whether it is a string that UTF-8 can encode, which one with a lone surrogate is not."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def text_metadata(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Metadata as the writable formats hold it: a GGUF file's numbers and lists become JSON."""
    import json

    return {key: value if is_utf8(value) else json.dumps(value) for key, value in metadata.items()}
