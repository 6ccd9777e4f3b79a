"""Tells at a save what a resume would refuse or get wrong, while that can still be mended."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorkeep._errors import UntrustedWarning, warn
from tensorkeep._frameworks.views import is_instance, is_module
from tensorkeep._pickling import built_in_names, unbuilt
from tensorkeep._pickling.code_survey import CodeRecorder, code_in
from tensorkeep._pickling.trust import Trust, is_referable_method
from tensorkeep._training import capture
from tensorkeep._values.opaque import qualified_name
from tensorkeep._values.trees import is_stateful


class ResumeCheck:
    """Warns once of each class or function, at the first save that has it."""

    def __init__(self) -> None:
        self._checked: set[Any] = set()

    def warn_of_refusals(self, saved: CodeRecorder, trust: Trust) -> None:
        """`trust` is what the resume will have."""
        new = [use for use in _uses_in(saved) if use not in self._checked]
        self._checked.update(new)
        if refused := sorted({".".join(use[:2]) for use in new if _is_refused(use, trust)}):
            warn(
                f"this checkpoint names {', '.join(refused)}, which a resume will refuse to "
                f"build; {unbuilt.advice(refused)}",
                UntrustedWarning,
            )

    def warn_of_datasets(self, saved: CodeRecorder) -> None:
        if names := self._newly_pickled(saved, _holds_data):
            warn(
                f"a {names} is pickled whole, with its dataset, and keeps no position in the "
                "data; use a tensorkeep.data.StatefulDataLoader, or leave it out"
            )

    def warn_of_copies(self, saved: CodeRecorder) -> None:
        if names := self._newly_pickled(saved, _is_loaded_in_place):
            warn(
                f"a {names} is inside an object that is pickled whole, so a restore will give a "
                "new copy and leave yours as it is; make it an entry of the state"
            )

    def _newly_pickled(self, saved: CodeRecorder, is_wanted: Callable[[Any], bool]) -> str:
        new = [cls for cls in saved.pickled if (cls, is_wanted) not in self._checked]
        self._checked.update((cls, is_wanted) for cls in new)
        return ", a ".join(qualified_name(cls) for cls in new if is_wanted(saved.pickled[cls]))


class LiveTrust:
    """What a restore may use: what the caller named, and the classes of the live state."""

    def __init__(self, named: Trust) -> None:
        self._named = named
        self._check = ResumeCheck()
        # The classes and functions of the plain values that the run began with.
        self._initial_code: list[Any] | None = None

    def for_restoring(self, state: Mapping[Any, Any]) -> Trust:
        objects, values = capture.split(state)
        if self._initial_code is None:
            self._initial_code = list(code_in(values).values())
        return self._with(objects, values)

    def check_resume(self, state: Mapping[Any, Any], saved: CodeRecorder) -> None:
        """A resume starts from the values that this run gave to `restore`, not from today's."""
        objects, values = capture.split(state)
        initial = values if self._initial_code is None else self._initial_code
        self._check.warn_of_refusals(saved, self._with(objects, initial))
        self._check.warn_of_datasets(saved)
        self._check.warn_of_copies(saved)

    def _with(self, objects: list[Any], values: list[Any]) -> Trust:
        return self._named.with_safe_globals().with_live(values, lambda: capture.states_of(objects))


class _Use(NamedTuple):
    """A name in a file that our own builders do not handle. `owner` is an attribute's class."""

    module: str
    name: str
    is_called: bool
    owner: type | None = None


def _uses_in(saved: CodeRecorder) -> Iterator[_Use]:
    for module, name in saved.named:
        qualname = f"{module}.{name}"
        if qualname in saved.declined or not built_in_names.has(qualname):
            yield _Use(module, name, qualname in saved.called)
    for (cls, name), is_called in saved.attributes.items():
        if not built_in_names.has(f"{qualified_name(cls)}.{name}"):
            yield _Use(cls.__module__, f"{cls.__qualname__}.{name}", is_called, cls)


def _is_refused(use: _Use, trust: Trust) -> bool:
    if trust.is_total:
        return False
    if (permit := trust.find(use.module, use.name)) is not None:
        return use.is_called and not permit.may_call
    if use.is_called:
        return True
    if use.owner is None:
        return built_in_names.referable(use.module, use.name) is None
    owner, _, attribute = use.name.rpartition(".")
    is_member = issubclass(use.owner, enum.Enum) and attribute in use.owner.__members__
    permit = trust.find(use.module, owner)
    may_build = permit is not None and permit.may_call
    return not (may_build and (is_member or is_referable_method(use.owner, attribute)))


def _holds_data(value: Any) -> bool:
    kinds = ("DataLoader", "Dataset", "Sampler")
    return any(is_instance(value, "torch.utils.data", kind) for kind in kinds)


def _is_loaded_in_place(value: Any) -> bool:
    if is_module(value):
        return next(value.parameters(), None) is not None
    return is_stateful(value) and not _holds_data(value)
