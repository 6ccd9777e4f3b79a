"""Tells at a save what a resume would refuse or get wrong, while that can still be mended."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep._errors import UntrustedWarning, warn
from tensorkeep._frameworks.views import is_instance, is_module
from tensorkeep._pickling import built_in_names, unbuilt
from tensorkeep._pickling.code_survey import CodeRecorder, code_in
from tensorkeep._pickling.trust import Trust
from tensorkeep._training import capture
from tensorkeep._values.opaque import qualified_name
from tensorkeep._values.trees import is_stateful


class ResumeCheck:
    """Warns once of each class or function, at the first save that has it."""

    def __init__(self) -> None:
        self._checked: set[Any] = set()

    def warn_of_refusals(self, saved: CodeRecorder, trust: Trust) -> None:
        """`trust` is what the resume will have."""
        new = [name for name in saved.named if name not in self._checked]
        self._checked.update(new)
        if refused := sorted(".".join(name) for name in new if _is_refused(*name, saved, trust)):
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


def _is_refused(module: str, name: str, saved: CodeRecorder, trust: Trust) -> bool:
    qualname = f"{module}.{name}"
    if built_in_names.has(qualname) or built_in_names.referable(module, name) is not None:
        return False
    permit = trust.find(module, name)
    return permit is None or (qualname in saved.called and not permit.may_call)


def _holds_data(value: Any) -> bool:
    kinds = ("DataLoader", "Dataset", "Sampler")
    return any(is_instance(value, "torch.utils.data", kind) for kind in kinds)


def _is_loaded_in_place(value: Any) -> bool:
    if is_module(value):
        return next(value.parameters(), None) is not None
    return is_stateful(value) and not _holds_data(value)
