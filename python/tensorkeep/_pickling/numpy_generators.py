"""NumPy's random generators, built through their public constructors from checked states."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tensorkeep._pickling.standard_types import Maker, expect
from tensorkeep._values.opaque import Opaque, qualified_name

_BIT_GENERATORS = {
    f"numpy.random._{name.removesuffix('DXSM').lower()}.{name}": name
    for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
CLASSES = (*_BIT_GENERATORS, "numpy.random.bit_generator.SeedSequence")
_MAX_POOL_SIZE = 1 << 10


def _random() -> Any:
    return importlib.import_module("numpy.random")


def _bit_generator(kind: Any) -> Any:
    """NumPy 2 pickles its class or an instance, and NumPy 1 its name."""
    if isinstance(kind, _random().BitGenerator):
        return kind
    if not isinstance(kind, str):
        kind = _BIT_GENERATORS[kind.qualname if isinstance(kind, Opaque) else qualified_name(kind)]
    if kind not in _BIT_GENERATORS.values():
        raise ValueError("an unknown bit generator")
    return getattr(_random(), kind)(0)


def _checked(state: Any) -> Any:
    """Checks the positions in a state, which NumPy would use as indices unchecked."""
    position = expect(expect(state, dict)["state"], dict).get("pos", 0)
    if not (
        0 <= expect(position, int) <= 624 and 0 <= expect(state.get("buffer_pos", 0), int) <= 4
    ):
        raise ValueError("a position lies outside the generator's buffer")
    return state


def _finish_bit_generator(record: Opaque) -> Any:
    bits = _bit_generator(expect(record.args, tuple)[0])
    if isinstance(record.state, dict):
        bits.state = _checked(record.state)
    else:
        state, seeds = record.state
        bits.__setstate__((_checked(state), expect(seeds, _random().SeedSequence, type(None))))
    return bits


def _finish_seed_sequence(record: Opaque) -> Any:
    entropy, spawned, _pool, pool_size, spawn_key = record.state[:5]
    for numbers in (entropy, spawn_key):
        # NumPy would flatten nested lists, and shared ones can make that take exponential time.
        is_nested = isinstance(numbers, list | tuple) and any(
            isinstance(number, list | tuple) for number in numbers
        )
        if is_nested or getattr(numbers, "dtype", None) == "O":
            raise TypeError("the seed is not a flat list of integers")
    if expect(pool_size, int) > _MAX_POOL_SIZE:
        raise ValueError("mixing the pool would take too long")
    return _random().SeedSequence(
        entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned
    )


def _generator(bits: Any, *_constructor: Any) -> Any:
    return _random().Generator(expect(bits, _random().BitGenerator))


def _finish_generator(record: Opaque) -> Any:
    """Before NumPy 2, the state came with the generator and not with its bit generator."""
    bits = _bit_generator(expect(record.args, tuple)[0])
    bits.state = _checked(record.state)
    return _generator(bits)


def _finish_random_state(record: Opaque) -> Any:
    generator = _random().RandomState(_bit_generator(expect(record.args, tuple)[0]))
    generator.set_state(_checked(record.state))
    return generator


MAKERS: dict[str, Maker] = {"numpy.random._pickle.__generator_ctor": _generator}

FINISHERS: dict[str, Callable[[Opaque], Any]] = {
    "numpy.random._pickle.__generator_ctor": _finish_generator,
    "numpy.random._pickle.__bit_generator_ctor": _finish_bit_generator,
    "numpy.random._pickle.__randomstate_ctor": _finish_random_state,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _finish_seed_sequence,
}
