"""Makes small valid inputs for each checkpoint target:  python fuzz/seed.py"""

import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from seeding import HERE, LARGEST, SEPARATOR, add

sys.path.insert(0, str(HERE.parent / "tests" / "checkpoints"))
import awkward

# Without CRCs, mutations get past the container to the pickle. These kinds need theirs to be made.
NEED_CRCS = ("zip", "big_endian", "flipped")
# The kinds whose inputs are committed, by target.
KEPT = {
    "torch_zip": ("no_crc", "tied_weights", "sparse_tensors", "rezipped_deflated", "zip64_records"),
    "legacy": ("legacy_stream", "legacy_python2_string", "plain_pickle_of_tensors"),
    "tar": ("legacy_tar",),
    "safetensors": ("st_unaligned", "st_bf16_and_fp8", "st_scalars_and_empties"),
    "dcp": ("dcp_zstd", "dcp_safetensors_payload"),
}


def add_if_small(target: str, kind: str, data: bytes) -> None:
    if (is_kept := kind in KEPT.get(target, ())) or len(data) < LARGEST:
        add(target, kind, data, is_kept=is_kept)


def add_kind(name: str, folder: Path) -> None:
    make, suffix, *_ = awkward.KINDS[name]
    make(path := folder / (name + suffix))
    if (path / ".metadata").exists():
        files = [path / ".metadata", *sorted(path.glob("*.distcp"))]
        add_if_small("dcp", name, SEPARATOR.join(file.read_bytes() for file in files))
    elif path.is_file():
        data = path.read_bytes()
        for target in ("torch_zip", "legacy", "tar", "safetensors"):
            add_if_small(target, name, data)
        if name != "checkpoint_inside_zip" and zipfile.is_zipfile(path):
            start = data.find(b"\x80\x02")
            add_if_small("pickle", name, data[start : start + 4000])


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
