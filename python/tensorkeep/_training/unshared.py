"""Finds the storages that only torch's own operations can write to.

Copy-on-write sees every write that goes through torch, and none through an address that was given
out earlier. NumPy leaves a storage unresizable. A DLPack export leaves nothing but one more
reference, so a storage counts only if all of its references are known.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tensorkeep._training.destinations import is_dtensor

# Holding a smaller storage takes longer than copying it.
SMALLEST = 64 << 10

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_CONTAINERS = (dict, list, tuple)
_WALKED = (torch.Tensor, *_CONTAINERS)

KeyPath = tuple[Any, ...]


class Candidate:
    """A storage, the first tensor that was found on it, and that tensor's place in the tree."""

    __slots__ = ("_detached", "_is_shard", "_users", "path", "storage", "tensor")

    def __init__(self, storage: Any, tensor: torch.Tensor, path: KeyPath) -> None:
        self.storage, self.tensor, self.path = storage, tensor, path
        self._users: dict[int, torch.Tensor] = {}
        # Each tensor of a module's state dict was detached from one that we may not see.
        self._detached: set[Any] = set()
        self._is_shard = False

    def add(self, tensor: torch.Tensor, *, is_detached: bool, is_shard: bool) -> None:
        self._users[id(tensor)] = tensor
        self._is_shard |= is_shard
        if is_detached and type(tensor) is torch.Tensor:
            self._detached.add((tensor.storage_offset(), tensor.shape))

    def add_owner(self, parameter: torch.Tensor) -> None:
        self._users[id(parameter)] = parameter
        self._detached.clear()

    def is_unshared(self) -> bool:
        storage = self.storage
        if not storage.resizable() or storage._cdata in torch.storage._share_memory_map:
            return False
        if self.tensor.is_cpu and storage.is_shared():
            return False
        # FSDP keeps views of its shards, in numbers that differ between releases.
        return self._is_shard or self._has_only_known_users()

    def _has_only_known_users(self) -> bool:
        bases = [base for tensor in self._users.values() if (base := tensor._base) is not None]
        users = self._users | {id(base): base for base in bases}
        # The storage's Python object is a user too.
        unknown = torch._C._storage_Use_Count(self.storage._cdata) - 1 - len(users)
        # Autograd and DDP refer to the tensors that need gradients, which `__dlpack__` refuses.
        return unknown <= len(self._detached) and all(
            tensor.requires_grad or tensor._use_count() == 1 + sum(it is tensor for it in bases)  # type: ignore[attr-defined]
            for tensor in users.values()
        )


def candidates(tree: Any, owners: Iterable[Any]) -> list[Candidate]:
    """The storages in `tree` that may be copied late.

    Of the modules among `owners`, whatever a forward pass changes is left out.
    """
    found: dict[int, Candidate] = {}
    for path, value, is_detached in _tensors_in(tree):
        tensor, storage = _dense_part(value)
        if storage is not None and storage.nbytes() >= SMALLEST:
            if (candidate := found.get(storage._cdata)) is None:
                candidate = found[storage._cdata] = Candidate(storage, tensor, path)
            candidate.add(tensor, is_detached=is_detached, is_shard=tensor is not value)
    modules = (owner for owner in owners if found and isinstance(owner, torch.nn.Module))
    for value, is_changed_by_forward in _members_of(modules):
        tensor, storage = _dense_part(value)
        if storage is None or storage._cdata not in found:
            continue
        if is_changed_by_forward:
            del found[storage._cdata]
        else:
            found[storage._cdata].add_owner(tensor)
    return [candidate for candidate in found.values() if candidate.is_unshared()]


def _tensors_in(tree: Any) -> Iterator[tuple[KeyPath, torch.Tensor, bool]]:
    """Each tensor in built-in containers, its place, and whether a module's state dict holds it."""
    pending: list[tuple[KeyPath, Any]] = [((), tree)] if isinstance(tree, _CONTAINERS) else []
    seen = set()
    for path, container in pending:
        if id(container) in seen:
            continue
        seen.add(id(container))
        is_state_dict = "_metadata" in getattr(container, "__dict__", ())
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        for key, member in [pair for pair in pairs if issubclass(type(pair[1]), _WALKED)]:
            if isinstance(member, _CONTAINERS):
                pending.append(((*path, key), member))
            else:
                yield (*path, key), member, is_state_dict


def _dense_part(value: Any) -> tuple[Any, Any]:
    """The tensor or its shard, and its storage if that is ordinary CPU or CUDA memory."""
    tensor = (
        value if type(value) in _PLAIN_TENSORS or not is_dtensor(value) else value._local_tensor
    )
    is_dense = (
        type(tensor) in _PLAIN_TENSORS
        and (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip))
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
    )
    return tensor, tensor.untyped_storage() if is_dense else None


def _members_of(modules: Iterable[torch.nn.Module]) -> Iterator[tuple[Any, bool]]:
    """The parameters and buffers, each with whether a forward pass may write to it."""
    for module in modules:
        for part in module.modules():
            # An embedding with `max_norm` rescales the rows that it looks up.
            is_rescaled = vars(part).get("max_norm") is not None
            for parameter in part._parameters.values():
                yield parameter, is_rescaled
            for buffer in part._buffers.values():
                yield buffer, True
