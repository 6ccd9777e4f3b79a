"""The states of random generators, as plain values that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep._frameworks.views import is_instance, is_numpy


class Accessor(NamedTuple):
    """Gives a generator the protocol of a stateful object."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


def _python(generator: Any) -> Accessor:
    return Accessor(generator.getstate, generator.setstate)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if is_numpy(state) else state


def _numpy_legacy(generator: Any) -> Accessor:
    return Accessor(lambda: _without_arrays(generator.get_state(legacy=False)), generator.set_state)


def _numpy(generator: Any) -> Accessor:
    bits = getattr(generator, "bit_generator", generator)
    return Accessor(lambda: _without_arrays(bits.state), lambda new: setattr(bits, "state", new))


def _torch(generator: Any) -> Accessor:
    torch = sys.modules["torch"]
    return Accessor(
        lambda: generator.get_state().numpy().tobytes(),
        lambda new: generator.set_state(torch.frombuffer(bytearray(new), dtype=torch.uint8)),
    )


_CLASSES = {
    ("random", "Random"): _python,
    ("numpy.random", "RandomState"): _numpy_legacy,
    ("numpy.random", "Generator"): _numpy,
    ("numpy.random", "BitGenerator"): _numpy,
    ("torch", "Generator"): _torch,
}

# By the name in the file: the module that has the generator, and how to reach it from there.
_GLOBALS: dict[str, tuple[str, Callable[[Any], Accessor]]] = {
    "random": ("random", _python),
    "numpy": ("numpy.random", _numpy_legacy),
    "torch": ("torch", lambda torch: _torch(torch.default_generator)),
}


def accessor_of(value: Any) -> Accessor | None:
    """None for anything but a generator."""
    for (module, name), access in _CLASSES.items():
        if is_instance(value, module, name):
            return access(value)
    return None


def _capture_cuda() -> dict[str, list[bytes]]:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return {}
    return {"cuda": [_torch(generator).state_dict() for generator in torch.cuda.default_generators]}


def _restore_cuda(states: list[bytes]) -> None:
    """By device index, as far as this machine has the devices."""
    torch = sys.modules.get("torch")
    if states and torch is not None and torch.cuda.is_available():
        # Otherwise an earlier `manual_seed` would wait for this, and then undo the restore.
        torch.cuda.init()
        for generator, state in zip(torch.cuda.default_generators, states, strict=False):
            _torch(generator).load_state_dict(state)


def capture_globals() -> dict[str, Any]:
    """A library that is not imported has no state to keep."""
    return _capture_cuda() | {
        name: access(module).state_dict()
        for name, (path, access) in _GLOBALS.items()
        if (module := sys.modules.get(path)) is not None
    }


def restore_globals(states: dict[str, Any]) -> None:
    for name, (path, access) in _GLOBALS.items():
        if name in states and (sys.modules.get(path) or importlib.util.find_spec(path)):
            access(importlib.import_module(path)).load_state_dict(states[name])
    _restore_cuda(states.get("cuda", []))


def shield_from(loader: Any) -> None:
    """Undoes the draws that torchdata's loader makes when it returns to a loaded position.

    The unbroken run made them before the save. Our own loader needs no help. The iterator cannot
    simply be started now, because the loop may yet call `set_epoch` on the sampler.
    """
    if not is_instance(loader, "torchdata.stateful_dataloader", "StatefulDataLoader"):
        return

    def resume() -> Any:
        del loader._get_iterator
        before = capture_globals()
        try:
            return loader._get_iterator()
        finally:
            restore_globals(before)

    loader._get_iterator = resume
