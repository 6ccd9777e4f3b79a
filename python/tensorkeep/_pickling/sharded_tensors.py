"""torch's `ShardedTensor`, which records its dtype in two places beside its shards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tensorkeep._values.opaque import Opaque, qualified_name
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.wrappers import Wrapper

MODULE = "torch.distributed._shard.sharded_tensor.api"


def follow_shards(inner: TensorParts, wrapper: Wrapper, dtype_of: Callable[[Any], Any]) -> None:
    """Records `dtype_of` the shards' tensors as the dtype. Leaves any other subclass alone."""
    cls = wrapper.args[0] if wrapper.args else None
    name = qualified_name(cls) if isinstance(cls, type) else getattr(cls, "qualname", None)
    if name != f"{MODULE}.ShardedTensor" or inner.kind != "subclass" or not inner.args:
        return
    # A rank may hold no shard, and another version of torch may keep another state.
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        shards, metadata, *_ = wrapper.state
        dtype, properties = dtype_of(shards[0].tensor), metadata.tensor_properties
        if isinstance(properties, Opaque):
            properties.state = (dtype, *properties.state[1:])
        else:
            properties.dtype = dtype
        inner.args = (inner.args[0], dtype, *inner.args[2:])
