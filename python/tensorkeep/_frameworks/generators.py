"""The states of random generators, as plain values that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from tensorkeep import _generators
from tensorkeep._frameworks.views import is_instance
from tensorkeep._generators import GLOBAL_MODULES
from tensorkeep._generators import Accessor as Accessor

_CLASSES: dict[tuple[str, str], Callable[[Any], Accessor]] = {
    ("random", "Random"): _generators.of_python,
    ("numpy.random", "RandomState"): _generators.of_random_state,
    ("numpy.random", "Generator"): _generators.of_numpy,
    ("numpy.random", "BitGenerator"): _generators.of_numpy,
    ("torch", "Generator"): _generators.of_torch,
}

# The libraries with a global generator, by the key that a checkpoint stores it under.
_LIBRARIES = {"random": "python", "numpy": "numpy", "torch": "torch"}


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
    return {
        "cuda": [
            _generators.of_torch(generator).state_dict()
            for generator in torch.cuda.default_generators
        ]
    }


def _restore_cuda(states: list[bytes]) -> None:
    """Restores each device's generator, and skips devices that this machine lacks."""
    torch = sys.modules.get("torch")
    if states and torch is not None and torch.cuda.is_available():
        # torch defers `manual_seed` until CUDA starts, when it would overwrite the restored state.
        torch.cuda.init()
        for generator, state in zip(torch.cuda.default_generators, states, strict=False):
            _generators.of_torch(generator).load_state_dict(state)


def capture_globals() -> dict[str, Any]:
    """The states of the global generators of the libraries that are imported."""
    return _capture_cuda() | {
        name: _generators.of_global(library).state_dict()
        for name, library in _LIBRARIES.items()
        if sys.modules.get(GLOBAL_MODULES[library]) is not None
    }


def restore_globals(states: dict[str, Any]) -> None:
    for name, library in _LIBRARIES.items():
        path = GLOBAL_MODULES[library]
        if name in states and (sys.modules.get(path) or importlib.util.find_spec(path)):
            importlib.import_module(path)
            _generators.of_global(library).load_state_dict(states[name])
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
