"""The steps that `convert` and `average` share, from their options to the written target."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._frameworks.views import view_of
from tensorkeep._native import Progress
from tensorkeep._operations import model_folders
from tensorkeep._operations.editing import Edits, Renaming, Selection
from tensorkeep._operations.files import Source, Target
from tensorkeep._operations.formats import text_metadata
from tensorkeep._operations.locations import OptionsOfTwo, Path, is_path, locate, locate_all
from tensorkeep._operations.model_folders import ModelFolder
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling import sharded_tensors
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._values import contents, flat, names
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.tensor_loader import float_dtype
from tensorkeep._values.trees import replace_members


class PlannedTensor(NamedTuple):
    source_name: str
    name: str
    dtype: str
    shape: tuple[int, ...] | None


class Preview(NamedTuple):
    """The tensors that would be written, and the files that would be copied beside them."""

    tensors: list[PlannedTensor]
    companions: list[str]


class _Draft(NamedTuple):
    tree: Any
    tensors: dict[str, Any]
    new_names: dict[str, str]


class Conversion:
    """Rewrites the last of `sources`. The options are those of `convert`."""

    # Whether it changes every tensor's values.
    _replaces_values = False

    def __init__(
        self,
        sources: Sequence[Source],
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
        format: str | None = None,
        transforms: Sequence[Any] = (),
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        numpy_as: str = "numpy",
        storage_options: OptionsOfTwo = None,
        base: Path | None = None,
        source_base: Path | None = None,
    ) -> None:
        if numpy_as not in ("tensor", "numpy"):
            raise ValueError(f"numpy_as must be 'tensor' or 'numpy', not {numpy_as!r}")
        self._edits = Edits(prefix, select, exclude, rename, keep_dtype, drop_non_tensors)
        self._cast = float_dtype(dtype)
        with_bases: list[tuple[Any, Path | None]] = [(source, source_base) for source in sources]
        self._sources, (self._target, base) = locate_all(
            with_bases, (target, base), storage_options
        )
        trust = Trust.of(trusted)
        # Trusted code would load its tensors as they are. Unbuilt objects are written as they came.
        changes_tensors = self._replaces_values or self._edits.spares_some
        self._opening: dict[str, Any] = {
            "key": key,
            "registry": registry,
            "trusted": () if changes_tensors else trust,
        }
        self._metadata = metadata
        self._is_sharded = max_shard_size is not None
        self._format_in_folder = format or ("tk" if transforms or base else "safetensors")
        self._saving: dict[str, Any] = {
            "format": format,
            "transforms": transforms,
            "durable": durable,
            "dtype": self._cast,
            "max_shard_size": max_shard_size,
            "base": base,
            "keep_numpy": numpy_as == "numpy",
            "keep_storages": True,
        }

    def run(self, progress: Progress | None = None) -> None:
        with self._open(-1) as checkpoint, self._naming_errors():
            folder = self._folder(checkpoint)
            saver = self._saver(checkpoint, folder, progress)
            tree = self._draft(checkpoint, saver, lists_tensors=False).tree
            if folder is None:
                return saver.save(tree)
            with folder.writing(self._is_sharded) as file:
                saver.redirect(file)
                saver.save(tree)

    def preview(self) -> Preview:
        """Makes every check that needs no tensor's values, and writes nothing."""
        with self._open(-1) as checkpoint:
            folder = self._folder(checkpoint)
            saver = self._saver(checkpoint, folder, None)
            tree, tensors, new_names = self._draft(checkpoint, saver, lists_tensors=True)
            saver.check(tree)
        planned = [
            PlannedTensor(
                self._edits.source_name(name),
                new_names[name],
                saver.dtype_of(tensor).name,
                (flat.dense_view(tensor) or tensor).shape,
            )
            for name, tensor in tensors.items()
        ]
        return Preview(planned, list(folder.companions) if folder else [])

    def _open(self, index: int) -> Checkpoint:
        source, base = self._sources[index]
        return Checkpoint(source, base=base, **self._opening)

    def _naming_errors(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _tensors_of(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return self._edits.chosen_in(checkpoint)

    def _change_values(self, tensors: dict[str, Any]) -> None:
        """A conversion keeps them."""

    def _folder(self, checkpoint: Checkpoint) -> ModelFolder | None:
        if not is_path(self._target) or self._format_in_folder == "dcp":
            return None
        if not model_folders.is_folder(target := locate(self._target), self._is_sharded):
            return None
        source = self._sources[-1][0]
        return ModelFolder(source, checkpoint.format, target, self._format_in_folder, self._cast)

    def _saver(
        self, checkpoint: Checkpoint, folder: ModelFolder | None, progress: Progress | None
    ) -> Saver:
        metadata = text_metadata(checkpoint.metadata) if self._metadata is None else self._metadata
        target = folder.file if folder else self._target
        return Saver(target, metadata=metadata, progress=progress, **self._saving)

    def _draft(self, checkpoint: Checkpoint, saver: Saver, *, lists_tensors: bool) -> _Draft:
        # A TorchScript module cannot be rebuilt without its code.
        is_script = checkpoint.format == "torchscript"
        draft = _Draft(checkpoint.tree, {}, {})
        if self._edits or self._replaces_values or is_script or lists_tensors:
            tensors = self._tensors_of(checkpoint)
            new_names = self._edits.new_names(tensors)
            spared_arrays = self._edits.spare(tensors, new_names)
            self._edits.warn_of_unmatched()
            self._change_values(tensors)
            flattened = {new_names[name]: tensor for name, tensor in tensors.items()}
            tree = self._edits.result(draft.tree, flattened, saver.is_flat)
            draft = _Draft(flattened if is_script else tree, tensors, new_names)
            if spared_arrays and (saver.is_flat or not self._saving["keep_numpy"]):
                replace_members(draft, spared_arrays, lambda array: view_of(array).spared())
        if self._cast:
            _record_cast(checkpoint, self._cast)
        return draft


def _record_cast(checkpoint: Checkpoint, cast: _native.dtype) -> None:
    """Gives each `ShardedTensor` the dtype that its shards are about to get."""
    if not any(name.startswith(sharded_tensors.MODULE) for name in checkpoint.classes):
        return
    composites = names.walk(checkpoint.tree, flat.is_composite, contents.everything_in)
    for _, node in composites:
        if isinstance(node, TensorParts) and node.args and (wrapper := node._wrapper):
            sharded_tensors.follow_shards(
                node.args[0], wrapper, lambda shard: shard._view.dtype_after(cast)
            )
