"""Gives each saved tensor the sharding that its place in the live state asks for."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from tensorkeep._errors import MismatchError
from tensorkeep._operations.subclasses import is_wrapper, region_of, shards_of
from tensorkeep._training import live
from tensorkeep._training.capture import OWN_ENTRY
from tensorkeep._training.shard_regions import shard_region
from tensorkeep._training.unread import Sharding, Unread, is_unread, load_within
from tensorkeep._values import names
from tensorkeep._values.containers import with_members
from tensorkeep._values.lazy import LazyTensor

Region = tuple[slice, ...]
# Reads a region of a named tensor. It gives all that was saved if that is one rank's own part.
Read = Callable[[str, Region], Any]

_BUILT_IN_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, tuple)


class Resharder:
    def __init__(self, templates: dict[Any, Any], read: Read) -> None:
        self._templates = templates
        self._read = read
        self._plain_values = names.PlainValues()
        self._built: dict[str, Any] = {}
        tensors = (part for part in live.objects_in(templates) if isinstance(part, DTensor))
        self._meshes = {tensor.device_mesh for tensor in tensors}

    def entry(self, key: Any, saved: Any) -> Any:
        return names.fold(saved, (self._templates.get(key), str(key), False), self._fit)

    def _fit(self, saved: Any, context: tuple[Any, str, bool]) -> Any:
        """With `is_state`, the template is the parameter that `saved` is optimizer state of."""
        template, name, is_state = context
        if _is_reference(saved):
            return self._referred(saved[1], template, is_state)
        if isinstance(template, DTensor) and _can_be_cut(saved):
            note = {"name": name, "shape": tuple(saved.shape)}
            return self._place(note, template, is_state, functools.partial(cut, name, saved))
        if not _is_container(saved) or saved in self._plain_values:
            return saved
        is_state = isinstance(template, torch.Tensor)
        inside = dict(_pairs(template)) if _is_container(template) else {}
        members = (
            (member, (template if is_state else inside.get(key), _named(name, key), is_state))
            for key, member in _pairs(saved)
        )
        return names.Branch(members, functools.partial(_rebuilt, saved))

    def _referred(self, note: dict[str, Any], template: Any, is_state: bool) -> Any:
        if note["alias"] not in self._built:
            tensor = self._place(
                note, template, is_state, lambda region: self._read(note["name"], region)
            )
            if note["is_numpy"] and type(tensor) is Unread:
                tensor.loader = tensor.loader.as_framework("numpy")
            elif note["is_numpy"]:
                tensor = tensor.numpy()
            elif note["is_parameter"]:
                tensor = _then(tensor, lambda data: torch.nn.Parameter(data, note["requires_grad"]))
            elif note["requires_grad"]:
                tensor = _then(tensor, lambda data: data.requires_grad_())
            self._built[note["alias"]] = tensor
        return self._built[note["alias"]]

    def _place(
        self, note: dict[str, Any], template: Any, is_state: bool, read: Callable[[Region], Any]
    ) -> Any:
        shape = torch.Size(note["shape"])
        sharding = self._sharding(note, template, is_state)
        if sharding is None:
            return _checked(read(()), shape, note)
        mesh, placements = sharding
        if mesh.get_coordinate() is None:
            local: Any = torch.empty(0, dtype=read((slice(0),) * min(len(shape), 1)).dtype)
        else:
            region = shard_region(shape, mesh.shape, mesh.get_coordinate(), placements)
            sizes = [part.stop - part.start for part in region]
            local = _checked(read(region), torch.Size(sizes), note)
        if type(local) is Unread:
            local.sharding = Sharding(mesh, tuple(placements), tuple(shape))

        def distributed(part: Any) -> DTensor:
            stride = torch.empty(shape, device="meta").stride()
            return DTensor.from_local(
                part.contiguous(), mesh, placements, shape=shape, stride=stride
            )

        return _then(local, distributed)

    def _sharding(self, note: dict[str, Any], template: Any, is_state: bool) -> Any:
        """A mesh and placements, or None for a whole tensor."""
        name, shape, split = note["name"], note["shape"], note.get("split")
        if isinstance(template, DTensor):
            mesh = template.device_mesh
            if is_state and not shape and split is None:
                return None
            if template.shape == shape:
                return mesh, template.placements
            if not is_state:
                here = tuple(template.shape)
                raise MismatchError(f"{name!r} has shape {shape} in the checkpoint and {here} here")
            return mesh, _placements(split if split and len(split) == mesh.ndim else None, mesh)
        if split is None or isinstance(template, torch.Tensor) or not self._meshes:
            return None
        alike = [
            mesh
            for mesh in self._meshes
            if (mesh.ndim, mesh.mesh_dim_names) == (len(split), note["mesh"])
        ]
        if len(alike) != 1:
            raise MismatchError(
                f"{name!r} was sharded, and needs a DTensor here to say on what mesh"
            )
        return alike[0], _placements(split, alike[0])


def _can_be_cut(saved: Any) -> bool:
    is_bare = is_unread(saved, "torch") and not saved.finishers
    return is_bare or type(saved) is torch.Tensor or is_wrapper(saved)


def cut(name: str, saved: Any, region: Region) -> Any:
    """A region of a tensor, which stays unread if it was, or of a wrapper subclass's shards."""
    if type(saved) is Unread:
        saved = LazyTensor._of(saved.view, saved.loader)
    shards = shards_of(saved)
    part = saved[region] if shards is None else region_of(shards, region, name)
    return Unread(part._view, part._loader, is_part=True) if type(part) is LazyTensor else part


def _then(tensor: Any, finish: Callable[[Any], Any]) -> Any:
    """Applies `finish` now, or for an unread tensor when it is loaded."""
    if type(tensor) is not Unread:
        return finish(tensor)
    tensor.finishers += (finish,)
    return tensor


def _is_container(value: Any) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple)


def _rebuilt(container: Any, members: list[Any]) -> Any:
    if type(container) not in _BUILT_IN_CONTAINERS:
        # A dict of the user's own class gets real tensors.
        load_within(members)
    return with_members(container, members)


def _named(name: str, key: Any) -> str:
    """For messages only, so a long one is cut."""
    return f"{name}.{names.key_text(key)}"[-1000:]


def _placements(split: list[int | None] | None, mesh: Any) -> list[Any]:
    return [Replicate() if dim is None else Shard(dim) for dim in split or [None] * mesh.ndim]


def _checked(tensor: Any, shape: torch.Size, note: dict[str, Any]) -> Any:
    if tensor.shape != shape:
        raise MismatchError(
            f"{note['name']!r} differed between ranks, and this rank's part had shape "
            f"{tuple(tensor.shape)}, not {tuple(shape)}"
        )
    return tensor


def _pairs(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _is_reference(value: Any) -> bool:
    is_pair = type(value) is tuple and len(value) == 2
    return is_pair and type(value[0]) is str and value[0] == OWN_ENTRY and type(value[1]) is dict
