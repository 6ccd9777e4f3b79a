"""NumPy's dtypes, arrays and scalars, built through its public constructors.

NumPy's own `__setstate__` trusts its input, and can be made to read bytes as object pointers.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from tensorkeep._pickling.standard_types import (
    DILL_MODULES,
    Maker,
    expect,
    raw_bytes,
    set_plain_attributes,
)
from tensorkeep._values.opaque import Opaque

CHARACTER_ARRAYS = ("numpy.char.chararray", "numpy.chararray")
_SCALAR_TYPE = re.compile(r"bool_?|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def scalar_type(module: str, name: str) -> type | None:
    """`np.float32` and its like, which configurations hold as values."""
    if module == "numpy" and _SCALAR_TYPE.fullmatch(name):
        import numpy as np

        return np.dtype(name).type
    if module == "ml_dtypes" and re.fullmatch(r"(b?float|u?int|b?complex)\d\w*", name):
        import ml_dtypes

        return getattr(ml_dtypes, name, None)
    return None


def _dtype(record: Opaque) -> Any:
    import numpy as np

    code = expect(record.args, tuple)[0]
    _version, order, subarray, names, fields, size, _alignment, _flags, *extra = record.state
    if subarray is not None:
        return np.dtype((expect(subarray[0], np.dtype), _shape(subarray[1])))
    if names is not None:
        formats = [expect(fields[name][0], np.dtype) for name in names]
        if any(field.hasobject or field.base.names for field in formats):
            raise TypeError("records may not hold objects or other records")
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if isinstance(code, type) and issubclass(code, np.generic):
        return np.dtype(code)
    if not re.fullmatch(r"[biufcSUVOMm]\d+", expect(code, str)):
        raise ValueError("an unknown type code")
    if code[0] in "Mm":
        unit, count = extra[0][1][:2]
        if (unit := raw_bytes(unit).decode()) != "generic":
            code += f"[{expect(count, int)}{unit}]"
    dtype = np.dtype("O" if code[0] == "O" else code)
    return dtype if order == "|" or dtype.newbyteorder(order).isnative else dtype.newbyteorder()


def _shape(shape: Any) -> tuple[int, ...]:
    if len(expect(shape, tuple)) > 64 or not all(0 <= expect(n, int) < 1 << 63 for n in shape):
        raise ValueError("not a shape")
    return tuple(shape)


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    import numpy as np

    if expect(dtype, np.dtype).hasobject or dtype.itemsize == 0:
        raise TypeError("objects and empty items cannot come from bytes")
    flat = np.frombuffer(bytearray(raw_bytes(data)), dtype)
    if order == "K" and axes is not None:
        return flat.reshape(_shape(shape)).transpose(axes)
    return flat.reshape(_shape(shape), order=order)


def _array(args: Any, state: Any) -> Any:
    """A subclass is built if it is NumPy's own array of strings, or if the caller trusts it."""
    import numpy as np

    cls = expect(args, tuple)[0]
    if isinstance(cls, Opaque):
        # NumPy warns at any mention of `chararray`.
        is_text = cls.qualname in CHARACTER_ARRAYS
        cls = np.char.chararray if is_text else {"numpy.ndarray": np.ndarray}[cls.qualname]
    if not issubclass(cls, np.ndarray) or cls.__setstate__ is not np.ndarray.__setstate__:
        raise TypeError("the class has a state of its own")
    array = _values(*state[-4:])
    return array if cls is np.ndarray else array.view(cls)


def _values(shape: Any, dtype: Any, is_fortran: Any, data: Any) -> Any:
    import numpy as np

    if expect(dtype, np.dtype).kind not in "OT":
        return _from_buffer(data, dtype, shape, "F" if is_fortran else "C")
    if len(expect(data, list)) != math.prod(_shape(shape)):
        raise ValueError("the items do not fill the shape")
    if dtype.kind == "O":
        return np.fromiter(data, object, len(data)).reshape(shape)
    # Each use of a shared string becomes a copy.
    lengths = {id(item): len(item) for item in data if isinstance(item, str)}
    if sum(lengths.get(id(item), 0) for item in data) > (1 << 28) + 8 * sum(lengths.values()):
        raise ValueError("the strings repeat one another too often")
    return np.array([expect(item, str, float, type(None)) for item in data], dtype).reshape(shape)


def _string_dtype(coerce: Any, *missing: Any) -> Any:
    import numpy as np

    options = {"na_object": expect(missing[0], str, float, type(None))} if missing else {}
    return np.dtypes.StringDType(coerce=bool(expect(coerce, int)), **options)


def _dill_array(_reconstruct: Any, args: Any, state: Any, attributes: Any = None) -> Any:
    array = _array(args, expect(state, tuple))
    if attributes:
        set_plain_attributes(array, attributes)
    return array


def _scalar(dtype: Any, data: Any) -> Any:
    import numpy as np

    if expect(dtype, np.dtype).kind in "SU" and dtype.itemsize == 0:
        return dtype.type()
    return _from_buffer(data, dtype, (), "C")[()]


_CORES = ("numpy.core", "numpy._core")

MAKERS: dict[str, Maker] = {
    **{f"{core}.multiarray.scalar": _scalar for core in _CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
    **{f"{dill}._create_array": _dill_array for dill in DILL_MODULES},
    "numpy._core._internal._convert_to_stringdtype_kwargs": _string_dtype,
}

FINISHERS: dict[str, Callable[[Opaque], Any]] = {
    "numpy.dtype": _dtype,
    **{
        f"{core}.multiarray._reconstruct": lambda call: _array(call.args, call.state)
        for core in _CORES
    },
}
