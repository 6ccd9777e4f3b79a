"""Lightning's checkpoints, saved atomically and loaded verified.

trainer = Trainer(plugins=[CheckpointIO()])
fabric = Fabric(plugins=[CheckpointIO(asynchronous=True)])
"""

from __future__ import annotations

import importlib.util
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import tensorkeep.torch
from tensorkeep import _native
from tensorkeep._checkpoint.builder import index_trusted
from tensorkeep._checkpoint.files import Path, make_folder
from tensorkeep._checkpoint.saving import Saver
from tensorkeep._checkpointer.encoding import reconcile
from tensorkeep._checkpointer.reading import unbuilt_classes
from tensorkeep._checkpointer.writer import Writer
from tensorkeep._errors import UnsupportedFormatError

__all__ = ["CheckpointIO"]

# `lightning` and `pytorch_lightning` each have their own copy of Fabric.
_FABRICS = ("lightning.fabric", "lightning_fabric")
_OF_THIS_PROCESS = ("_writer", "_arena")

if TYPE_CHECKING or (
    "lightning_fabric" not in sys.modules and importlib.util.find_spec("lightning")
):
    from lightning.fabric.plugins import CheckpointIO as _Plugin
else:
    from lightning_fabric.plugins import CheckpointIO as _Plugin


class CheckpointIO(_Plugin):
    """A plugin for `Trainer` and `Fabric`.

    transforms, key: write `.tk` files through them, encrypted with the key.
    registry, trusted: as for `tensorkeep.open`.
    asynchronous: a save returns once the tensors are copied. The next call raises its failure.
    """

    def __init__(
        self,
        *,
        transforms: Sequence[Any] = (),
        asynchronous: bool = False,
        key: bytes | None = None,
        registry: Any = None,
        trusted: Iterable[type] = (),
    ) -> None:
        self._transforms, self._access = reconcile(transforms, key, registry)
        self._asynchronous = asynchronous
        self._trusted = list(index_trusted(trusted).values())
        for fabric in filter(sys.modules.get, _FABRICS):
            sys.modules[f"{fabric}.plugins"].CheckpointIO.register(type(self))
            self._trusted.append(sys.modules[f"{fabric}.utilities.data"].AttributeDict)
        self._writer = Writer()
        self._arena: _native.SnapshotArena | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("tensorkeep's CheckpointIO takes no storage_options")
        path = _local(path)
        self.wait()
        make_folder(os.path.dirname(path))
        saver = Saver(
            path,
            format="tk" if self._transforms else "torch",
            transforms=self._transforms,
            keep_numpy=True,
            keep_storages=True,
        )
        # Lightning's spawning launcher hands this file to another process at once.
        if not self._asynchronous or os.path.basename(path) == ".temp.ckpt":
            saver.save(checkpoint)
            return
        draft = saver.draft(checkpoint)
        self._arena = self._arena or _native.SnapshotArena()
        self._arena.snapshot(draft)

        def commit() -> str:
            try:
                _native.commit_draft(draft, path, [], _native.Progress())
            except Exception as error:
                # Fabric tears no plugin down, so there may be no next call to raise it.
                logging.getLogger("tensorkeep").error("%s was not saved: %s", path, error)
                raise
            return path

        self._writer.start(commit)

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Builds no class outside `trusted`, whatever `weights_only` says."""
        path = _local(path)
        self.wait()
        checkpoint: dict[str, Any] = tensorkeep.torch.load(
            path, map_location or "cpu", trusted=self._trusted, **self._access
        )
        if unknown := unbuilt_classes(checkpoint):
            cause = f"it names {', '.join(unknown)}; pass the classes that you trust in trusted="
            raise UnsupportedFormatError(cause, path)
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        """An old file goes only once the saves before this call are durable."""
        path = _local(path)
        if not self._asynchronous:
            _remove(path)
            return
        earlier, self._writer = self._writer, Writer()

        def remove_afterwards() -> str:
            earlier.wait()
            return _remove(path)

        self._writer.start(remove_afterwards)

    def wait(self) -> None:
        """Returns once every save so far is durable, or raises its failure."""
        if self._writer.is_inherited:
            self._writer, self._arena = Writer(), None
        self._writer.wait()

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            self._arena = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning sends its plugins to the processes that it spawns."""
        self.wait()
        return type(self), (), {k: v for k, v in vars(self).items() if k not in _OF_THIS_PROCESS}


def _local(path: Path) -> str:
    name = os.fsdecode(path).removeprefix("file://")
    if "://" in name:
        raise ValueError(f"expected a path of a mounted file system, not {name!r}")
    return os.path.abspath(name)


def _remove(path: str) -> str:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
    return path
