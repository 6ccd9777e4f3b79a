"""Lets `load_state_dict(lazy, assign=True)` give a module real tensors.

torch sets each value on the module as it is, or wraps it in `Parameter`, which insists on giving
back the value's own type. Neither asks the value for anything but metadata. So a lazy tensor passes
for a parameter until it is set, and torch's registration hooks then swap in the loaded tensor.
The hooks are added when an assignment is first seen.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

from tensorkeep._values.bases import LazyBase, PartsBase
from tensorkeep._values.trees import to_torch_throughout

_MODULE = "torch.nn.modules.module"


def _runs(frame: FrameType | None, module: str, function: str) -> bool:
    if frame is None or frame.f_code.co_name != function:
        return False
    return frame.f_globals.get("__name__") == module


def prepare(frame: FrameType | None) -> bool:
    """Whether the frame is torch loading a state with `assign=True`. If so, adds the hooks."""
    if frame is None or not _runs(frame, _MODULE, "_load_from_state_dict"):
        return False
    if assigns := bool(frame.f_locals.get("assign_to_params_buffers")):
        _add_hooks()
        _let_buffer_pass(frame.f_locals)
    return assigns


def _let_buffer_pass(loading: dict[str, Any]) -> None:
    """Torch 2.7 sets only a `Tensor` as a buffer, so the lazy value passes for one."""
    module, value = loading["self"], loading["input_param"]
    is_buffer = loading["name"] in module._buffers and not loading.get("use_swap_tensors")
    if is_buffer and _is_plain_lazy(value) and value.shape == loading["param"].shape:
        value.__class__ = _passing_for_tensor(value.__class__)


class _PassesForTensor:
    """Makes `isinstance(lazy, Tensor)` true until the hook swaps in the real buffer."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return sys.modules["torch"].Tensor


@functools.cache
def _passing_for_tensor(cls: type) -> type:
    return type(cls.__name__, (cls, _PassesForTensor), {"__slots__": ()})


def is_making_parameter(frame: FrameType) -> bool:
    return _runs(frame, "torch.nn.parameter", "__new__") and prepare(frame.f_back)


class Detached:
    """What `Parameter` gets from a lazy tensor's `detach()`."""

    def __init__(self, lazy: LazyBase | PartsBase) -> None:
        self._lazy = lazy

    def requires_grad_(self, _wanted: bool) -> LazyBase | PartsBase:
        return self._lazy._copy()


class PassesForParameter:
    """Makes `isinstance(lazy, Parameter)` true until the hook swaps in the real parameter."""

    __slots__ = ()
    grad_fn = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return sys.modules["torch"].nn.Parameter


def _is_plain_lazy(value: Any) -> bool:
    is_disguised = issubclass(type(value), PassesForParameter | _PassesForTensor)
    return issubclass(type(value), LazyBase | PartsBase) and not is_disguised


@functools.cache
def _add_hooks() -> None:
    hooks = sys.modules[_MODULE]
    hooks.register_module_parameter_registration_hook(_real_parameter)
    hooks.register_module_buffer_registration_hook(_real_buffer)


def _real_parameter(module: Any, name: str, value: Any) -> Any:
    if not issubclass(type(value), PassesForParameter):
        return None
    parameter = sys.modules["torch"].nn.Parameter
    tensor, requires_grad = _loaded(value), module._parameters[name].requires_grad
    if isinstance(tensor, parameter):
        tensor.requires_grad_(requires_grad)
    else:
        tensor = parameter(tensor, requires_grad)
    # A recurrent layer has by now put the value in a list of its own as well.
    if name in vars(module).get("_flat_weights_names", ()):
        module._flat_weights[module._flat_weights_names.index(name)] = tensor
    return tensor


def _real_buffer(_module: Any, _name: str, value: Any) -> Any:
    if issubclass(type(value), _PassesForTensor):
        # The value is the caller's own, so it gets its class back.
        vars(object)["__class__"].__set__(value, type(value).__bases__[0])
    return _loaded(value) if _is_plain_lazy(value) else None


def _loaded(lazy: LazyBase | PartsBase) -> Any:
    """Tensors of one storage load together, so that tied weights share their memory."""
    if isinstance(lazy, PartsBase):
        return lazy._copy().to_torch()
    frame: FrameType | None = sys._getframe()
    while frame and not _runs(frame, _MODULE, "load_state_dict"):
        frame = frame.f_back
    if frame and lazy._view.storage_id is not None:
        # This is torch's own copy of the state dict, which ends with the call.
        state = frame.f_locals["state_dict"]
        if not hasattr(state, "_storages"):
            state._storages = _Storages(state.values())
        if (tensor := state._storages.tensor_of(lazy)) is not None:
            return tensor
    return lazy._copy().to_torch()


class _Storages:
    def __init__(self, values: Any) -> None:
        self._waiting: dict[int | None, list[LazyBase]] = {}
        self._loaded: dict[int, Any] = {}
        for value in values:
            if _is_plain_lazy(value) and isinstance(value, LazyBase):
                self._waiting.setdefault(value._view.storage_id, []).append(value)

    def tensor_of(self, lazy: LazyBase) -> Any:
        group = self._waiting.pop(lazy._view.storage_id, [])
        for member, tensor in zip(group, to_torch_throughout(group), strict=True):
            self._loaded[id(member._view)] = tensor
        return self._loaded.get(id(lazy._view))
