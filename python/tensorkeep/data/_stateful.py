"""The protocol of objects whose position can be saved."""

from __future__ import annotations

from typing import Any, Protocol, TypeGuard, TypeVar, runtime_checkable

T = TypeVar("T")


@runtime_checkable
class Stateful(Protocol):
    """A dataset, sampler or iterator whose state the loader saves and restores."""

    def state_dict(self) -> dict[str, Any]:
        """What the object needs to go on from where it is."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes back to a state that `state_dict` gave."""


def is_stateful(obj: object) -> TypeGuard[Stateful]:
    """`isinstance(obj, Stateful)`, which is too slow to ask for every batch."""
    return (
        getattr(obj, "state_dict", None) is not None
        and getattr(obj, "load_state_dict", None) is not None
    )


def try_to_serialize(obj: object) -> dict[str, Any] | None:
    """The state of `obj`, or `None` if it is not `Stateful`."""
    return obj.state_dict() if is_stateful(obj) else None


def try_to_deserialize(obj: T, state_dict: dict[str, Any]) -> T:
    """Loads the state into `obj` if it is `Stateful`, and returns `obj`."""
    target: object = obj
    if is_stateful(target):
        target.load_state_dict(state_dict)
    return obj
