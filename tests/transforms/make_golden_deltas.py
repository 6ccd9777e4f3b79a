"""What the golden deltas hold. Running this adds the missing ones; existing ones never change."""

import numpy as np
from make_golden import FOLDER, values
from transform_cases import KEY

import tensorkeep as tk
from tensorkeep.transforms import Encrypt

BASE = FOLDER / "delta-base.v1.tk"
FILES = {"plain": [], "encrypted": [Encrypt(KEY)]}


def moved(old, share):
    """That share of the elements moves up or down by a few units, and some change their sign."""
    chance = values(2 * old.size).view("<u4")[old.size :].reshape(old.shape) // 7
    bits = old.view(f"<u{old.itemsize}")
    step = (chance % 11).astype(bits.dtype) - bits.dtype.type(5)
    sign = (chance % 13 == 0).astype(bits.dtype) << 8 * old.itemsize - 1
    return np.where(chance % 100 < 100 * share, (bits + step) ^ sign, bits).view(old.dtype)


OLD, NEW = {}, {"added": values(300), "step": 8}
for dtype in ("i1", "<f2", "<f4", "<f8"):
    for form, share in (("same", 0), ("sparse", 0.1), ("dense", 0.9)):
        OLD[f"{form}.{dtype}"] = old = (values(1500) * 1700).astype(dtype).reshape(30, 50)
        NEW[f"{form}.{dtype}"] = moved(old, share)
OLD["whole"], NEW["whole"] = values(900), np.zeros(900, "<f4")
OLD["grown"], NEW["grown"] = values(50), values(70)
OLD["turned"] = values(600).reshape(20, 30)
NEW["turned"] = np.asfortranarray(moved(OLD["turned"], 0.1))

if __name__ == "__main__":
    if not BASE.exists():
        tk.save(OLD, BASE)
    for name, transforms in FILES.items():
        if not (path := FOLDER / f"delta-{name}.v2.tk").exists():
            tk.save(NEW, path, base=BASE, transforms=transforms, metadata={"made": "once"})
