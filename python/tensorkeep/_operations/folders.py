"""The checkpoints of a folder that holds more than one, as a trainer's does."""

from __future__ import annotations

from typing import NamedTuple

from tensorkeep._native import Location, OpenedFile
from tensorkeep._operations.files import Source
from tensorkeep._operations.locations import is_path, locate


class Member(NamedTuple):
    """`standing` is "main", "checkpoint", "ruined" or "foreign", as the formats crate judges it."""

    name: str
    path: Location
    standing: str


def members_of(source: Source) -> list[Member]:
    """There are none unless it is a folder. The one that opening it gives comes first."""
    if not is_path(source):
        return []
    folder = locate(source)
    found = OpenedFile.all_in(folder)
    return [Member(name, folder / name, standing) for name, standing in found]


def left_out_of(source: Source) -> list[Member]:
    """Those that opening the folder does not read."""
    return [member for member in members_of(source) if member.standing != "main"]
