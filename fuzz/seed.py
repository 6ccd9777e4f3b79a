"""Fills corpus/ with small valid inputs for each checkpoint target:  python fuzz/seed.py"""

import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests" / "checkpoints"))
import awkward  # noqa: E402

SEPARATOR = b"====="
# Without CRCs, mutations get past the container to the pickle. These kinds need theirs to be made.
NEED_CRCS = ("zip", "big_endian", "flipped")


def add(target: str, name: str, data: bytes) -> None:
    if len(data) < 16_384:
        (HERE / "corpus" / target).mkdir(parents=True, exist_ok=True)
        (HERE / "corpus" / target / name).write_bytes(data)


def add_kind(name: str, folder: Path) -> None:
    make, suffix, *_ = awkward.KINDS[name]
    make(path := folder / (name + suffix))
    if (path / ".metadata").exists():
        files = [path / ".metadata", *sorted(path.glob("*.distcp"))]
        add("dcp", name, SEPARATOR.join(file.read_bytes() for file in files))
    elif path.is_file():
        data = path.read_bytes()
        for target in ("torch_zip", "legacy", "tar", "safetensors"):
            add(target, name, data)
        if name != "checkpoint_inside_zip" and zipfile.is_zipfile(path):
            start = data.find(b"\x80\x02")
            add("pickle", name, data[start : start + 4000])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for kind in awkward.KINDS:
            torch.serialization.set_crc32_options(any(word in kind for word in NEED_CRCS))
            add_kind(kind, Path(scratch))
        awkward.dcp_by_hand(
            grid := Path(scratch) / "grid", awkward.ramp(3, 2), [(0, 0, 3, 1), (0, 1, 3, 1)]
        )
        add("dcp", "grid", SEPARATOR.join(file.read_bytes() for file in sorted(grid.iterdir())))
    for protocol in range(6):
        add(
            "pickle",
            f"protocol{protocol}",
            pickle.dumps([{"é": b"x"}, {1.5}, 2**70, range(2)], protocol),
        )
    index = json.dumps({"metadata": {"a": "b"}, "weight_map": {"w": "a", "b": "b"}}).encode()
    add(
        "index",
        "two",
        SEPARATOR.join([index, awkward.saved(awkward.plain()), awkward.legacy(awkward.plain())]),
    )
