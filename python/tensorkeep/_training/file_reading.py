"""Reads one step's file as a tree in which each leaf has the type that it was saved as."""

from __future__ import annotations

import collections
import gc
import types
from typing import Any, NamedTuple

from tensorkeep._dtypes import numpy_dtype
from tensorkeep._errors import (
    CorruptCheckpointError,
    IncompatibleError,
    UnsupportedFormatError,
)
from tensorkeep._frameworks import jax_arrays
from tensorkeep._frameworks.views import is_numpy
from tensorkeep._operations.reading import Checkpoint, build_tree
from tensorkeep._pickling import unbuilt
from tensorkeep._pickling.builder import Builder
from tensorkeep._pickling.trust import NO_TRUST
from tensorkeep._training.capture import OWN_ENTRY, VERSION, VERSION_KEY
from tensorkeep._training.unread import Unread, nodes_in, replace_in
from tensorkeep._values import names, wrappers
from tensorkeep._values.lazy import LazyTensor

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, tuple)
# What these refer to is the program's own, and not from the file.
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class ForeignFileError(UnsupportedFormatError):
    """It has the name of a step, but is not ours to remove."""


class Contents(NamedTuple):
    """What one rank takes from a step.

    `left_out` has the entries that cannot follow to this world size.
    `essential` has those of them without which training would start over.
    `from_rank_zero` has the buffers that differed between the ranks.
    """

    world_size: int
    entries: dict[Any, Any]
    generators: dict[str, Any]
    left_out: list[Any]
    essential: list[Any]
    from_rank_zero: list[str]


def read(
    source: Any, *, lazily: bool = False, **options: Any
) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The user's entries, and the states of the global generators.

    With `lazily`, dense tensors that only built-in containers hold are `Unread`.
    """
    with Checkpoint(source, verify=True, **options) as checkpoint, checkpoint._blaming():
        version = checkpoint.metadata.get(VERSION_KEY)
        if version is None:
            raise ForeignFileError("no Checkpointer wrote it")
        if version != str(VERSION):
            raise IncompatibleError(f"it has version {version}; upgrade tensorkeep to resume it")
        tree, builder = _typed_tree(checkpoint, lazily)
        own = tree.pop(OWN_ENTRY)
        unbuilt.refuse(builder.unbuilt(tree, own["types"]["opaque"]))
        unbuilt.warn_of(checkpoint._name, [], builder.demoted)
    if lazily:
        nodes = nodes_in(tree)
        replace_in(nodes, {id(node): _unread(node) for node in nodes if type(node) is LazyTensor})
    return tree, own["generators"]


def _unread(lazy: Any) -> Unread:
    unread = Unread(lazy._view, lazy._loader)
    if lazy._wrapper and unread.kind == "torch":
        unread.finishers = (lazy._wrapper.apply,)
    return unread


def _typed_tree(checkpoint: Checkpoint, lazily: bool) -> tuple[Any, Builder]:
    opened, loader = checkpoint._parts
    views = opened.views()
    outline = build_tree(opened, loader, NO_TRUST, [LazyTensor._of(v, loader) for v in views])
    notes = outline[OWN_ENTRY]["types"]
    unusual = {id(leaf._view): name for name, found in notes["arrays"].items() for leaf in found}
    frameworks = [unusual.get(id(view), notes["framework"]) for view in views]
    postponed = _storages_of_plain_tensors(outline) if lazily else set()
    traits = {id(leaf._view): trait for leaf, trait in notes.get("jax", ())}
    if "jax" in frameworks:
        # A restore looks for pytrees only once JAX is imported.
        import jax  # noqa: F401

    leaves: list[Any] = [None] * len(views)
    for framework in set(frameworks):
        own_loader, needed = loader.as_framework(framework), []
        for row, view in enumerate(views):
            if frameworks[row] != framework:
                continue
            is_array = framework == "torch" or numpy_dtype(view.dtype) is not None
            if view.storage_id in postponed and is_array and id(view) not in traits:
                leaves[row] = LazyTensor._of(view, own_loader)
            else:
                needed.append(row)
        loaded = own_loader.load([views[row] for row in needed], whole_storages=True)
        for row, leaf in zip(needed, loaded, strict=True):
            trait = traits.get(id(views[row]))
            leaves[row] = jax_arrays.join(leaf, trait) if trait else leaf

    builder = Builder(opened, loader.as_framework(notes["framework"]), checkpoint._trusted)
    try:
        return builder.build(leaves), builder
    except IncompatibleError:
        raise
    except (CorruptCheckpointError, UnsupportedFormatError, OSError) as error:
        # The outline was built and the checksums hold, so the fault is in the program's classes.
        cause = getattr(error, "cause", f"the saved objects cannot be built: {error}")
        raise IncompatibleError(cause) from error.__cause__ or error


def _storages_of_plain_tensors(outline: Any) -> set[int | None]:
    """The storages that no object needs in order to be built."""
    entries = {key: value for key, value in outline.items() if key != OWN_ENTRY}
    plain, others = set(), [outline[OWN_ENTRY]["generators"]]
    for node in nodes_in(entries):
        if type(node) is LazyTensor and _is_plain(node):
            plain.add(node._view.storage_id)
        elif type(node) not in _CONTAINERS:
            others.append(node)
        elif isinstance(node, dict):
            others += [key for key in node if type(key) not in (str, int)]
            others += getattr(node, "__dict__", None), getattr(node, "default_factory", None)
    needed = (node for node in names.distinct(others, _referents) if type(node) is LazyTensor)
    return plain - {node._view.storage_id for node in needed}


def _is_plain(tensor: LazyTensor) -> bool:
    """Whether it is dense, has data, and is no more than a tensor or a parameter."""
    is_bare = tensor._wrapper is None or tensor._wrapper.function == wrappers.PARAMETER
    return is_bare and tensor.has_data and not tensor._view.dtype.name.startswith("q")


def _referents(node: Any) -> list[Any]:
    if type(node) is LazyTensor:
        return [node._wrapper]
    if is_numpy(node):
        return list(node.flat) if node.dtype == object else []
    return [] if issubclass(type(node), _CODE) else gc.get_referents(node)
