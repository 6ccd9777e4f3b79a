"""Lightning's checkpoints, saved atomically and loaded verified.

trainer = Trainer(plugins=[CheckpointIO()])
fabric = Fabric(plugins=[CheckpointIO(asynchronous=True)])
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Literal

import tensorkeep.torch
from tensorkeep._native import Location
from tensorkeep._operations.locations import Path, StorageOptions, locate
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._remote.options import checked
from tensorkeep._training import pending_mark
from tensorkeep._training.background import BackgroundSaver, Saved, Write, prepare_file
from tensorkeep._training.copier import Copier, checked_mode, settle
from tensorkeep._training.resumable import ResumeCheck
from tensorkeep._transforms.encoding import reconcile
from tensorkeep.data._state import end_epoch

__all__ = ["CheckpointIO"]

# `lightning` and `pytorch_lightning` each have their own copy of Fabric.
_FABRICS = ("lightning.fabric", "lightning_fabric")
_OF_THIS_PROCESS = ("_saver", "_resume_check")

if TYPE_CHECKING or (
    "lightning_fabric" not in sys.modules and importlib.util.find_spec("lightning")
):
    from lightning.fabric.plugins import CheckpointIO as _Plugin
elif importlib.util.find_spec("lightning_fabric"):
    from lightning_fabric.plugins import CheckpointIO as _Plugin
else:
    raise ImportError("tensorkeep.lightning needs: pip install 'tensorkeep[lightning]'")


class CheckpointIO(_Plugin):
    """A plugin for `Trainer` and `Fabric`.

    transforms, key: write `.tk` files through them, encrypted with the key.
    registry, trusted: as for `tensorkeep.open`.
    asynchronous: a save returns once the tensors are copied. The next call raises its failure.
    snapshot: as for `Checkpointer`, in place of `asynchronous`, which stands for "copy". With
        "overlap" the tensors are copied during the next forward and backward pass.
    storage_options: the credentials and settings for paths that are URLs.
    """

    def __init__(
        self,
        *,
        transforms: Sequence[Any] = (),
        asynchronous: bool = False,
        snapshot: Literal["copy", "overlap", "none"] | None = None,
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self._storage_options = checked(storage_options)
        self._transforms, self._access = reconcile(transforms, key, registry)
        if asynchronous and snapshot == "none":
            raise ValueError("an asynchronous save needs a snapshot, so it cannot be 'none'")
        self._asynchronous = asynchronous if snapshot is None else checked_mode(snapshot) != "none"
        self._overlaps = snapshot == "overlap"
        self._trusted = Trust.of(trusted)
        for fabric in filter(sys.modules.get, _FABRICS):
            sys.modules[f"{fabric}.plugins"].CheckpointIO.register(type(self))
            own_dict = sys.modules[f"{fabric}.utilities.data"].AttributeDict
            self._trusted = self._trusted.with_listed([own_dict])
        self._resume_check = ResumeCheck()
        self._saver = BackgroundSaver()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: StorageOptions = None
    ) -> None:
        """`storage_options` replace the plugin's own for this save."""
        options = self._storage_options if storage_options is None else storage_options
        target = locate(path, options, absolute=True)
        if storage_options is not None and target.is_local:
            raise TypeError("tensorkeep's CheckpointIO takes storage_options only with a URL")
        self.wait()
        target.parent.make_folder()
        reducer = CodeRecorder(keep_numpy=True, keep_storages=True)
        format = "tk" if self._transforms else "torch"
        saver = Saver(target, format=format, transforms=self._transforms, reducer=reducer)
        # Lightning's spawning launcher hands this file to another process at once.
        may_defer = self._asynchronous and target.name != ".temp.ckpt"
        # Only rank 0 saves, and the others must not load what this is about to replace.
        if not may_defer or (mark := pending_mark.announce(target)) is None:
            saver.save(checkpoint)
        else:
            with mark:
                prepare = functools.partial(_prepare, saver, checkpoint, target, mark)
                self._saver.save(
                    prepare,
                    copies=True,
                    overlaps=self._overlaps,
                    on_failure=functools.partial(_log, target),
                )
        self._resume_check.warn_of_refusals(reducer, self._trusted.with_safe_globals())
        self._resume_check.warn_of_datasets(reducer)

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Uses only `trusted` and torch's safe globals, whatever `weights_only` says."""
        source = locate(path, self._storage_options, absolute=True)
        self.wait()
        pending_mark.wait_for(source)
        checkpoint: dict[str, Any] = tensorkeep.torch.load(
            source, map_location or "cpu", trusted=self._trusted, _unbuilt="refuse", **self._access
        )
        _end_spent_passes(checkpoint)
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        """An old file goes only once the saves before this call are durable."""
        target = locate(path, self._storage_options, absolute=True)
        if self._asynchronous:
            self._own_saver().afterwards(target.remove)
        else:
            target.remove()

    def wait(self) -> None:
        """Returns once every save so far is durable, or raises its failure."""
        self._own_saver().wait()

    def teardown(self) -> None:
        """Waits for the pending save, and frees the memory of its snapshot."""
        self._own_saver().close()

    def _own_saver(self) -> BackgroundSaver:
        """Lightning may fork the processes that it launches."""
        if self._saver.is_inherited:
            self._saver = BackgroundSaver()
        return self._saver

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning sends its plugins to the processes that it spawns."""
        self.wait()
        return type(self), (), {k: v for k, v in vars(self).items() if k not in _OF_THIS_PROCESS}


def _end_spent_passes(checkpoint: Any) -> None:
    """Saved at an epoch's last batch, a `Trainer` resumes with the loader's next epoch.

    It never asked for a batch past the last, so the loader would give the empty rest of the old
    pass instead, and a whole epoch would go by without training.
    """
    with suppress(LookupError, TypeError, AttributeError):
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        in_batch = batches["total"]["completed"] < batches["total"]["processed"]
        if batches["is_last_batch"] and in_batch:
            for state in loop["state_dict"]["combined_loader"]:
                end_epoch(state)


def _prepare(
    saver: Saver, checkpoint: Any, target: Location, mark: ExitStack, copier: Copier | None
) -> Write:
    """The write takes over the mark, which others wait on until the file is there."""
    settle()
    write, held = prepare_file(saver, checkpoint, target, copier), mark.pop_all()

    def write_and_unmark() -> Saved:
        with held:
            return write()

    return write_and_unmark


def _log(target: Location, error: Exception) -> None:
    """Fabric tears no plugin down, so there may be no next call to raise the error."""
    logging.getLogger("tensorkeep").error("%s was not saved: %s", target, error)
