"""The NumPy and torch twins of our dtypes. Neither library is imported until it is asked for."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from tensorkeep._errors import UnsupportedFormatError

if TYPE_CHECKING:
    import numpy as np
    import torch

    from tensorkeep import _native


@functools.cache
def numpy_dtype(dtype: _native.dtype) -> np.dtype[Any] | None:
    """NumPy's or ml_dtypes' twin, or None where neither has one."""
    import numpy as np

    if dtype.name == "bfloat16" or dtype.name.startswith("float8_"):
        import ml_dtypes

        scalar_type: type[np.generic] | None = getattr(ml_dtypes, dtype.name)
    else:
        scalar_type = np.bool_ if dtype.name == "bool" else getattr(np, dtype.name, None)
    return None if scalar_type is None else np.dtype(scalar_type)


@functools.cache
def torch_dtype(dtype: _native.dtype) -> torch.dtype:
    import torch

    from tensorkeep import _torch_check  # noqa: F401

    if not hasattr(torch, dtype.name):
        raise UnsupportedFormatError(f"torch {torch.__version__} has no {dtype.name}; upgrade it")
    twin: torch.dtype = getattr(torch, dtype.name)
    return twin


def foreign_name(dtype: object) -> str:
    """The name of a torch or NumPy dtype, or of a NumPy or JAX scalar type."""
    if (torch := sys.modules.get("torch")) and isinstance(dtype, torch.dtype):
        return str(dtype)
    if (np := sys.modules.get("numpy")) and (
        isinstance(dtype, np.dtype)
        or (isinstance(dtype, type) and (issubclass(dtype, np.generic) or hasattr(dtype, "dtype")))
    ):
        return _numpy_name(np.dtype(dtype))
    raise TypeError(f"expected a tensorkeep, torch or NumPy dtype or its name, not {type(dtype)}")


@functools.lru_cache(maxsize=128)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    # The name of a byte-swapped dtype hides its order; its code, such as ">f4", does not.
    return dtype.name if dtype.isnative else dtype.str
