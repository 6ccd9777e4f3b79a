"""Every cast is bit-identical to torch's, on every SIMD path that this CPU has."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorkeep as tk
from torch_features import rounded_once

NAMES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


def inputs(dtype):
    rng = np.random.default_rng(0)
    if dtype == torch.bool:
        return torch.tensor([True, False] * 50)
    if dtype.itemsize <= 2:
        bits = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
        return torch.from_numpy(bits).view(dtype)
    random = torch.frombuffer(bytearray(rng.bytes(20_000 * dtype.itemsize)), dtype=dtype)
    if not dtype.is_floating_point:
        return torch.cat([random, torch.arange(2000).to(dtype)])
    # Every exponent, infinities and subnormals too, at and beside the ties of each narrow type.
    tails = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    edges = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | tails).reshape(-1)
    edges = torch.from_numpy(edges.view("f4")).to(dtype)
    if dtype == torch.float64:
        # These lie beside a tie by less than float32 can tell.
        edges = torch.cat([edges, edges * (1 + 2**-40), edges * (1 - 2**-40)])
    return torch.cat([random, edges])


def cast_as_the_newest_torch(values, target):
    """Some casts have changed between releases of torch, and ours follow the newer rules."""
    cast = rounded_once(values, target)
    if values.dtype == target or target not in (torch.float8_e4m3fn, torch.float8_e8m0fnu):
        return cast
    floats = values.to(torch.float64 if values.real.dtype == torch.float64 else torch.float32)
    if target == torch.float8_e4m3fn and torch.__version__ < "2.13":
        return rounded_once(floats.clamp(-448, 448), target)
    if target == torch.float8_e8m0fnu and torch.__version__ < "2.16":
        cast.view(torch.uint8)[floats.abs() < 1.5 * 2.0**-127] = 0
    return cast


def check_casts_from(source):
    values = inputs(source)
    padded = tk.UntypedStorage(values.nbytes + 1)
    misaligned = tk.TypedStorage(wrap_storage=padded[1:], dtype=source).copy_(values)
    odd = tk.as_storage(values[:37])
    real = values.to(torch.complex128).real
    for target in (getattr(torch, name) for name in NAMES):
        ours, theirs = misaligned.cast(target).to_torch(), cast_as_the_newest_torch(values, target)
        assert bytes(odd.cast(target)) == bytes(tk.as_storage(ours[:37]))
        if target.is_complex:
            ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
        bits = getattr(torch, f"int{8 * ours.itemsize}")
        same = ours.view(bits) == theirs.view(bits)
        if ours.is_floating_point():
            same |= ours.double().isnan() & theirs.double().isnan()
        elif target != torch.bool and (source.is_floating_point or source.is_complex):
            limits = torch.iinfo(target)
            same |= ~((real >= limits.min) & (real < float(limits.max)))  # Undefined in torch.
        assert same.all(), f"{source} to {target}: {(~same).sum()} values differ"


@pytest.mark.parametrize("path", ["scalar", "avx2", "avx512", "neon"])
def test_every_pair_matches_torch(path):
    has = torch.backends.cpu.get_cpu_capability()
    paths = {"AVX512": ["avx2", "avx512"], "AVX2": ["avx2"]}.get(has, [])
    if os.uname().machine in ("aarch64", "arm64"):
        paths = ["neon"]
    if path not in ["scalar", *paths]:
        pytest.skip(f"this CPU has no {path}")
    env = os.environ | {"TENSORKEEP_SIMD": path, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-W", "ignore", __file__], env=env, check=True)


def test_cast_into_out():
    source, out = tk.FloatStorage([1, 2, 3]), np.zeros(3, "f8")
    assert source.cast(tk.float64, out=out) is out
    assert out.tolist() == [1, 2, 3]
    in_place = tk.TypedStorage(wrap_storage=source.untyped(), dtype="int32")
    assert source.cast("int32", out=in_place).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="not 3 elements"):
        source.cast("float64", out=tk.DoubleStorage(2))
    with pytest.raises(TypeError, match="out has dtype"):
        source.cast("int64", out=out)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in NAMES:
        check_casts_from(getattr(torch, name))
