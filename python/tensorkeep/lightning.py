"""Lightning's checkpoints, saved atomically and loaded verified.

trainer = Trainer(plugins=[CheckpointIO()])
fabric = Fabric(plugins=[CheckpointIO(asynchronous=True)])
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import tensorkeep.torch
from tensorkeep import _native
from tensorkeep._operations.files import Path, make_folder
from tensorkeep._operations.saving import Saver
from tensorkeep._pickling.code_survey import CodeRecorder
from tensorkeep._pickling.trust import Trust, Trusted
from tensorkeep._training import pending_mark
from tensorkeep._training.background import Writer
from tensorkeep._training.encoding import reconcile
from tensorkeep._training.resumable import ResumeCheck
from tensorkeep._values.tensor_loader import naming_errors
from tensorkeep.metrics._library import report, report_compression, report_since, report_transfer

__all__ = ["CheckpointIO"]

# `lightning` and `pytorch_lightning` each have their own copy of Fabric.
_FABRICS = ("lightning.fabric", "lightning_fabric")
_OF_THIS_PROCESS = ("_writer", "_arena", "_resume_check")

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
    """

    def __init__(
        self,
        *,
        transforms: Sequence[Any] = (),
        asynchronous: bool = False,
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
    ) -> None:
        self._transforms, self._access = reconcile(transforms, key, registry)
        self._asynchronous = asynchronous
        self._trusted = Trust.of(trusted)
        for fabric in filter(sys.modules.get, _FABRICS):
            sys.modules[f"{fabric}.plugins"].CheckpointIO.register(type(self))
            own_dict = sys.modules[f"{fabric}.utilities.data"].AttributeDict
            self._trusted = self._trusted.with_listed([own_dict])
        self._resume_check = ResumeCheck()
        self._writer = Writer()
        self._arena: _native.SnapshotArena | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("tensorkeep's CheckpointIO takes no storage_options")
        path, called = _local(path), time.monotonic()
        self.wait()
        start = time.monotonic()
        make_folder(os.path.dirname(path))
        reducer = CodeRecorder(keep_numpy=True, keep_storages=True)
        format = "tk" if self._transforms else "torch"
        saver = Saver(path, format=format, transforms=self._transforms, reducer=reducer)
        # Lightning's spawning launcher hands this file to another process at once.
        may_defer = self._asynchronous and os.path.basename(path) != ".temp.ckpt"
        # Only rank 0 saves, and the others must not load what this is about to replace.
        if not may_defer or (mark := pending_mark.announce(path)) is None:
            saver.save(checkpoint)
        else:
            with mark, naming_errors(reducer.loaders):
                draft = saver.draft(checkpoint)
                self._arena = self._arena or _native.SnapshotArena()
                self._arena.snapshot(draft)
                commit = functools.partial(self._commit, draft, path, mark.pop_all(), start)
                self._writer.start(commit)
            report_since("save.stall.ms", called)
        self._resume_check.warn_of_refusals(reducer, self._trusted.with_safe_globals())
        self._resume_check.warn_of_datasets(reducer)

    def _commit(self, draft: _native.Draft, path: str, mark: ExitStack, start: float) -> str:
        try:
            with mark:
                _native.commit_draft(draft, path, [], progress := _native.Progress())
        except Exception as error:
            # Fabric tears no plugin down, so there may be no next call to raise it.
            logging.getLogger("tensorkeep").error("%s was not saved: %s", path, error)
            report("save.failure", 1)
            raise
        report_transfer("save", progress.done, start)
        if self._transforms:
            report_compression(progress.done, path)
        return path

    def load_checkpoint(
        self, path: Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Uses only `trusted` and torch's safe globals, whatever `weights_only` says."""
        path = _local(path)
        self.wait()
        pending_mark.wait_for(path)
        checkpoint: dict[str, Any] = tensorkeep.torch.load(
            path, map_location or "cpu", trusted=self._trusted, _unbuilt="refuse", **self._access
        )
        _end_spent_passes(checkpoint)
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
                if "_iterator_finished" in state:
                    state["_iterator_finished"] = True
                    _advance_sampler(state)


def _advance_sampler(state: dict[str, Any]) -> None:
    """A resuming `Trainer` calls `set_epoch` only after workers have been given their indices."""
    main = state.get("_snapshot", {}).get("_main_snapshot", state)
    sampler = (main.get("_sampler_iter_state") or {}).get("sampler_state")
    if isinstance(sampler, dict) and sampler.keys() == {"yielded", "epoch"}:
        sampler["epoch"] += 1
    elif epochs := state.get("_tensorkeep", {}).get("sampler_moments", {}).get("epochs"):
        epochs["next"] = max(epochs.values()) + 1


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
