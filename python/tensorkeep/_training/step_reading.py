"""Reads what one rank needs of a step, whatever world size saved it. Dense tensors stay unread."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep._errors import CorruptCheckpointError, IncompatibleError
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling import unbuilt
from tensorkeep._training import file_reading, live, step_folders
from tensorkeep._training.file_reading import Contents
from tensorkeep._training.job_deltas import DeltaChunks
from tensorkeep._training.resharding import Region, Resharder, cut
from tensorkeep._training.step_folders import dotted
from tensorkeep._training.unread import Unread
from tensorkeep._values import names
from tensorkeep._values.lazy import LazyTensor

if TYPE_CHECKING:
    from tensorkeep._training.ranks import Ranks


def read_folder(
    source: Any,
    state: Mapping[Any, Any],
    templates: live.Templates,
    ranks: Ranks,
    options: dict[str, Any],
    patches: bool = False,
) -> Contents:
    """Reads a step that a job saved. With `patches`, each tensor knows the deltas of its chunks."""
    chunks = DeltaChunks(source, options, opens_base=False) if patches else None
    opened = Checkpoint(source, framework="torch", verify=True, **options)
    with opened as checkpoint, checkpoint._blaming():
        if chunks:
            chunks.check_not_replaced()
        return _Folder(checkpoint, ranks, options, chunks).read(state, templates.entries)


def read_file(
    source: Any,
    state: Mapping[Any, Any],
    templates: live.Templates,
    ranks: Ranks,
    options: dict[str, Any],
) -> Contents:
    """Reads a step that a single process saved."""
    saved, generators = file_reading.read(source, lazily=True, **options)
    bound = [key for key in saved if ranks.size > 1 and live.is_bound_to_rank(state.get(key))]
    bound = [
        key for key in bound if not live.follows_world_size(state[key], partial(saved.get, key))
    ]
    resharder = Resharder(templates.entries, _no_references)
    entries = {key: resharder.entry(key, saved[key]) for key in saved if key not in bound}
    essential = [key for key in bound if live.is_trained(state[key])]
    return Contents(1, entries, generators if ranks.size == 1 else {}, bound, essential, [])


def _no_references(name: str, _region: Region) -> torch.Tensor:
    raise CorruptCheckpointError("it refers to a tensor outside the file", tensor=name)


class _Folder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ranks: Ranks,
        options: dict[str, Any],
        chunks: DeltaChunks | None,
    ) -> None:
        manifest = step_folders.manifest_of(checkpoint)
        if manifest["layout"] != step_folders.LAYOUT:
            raise IncompatibleError(
                f"it has layout {manifest['layout']}; upgrade tensorkeep to resume it"
            )
        self._checkpoint, self._chunks = checkpoint, chunks
        self._tensors: dict[str, Any] = dict(checkpoint.tensors)
        self._trusted = options["trusted"]
        self._own = set(manifest["own"])
        self._world_size: int = manifest["world_size"]
        self._is_same_job = self._world_size == ranks.size
        self._rank = ranks.rank if self._is_same_job else 0

    def read(self, state: Mapping[Any, Any], templates: dict[Any, Any]) -> Contents:
        generators = self._file(dotted(step_folders.GENERATORS)) if self._is_same_job else {}
        contents = Contents(self._world_size, {}, generators, [], [], [])
        resharder = Resharder(templates, self._tensor)
        index = self._file(dotted(step_folders.INDEX))
        self._find_subclasses(n for entry in index.values() for n in entry.get("subclasses", ()))
        for key, entry in index.items():
            differing = self._own.intersection([entry["name"], *entry["tensors"]])
            read_saved = partial(self._file, entry["name"])
            if not (self._is_same_job or live.follows_world_size(state.get(key), read_saved)):
                if entry["is_bound"] or differing.difference(entry["buffers"]):
                    contents.left_out.append(key)
                    if entry["is_trained"] or any(map(self._is_weight, entry["tensors"])):
                        contents.essential.append(key)
                    continue
                contents.from_rank_zero.extend(sorted(differing))
            contents.entries[key] = resharder.entry(key, self._file(entry["name"]))
        return contents

    def _find_subclasses(self, wrapped: Iterable[str]) -> None:
        """The checkpoint lists only the tensors inside them."""
        if wanted := set(map(self._stored_name, wrapped)):
            self._tensors |= names.walk(self._checkpoint.tree, lambda _: False, whole=wanted)

    def _is_weight(self, name: str) -> bool:
        """An object of the user's own class may have a model in it."""
        tensor = None if name in self._own else self._stored(name)
        if not isinstance(tensor, LazyTensor):
            return tensor is not None
        return tensor.ndim > 1 and bool(tensor.dtype.is_floating_point)

    def _stored_name(self, name: str) -> str:
        return dotted(step_folders.own_path(self._rank, name)) if name in self._own else name

    def _stored(self, name: str) -> Any:
        name = self._stored_name(name)
        if name not in self._tensors:
            raise CorruptCheckpointError("it is missing", tensor=name)
        return self._tensors[name]

    def _tensor(self, name: str, region: Region = ()) -> Any:
        stored = self._stored(name)
        if not isinstance(stored, LazyTensor):
            unbuilt.refuse(unbuilt.unbuilt_in(stored))
        part = cut(name, stored, region := () if name in self._own else region)
        if self._chunks and type(part) is Unread:
            part.chunks = partial(self._chunks.within, self._stored_name(name), region)
        return part

    def _file(self, name: str) -> Any:
        return file_reading.read(self._stored(name).tobytes(), trusted=self._trusted)[0]["value"]
