"""States that differ as two steps of training do, and ways to read and to edit a delta's file."""

import io
import json
import zipfile

import numpy as np
import torch
from checking import raw

KEY = bytes(range(32))
BLOCK = 512 << 10
DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn_x2", "bits16"),
    )
    if hasattr(torch, name)
]


def weights(*shape, seed=0, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 50).to(dtype)


def any_bits(dtype, count, seed=0):
    """Random bit patterns, so NaNs of many kinds are among them."""
    limit = 2 if dtype == torch.bool else 256
    bits = np.random.default_rng(seed).integers(0, limit, count * dtype.itemsize, np.uint8)
    return torch.from_numpy(bits).view(dtype)


def stepped(value, share=0.01, seed=1):
    """A contiguous copy in which that share of the elements, and the first, moved by one unit."""
    if isinstance(value, dict):
        return {name: stepped(inner, share, seed) for name, inner in value.items()}
    if not value.numel():
        return value.clone()
    bits = np.frombuffer(raw(value), np.uint8).reshape(value.numel(), -1).copy()
    moves = np.random.default_rng(seed).random(len(bits)) < share
    moves[0] = True
    bits[:, 0] ^= moves
    return torch.from_numpy(bits).view(value.dtype).reshape(value.shape)


def bits_of(state):
    return {name: (value.dtype, value.shape, raw(value)) for name, value in state.items()}


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("tensorkeep.json"))


def with_manifest(path, **changes):
    """The file's bytes, zipped anew with another manifest."""
    manifest, file = json.dumps(manifest_of(path) | changes), io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, manifest if name == "tensorkeep.json" else old.read(name))
    return file.getvalue()


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)
