"""Lets training go on while its tensors are copied.

A lazy clone keeps each storage's values until they are copied. A write before then is safe, but
torch first moves the live tensor to new memory. That is slow, so optimizers wait for the copy.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorkeep import _forks
from tensorkeep._errors import printable
from tensorkeep._native import LateCopies
from tensorkeep._training import list_write_guard, resize_guard, unshared
from tensorkeep._values import names

# A storage's address, the storage, and the clone that keeps the bytes at that address.
Kept = tuple[int, Any, Any]

# Those whose storages may still be copy-on-write.
_unsettled: list[Overlap] = []
_turn = _forks.ProcessLock()


class Overlap:
    """The late copies of one tree. `take` copies everything else, and returns those."""

    def __init__(
        self, take: Callable[[list[Kept]], LateCopies | None], tree: Any, owners: Iterable[Any]
    ) -> None:
        self._copies: LateCopies | None = None
        self._thread = threading.current_thread()
        self._generation = _forks.generation()
        self._paths: dict[int, unshared.KeyPath] = {}
        self._storages: dict[int, weakref.ref[Any]] = {}
        kept: list[Kept] = []
        guards_lists = False
        try:
            for candidate in unshared.candidates(tree, owners):
                kept += self._keep(candidate)
                guards_lists |= list_write_guard.is_needed_for(candidate.tensor)
            self._copies = take(kept)
        finally:
            # From here on only the native side has the clones, and it drops each once it is copied.
            kept.clear()
            if self._storages:
                with _turn.of_this_process():
                    _unsettled.append(self)
                    resize_guard.install(_is_unsettled)
                    if guards_lists:
                        list_write_guard.install(_wait_for_copies_of)

    def _keep(self, candidate: unshared.Candidate) -> list[Kept]:
        storage = candidate.storage
        address = storage.data_ptr()
        self._storages[storage._cdata] = weakref.ref(storage)
        if (clone := _clone_at(candidate.tensor, address)) is None:
            return []
        self._paths[address] = candidate.path
        return [(address, storage, clone)]

    def finish(self) -> tuple[list[str], list[str]]:
        """Makes the copies. Names the tensors that changed all the same, and that overflowed."""
        changed, overflowed = self._copies.finish() if self._copies else ([], [])
        return self._names(changed), self._names(overflowed)

    def _names(self, addresses: list[int]) -> list[str]:
        paths = (self._paths[address] for address in dict.fromkeys(addresses))
        return [printable(repr(".".join(map(names.key_text, path)))) for path in paths]

    def _wait(self) -> None:
        if self._copies and self._generation == _forks.generation():
            self._copies.wait()

    def _settle(self) -> bool:
        """Waits for the copies. Returns whether the storages are ordinary ones again."""
        self._wait()
        # torch takes no lock for this, so it must not happen beside the training's own writes.
        if self._thread is not threading.current_thread() and self._thread.is_alive():
            return False
        for reference in self._storages.values():
            if (storage := reference()) is not None:
                resize_guard.end_copy_on_write(storage)
        return True


def _clone_at(tensor: torch.Tensor, address: int) -> Any:
    """A storage that shares the tensor's memory, or None if torch did not allocate that itself."""
    try:
        clone = torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None
    # Unlike a tensor, a storage can be freed without giving up the GIL.
    return clone.untyped_storage() if torch._C._data_address(clone) == address else None  # type: ignore[attr-defined]


def _is_unsettled(storage: Any) -> bool:
    return any(storage._cdata in overlap._storages for overlap in _unsettled)


def _wait_for_copies_of(tensors: list[Any]) -> None:
    storages = {it._cdata for it in map(resize_guard.storage_of, tensors) if it is not None}
    for overlap in list(_unsettled):
        if not overlap._storages.keys().isdisjoint(storages):
            overlap._wait()


def settle() -> None:
    """Returns once no live tensor is left to copy."""
    if not _unsettled:
        return
    settled = [overlap for overlap in list(_unsettled) if overlap._settle()]
    with _turn.of_this_process():
        _unsettled[:] = [overlap for overlap in _unsettled if overlap not in settled]
        if not _unsettled:
            resize_guard.remove()
            list_write_guard.remove()


# `torch.compile` follows a compiled optimizer into its hooks, and must not trace the wait.
_untraced: Any = torch._disable_dynamo  # type: ignore[attr-defined]
_settle_untraced = _untraced(settle)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _arrange_wait(optimizer, args, kwargs) if _unsettled else None


@_untraced  # type: ignore[untyped-decorator]
def _arrange_wait(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure is the forward and backward pass, as in Lightning, so the wait comes after it."""
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _ThenSettling(kwargs["closure"])}
    if len(args) == 2 and callable(args[1]) and _takes_closure_first(optimizer):
        return (args[0], _ThenSettling(args[1])), kwargs
    settle()
    return None


def _takes_closure_first(optimizer: Any) -> bool:
    """Another callable, such as a model, must reach the optimizer as it is."""
    return list(inspect.signature(type(optimizer).step).parameters)[1:2] == ["closure"]


class _ThenSettling:
    def __init__(self, closure: Callable[..., Any]) -> None:
        self.__wrapped__ = closure

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        _settle_untraced()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


# It is never removed, since torch may be going through its hooks at any moment.
register_optimizer_step_pre_hook(_before_step)
