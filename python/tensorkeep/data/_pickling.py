"""Pickling of states, in pieces that can be compared with the previous ones."""

from __future__ import annotations

import copy
import pickle
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from tensorkeep._native import Mirror
from tensorkeep.data._torch import HAS_TORCH, torch

T = TypeVar("T")

# The dtypes of torch that NumPy has too.
NUMPY_DTYPES: dict[Any, np.dtype[Any]] = {}
if HAS_TORCH:
    NUMPY_DTYPES |= {getattr(torch, d.name): d for d in map(np.dtype, "?BbHhIiLlefdFD")}
    _INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a tensor that its dtype, shape, strides and bytes describe in full."""
    return (
        HAS_TORCH
        and type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized or value.__dict__)
        and not (value.is_conj() or value.is_neg())
    )


def in_numpy_dtype(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype | None]:
    """The same bits in a dtype that NumPy has, and the dtype to go back to if it is another."""
    if tensor.dtype in NUMPY_DTYPES:
        return tensor, None
    return tensor.view(_INTEGERS[tensor.itemsize]), tensor.dtype


def _copy_to_tensor(array: np.ndarray[Any, Any], dtype: torch.dtype | None) -> torch.Tensor:
    tensor = torch.tensor(array, device="cpu")
    return tensor if dtype is None else tensor.view(dtype)


class _StatePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickle is a slow copy, and holds an address that changes from call to call.
        if is_plain_tensor(value):
            tensor, dtype = in_numpy_dtype(value)
            # `Tensor.numpy` would forbid the owner to resize it.
            return _copy_to_tensor, (np.from_dlpack(tensor), dtype)
        return NotImplemented


def _pieces(value: object) -> list[Any]:
    """The pickle, uncopied: it is written frame by frame, and each large buffer on its own."""
    pieces: list[Any] = []
    _StatePickler(SimpleNamespace(write=pieces.append), protocol=5).dump(value)
    return [piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece for piece in pieces]


def independent_copy(value: T) -> T:
    if value is None:
        return value
    try:
        copied: T = pickle.loads(b"".join(_pieces(value)))
    except (pickle.PicklingError, AttributeError, TypeError):
        return copy.deepcopy(value)
    return copied


class DeltaWriter:
    """Turns each state into its difference from the previous one, for a `Mirror` to apply."""

    def __init__(self) -> None:
        self._mirror = Mirror()
        self._immutable: dict[int, bytes] = {}

    def delta(self, state: object) -> bytes:
        pieces = _pieces(state)
        before = self._immutable
        self._immutable = {i: piece for i, piece in enumerate(pieces) if type(piece) is bytes}
        return self._mirror.update(
            [None if before.get(i) is piece else piece for i, piece in enumerate(pieces)]
        )
