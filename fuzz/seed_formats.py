"""Makes inputs for `npy`, `npz`, `gguf` and `archive`:  python fuzz/seed_formats.py"""

import gzip
import io
import pickle
import re
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from seeding import HERE, SEPARATOR, add

import tensorkeep as tk

sys.path.insert(0, str(HERE.parent / "tests" / "checkpoints"))
import gguf_files

RAMP = np.arange(6).reshape(2, 3)
ARRAYS = {
    "plain": (RAMP.astype("f4"), (1, 0)),
    "fortran": (RAMP.astype(">i2").T, (2, 0)),
    "records": (np.ones(2, [("é", "U2"), ("b", [("c", "M8[s]")], (2,))]), (3, 0)),
    "objects": (np.array([{"a": 1}, None]), (1, 0)),
}


def npy(array: Any, version: tuple[int, int]) -> bytes:
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def saved(tree: Any, **options: Any) -> bytes:
    tk.save(tree, stream := io.BytesIO(), **options)
    return stream.getvalue()


def zipped(files: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return stream.getvalue()


def without_crcs(data: bytes) -> bytes:
    """Lets mutations get past the container."""
    return re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda found: found[1] + bytes(4), data)


def tarred(files: dict[str, bytes], format: int) -> bytes:
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=format) as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.LNKTYPE, name
        tar.addfile(link)
        size = tar.offset + tarfile.BLOCKSIZE
    return stream.getvalue()[:size]


def add_numpy() -> None:
    files = {name: npy(*row) for name, row in ARRAYS.items()}
    for name, data in files.items():
        add("npy", name, data)
    members = {f"{name[0]}.npy": data for name, data in files.items()}
    add("npz", "stored", zipped(members))
    add("npz", "unchecked", without_crcs(zipped(members)))
    add("npz", "deflated", without_crcs(zipped(members, zipfile.ZIP_DEFLATED)))
    add("npz", "outline", saved({"w": RAMP, "state": [RAMP, 7]}, format="npz", metadata={"a": "b"}))


def add_gguf(folder: Path) -> None:
    plain = {"w": RAMP.astype("f2"), "n": RAMP.astype("i4")}
    blocks = {"q": gguf_files.blocks_of(gguf_files.Type.Q4_0)}
    for name, tensors, options in (
        ("plain", plain, {"alignment": 8}),
        ("big", plain, {"endianess": gguf.GGUFEndian.BIG}),
        ("blocks", plain | blocks, {}),
    ):
        add("gguf", name, gguf_files.write(folder / name, tensors, **options).read_bytes())
    gguf_files.write(folder / "m.gguf", plain, {}, split_max_tensors=1)
    add("gguf", "split", SEPARATOR.join(path.read_bytes() for path in sorted(folder.glob("m-*"))))


def add_archives() -> None:
    files = {
        "a.pth": without_crcs(saved({"w": RAMP})),
        "b.safetensors": saved({"w": RAMP}, format="safetensors"),
        "data": b"{}",
        "long/" * 25 + "c.pkl.gz": gzip.compress(pickle.dumps([1], 4), mtime=0),
    }
    add("archive", "zip", zipped(files))
    add("archive", "deflated", zipped(files, zipfile.ZIP_DEFLATED))
    add("archive", "pax", tarred(files, tarfile.PAX_FORMAT))
    add("archive", "gnu", tarred(files, tarfile.GNU_FORMAT))
    add("archive", "nested", without_crcs(zipped({"in.zip": zipped(files)})))


if __name__ == "__main__":
    add_numpy()
    add_archives()
    with tempfile.TemporaryDirectory() as scratch:
        add_gguf(Path(scratch))
