"""Saving checkpoints."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import UnsavableValueError
from tensorkeep._file_objects import FileWriter
from tensorkeep._native import Draft, Location, Progress
from tensorkeep._operations import dcp_export, shards
from tensorkeep._operations.bases import Against, against
from tensorkeep._operations.casting import watching_overflow
from tensorkeep._operations.dcp_saves import ItemWriter
from tensorkeep._operations.files import Target, name_of
from tensorkeep._operations.formats import FORMATS, WRITABLE, NumpyAs, WritableFormat, by_suffix
from tensorkeep._operations.locations import Path, StorageOptions, is_path, locate, locate_with_base
from tensorkeep._operations.numpy_files import NumpyFile
from tensorkeep._pickling.reducer import Reducer
from tensorkeep._values import flat
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.tensor_loader import TensorLoader, float_dtype, naming_errors
from tensorkeep.metrics._library import is_wanted, report, report_compression, report_transfer


def save(
    obj: Any,
    target: Target,
    *,
    format: WritableFormat | None = None,
    transforms: Sequence[Any] = (),
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    numpy_as: NumpyAs = "tensor",
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> None:
    """Saves `obj` to a path or a URL, atomically, or into a binary file object.

    The format is `format`, or else follows the suffix: `.safetensors`, `.tk`, or otherwise torch's
    zip. `format="dcp"` writes a folder for `torch.distributed.checkpoint`. Only that and `.tk`
    take `transforms`, which are applied first to last.
    `durable=False` skips the wait for the disk. `numpy_as="numpy"` pickles NumPy arrays instead of
    storing them as tensors. `dtype` casts the real floating-point tensors, and `max_shard_size`,
    such as `"5GB"`, writes a sharded set with an index. `storage_options` has the credentials and
    settings for a URL. With `base`, which is any checkpoint, the `.tk` file is a delta: it holds
    only what differs from that one, and needs it to be read.
    """
    if numpy_as not in ("tensor", "numpy"):
        raise ValueError(f"numpy_as must be 'tensor' or 'numpy', not {numpy_as!r}")
    Saver(
        target,
        format=format,
        transforms=transforms,
        metadata=metadata,
        durable=durable,
        dtype=dtype,
        max_shard_size=max_shard_size,
        storage_options=storage_options,
        base=base,
        keep_numpy=numpy_as == "numpy",
    ).save(obj)


class Saver:
    """One save: its checked options, and the steps from a tree to a file."""

    def __init__(
        self,
        target: Target,
        *,
        format: str | None = None,
        transforms: Sequence[Any] = (),
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        dtype: Any = None,
        max_shard_size: int | str | None = None,
        storage_options: StorageOptions = None,
        base: Path | None = None,
        keep_numpy: bool = False,
        keep_storages: bool = False,
        progress: Progress | None = None,
        reducer: Reducer | None = None,
    ) -> None:
        self._shard_size = None if max_shard_size is None else shards.parse_size(max_shard_size)
        target, base = locate_with_base(target, base, storage_options)
        self._target = locate(target) if is_path(target) else target
        if self._shard_size is not None:
            if not isinstance(self._target, Location):
                raise TypeError("a sharded set is several files, so its target must be a path")
            self._target = shards.file_for(self._target, format)
        self.format = format or _format_of(self._target, bool(transforms or base))
        self._numpy = NumpyFile.of(name_of(self._target), format)
        if self.format not in WRITABLE:
            raise ValueError(f"format must be one of {WRITABLE}, not {self.format!r}")
        self._chain = _chain_of(transforms) if self.format == "tk" else None
        if transforms and not FORMATS[self.format].takes_transforms:
            raise ValueError(f"the {self.format} format takes no transforms; save a .tk file")
        if self._chain and self._chain.is_encrypted and self._shard_size is not None:
            raise ValueError("a sharded set cannot be encrypted: its index would show the names")
        self._against: Against | None = None
        if base is not None:
            if self.format != "tk" or self._shard_size is not None:
                raise ValueError(
                    "a delta is one .tk file; give the target that suffix, and no shards"
                )
            self._against = against(base, self._target, transforms)
        self.metadata = _checked_metadata(metadata or {})
        self._durable = durable
        self._cast = float_dtype(dtype)
        self._reducer = reducer or Reducer(keep_numpy=keep_numpy, keep_storages=keep_storages)
        self._loaders: set[TensorLoader] = self._reducer.loaders
        self._progress = progress or Progress()
        self._items = ItemWriter(transforms, durable) if self.format == "dcp" else None
        if self._items and (max_shard_size or not is_path(target)):
            raise ValueError("a distributed checkpoint needs a folder, and takes no max_shard_size")

    @property
    def is_flat(self) -> bool:
        """Whether the target holds only tensors, under dotted names."""
        return FORMATS[self.format].is_flat or self._shard_size is not None

    def redirect(self, file: Location) -> None:
        """Writes to `file` instead, which is to be moved to the target."""
        self._target = file

    def dtype_of(self, tensor: Any) -> _native.dtype:
        """The dtype that a dense tensor is written in. For any other, the one that it has."""
        is_pickled = self._reducer.keeps_as_numpy(tensor) and not self.is_flat
        view = None if is_pickled else flat.dense_view(tensor)
        return _native._as_dtype(tensor.dtype) if view is None else view.dtype_after(self._cast)

    def check(self, tree: Any) -> None:
        """Raises if a file of this format cannot hold the tree. It reads and writes nothing."""
        if self._shard_size is not None:
            self._flatten(tree, "a sharded set")
        elif not self._items:
            self.draft(tree)

    def save(self, tree: Any) -> None:
        start, before = time.monotonic(), self._progress.done
        try:
            self.save_unreported(tree)
        except Exception:
            report("save.failure", 1)
            raise
        report_transfer("save", nbytes := self._progress.done - before, start)
        report_compression(nbytes, self.stored_size())

    def stored_size(self) -> int | None:
        """The size of the saved file, if it went through transforms and a metric handler cares."""
        is_one_file = isinstance(self._target, Location) and self._shard_size is None
        if self._chain and is_one_file and is_wanted():
            with contextlib.suppress(OSError):
                return self._target.size()  # type: ignore[union-attr]
        return None

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        """Adds the tensor's name to an error about a lazy tensor that is being saved."""
        return naming_errors(self._loaders)

    def save_unreported(self, tree: Any) -> None:
        """For a part of a larger piece of work, which has metrics of its own."""
        try:
            with (
                self.naming_errors(),
                watching_overflow(self._cast, lambda: flat.leaves(tree)),
            ):
                if self._items and isinstance(self._target, Location):
                    dcp_export.export(
                        tree, self._target, self._items, self._cast, self._reducer, self._progress
                    )
                elif self._shard_size is not None and isinstance(self._target, Location):
                    self._write_set(tree, self._target, self._shard_size)
                else:
                    self._write(self.draft(tree))
        except UnsavableValueError as error:
            error.file = name_of(self._target)
            raise

    def draft(self, tree: Any) -> Draft:
        """The file, ready to write. It still refers to the tree's own memory."""
        metadata = self.metadata
        if self._numpy and (draft := self._numpy.draft(tree, self._reducer, metadata, self._cast)):
            return draft
        if FORMATS[self.format].is_flat:
            tree = self._flatten(tree, self.format)
            # transformers looks for this entry.
            metadata = metadata | {"format": metadata.get("format", "pt")}
        if self._against and self._chain:
            undecided = _native.StepDraft(tree, self._reducer, list(metadata.items()), self._cast)
            return undecided.delta(self._chain, self._against)
        return Draft(
            self.format, tree, self._reducer, list(metadata.items()), self._cast, self._chain
        )

    def _flatten(self, tree: Any, holder: str) -> dict[str, _native.TensorView]:
        values = flat.leaves(tree)
        self._loaders.update(
            leaf._loader for leaf in values.values() if isinstance(leaf, LazyTensor)
        )
        views = flat.require_views(values, holder)
        return {name: view.named(name) for name, view in views.items()} if self._cast else views

    def _write(self, draft: Draft) -> None:
        target = self._target
        if not isinstance(target, Location):
            draft.stream(FileWriter(target), self._progress)
            if flush := getattr(target, "flush", None):
                flush()
        elif target.is_local and target.kind() == "special":
            # A pipe or a device is streamed into, and never replaced.
            with open(str(target), "wb") as file:
                draft.stream(FileWriter(file), self._progress)
        else:
            draft.save(target, self._durable, self._progress)

    def _write_set(self, tree: Any, target: Location, shard_size: int) -> None:
        tensors = self._flatten(tree, "a sharded set")
        sizes = {name: view.nbytes(self._cast) for name, view in tensors.items()}
        groups = shards.partition(sizes, shard_size)
        drafts = [(group, self.draft({name: tensors[name] for name in group})) for group in groups]
        Draft.save_set(drafts, target, sum(sizes.values()), self._durable, self._progress)


def _format_of(target: Target, needs_tk: bool) -> str:
    name = name_of(target).lower()
    return by_suffix(name) or ("tk" if needs_tk and name.startswith("<") else "torch")


def _chain_of(transforms: Sequence[Any]) -> _native.Chain:
    from tensorkeep._transforms.built_in import Pipeline

    return Pipeline(transforms)._chain()


def _checked_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(
                f"metadata maps strings to strings, not {key!r} to {type(value).__name__}"
            )
    return dict(metadata)
