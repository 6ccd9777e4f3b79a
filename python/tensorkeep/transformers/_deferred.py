"""Takes over the large writes of the stock code, which still decides what each file holds.

transformers and peft offer no hook between preparing their tensors and writing them. So for the
length of one save, the functions that they write with are replaced. A write that this misses is
simply done at once by the stock code.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorkeep import _native
from tensorkeep._errors import UnsavableValueError
from tensorkeep._native import Draft, Location
from tensorkeep._operations.saving import Saver
from tensorkeep._training.copier import Copier, settle
from tensorkeep.transformers._integrity import OPTIMIZER

_SAFETENSORS_WRITERS = (
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
    ("safetensors.torch", "save_file"),
)
# Two Trainers on two threads must not undo one another's replacements.
_replacing = threading.RLock()


class DeferredWrites:
    """The large files of one save at a time. The memory of their copies is used again."""

    def __init__(self) -> None:
        self._copier = Copier()
        self._model: torch.nn.Module | None = None
        self._drafts: dict[str, Draft] = {}
        # Set unless the optimizer's draft still refers to the live state.
        self._is_copied = threading.Event()
        self._is_copied.set()
        self._step_hook: Any = None

    @contextlib.contextmanager
    def capturing(
        self,
        folder: Location,
        model: torch.nn.Module,
        *,
        weights: bool,
        overlaps: bool,
        quiet_optimizer: torch.optim.Optimizer | None,
    ) -> Iterator[None]:
        """Turns this thread's writes of the optimizer, and of the `weights`, into copies in memory.

        Only the next step of a `quiet_optimizer` changes its state. So that is copied in the
        background too, and the step waits for the copy. With `overlaps`, so is whatever else torch
        can hold.
        """
        settle()
        self._copier.begin(overlaps)
        self._model = model
        thread, prefix = threading.get_ident(), f"{folder}/"

        def name_of(path: Any) -> str | None:
            is_ours = threading.get_ident() == thread and isinstance(path, str | os.PathLike)
            text = os.fsdecode(path) if is_ours else ""
            return text.removeprefix(prefix) if text.startswith(prefix) else None

        def save_file(
            stock: Any, tensors: Any, filename: Any, metadata: Any = None, **others: Any
        ) -> None:
            name = name_of(filename)
            options = {"format": "safetensors", "metadata": metadata}
            if others or not (name and self._take(folder, name, tensors, options)):
                stock(tensors, filename, metadata=metadata, **others)

        def save(stock: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            options = {"format": "torch", "keep_numpy": True, "keep_storages": True}
            is_optimizer = name_of(f) == OPTIMIZER and not args and not kwargs
            if not (is_optimizer and self._take(folder, OPTIMIZER, obj, options, quiet_optimizer)):
                stock(obj, f, *args, **kwargs)

        with _replacing, contextlib.ExitStack() as undo:
            _replace(undo, torch, "save", save)
            for module, function in _SAFETENSORS_WRITERS if weights else ():
                _replace(undo, sys.modules.get(module), function, save_file)
            yield

    def _take(
        self,
        folder: Location,
        name: str,
        tree: Any,
        options: dict[str, Any],
        quiet_optimizer: torch.optim.Optimizer | None = None,
    ) -> bool:
        """False if only the stock code can write the tree."""
        self._drafts.pop(name, None)
        try:
            draft = Saver(folder / name, **options).draft(tree)
        except UnsavableValueError:
            return False
        if quiet_optimizer is None:
            self._copier.copy(
                lambda arena, kept: arena.snapshot(draft, kept),
                tree,
                lambda: [self._model],
                arena=name,
            )
        else:
            self.remove_hook()
            self._is_copied.clear()
            self._step_hook = quiet_optimizer.register_step_pre_hook(self._wait_for_copy)
            # Another hook may change the state too, so the wait comes first.
            hooks: Any = quiet_optimizer._optimizer_step_pre_hooks
            hooks.move_to_end(self._step_hook.id, last=False)
        self._drafts[name] = draft
        return True

    def _wait_for_copy(self, *_step: Any) -> None:
        _native.call_hurrying(self._is_copied.wait)

    def remove_hook(self) -> None:
        if self._step_hook is not None:
            self._step_hook.remove()

    def write(self, folder: Location) -> int:
        """Writes the captured files durably, and returns their size."""
        self._copier.finish()
        if not self._is_copied.is_set():
            self._copier.arenas[OPTIMIZER].snapshot(self._drafts[OPTIMIZER])
            self._is_copied.set()
        progress = _native.Progress()
        for name, draft in self._drafts.items():
            _native.commit_draft(draft, folder / name, [], False, progress)
        return progress.done

    def forget(self) -> None:
        """Ends a save, whether or not it was written."""
        self._drafts = {}
        self._is_copied.set()


@contextlib.contextmanager
def replacing_method(cls: type, name: str, owner: Any, ours: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `owner`'s calls of the class's method go to `ours`, with that method first."""
    with _replacing:
        stock = getattr(cls, name)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            bound = stock.__get__(self)
            return ours(bound, *args, **kwargs) if self is owner else bound(*args, **kwargs)

        setattr(cls, name, method)
        try:
            yield
        finally:
            setattr(cls, name, stock)


def _replace(undo: contextlib.ExitStack, module: Any, name: str, ours: Callable[..., None]) -> None:
    if (stock := getattr(module, name, None)) is not None:
        undo.callback(setattr, module, name, stock)
        setattr(module, name, functools.partial(ours, stock))
