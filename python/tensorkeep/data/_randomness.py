"""Saves, restores and seeds the generators that datasets and samplers draw from."""

from __future__ import annotations

import _random
import base64
import ctypes
import hashlib
import pickle
import random
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy import random as numpy_random

from tensorkeep import _generators
from tensorkeep.data._generator import as_bytes, as_state
from tensorkeep.data._torch import HAS_TORCH, torch

# By generator: "python", "numpy" and "torch" are the global ones. Values compare with `==`.
States = dict[str, Any]
Key = tuple[int | str, ...]

# The Mersenne Twister (MT19937) makes this many 32-bit words at a time.
_BLOCK = 624
_MAX_BLOCKS = 32


def _encode_array(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "array": array.tobytes()}


_GLOBALS = {
    name: _generators.of_global(name, _encode_array)
    for name in _generators.GLOBAL_MODULES
    if name != "torch" or HAS_TORCH
}


def capture_globals(names: Iterable[str] | None = None) -> States:
    return {name: _GLOBALS[name].state_dict() for name in (_GLOBALS if names is None else names)}


def restore_globals(states: States) -> None:
    for name, generator in _GLOBALS.items():
        if name in states:
            generator.load_state_dict(_with_arrays(states[name]))


def words_drawn(name: str, before: Any, after: Any) -> int:
    """How many 32-bit words a global generator made between two states, up to a limit."""
    start, end = _twister(name, before), _twister(name, after)
    if start is None or end is None:
        return 0 if before == after else _MAX_BLOCKS * _BLOCK
    twister = numpy_random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": {"key": start[0], "pos": _BLOCK}}
    for blocks in range(_MAX_BLOCKS):
        if np.array_equal(twister.state["state"]["key"], end[0]):
            return blocks * _BLOCK + end[1] - start[1]
        twister.random_raw(_BLOCK)
    return _MAX_BLOCKS * _BLOCK


def _twister(name: str, state: Any) -> tuple[np.ndarray[Any, Any], int] | None:
    """The words of an MT19937 and how many of them have been used, if that is what it is."""
    if name == "python":
        return np.array(state[1][:_BLOCK], np.uint32), state[1][_BLOCK]
    if name == "torch":
        left = int.from_bytes(state[8:12], "little")
        return np.frombuffer(state, "<u8", _BLOCK, 24).astype(np.uint32), _BLOCK + 1 - left
    if state["bit_generator"] != "MT19937":
        return None
    return np.frombuffer(state["state"]["key"]["array"], np.uint32), state["state"]["pos"]


def capture(generators: Mapping[str, Any]) -> States:
    return {name: as_bytes(generator.get_state()) for name, generator in generators.items()}


def restore(generators: Mapping[str, Any], states: States) -> None:
    for name in generators.keys() & states.keys():
        generators[name].set_state(as_state(states[name]))


@contextmanager
def globals_put_back() -> Iterator[None]:
    states = capture_globals()
    try:
        yield
    finally:
        restore_globals(states)


_standing: ContextVar[States | None] = ContextVar("standing", default=None)


@contextmanager
def keeping_what_stands() -> Iterator[None]:
    """Afterwards, sets the global generators as the `standing` blocks within it left them."""
    states: States = {}
    token = _standing.set(states)
    try:
        yield
    finally:
        _standing.reset(token)
    restore_globals(states)


@contextmanager
def standing(but: Iterable[str] = ()) -> Iterator[None]:
    """For the user's `load_state_dict`: what it does to a global generator outlasts the resume."""
    states = _standing.get()
    before = {} if states is None else capture_globals(_GLOBALS.keys() - but)
    yield
    if states is not None:
        states |= {
            name: now for name, now in capture_globals(before).items() if now != before[name]
        }


def _digest(key: Key) -> bytes:
    # Part of the stored format: a saved seed must lead to the same batches in every version.
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=40).digest()


def derive_seed(key: Key) -> int:
    return int.from_bytes(_digest(key)[:8], "little") >> 2


