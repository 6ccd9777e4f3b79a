"""Turns what a caller passes as a path into a location in a store."""

from __future__ import annotations

import os
import re
from typing import Any, TypeGuard

from tensorkeep._errors import printable, warn
from tensorkeep._native import Location

Path = str | os.PathLike[str] | Location

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)(?:::[^/]*)?://(.*)", re.DOTALL)
# `pathlib` turns the two slashes of a URL into one.
_FLATTENED_URL = re.compile(r"(s3a?|gc?s|az|abfss?|hf|https?):/([^/].*)", re.DOTALL)
# A bucket in this process's memory, which the tests use.
_IN_MEMORY = "tensorkeep-memory"


def is_path(value: Any) -> TypeGuard[Path]:
    return isinstance(value, str | os.PathLike | Location)


def locate(path: Path, *, absolute: bool = False) -> Location:
    """With `absolute`, a local path keeps its meaning when the program changes its directory."""
    if isinstance(path, Location):
        return path
    text = os.fsdecode(path)
    if url := _URL.fullmatch(text) or _FLATTENED_URL.fullmatch(text):
        scheme, rest = url[1].lower(), url[2]
        if scheme == _IN_MEMORY:
            bucket, _, key = rest.partition("/")
            return Location.in_memory(f"{scheme}://{bucket}", key)
        if scheme != "file":
            raise ValueError(f"expected a path of a mounted file system, not a {scheme}:// URL")
        text = rest
    elif (expanded := os.path.expanduser(text)) != text:
        if Location.local(text).kind() is not None:
            warn(printable(f"{text} means {expanded}; write ./{text} for the one in this folder"))
        text = expanded
    return Location.local(os.path.abspath(text) if absolute else text)
