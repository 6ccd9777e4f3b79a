"""The base classes of `LazyTensor` and `TensorParts`.

Those two load themselves by walking trees, and a walk has to recognise them. The walks therefore
depend on these bases, which hold no behaviour, and not on the public classes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep._values.opaque import Opaque

if TYPE_CHECKING:
    from tensorkeep._native import TensorView
    from tensorkeep._values.torch_loader import TorchLoader
    from tensorkeep._values.wrappers import Wrapper


class LazyBase:
    """Where a tensor is in its file, how to load it, and what to wrap it in afterwards."""

    __slots__ = ("__weakref__", "_loader", "_view", "_wrapper")

    _view: TensorView
    _loader: TorchLoader
    _wrapper: Wrapper | None

    def _copy(self) -> LazyBase:
        """A new `LazyTensor` for the same data."""
        raise NotImplementedError

    def to_torch(self) -> Any:
        raise NotImplementedError


class PartsBase(Opaque):
    """The record of a tensor that is made of several arrays and values."""

    __slots__ = ()

    @property
    def _view(self) -> TensorView | None:
        raise NotImplementedError

    def _copy(self) -> PartsBase:
        """A new `TensorParts` for the same parts."""
        raise NotImplementedError

    @property
    def _buildable(self) -> bool:
        raise NotImplementedError

    @property
    def parts(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_torch(self) -> Any:
        raise NotImplementedError
