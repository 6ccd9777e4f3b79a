"""Tensors that are still in their file."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, SupportsIndex

from tensorkeep import _native
from tensorkeep._dtypes import numpy_dtype, torch_dtype
from tensorkeep._values import assigning, edits, slicing
from tensorkeep._values.bases import LazyBase
from tensorkeep._values.tensor_loader import TensorLoader, naming_errors
from tensorkeep._values.trees import materialize_tensors, to_torch_throughout
from tensorkeep._values.wrappers import Wrapper


class LazyTensor(LazyBase):
    """A tensor that is read when its values are asked for, anew each time. It keeps its file open.

    With `framework="torch"` its metadata has torch's types, and any other attribute loads the
    tensor and forwards. An edit in place would change only that copy, so it warns.
    """

    __module__ = "tensorkeep"
    __slots__ = ()

    _loader: TensorLoader

    @staticmethod
    def _of(
        view: _native.TensorView, loader: TensorLoader, wrapper: Wrapper | None = None
    ) -> LazyTensor:
        self = object.__new__(LazyTensor)
        self._view, self._loader, self._wrapper = view, loader, wrapper
        return self

    def _copy(self) -> LazyTensor:
        return LazyTensor._of(self._view, self._loader, self._wrapper)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension: a tuple, or a `torch.Size` with `framework="torch"`."""
        return self._shape_for(sys._getframe().f_back)

    def _shape_for(self, caller: FrameType | None) -> tuple[int, ...]:
        assigning.prepare(caller)
        if self._loader.framework != "torch":
            return self._view.shape
        import torch

        return torch.Size(self._view.shape)

    @property
    def dtype(self) -> Any:
        """The type of the elements: tensorkeep's dtype, or torch's with `framework="torch"`."""
        dtype = self._view.dtype
        return torch_dtype(dtype) if self._loader.framework == "torch" else dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._view.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements together, in bytes."""
        return self._view.nbytes()

    @property
    def device(self) -> Any:
        """Where it was saved from. It loads onto the CPU unless `map_location` is given."""
        with_torch = self._loader.framework == "torch"
        library: Any = __import__("torch") if with_torch else _native
        return library.device(self._view.location)

    @property
    def requires_grad(self) -> bool:
        """Whether the tensor required gradients when it was saved."""
        wrapped = self._wrapper.requires_grad if self._wrapper else None
        return self._view.requires_grad if wrapped is None else wrapped

    @property
    def has_data(self) -> bool:
        """False for a meta tensor."""
        return self._view.has_data

    @property
    def is_meta(self) -> bool:
        """True for a meta tensor, which has a shape and a dtype but no values."""
        return not self._view.has_data

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self._view.shape)

    def load(self) -> Any:
        """Reads it, as the framework that the checkpoint was opened with has it."""
        return materialize_tensors(self) if self._wrapper else self._loader.load([self._view])[0]

    def numpy(self) -> Any:
        """Reads it into a new NumPy array."""
        view = self._view
        if not view.has_data:
            raise ValueError("a meta tensor has no data")
        if numpy_dtype(view.dtype) is None:
            raise TypeError(f"NumPy has no {view.dtype.name}; use tobytes() or to_torch()")
        as_tensor = view.arrange(list(range(self.ndim)))
        return self._loader.as_framework("numpy").load([as_tensor])[0]

    def to_torch(self) -> Any:
        """Reads it into a new torch tensor."""
        return to_torch_throughout(self)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """`to_torch().to(...)`."""
        return self.to_torch().to(*args, **kwargs)

    def tobytes(self) -> bytes:
        """The values, row-major and little-endian."""
        with naming_errors([self._loader]):
            return bytes(_native.read_view(self._view, self._loader.verify))

    def __getitem__(self, index: Any) -> Any:
        """Basic indexing stays lazy. Negative steps and index arrays give loaded values."""
        index = index if isinstance(index, tuple) else (index,)
        if not slicing.is_basic(index):
            return self.load()[index]
        view, reversed_dimensions = slicing.select(self._view, index)
        selected = LazyTensor._of(view, self._loader)
        if not reversed_dimensions:
            return selected
        if self._loader.framework == "torch":
            return selected.load().flip(reversed_dimensions)
        steps = (
            -1 if dimension in reversed_dimensions else 1 for dimension in range(selected.ndim)
        )
        return selected.load()[tuple(slice(None, None, step) for step in steps)]

    def __len__(self) -> int:
        if not self._view.shape:
            raise TypeError("a 0-dimensional tensor has no length")
        return self._view.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a lazy tensor has no memory to share until it is read")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if stream not in (None, -1) or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a lazy tensor is exported to the CPU only, without a stream")
        versioned = max_version is not None and max_version[0] >= 1
        with naming_errors([self._loader]):
            return _native.export_view(self._view, self._loader.verify, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return edits.call_with_loaded(function, args, kwargs or {})

    # `Parameter` sets this on a value of a type that it does not know.
    _is_param = property(None, lambda self, _: _pass_for_parameter(self))

    def __getattr__(self, name: str) -> Any:
        if name == "detach" and assigning.is_making_parameter(sys._getframe(1)):
            return lambda: assigning.Detached(self)
        if name.startswith("_") or self._loader.framework != "torch":
            raise AttributeError(f"a LazyTensor has no attribute {name!r}; load() it first")
        import torch

        if name in _ANSWERED_WITHOUT_DATA:
            view, dtype = self._view, self.dtype
            return getattr(
                torch.empty_strided(view.shape, view.strides, dtype=dtype, device="meta"), name
            )
        if self._wrapper is None and not hasattr(torch.Tensor, name):
            raise AttributeError(f"neither a LazyTensor nor a tensor has the attribute {name!r}")
        return edits.watched(name, getattr(self.load(), name))

    def __copy__(self) -> LazyTensor:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyTensor:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """An open file cannot be pickled, so the values are."""
        return self.load().__reduce_ex__(protocol)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"LazyTensor(shape={self._view.shape}, dtype={self._view.dtype.name})"


# The native getter does the same, and is several times as quick where the answer is a tuple.
LazyTensor.shape = property(  # type: ignore[method-assign, assignment]
    _native.TensorView._shape_of_lazy, doc=LazyTensor.shape.__doc__
)


class _PassesForParameter(LazyTensor, assigning.PassesForParameter):
    __slots__ = ()


def _pass_for_parameter(lazy: LazyTensor) -> None:
    lazy.__class__ = _PassesForParameter


_ANSWERED_WITHOUT_DATA = frozenset(
    {"size", "dim", "stride", "layout", "element_size", "itemsize", "nelement", "is_contiguous"}
    | {"is_floating_point", "is_complex", "is_sparse", "is_quantized", "is_nested", "is_leaf"}
    | {"grad", "grad_fn", "retains_grad", "output_nr"}
)


def _forward_in_place(name: str) -> None:
    def method(self: LazyTensor, other: Any) -> Any:
        edits.warn_of_edit("an augmented assignment such as += makes a new tensor, and")
        return getattr(self, f"__{name}__")(other)

    setattr(LazyTensor, f"__i{name}__", method)


def _forward(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(*operands: Any) -> Any:
        loaded = [item.load() if isinstance(item, LazyTensor) else item for item in operands]
        return function(*(reversed(loaded) if reflected else loaded))

    setattr(LazyTensor, f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    _forward(_name, getattr(operator, _name))
    _forward(f"r{_name}", getattr(operator, _name), reflected=True)
    _forward_in_place(_name)
for _name in ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward(_name, getattr(operator, _name))
for _convert in (bool, int, float):
    _forward(_convert.__name__, _convert)
