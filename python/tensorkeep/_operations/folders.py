"""The checkpoints of a folder that holds more than one, as a trainer's does."""

from __future__ import annotations

import os
from typing import NamedTuple

from tensorkeep._native import OpenedFile
from tensorkeep._operations.files import Source


class Member(NamedTuple):
    """`standing` is "main", "checkpoint", "ruined" or "foreign", as the formats crate judges it."""

    name: str
    path: str
    standing: str


def members_of(source: Source) -> list[Member]:
    """There are none unless it is a folder. The one that opening it gives comes first."""
    if not isinstance(source, str | os.PathLike):
        return []
    folder = os.fsdecode(source)
    found = OpenedFile.all_in(folder)
    return [Member(name, os.path.join(folder, name), standing) for name, standing in found]


def left_out_of(source: Source) -> list[Member]:
    """Those that opening the folder does not read."""
    return [member for member in members_of(source) if member.standing != "main"]
