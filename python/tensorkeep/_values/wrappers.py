"""What makes a tensor a parameter, an instance of a subclass or the owner of attributes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

from tensorkeep._values.opaque import (
    RETYPE_NAME,
    Opaque,
    attributes_in,
    set_attributes,
    set_state,
)

RETYPE = Opaque._reference(*RETYPE_NAME)
PARAMETER = Opaque._reference("torch._utils", "_rebuild_parameter")
_PARAMETER_WITH_STATE = Opaque._reference("torch._utils", "_rebuild_parameter_with_state")
NAMES = frozenset(call.qualname for call in (RETYPE, PARAMETER, _PARAMETER_WITH_STATE))


class Wrapper(NamedTuple):
    """The call `function(tensor, *args)`."""

    function: Opaque
    args: tuple[Any, ...]

    @classmethod
    def parameter(cls, requires_grad: bool) -> Wrapper:
        return cls(PARAMETER, (requires_grad, OrderedDict()))

    @property
    def requires_grad(self) -> bool | None:
        """None where the wrapper leaves that to the tensor."""
        return None if self.function == RETYPE else bool(self.args and self.args[0])

    @property
    def state(self) -> Any:
        return self.args[-1] if self.args and self.function != PARAMETER else None

    @property
    def trusted_class(self) -> Any:
        """A class only gets past the builder as itself if the caller trusts it."""
        cls = self.args[0] if self.function == RETYPE else None
        if not isinstance(cls, type):
            return None
        import torch

        return cls if issubclass(cls, torch.Tensor) else None

    def apply(self, tensor: Any) -> Any:
        """Wraps a torch tensor. A subclass that is not trusted gives a plain tensor."""
        import torch

        if self.function != RETYPE:
            # A cast may have left a dtype that cannot have gradients.
            differentiable = tensor.is_floating_point() or tensor.is_complex()
            tensor = torch.nn.Parameter(tensor, bool(self.requires_grad) and differentiable)
        elif cls := self.trusted_class:
            tensor = tensor if type(tensor) is cls else tensor.as_subclass(cls)
            if cls.__setstate__ is not torch.Tensor.__setstate__:
                set_state(tensor, self.state)
            else:
                set_attributes(tensor, self.state)
            return tensor
        vars(tensor).update(attributes_in(self.state) or {})
        return tensor
