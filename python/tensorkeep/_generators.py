"""Reads and sets the states of the random generators of Python, NumPy and torch.

Checkpoints and loader states store NumPy's arrays differently, so callers say how to encode them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

EncodeArray = Callable[[Any], Any]

# The modules that have a global generator.
GLOBAL_MODULES = {"python": "random", "numpy": "numpy.random", "torch": "torch"}


class Accessor(NamedTuple):
    """Gives a generator the methods of a stateful object."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


def _as_list(array: Any) -> Any:
    return array.tolist()


def _without_arrays(state: Any, encode: EncodeArray) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value, encode) for key, value in state.items()}
    return encode(state) if isinstance(state, sys.modules["numpy"].ndarray) else state


def of_python(generator: Any) -> Accessor:
    return Accessor(generator.getstate, generator.setstate)


def of_random_state(generator: Any, encode: EncodeArray = _as_list) -> Accessor:
    """For NumPy's older `RandomState`. To be set, a state needs its arrays as arrays or lists."""
    return Accessor(
        lambda: _without_arrays(generator.get_state(legacy=False), encode), generator.set_state
    )


def of_numpy(generator: Any) -> Accessor:
    """For a `Generator` or a `BitGenerator`."""
    bits = getattr(generator, "bit_generator", generator)
    return Accessor(
        lambda: _without_arrays(bits.state, _as_list), lambda new: setattr(bits, "state", new)
    )


def of_torch(generator: Any) -> Accessor:
    """The state is `bytes`."""
    torch = sys.modules["torch"]
    return Accessor(
        lambda: generator.get_state().numpy().tobytes(),
        lambda new: generator.set_state(torch.frombuffer(bytearray(new), dtype=torch.uint8)),
    )


def of_global(library: str, encode: EncodeArray = _as_list) -> Accessor:
    """For the global generator of a library in `GLOBAL_MODULES`, which must be imported."""
    module = sys.modules[GLOBAL_MODULES[library]]
    if library == "numpy":
        return of_random_state(module, encode)
    return of_python(module) if library == "python" else of_torch(module.default_generator)
