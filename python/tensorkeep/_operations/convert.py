"""Streams one checkpoint into another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep._operations.conversion import Conversion
from tensorkeep._operations.editing import Renaming, Selection
from tensorkeep._operations.files import Source, Target
from tensorkeep._operations.formats import NumpyAs, WritableFormat
from tensorkeep._operations.locations import OptionsOfTwo, Path
from tensorkeep._pickling.trust import Trusted


def convert(
    source: Source,
    target: Target,
    *,
    dtype: Any = None,
    prefix: str = "",
    select: Selection | None = None,
    exclude: Selection | None = None,
    rename: Renaming | None = None,
    keep_dtype: Selection | None = None,
    drop_non_tensors: bool = False,
    max_shard_size: int | str | None = None,
    format: WritableFormat | None = None,
    transforms: Sequence[Any] = (),
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    numpy_as: NumpyAs = "numpy",
    storage_options: OptionsOfTwo = None,
    base: Path | None = None,
    source_base: Path | None = None,
) -> None:
    """Rewrites a checkpoint in bounded memory, and checks the source's checksums on the way.

    `prefix`, such as `"state_dict"`, picks a part and drops its name. Then `select` keeps, and
    `exclude` drops, the tensors whose dotted name matches a glob or lies under it. Then `rename`
    maps regular expressions to their replacements. `keep_dtype` matches the tensors that `dtype`
    is not to cast. Each of the last four may be a function of the name. With `select`, `exclude`,
    `rename` or `drop_non_tensors` the result is a flat dict of tensors.

    A target that ends in a slash is a folder. It gets the weights, and the config and tokenizer of
    a source that is a Hugging Face folder.

    The other options are those of `open` and `save`: `key` opens the source, and only `transforms`
    encrypt the target. `storage_options` may be a pair, for the source and the target. With `base`
    the target is a delta. `source_base` says where the base of a source that is a delta is, if that
    has moved.
    """
    arguments = dict(locals())
    Conversion([arguments.pop("source")], **arguments).run()
