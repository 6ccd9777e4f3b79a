"""Questions to the native table of formats."""

from __future__ import annotations

from tensorkeep import _native

FORMATS = {format.name: format for format in _native.formats()}
WRITABLE = tuple(name for name, format in FORMATS.items() if format.is_writable)


def by_suffix(name: str) -> str | None:
    """The format that a file of this name is saved in, if its suffix is a checkpoint's."""
    return next((key for key in FORMATS if name.endswith(tuple(FORMATS[key].suffixes))), None)
