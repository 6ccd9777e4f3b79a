"""Tensors that one NumPy array cannot express."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep import _native
from tensorkeep._errors import printable
from tensorkeep._frameworks import assemble
from tensorkeep._values import assigning, edits, wrappers
from tensorkeep._values.bases import PartsBase
from tensorkeep._values.opaque import Opaque, attributes_in
from tensorkeep._values.trees import to_torch_throughout
from tensorkeep._values.wrappers import Wrapper


class Description(NamedTuple):
    kind: str
    shape: Any
    dtype: Any
    parts: dict[str, Any]


def named_state(state: Any) -> dict[Any, Any]:
    """A tensor's attributes. A state of any other form is one value, named "state"."""
    attributes = {} if state is None else attributes_in(state)
    return {"state": state} if attributes is None else attributes


def _name_of(value: Any) -> str:
    """The name of a layout or a quantization scheme, whether torch built it or not."""
    if isinstance(value, Opaque):
        value = value.args[0] if value.args else value.qualname
    return str(value).removeprefix("torch.")


def _sparse(layout: Any, data: tuple[Any, ...]) -> Description:
    kind = _name_of(layout)
    if kind == "sparse_coo":
        indices, values, shape, *coalesced = data
        parts = {"indices": indices, "values": values}
        return Description(kind, shape, values.dtype, parts | {"is_coalesced": any(coalesced)})
    if kind not in ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"):
        raise ValueError(f"the sparse layout {kind!r} is unknown")
    compressed, plain, values, shape = data
    parts = {"compressed_indices": compressed, "plain_indices": plain, "values": values}
    return Description(kind, shape, values.dtype, parts)


def _quantized(
    storage: Any, offset: int, shape: Any, strides: Any, how: Any, *_: Any
) -> Description:
    scheme, *parameters = how
    names = ("scale", "zero_point") if len(parameters) == 2 else ("scales", "zero_points", "axis")
    parts = {"storage": storage, "offset": offset, "strides": strides, "scheme": _name_of(scheme)}
    return Description(
        "quantized", shape, storage.dtype, parts | dict(zip(names, parameters, strict=True))
    )


def _nested(buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Description:
    parts = {"buffer": buffer, "sizes": sizes, "strides": strides, "offsets": offsets}
    return Description("nested", None, buffer.dtype, parts)


def _jagged(fields: dict[str, Any]) -> Description:
    if type(fields) is not dict:
        raise TypeError("a jagged tensor's fields are not a dict")
    parts = {name: fields.get(name) for name in ("values", "offsets", "lengths")}
    parts["jagged_dim"] = fields.get("_ragged_idx", 1)
    return Description("jagged", None, fields["values"].dtype, parts)


def _subclass(_cls: Any, dtype: Any, shape: Any, *_: Any) -> Description:
    return Description("subclass", shape, dtype, {})


def _blocks(blocks: Any, scheme: str, shape: Any) -> Description:
    return Description("blocks", shape, blocks.dtype, {"blocks": blocks, "scheme": scheme})


COMPOSITES: dict[str, Callable[..., Description]] = {
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    "torch._utils._rebuild_wrapper_subclass": _subclass,
    # The formats crate spells a block-quantized tensor of a GGUF file so.
    "torch._tensor.<blocks>": _blocks,
}


class TensorParts(PartsBase):
    """A tensor that is not one dense array of a NumPy dtype. Saving writes it as it came.

    `kind` says what it is, and `parts` maps names to the arrays and values that make it up.
    """

    __module__ = "tensorkeep"
    __slots__ = ()

    @classmethod
    def _dense(cls, view: _native.TensorView, parts: dict[str, Any]) -> TensorParts:
        return cls._call(Opaque._reference("torch", "Tensor"), (view, parts))

    @property
    def _view(self) -> _native.TensorView | None:
        """The tensor itself, if it is a meta tensor or dense in a dtype that NumPy lacks."""
        return self.args[0] if self.args and isinstance(self.args[0], _native.TensorView) else None

    @property
    def _wrapper(self) -> Wrapper | None:
        is_wrapped = self._maker in wrappers.NAMES
        return Wrapper(self._callable, self.args[1:]) if is_wrapped and self.args else None

    def _describe(self) -> Description:
        args = self.args or ()
        if view := self._view:
            return Description(
                "packed" if view.has_data else "meta", view.shape, view.dtype, args[1]
            )
        if wrapper := self._wrapper:
            inner: Description = args[0]._describe()
            state = named_state(wrapper.state).items()
            own = {f"state.{key}" if key in inner.parts else key: value for key, value in state}
            return inner._replace(parts=own | inner.parts)
        return COMPOSITES[self._maker](*args)

    def _check(self) -> None:
        """Fails now, rather than at first use, if the arguments are malformed."""
        _ = self.shape, self.dtype

    @property
    def kind(self) -> str:
        """How the parts make a tensor, such as `"sparse_coo"` or `"quantized"`."""
        return self._describe().kind

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None for nested and jagged tensors, whose rows differ."""
        assigning.prepare(sys._getframe().f_back)
        shape = self._describe().shape
        return None if shape is None else tuple(map(int, shape))

    @property
    def dtype(self) -> _native.dtype:
        """The type of the elements of the whole tensor."""
        return _native._as_dtype(self._describe().dtype)

    @property
    def parts(self) -> dict[str, Any]:
        """The arrays and values that the tensor is made of, by name."""
        return self._describe().parts

    @property
    def _buildable(self) -> bool:
        """Whether `to_torch` can work. A subclass that wraps other tensors needs its class."""
        wrapper = self._wrapper
        return self.kind not in ("subclass", "blocks") or (
            wrapper is not None and wrapper.trusted_class is not None
        )

    def to_torch(self) -> Any:
        """The torch tensor. Lazy parts are loaded."""
        if self.kind == "blocks":
            scheme = printable(str(self.parts["scheme"]))
            raise TypeError(
                f"torch has no {scheme} tensors; pass parts['blocks'] to gguf.dequantize"
            )
        if not self._buildable:
            raise TypeError(f"{self.qualname} is needed to build the tensor; pass it in trusted=")
        args, wrapper = self.args or (), self._wrapper
        if view := self._view:
            return to_torch_throughout(view)
        if wrapper is None:
            kind, shape, dtype, parts = self._describe()
            return assemble.composite(kind, shape, dtype, to_torch_throughout(parts))
        wrapper = wrapper._replace(args=to_torch_throughout(wrapper.args))
        if self.kind == "subclass":
            return wrapper.apply(assemble.shell(wrapper.trusted_class, *args[0].args[1:]))
        return wrapper.apply(args[0].to_torch())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return edits.call_with_loaded(function, args, kwargs or {})

    def _copy(self) -> TensorParts:
        return TensorParts._call(self._callable, self.args)

    # `Parameter` sets this on a value of a type that it does not know.
    _is_param = property(None, lambda self, _: setattr(self, "__class__", _PassesForParameter))

    def __getattr__(self, name: str) -> Any:
        """Also answers what `load_state_dict` asks of a tensor."""
        if name == "detach" and assigning.is_making_parameter(sys._getframe(1)):
            return lambda: assigning.Detached(self)
        if name == "is_meta":
            return self.kind == "meta"
        if name == "size":
            return lambda: self.shape
        return super().__getattr__(name)

    def __repr__(self) -> str:
        return printable(f"<TensorParts {self.kind} {self.dtype.name} shape={self.shape}>")


class _PassesForParameter(TensorParts, assigning.PassesForParameter):
    __slots__ = ()
