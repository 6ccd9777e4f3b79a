"""Expanded views from a worker, of which only the distinct values travel.

Any batch can be written to, and a write to an element changes that element alone. So in the parent
an array is written out at once, and a tensor as soon as anything could write to it.
"""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from tensorkeep.data._torch import HAS_TORCH, torch

# A smaller view, or an array with fewer repeats, is better written out by the worker.
_COMPACT_FROM = 64 << 10
_FEWEST_REPEATS_OF_AN_ARRAY = 5

# These write, give the memory away, or depend on the strides for whether they copy.
_NEEDS_ITS_OWN_MEMORY = frozenset(
    {"__setitem__", "__set__", "__array__", "__dlpack__", "__deepcopy__"}
    | {"numpy", "data_ptr", "pin_memory", "as_strided", "contiguous", "flatten", "ravel"}
    | {"view", "view_as", "reshape", "reshape_as"}
    | {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod")}
    | {f"__i{name}__" for name in ("pow", "and", "or", "xor", "lshift", "rshift")}
)


def distinct_part(array: np.ndarray[Any, Any], *, of_tensor: bool) -> np.ndarray[Any, Any]:
    """What to send of an array: all of it, or each expanded dimension cut to a length of one."""
    if 0 not in array.strides or array.nbytes < _COMPACT_FROM:
        return array
    part = array[tuple(slice(None) if step else slice(1) for step in array.strides)]
    repeats = array.size // part.size
    return part if repeats >= (2 if of_tensor else _FEWEST_REPEATS_OF_AN_ARRAY) else array


def _could_be_written_out(nbytes: int) -> bool:
    return nbytes <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def whole_array(part: np.ndarray[Any, Any], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    view = np.broadcast_to(part, shape)
    return view.copy() if _could_be_written_out(view.nbytes) else view


def whole_tensor(part: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    view = part.expand(shape).detach()
    if _could_be_written_out(view.nbytes):
        _Family(view.detach()).adopt(view, ())
    return view


class _Family:
    """An expanded tensor and the views that indexing has made of it, which share their writes."""

    def __init__(self, whole: torch.Tensor) -> None:
        self._whole = whole
        self._members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def adopt(self, view: Any, indices: tuple[Any, ...]) -> Any:
        """`indices`, applied one after another to the whole, give the view."""
        view.__class__ = ExpandedTensor
        view._family, view._index_chain = self, indices
        self._members[id(view)] = view
        return view

    def write_out(self) -> None:
        """Turns every member into a plain tensor in the same new memory."""
        is_inference = self._whole.is_inference()
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(is_inference):
            dense = self._whole.contiguous()
            for member in list(self._members.values()):
                member.data = reduce(getitem, member._index_chain, dense)
                del member._family, member._index_chain
                member.__class__ = torch.Tensor
        self._members.clear()


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _write_out(values: Any) -> None:
    for value in _leaves(values):
        if type(value) is ExpandedTensor:
            value._family.write_out()


def _is_view_of(result: Any, tensor: torch.Tensor) -> bool:
    return (
        type(result) is torch.Tensor
        and result.layout is torch.strided
        and result.untyped_storage() is tensor.untyped_storage()
    )


if HAS_TORCH:

    class ExpandedTensor(torch.Tensor):
        """An expanded tensor that is read where it lies, and becomes a dense one when it must."""

        _family: _Family
        _index_chain: tuple[Any, ...]

        def __reduce_ex__(self, protocol: Any) -> Any:
            _write_out(self)
            return self.__reduce_ex__(protocol)

        @classmethod
        def __torch_function__(
            cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            given = _leaves([args, list(kwargs.values())])
            if not set(types) <= {cls, torch.Tensor}:
                # The other subclass must get its turn, and knows only plain tensors.
                _write_out(given)
                return func(*args, **kwargs)
            name = getattr(func, "__name__", "").partition(".")[0]
            is_in_place = kwargs.get("inplace") or (name.endswith("_") and name[-2:] != "__")
            with torch._C.DisableTorchFunctionSubclass():
                if name in ("__format__", "__repr__"):
                    return func(args[0].detach(), *args[1:], **kwargs)
                if is_in_place or name in _NEEDS_ITS_OWN_MEMORY:
                    _write_out(args[:1] or list(kwargs.values()))
                _write_out(kwargs.get("out"))
                result = func(*args, **kwargs)
                viewed = [
                    tensor
                    for tensor in given
                    if type(tensor) is cls
                    and name != "tolist"
                    and any(_is_view_of(leaf, tensor) for leaf in _leaves(result))
                ]
                if not viewed:
                    return result
                if name == "__getitem__":
                    # A copy, since an index may be a number in a tensor that changes later.
                    index = copy.deepcopy(args[1])
                    return args[0]._family.adopt(result, (*args[0]._index_chain, index))
                _write_out(viewed)
                return func(*args, **kwargs)
