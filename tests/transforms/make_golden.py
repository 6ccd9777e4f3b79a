"""What the golden files hold. Running this adds the missing ones; existing ones never change."""

import hashlib
from pathlib import Path

import numpy as np
from transform_cases import KEY

import tensorkeep as tk
from tensorkeep.transforms import Checksum, Encrypt, FloatPack, Lz4, Pipeline, ZStandard

FOLDER = Path(__file__).with_name("golden")


def values(count):
    """Bell-shaped float32 values that depend on no library's random numbers."""
    uniform = np.frombuffer(hashlib.shake_128(b"golden").digest(4 * count), np.uint8)
    return ((uniform.reshape(count, 4).sum(1).astype("f8") - 509.5) / 7000).astype("<f4")


BFLOAT16 = (values(8300).view("<u4") >> 16).astype("<u2").tobytes()
TEXT = b"all work and no play " * 400
STREAMS = {
    "floatpack-bfloat16": (FloatPack(), b"x" + BFLOAT16 + b"y"),
    "floatpack-float32": (
        FloatPack("float32"),
        (values(900).view("<u4") & ~np.uint32(255)).tobytes() + bytes(4),
    ),
    "lz4": (Lz4(), TEXT),
    "zstd": (ZStandard(), TEXT),
    "checksum": (Checksum(), TEXT[:99]),
    "encrypt": (Encrypt(KEY), TEXT[:99]),
    "pipeline": (Pipeline([Checksum(), ZStandard(), Encrypt(KEY)], chunk_size=4096), TEXT),
}
STATE = {"w": values(1200).reshape(30, 40), "none": np.zeros(0, "i8"), "step": 7}
FILES = {"plain": [], "encrypted": [Pipeline([FloatPack(), Encrypt(KEY)], chunk_size=4096)]}

if __name__ == "__main__":
    for name, (transform, data) in STREAMS.items():
        if not (path := FOLDER / f"{name}.v1.stream").exists():
            path.write_bytes(transform.encode(data))
    for name, transforms in FILES.items():
        if not (path := FOLDER / f"{name}.v1.tk").exists():
            tk.save(STATE, path, transforms=transforms, metadata={"made": "once"})
