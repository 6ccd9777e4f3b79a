"""Has the `gguf` package write files."""

import gguf
import numpy as np

Kind = gguf.GGUFValueType
Type = gguf.GGMLQuantizationType

METADATA = {
    "u8": (200, Kind.UINT8),
    "i8": (-100, Kind.INT8),
    "u16": (60_000, Kind.UINT16),
    "i16": (-30_000, Kind.INT16),
    "u32": (2**32 - 1, Kind.UINT32),
    "i32": (-(2**31), Kind.INT32),
    "u64": (2**64 - 1, Kind.UINT64),
    "i64": (-(2**63), Kind.INT64),
    "f32": (0.5, Kind.FLOAT32),
    "f64": (0.1, Kind.FLOAT64),
    "flag": (True, Kind.BOOL),
    "text": ("né", Kind.STRING),
    "tokens": (["a", "▁日本語" * 9], Kind.ARRAY),
    "nested": ([[1, 2], [3]], Kind.ARRAY),
}
PLAIN = {
    code: np.arange(24).reshape(2, 3, 4).astype(code)
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
}


def blocks_of(scheme):
    """Two rows of three blocks, with the type that `add_tensor` needs for them."""
    size = gguf.GGML_QUANT_SIZES[scheme][1]
    return np.random.default_rng(scheme).integers(0, 256, (2, 3 * size), "u1"), scheme


def write(path, tensors, metadata=METADATA, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, (value, kind) in metadata.items():
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        array, scheme = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array.copy(), raw_dtype=scheme)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
