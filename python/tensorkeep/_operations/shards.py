"""Where a sharded set goes, and which tensors go in which shard."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from tensorkeep._operations.files import Target, make_folder

_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tk")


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


def set_path(target: Target, format: str | None) -> str:
    """The one file that the set stands for. In a folder it gets the customary name."""
    if not isinstance(target, str | os.PathLike):
        raise TypeError("a sharded set is several files, so its target must be a path")
    path = os.fsdecode(target).removesuffix(".index.json")
    if path.endswith(_FILE_SUFFIXES) and not os.path.isdir(path):
        return path
    if format != "torch":
        return os.path.join(path, f"model.{format or 'safetensors'}")
    for preferred in ("model.safetensors", "model.safetensors.index.json"):
        if os.path.exists(os.path.join(path, preferred)):
            raise FileExistsError(
                f"readers of {path} would prefer its {preferred}; remove that first"
            )
    return os.path.join(path, "pytorch_model.bin")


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


@contextlib.contextmanager
def folder_for(path: str) -> Iterator[None]:
    """Creates the set's folder if need be, and removes it again if the save fails."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(folder):
        yield
        return
    make_folder(folder)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        raise
