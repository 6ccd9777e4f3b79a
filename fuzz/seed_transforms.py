"""Makes inputs for `stages`, `tk` and the deltas' targets:  python fuzz/seed_transforms.py"""

import io
import sys

import numpy as np
from seeding import HERE, add

import tensorkeep as tk
from tensorkeep.transforms import Checksum, FloatPack, Lz4, Pipeline, ZStandard

sys.path.insert(0, str(HERE.parent / "tests" / "transforms"))
from transform_cases import split_stream, weights

GOLDEN = HERE.parent / "tests" / "transforms" / "golden"
STAGES = [FloatPack(), Lz4(), ZStandard(), Checksum()]
SAMPLES = [weights(8300), weights(300, "f4"), weights(99, "f8"), (weights(8200) > 0).astype("u1")]


if __name__ == "__main__":
    for choice, stage in enumerate(STAGES):
        pipeline = Pipeline([stage])
        for number, sample in enumerate(SAMPLES):
            _, (frame,) = split_stream(pipeline.encode(sample))
            head = bytes([choice]) + sample.nbytes.to_bytes(2, "little")
            add("stages", f"{choice}-{number}", head + frame[20:], is_kept=number == 1)
    for count in range(len(STAGES) + 1):
        file, pipeline = io.BytesIO(), Pipeline(STAGES[:count], chunk_size=4096)
        tk.save({"w": np.zeros(1100, "f4"), "v": SAMPLES[2]}, file, transforms=[pipeline])
        add("tk", str(count), file.getvalue())
    add("delta", "golden", (GOLDEN / "delta-plain.v2.tk").read_bytes())
    for choice in (0, 1, 2, 3, 4, 5, 250, 251, 252, 253, 254, 255):
        data = bytes([choice, 16]) + weights(2000).tobytes()
        add("delta_codec", str(choice), data, is_kept=choice in (2, 4, 254))
