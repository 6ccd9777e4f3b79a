"""What torch's own names in a pickle become, with or without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep import _native
from tensorkeep._dtypes import torch_dtype
from tensorkeep._forks import cached_property
from tensorkeep._frameworks.views import is_array, remember_origin
from tensorkeep._pickling import sharded_tensors
from tensorkeep._values import wrappers
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque, Size
from tensorkeep._values.parts import COMPOSITES, TensorParts
from tensorkeep._values.wrappers import Wrapper

if TYPE_CHECKING:
    from tensorkeep._values.tensor_loader import TensorLoader

_LAYOUTS = (
    "strided",
    "jagged",
    *(f"sparse_{kind}" for kind in ("coo", "csr", "csc", "bsr", "bsc")),
)
_SCHEMES = (
    *("per_tensor_affine", "per_tensor_symmetric", "per_channel_affine"),
    *("per_channel_symmetric", "per_channel_affine_float_qparams"),
)
_OLD_PARAMETER = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_INTEGER = frozenset({int})


class TorchTypes:
    def __init__(self, loader: TensorLoader) -> None:
        self._loader = loader
        self._with_torch = loader.framework == "torch"

    def symbol(self, module: str, name: str) -> Any:
        if module != "torch":
            return None
        if name in _SCHEMES and self._with_torch:
            import torch

            return getattr(torch, name)
        try:
            dtype = _native._as_dtype(name)
        except (TypeError, ValueError):
            return None
        if dtype.name != name:
            return None
        return torch_dtype(dtype) if self._with_torch else dtype

    def create(self, record: Opaque) -> Any:
        """The value of a call, or the record itself."""
        name, args = record._maker, record.args or ()
        if name in wrappers.NAMES:
            return self._wrap(record, args[0], Wrapper(record._callable, args[1:]))
        if name in COMPOSITES:
            return self._composite(record)
        if name in _OLD_PARAMETER and args:
            return self._wrap(record, args[0], Wrapper.parameter(len(args) < 2 or args[1] is True))
        try:
            return self._plain_value(name, args) if len(args) in (1, 2) else record
        except (TypeError, ValueError, RuntimeError):
            return record

    def size(self, lengths: Any) -> Any:
        """A `Size` of these values, or None unless they are a few integers."""
        if not isinstance(lengths, (tuple, list)) or len(lengths) > 64:
            return None
        if not _INTEGER.issuperset(map(type, lengths)):
            return None
        return (self._torch_size if self._with_torch else Size)(lengths)

    @cached_property
    def _torch_size(self) -> type:
        import torch

        return torch.Size

    def _plain_value(self, name: str, args: tuple[Any, ...]) -> Any:
        library: Any = __import__("torch") if self._with_torch else None
        first = args[0]
        if name == "torch.torch_version.TorchVersion" and isinstance(first, str):
            return library.torch_version.TorchVersion(first) if library else first
        if name == "torch.device":
            return (library or _native).device(*args)
        if name == "torch.serialization._get_layout" and library and isinstance(first, str):
            return getattr(library, _LAYOUTS[_LAYOUTS.index(first.removeprefix("torch."))])
        raise TypeError(name)

    def fill(self, target: Any, state: Any) -> Any:
        """Old files set a parameter's fields after creating it. None for any other target."""
        if not (isinstance(target, LazyTensor) or is_array(target)):
            return None
        tensor, requires_grad = (state[0], state[3]) if len(state) == 5 else (target, state[0])
        return self._wrap(None, tensor, Wrapper.parameter(bool(requires_grad)))

    def _wrap(self, record: Opaque | None, inner: Any, wrapper: Wrapper) -> Any:
        if isinstance(inner, LazyTensor):
            return LazyTensor._of(inner._view, inner._loader, wrapper)
        if isinstance(inner, TensorParts) and inner._view is not None:
            return inner
        if isinstance(inner, Opaque):
            if record is None or record._maker not in wrappers.NAMES:
                raise TypeError("a parameter holds no tensor")
            if isinstance(inner, TensorParts):
                sharded_tensors.follow_shards(inner, wrapper, self._dtype_of)
            return self._composite(record) if isinstance(inner, TensorParts) else record
        if not is_array(inner):
            raise TypeError(f"a parameter or tensor subclass holds a {type(inner).__name__}")
        if self._with_torch:
            return wrapper.apply(inner)
        remember_origin(inner, wrapper)
        return inner

    def _dtype_of(self, tensor: Any) -> Any:
        return tensor.dtype if self._with_torch else _native._as_dtype(tensor.dtype)

    def _composite(self, record: Opaque) -> Any:
        parts = TensorParts._call(record._callable, record.args)
        parts._check()
        is_lazy = any(isinstance(part, LazyTensor) for part in parts.parts.values())
        return parts.to_torch() if self._with_torch and not is_lazy and parts._buildable else parts
