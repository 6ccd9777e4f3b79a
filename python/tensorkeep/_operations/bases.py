"""The base that a delta is saved against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorkeep._errors import printable, warn
from tensorkeep._native import DeltaBase, Location
from tensorkeep._operations.files import Target
from tensorkeep._operations.reading import access_for


class Against(NamedTuple):
    """`name` leads from the delta's folder to the base.

    `origins` is for tensors that are boxes of the base's: by dotted name, where each box starts.
    """

    base: DeltaBase
    name: str
    origins: Mapping[str, Sequence[int]]


def against(base: Location, target: Target, transforms: Sequence[Any]) -> Against:
    """Opens the base as a reader of the delta will: with the delta's own key and transforms."""
    from tensorkeep._transforms.encoding import reconcile

    access = reconcile(transforms, None, None)[1]
    opened = DeltaBase(base, access_for(access.get("key"), access.get("registry")))
    name = opened.name_from(target) if isinstance(target, Location) else base.name
    if name is None:
        advice = f"copy it there as {base.name}, or pass base= to read the delta"
        warn(printable(f"the base {base} is not in the store of {target}; {advice}"))
    return Against(opened, name or base.name, {})
