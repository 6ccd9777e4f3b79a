"""How a safetensors header spells dtypes and shapes."""

from __future__ import annotations

from tensorkeep._native import TensorView

PACKED = "float4_e2m1fn_x2"

# In the order in which the safetensors package lays tensors out.
CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    PACKED: "F4",
    "bool": "BOOL",
}


def shape_of(view: TensorView) -> list[int]:
    """A header counts 4-bit values, where a tensor counts pairs of them."""
    shape = list(view.shape)
    if view.dtype.name == PACKED and shape:
        shape[-1] *= 2
    return shape
