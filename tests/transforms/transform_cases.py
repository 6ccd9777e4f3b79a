"""Data, transforms and awkward streams that the tests of transforms share."""

import io
import struct
import zipfile
import zlib

import ml_dtypes
import numpy as np

from tensorkeep.testing import Rot13Example
from tensorkeep.transforms import (
    Checksum,
    Encrypt,
    ExtensionRegistry,
    FloatPack,
    Lz4,
    Pipeline,
    ZStandard,
)

KEY = bytes(range(32))
OTHER_KEY = bytes(range(1, 33))
CHUNK = 4096

CHUNKED = {
    "lz4": Lz4(),
    "floatpack": FloatPack(),
    "floatpack-float32": FloatPack("float32"),
    "checksum": Checksum(),
    "encrypt": Encrypt(KEY),
    "empty": Pipeline([], chunk_size=CHUNK),
    "all": Pipeline([Checksum(), FloatPack(), Lz4(), ZStandard(), Encrypt(KEY)], chunk_size=CHUNK),
    "mixed": Pipeline([ZStandard(), Rot13Example(), Checksum()], chunk_size=CHUNK),
}
TRANSFORMS = {**CHUNKED, "zstd": ZStandard(), "rot13": Rot13Example()}


def registry(key=KEY):
    made = ExtensionRegistry(key)
    made.register(Rot13Example)
    return made


def weights(count, dtype=ml_dtypes.bfloat16, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, count).astype(dtype)


def noise(count):
    return np.random.default_rng(count).bytes(count)


class Sink:
    """Has only `write` and `close`, and takes at most `most` bytes at a time."""

    def __init__(self, most=None):
        self.data, self.most, self.closed = bytearray(), most, False

    def write(self, data):
        taken = bytes(data)[: self.most]
        self.data += taken
        return len(taken)

    def close(self):
        self.closed = True


class Source:
    """Has only `read`, and gives at most `most` bytes at a time."""

    def __init__(self, data, most=1 << 30):
        self._file, self._most = io.BytesIO(data), most

    def read(self, count):
        return self._file.read(min(count, self._most))


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


def split_stream(stream):
    """The header and the frames, by the specification."""
    stream = bytes(stream)
    at = 15 + 68 * stream[6]
    header, frames = stream[:at], []
    while at < len(stream):
        size = 20 + struct.unpack_from("<I", stream, at + 8)[0]
        frames.append(stream[at : at + size])
        at += size
    return header, frames


def forged_frame(header, index, length, payload, last=False):
    """A frame whose CRCs are right, as someone who knows the format would make it."""
    fields = struct.pack("<4I", index, length | last << 31, len(payload), zlib.crc32(payload))
    return fields + struct.pack("<I", zlib.crc32(header[:11] + fields)) + payload


def entries_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(entries):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return file.getvalue()
