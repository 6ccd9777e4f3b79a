"""The arrays of a `.npy` file whose items are text, dates or records."""

from __future__ import annotations

from typing import Any

from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._pickling.standard_types import UNEXPECTED, Maker, expect

# The limit on a header, where each byte may be a character.
_LONGEST_DESCR = 1 << 20


def _array(descr: Any, shape: Any, is_fortran: Any, data: Any) -> Any:
    import ast

    import numpy as np

    try:
        if len(expect(descr, str)) > _LONGEST_DESCR:
            raise ValueError("its description is too long")
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(descr))
        if dtype.hasobject:
            raise TypeError("objects cannot come from bytes")
        memory = np.frombuffer(expect(data, bytes), np.uint8).copy()
        array = np.ndarray(shape, dtype, memory, order="F" if is_fortran else "C")
        if array.nbytes != memory.nbytes:
            raise ValueError("its bytes do not fit its shape")
    except (*UNEXPECTED, SyntaxError) as error:
        raise CorruptCheckpointError(f"a NumPy array is malformed: {error}") from error
    return array


# The formats crate spells such an array as a call of this name.
MAKERS: dict[str, Maker] = {"numpy.<npy>": _array}
