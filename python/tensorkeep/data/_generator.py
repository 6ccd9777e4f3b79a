"""Draws from torch's generators, or from a stand-in that gives the same numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from tensorkeep._native import Twister
from tensorkeep.data._torch import HAS_TORCH, torch

T = TypeVar("T")


class Generator:
    """Takes the place of `torch.Generator` in a loader or sampler, with or without torch."""

    __module__ = "tensorkeep.data"

    def __init__(self, seed: int = 67280421310721) -> None:  # The default is torch's.
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> Self:
        """Starts the sequence anew from `seed`, and returns the generator."""
        self._state = Twister.from_seed(int(seed) % 2**64).state()
        return self

    def get_state(self) -> Any:
        """A `uint8` tensor in torch's layout, or an array if torch is not installed."""
        return as_state(self._state)

    def set_state(self, state: Any) -> Self:
        """Goes back to a state that `get_state` gave."""
        self._state = Twister(as_bytes(state)).state()
        return self


def as_bytes(state: Any) -> bytes:
    """A generator's state, from a tensor, an array or a list."""
    if HAS_TORCH and isinstance(state, torch.Tensor):
        state = state.cpu().numpy()
    return np.asarray(state, np.uint8).tobytes()


def as_state(data: bytes) -> Any:
    array = np.frombuffer(data, np.uint8).copy()
    return torch.from_numpy(array) if HAS_TORCH else array


def is_generator(obj: object) -> bool:
    return isinstance(obj, Generator) or (HAS_TORCH and isinstance(obj, torch.Generator))


def check_generator(obj: object) -> None:
    if obj is not None and not is_generator(obj):
        raise TypeError(
            f"generator must be a torch.Generator or a tensorkeep.data.Generator, not {type(obj)}"
        )


def new_generator(seed: int) -> Any:
    return torch.Generator().manual_seed(seed) if HAS_TORCH else Generator(seed)


def draw(generator: Any, work: Callable[[Twister], T]) -> T:
    """Lets `work` draw from `generator`."""
    twister = Twister(as_bytes(generator.get_state()))
    result = work(twister)
    generator.set_state(as_state(twister.state()))
    return result


def draw_seed(generator: Any) -> int:
    """A seed from `generator`, or else from torch's global generator, or else from NumPy's."""
    if isinstance(generator, Generator):
        return draw(generator, Twister.seed)
    if HAS_TORCH:
        device = "cpu" if generator is None else generator.device
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
    return int(np.random.randint(2**63, dtype=np.uint64))
