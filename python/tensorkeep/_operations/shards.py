"""Where a sharded set goes, and which tensors go in which shard."""

from __future__ import annotations

import re

from tensorkeep import _native
from tensorkeep._native import Location
from tensorkeep._operations import formats

INDEX_SUFFIX = ".index.json"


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


def is_folder(target: Location) -> bool:
    """Whether the target of a set names its folder, and not the one file that it stands for."""
    name = target.name.removesuffix(INDEX_SUFFIX)
    is_named_as_file = formats.by_suffix(name) and not str(target).endswith("/")
    return not is_named_as_file or (target.parent / name).kind() == "folder"


def usual_name(format: str | None) -> str:
    """What the weights in a model's folder are called."""
    return "pytorch_model.bin" if format == "torch" else f"model.{format or 'safetensors'}"


def file_for(target: Location, format: str | None) -> Location:
    """The one file that the set stands for. In a folder it gets the customary name."""
    if not is_folder(target):
        return target.parent / target.name.removesuffix(INDEX_SUFFIX)
    _native.check_not_shadowed(target, usual_name(format) + INDEX_SUFFIX)
    return target / usual_name(format)


def remove_set(file: Location) -> None:
    """Removes the index and the numbered shards of the set that stood for `file`, if one did."""
    import json

    index = file.parent / (file.name + INDEX_SUFFIX)
    if index.kind() != "file":
        return
    try:
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        listed = set()
    index.remove()
    stem = re.escape(file.name.rpartition(".")[0])
    for name in listed.intersection(file.parent.names()):
        if re.fullmatch(rf"{stem}-.*-of-[0-9]+\.\w+", name):
            (file.parent / name).remove()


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
