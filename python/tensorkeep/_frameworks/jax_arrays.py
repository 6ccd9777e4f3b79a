"""What a JAX array has beyond its values: a key's algorithm, a weak type, and its devices."""

from __future__ import annotations

from typing import Any

from tensorkeep import _native
from tensorkeep._errors import IncompatibleError, UnsavableValueError

# What a stored tensor lacks of its array: ("key", algorithm), ("weak", "") or ("dtype", name).
Trait = tuple[str, str]

SPANS_PROCESSES = (
    "is a JAX array that spans processes, and this process has only a part of it; gather it with "
    "jax.experimental.multihost_utils.process_allgather, or use Orbax"
)


def spans_processes(array: Any) -> bool:
    """Whether other processes hold parts of it that this one lacks."""
    sharding = array.sharding
    return _is_concrete(sharding) and not (
        sharding.is_fully_addressable or sharding.is_fully_replicated
    )


def _is_concrete(sharding: Any) -> bool:
    """A `ShapeDtypeStruct` may have no sharding, or one on a mesh without devices."""
    import jax

    mesh = getattr(sharding, "mesh", None)
    return sharding is not None and not isinstance(mesh, jax.sharding.AbstractMesh)


def on_host(array: Any) -> Any:
    """The values as a NumPy array."""
    import numpy as np

    if spans_processes(array):
        raise UnsavableValueError(f"it {SPANS_PROCESSES}")
    return np.asarray(array)


def _is_key(array: Any) -> bool:
    import jax

    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def split(array: Any) -> tuple[Any, Trait | None]:
    """An array that can be stored as a tensor, and what `join` needs to make `array` of it."""
    import jax

    if _is_key(array):
        return jax.random.key_data(array), ("key", str(jax.random.key_impl(array)))
    try:
        _native._as_dtype(array.dtype)
    except (TypeError, ValueError):
        return on_host(array).view(f"u{array.dtype.itemsize}"), ("dtype", array.dtype.name)
    return array, ("weak", "") if array.weak_type else None


def join(array: Any, trait: Trait) -> Any:
    import jax
    import numpy as np

    kind, detail = trait
    try:
        if kind == "key":
            return jax.random.wrap_key_data(array, impl=detail)
        if kind == "dtype":
            return jax.device_put(np.asarray(array).view(np.dtype(detail)))
    except (TypeError, ValueError) as error:
        raise IncompatibleError(f"this JAX has no {kind} {detail!r}: {error}") from error
    from jax.extend.core.primitives import convert_element_type_p as convert

    # The functions that wrap this primitive always give a strong type.
    with jax.enable_x64(True):
        return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def placed_like(live: Any, array: Any) -> Any:
    """A NumPy or JAX array on the devices of `live`, and committed to them only if `live` is."""
    import jax

    sharding = live.sharding
    with jax.enable_x64(True):
        if not _is_concrete(sharding):
            return jax.device_put(array)
        if not sharding.is_fully_addressable:
            return jax.make_array_from_callback(array.shape, sharding, lambda _: array)
        if getattr(live, "committed", True) or len(sharding.device_set) > 1:
            return jax.device_put(array, sharding)
        with jax.default_device(*sharding.device_set):
            return jax.device_put(array)
