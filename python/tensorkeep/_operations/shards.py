"""Where a sharded set goes, and which tensors go in which shard."""

from __future__ import annotations

import re

from tensorkeep import _native
from tensorkeep._native import Location
from tensorkeep._operations import formats

_INDEX_SUFFIX = ".index.json"


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as `5GB` or `512MiB`."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if found:
        number, prefix, binary = found.groups()
        scale = (1024 if binary else 1000) ** (" KMGT".index(prefix or " "))
        if (count := int(float(number) * scale)) > 0:
            return count
    raise ValueError(
        f"max_shard_size must be a positive size such as '5GB' or '512MiB', not {size!r}"
    )


def file_for(target: Location, format: str | None) -> Location:
    """The one file that the set stands for. In a folder it gets the customary name."""
    name = target.name.removesuffix(_INDEX_SUFFIX)
    is_named_as_file = formats.by_suffix(name) and not str(target).endswith("/")
    if is_named_as_file and (file := target.parent / name).kind() != "folder":
        return file
    name = "pytorch_model.bin" if format == "torch" else f"model.{format or 'safetensors'}"
    _native.check_not_shadowed(target, name + _INDEX_SUFFIX)
    return target / name


def partition(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """Runs of names, in order. A tensor above the limit has a shard to itself."""
    groups: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if groups[-1] and used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    return groups