def seed_globals(key: Key) -> None:
    digest = _digest(key)
    random.seed(int.from_bytes(digest[:16], "little"))
    numpy_random.seed(np.frombuffer(digest[16:32], "<u4"))
    if HAS_TORCH:
        torch.default_generator.manual_seed(int.from_bytes(digest[32:], "little"))


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Seeds as torch's workers do."""
    random.seed(base_seed + worker_id)
    entropy = [worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    numpy_random.seed(numpy_random.SeedSequence(entropy).generate_state(4))
    if HAS_TORCH:
        torch.manual_seed(base_seed + worker_id)


class GlobalsWatch:
    """Pickles a worker's generators after every batch.

    Asking `random` or NumPy for its state takes as long as a small batch, so this first looks at
    their memory to see whether they have been used.
    """

    def __init__(self) -> None:
        self._python = random.getstate.__self__  # type: ignore[attr-defined]
        start, end = object.__basicsize__, _random.Random.__basicsize__
        self._python_memory = _memory(id(self._python) + start, end - start)
        self._python_seen: Any = None
        self._numpy = numpy_random.get_bit_generator()  # type: ignore[attr-defined]
        self._numpy_memory = None
        if type(self._numpy) is numpy_random.MT19937:
            self._numpy_memory = _memory(self._numpy.ctypes.state_address, 4 * 625)
        self._numpy_seen: bytes | None = None
        self._states: States = {}
        self._pickled = b""

    def pickled(self) -> bytes:
        """The same object as before if nothing has changed."""
        python = self._python_memory.raw, self._python.gauss_next
        words, last = self._numpy_words(), self._states
        in_torch = torch.default_generator.get_state().numpy().tobytes() if HAS_TORCH else None
        python_is_same = python == self._python_seen
        # NumPy can use up a spare normal draw without touching its words.
        numpy_is_same = words and words == self._numpy_seen and not last["numpy"]["has_gauss"]
        if python_is_same and numpy_is_same and in_torch == last.get("torch"):
            return self._pickled
        states = {
            "python": last["python"] if python_is_same else random.getstate(),
            "numpy": last["numpy"] if numpy_is_same else _GLOBALS["numpy"].state_dict(),
        }
        if HAS_TORCH:
            states["torch"] = in_torch
        if states != last:
            self._states, self._pickled = states, pickle.dumps(states)
        self._python_seen, self._numpy_seen = python, words
        return self._pickled

    def _numpy_words(self) -> bytes | None:
        """The 624 words and the position of NumPy's global generator, if it is the usual one."""
        current = numpy_random.get_bit_generator()  # type: ignore[attr-defined]
        if self._numpy_memory is None or current is not self._numpy:
            return None
        return bytes(self._numpy_memory)


def _memory(address: int, length: int) -> Any:
    return (ctypes.c_char * length).from_address(address)


class RecordedDraws:
    """Makes the random draws at named points of an epoch repeatable, for a resume to replay.

    A sampler or dataset without state often shuffles when it is first iterated. Repeating that
    from the same states gives the same order. With a `key`, the global generators are not recorded:
    they are seeded from the key for each point, and restored after it.
    """

    def __init__(
        self, key: Key | None, generators: Mapping[str, Any], recorded: Mapping[str, States]
    ) -> None:
        self._key = key
        self._generators = generators
        self.recorded = dict(recorded)

    def _capture(self) -> States:
        return (capture_globals() if self._key is None else {}) | capture(self._generators)

    @contextmanager
    def at(self, name: str, *, unused_too: bool = False) -> Iterator[None]:
        """Records the states that the block draws from, or sets them if they were recorded."""
        with ExitStack() as stack:
            if self._key is not None:
                stack.enter_context(globals_put_back())
                seed_globals((*self._key, name))
            if name in self.recorded:
                restore_globals(self.recorded[name])
                restore(self._generators, self.recorded[name])
                yield
                return
            before = self._capture()
            try:
                yield
            finally:
                after = {} if unused_too else self._capture()
                if used := {k: state for k, state in before.items() if state != after.get(k)}:
                    self.recorded[name] = used


def _with_arrays(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "array" in value:
        # NumPy reads the words one by one, which is several times quicker from a list.
        return np.frombuffer(value["array"], value["dtype"]).tolist()
    return {key: _with_arrays(item) for key, item in value.items()}


def to_json(value: Any, name: str = "") -> Any:
    """Makes `States`, or a dictionary of them, safe for JSON."""
    if name == "python":
        version, words, gauss = value
        value = {"version": version, "words": struct.pack(f"<{len(words)}I", *words)}
        value["gauss"] = gauss
    if isinstance(value, dict):
        return {key: to_json(item, key) for key, item in value.items()}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return value


def from_json(value: Any, name: str = "") -> Any:
    if not isinstance(value, Mapping):
        return value
    if "base64" in value:
        return base64.b64decode(value["base64"], validate=True)
    value = {key: from_json(item, key) for key, item in value.items()}
    if name == "python":
        words = tuple(np.frombuffer(value["words"], "<u4").tolist())
        return value["version"], words, value["gauss"]
    return value
