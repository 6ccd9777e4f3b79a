"""Gives saved leaves the structure and the devices of the live pytrees, and changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorkeep._errors import CheckpointError, MismatchError, first_few, printable, warn
from tensorkeep._frameworks import jax_arrays, pytrees
from tensorkeep._frameworks.pytrees import MARK
from tensorkeep._frameworks.views import is_array, is_jax, is_numpy
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._pickling.trust import Trusted
from tensorkeep._training.capture import as_stateful, states_of
from tensorkeep._training.pytree_saving import (
    CONTAINERS,
    is_custom_node,
    is_jax_like,
    is_jax_node,
    pairs_in,
    parts_of,
)
from tensorkeep._training.unread import Unread, is_unread, load_within
from tensorkeep._values import names


class _Place(NamedTuple):
    """Where a saved value goes.

    `is_in_node` says that it is below a node, whose structure is fixed. `is_hint` says that `live`
    is from an object's `state_dict()`: the object itself decides what fits it.
    """

    live: Any
    name: str
    is_in_node: bool = False
    is_hint: bool = False

    def below(self, key: Any, live: Any) -> _Place:
        return self._replace(live=live, name=f"{self.name}.{names.key_text(key)}")


class Fitting:
    """`entries` is `saved`, fitted to `state`. Raises `MismatchError` if it does not fit."""

    def __init__(
        self, state: Mapping[Any, Any], saved: dict[Any, Any], strict: bool, trusted: Trusted
    ) -> None:
        self._changes: list[Callable[[], None]] = []
        self._strict = strict
        self._trusted = trusted
        self._faults: list[str] = []
        self._unbuilt: list[str] = []
        self._other_settings: list[str] = []
        self._added: list[str] = []
        self._plain_values = names.PlainValues()
        # By the ids of a live and a saved value. Keeping both keeps their ids unique.
        self._done: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        self._changed_nodes: set[int] = set()
        self._node_data: dict[bytes, Any] = {}
        self.entries = {
            key: names.fold(value, _Place(state.get(key), names.key_text(key)), self._fit)
            for key, value in saved.items()
        }
        if self._faults:
            raise MismatchError(f"it does not fit the state: {first_few(self._faults, '; ')}")

    def apply(self) -> None:
        """Warns of what does not come back as it was saved, and changes the mutable nodes."""
        found = {
            "pytrees come back as dicts of their leaves, since the state has no such structure "
            "and their classes are not trusted or could not be saved": self._unbuilt,
            "static fields keep their live values, which differ from the saved ones": (
                self._other_settings
            ),
            "arrays that only the checkpoint has are added to the state": self._added,
        }
        for text, places in found.items():
            if places:
                warn(printable(f"{text}: {first_few(places, ', ')}"))
        for change in self._changes:
            change()

    def _fit(self, saved: Any, place: _Place) -> Any:
        live = place.live
        if (id(live), id(saved)) in self._done:
            return self._done[id(live), id(saved)][2]
        if is_jax_like(live):
            return self._array(saved, place)
        if (stateful := as_stateful(live)) is not None and not place.is_in_node:
            if not any(map(_is_from_jax, parts_of(saved))):
                return saved
            own = next(iter(states_of([stateful])), None)
            return self._fit(saved, _Place(own, place.name, is_hint=True))
        if is_jax_node(live) or (_is_marked(saved) and is_custom_node(live)):
            return self._node(saved, place)
        if type(saved) in CONTAINERS:
            return self._container(saved, place)
        if place.is_in_node and is_array(live) and _is_any_array(saved):
            self._check_shape(saved, place, is_numpy(live) and not _is_torch(saved))
        elif place.is_in_node and type(live) in CONTAINERS and _holds_arrays(live, place):
            if is_custom_node(saved):
                return self._container(pytrees.node_of(saved).children, place)
            self._refuse(place, "has another structure in the checkpoint")
        return saved

    def _refuse(self, place: _Place, fault: str) -> None:
        if not place.is_hint:
            self._faults.append(f"{place.name!r} {fault}")

    def _check_shape(self, saved: Any, place: _Place, with_dtype: bool = True) -> bool:
        """An empty live array stands for one that grows."""
        live = place.live
        if tuple(live.shape) == tuple(saved.shape) and (
            not with_dtype or live.dtype == saved.dtype
        ):
            return True
        if 0 not in live.shape:
            self._refuse(
                place,
                f"is {saved.dtype} {tuple(saved.shape)} in the checkpoint "
                f"and {live.dtype} {tuple(live.shape)} here",
            )
        return False

    def _array(self, saved: Any, place: _Place) -> Any:
        live = place.live
        if jax_arrays.spans_processes(live):
            self._faults.append(f"{place.name!r} {jax_arrays.SPANS_PROCESSES}")
            return saved
        if not _is_any_array(saved) or _is_torch(saved):
            # A counter starts as a Python number, and becomes an array under `jit`.
            if place.is_in_node and live.shape and 0 not in live.shape:
                self._refuse(place, "is not such an array in the checkpoint")
            return names.fold(saved, place._replace(live=None), self._fit)
        if not self._check_shape(saved, place):
            return saved
        if type(saved) is not Unread:
            return jax_arrays.placed_like(live, saved)
        # From the host, each device gets only its own part.
        unread = Unread(saved.view, saved.loader.as_framework("numpy"), is_part=saved.is_part)
        unread.finishers = (functools.partial(jax_arrays.placed_like, live),)
        return unread

    def _container(self, saved: Any, place: _Place) -> Any:
        live, inside = place.live, _children_of(saved)
        own = pairs_in(live) if type(live) in CONTAINERS else {}
        if not own and saved in self._plain_values:
            return saved
        kept = self._compare_keys(own, inside, place)
        is_node = _is_marked(saved) and not (own and isinstance(live, dict))

        def combine(results: list[Any]) -> Any:
            children = dict(zip(inside, results, strict=True))
            if is_node:
                return self._build(saved[MARK][2], children, place)
            if _is_marked(saved):
                return children | kept
            result = names.with_members(saved, results)
            if isinstance(result, dict):
                return result | kept if kept else result
            return type(result)([*result, *kept.values()]) if kept else result

        return self._branch(saved, inside, own, place, combine)

    def _compare_keys(
        self, own: dict[Any, Any], inside: dict[Any, Any], place: _Place
    ) -> dict[Any, Any]:
        """Gives the live members that stay although the checkpoint lacks them."""
        if own.keys() == inside.keys() or place.is_hint or not _holds_arrays(own, place):
            return {}
        missing = {k: v for k, v in own.items() if k not in inside and _holds_arrays(v, place)}
        extra = [k for k, v in inside.items() if k not in own and _holds_arrays(v, place)]
        if not self._strict:
            return missing
        for key in missing:
            self._refuse(place.below(key, None), "is missing")
        for key in extra:
            if place.is_in_node:
                self._refuse(place.below(key, None), "is unexpected")
            elif not isinstance(place.live, list):
                self._added.append(repr(place.below(key, None).name))
        return {}

    def _node(self, saved: Any, place: _Place) -> Any:
        live, node = place.live, pytrees.node_of(place.live)
        # An earlier release pickled the nodes themselves, with their static fields.
        whole = pytrees.node_of(saved) if is_custom_node(saved) else None
        if whole is None and type(saved) not in CONTAINERS:
            if saved is not None or place.is_in_node:
                self._refuse(place, f"is not a {type(live).__name__} in the checkpoint")
            return saved
        inside = whole.children if whole else _children_of(saved)
        if inside.keys() != node.children.keys():
            if place.is_hint or (not node.children and isinstance(live, Mapping)):
                return self._fit(saved, place._replace(live=None))
            for key in [*node.children, *inside] if self._strict else ():
                if key not in inside or key not in node.children:
                    fault = "is unexpected" if key in inside else "is missing"
                    self._refuse(place.below(key, None), fault)
            inside, whole = {key: inside[key] for key in node.children if key in inside}, None
        elif _is_marked(saved) and saved[MARK][1] != node.settings():
            self._other_settings.append(f"{place.name!r} (saved: {saved[MARK][1]})")
        # Two entries may share a variable now, and have had one each when they were saved.
        is_in_place = (
            pytrees.is_mutable(live) and not place.is_hint and id(live) not in self._changed_nodes
        )
        if is_in_place:
            self._changed_nodes.add(id(live))

        def combine(results: list[Any]) -> Any:
            if self._faults:
                return live
            load_within([results])
            children = node.children | dict(zip(inside, results, strict=True))
            if is_in_place:
                self._changes += (
                    functools.partial(pytrees.set_child, live, key, child)
                    for key, child in children.items()
                    if child is not node.children[key]
                )
                return live
            maker = whole if whole and type(saved) is type(live) else node
            return maker.with_children(children[key] for key in maker.children)

        return self._branch(saved, inside, node.children, place._replace(is_in_node=True), combine)

    def _branch(
        self,
        saved: Any,
        inside: dict[Any, Any],
        own: dict[Any, Any],
        place: _Place,
        combine: Callable[[list[Any]], Any],
    ) -> names.Branch:
        def remember(results: list[Any]) -> Any:
            result = combine(results)
            self._done[id(place.live), id(saved)] = place.live, saved, result
            return result

        members = ((member, place.below(key, own.get(key))) for key, member in inside.items())
        return names.Branch(members, remember)

    def _build(self, pickled: bytes | None, children: dict[Any, Any], place: _Place) -> Any:
        """A node that has no live counterpart."""
        if pickled is not None and pickled not in self._node_data:
            try:
                with Checkpoint(pickled, trusted=self._trusted, _unbuilt="refuse") as checkpoint:
                    self._node_data[pickled] = checkpoint._load()
            except CheckpointError:
                self._node_data[pickled] = None
        if pickled is None or self._node_data[pickled] is None:
            self._unbuilt = [at for at in self._unbuilt if not at.startswith(f"'{place.name}.")]
            self._unbuilt.append(f"'{place.name}'")
            return children
        load_within([values := list(children.values())])
        return pytrees.build(self._node_data[pickled], values)


def _is_marked(saved: Any) -> bool:
    description = saved.get(MARK) if type(saved) is dict else None
    return type(description) is tuple and len(description) == 3


def _children_of(saved: Any) -> dict[Any, Any]:
    children = pairs_in(saved)
    if _is_marked(saved):
        del children[MARK]
    return children


def _is_from_jax(saved: Any) -> bool:
    return is_jax(saved) or is_unread(saved, "jax") or _is_marked(saved)


def _is_any_array(saved: Any) -> bool:
    return is_array(saved) or (type(saved) is Unread and saved.kind != "storage")


def _is_torch(saved: Any) -> bool:
    return is_unread(saved, "torch") or (is_array(saved) and not (is_numpy(saved) or is_jax(saved)))


def _holds_arrays(value: Any, place: _Place) -> bool:
    """Outside the nodes of a pytree, only JAX's arrays count."""
    counts = _is_any_array if place.is_in_node else _is_from_jax
    return any(is_jax_like(part) or counts(part) for part in parts_of(value))
