import ml_dtypes
import numpy as np
import pytest
from transform_cases import noise, weights

from tensorkeep.transforms import FloatPack

COUNT = 600_000


def ratio(data, dtype=None):
    data = data if isinstance(data, bytes) else data.tobytes()
    packed = FloatPack(dtype).encode(data)
    assert bytes(FloatPack().decode(packed)) == data
    return len(data) / len(packed)


CASES = {
    "bfloat16": (weights(COUNT), 1.51),
    "float16": (weights(COUNT, np.float16), 1.17),
    "float32": (weights(COUNT, np.float32), 1.2),
    "float64": (weights(COUNT, np.float64), 1.145),
    "e4m3": ((weights(COUNT, np.float32) * 50).astype(ml_dtypes.float8_e4m3fn), 1.2),
    "e5m2": (weights(COUNT, ml_dtypes.float8_e5m2), 1.4),
    "complex64": (weights(COUNT, np.float32).view(np.complex64), 1.2),
    "bfloat16 in float32": (weights(COUNT).astype(np.float32), 3),
    "float16 in float32": (weights(COUNT, np.float16).astype(np.float32), 2.3),
    "float32 in float64": (weights(COUNT, np.float32).astype(np.float64), 2.35),
    "pruned": (weights(COUNT) * (weights(COUNT, seed=1) > 0), 2),
    "zeros": (np.zeros(COUNT, np.float32), 5000),
    "constant": (np.full(COUNT, 0.1, np.float32), 5000),
    "runs": (np.repeat(weights(COUNT // 500, np.float32), 500), 80),
    "mask": (np.tril(np.ones((800, 800), np.float32)), 100),
}


@pytest.mark.parametrize("name", CASES)
def test_compresses_with_or_without_a_dtype(name):
    array, least = CASES[name]
    told = ratio(array, array.dtype)
    assert told > least
    for phase in (0, 1, 3, 6):
        assert ratio(b"x" * phase + array.tobytes()) > (0.99 * told if least < 10 else least / 2)


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float32", "float64", "float8_e5m2"])
def test_random_bytes_hardly_grow(dtype):
    for size in (40_000, 3_000_001):
        assert 1 / ratio(noise(size), dtype) < 1.001


def test_every_bit_pattern_survives():
    patterns = np.arange(1 << 16, dtype=np.uint16)
    # Mostly ordinary values, so that the planes are coded and not stored.
    mixed = np.concatenate([weights(190_000).view(np.uint16), patterns])
    assert ratio(np.random.default_rng(0).permutation(mixed), "bfloat16") > 1.1


def test_small_tensors_and_integers_compress():
    assert ratio(np.random.default_rng(0).integers(0, 50_000, COUNT)) > 3.9
    assert ratio(weights(2000)) > 1.35
