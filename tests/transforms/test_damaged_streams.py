import io
import struct
import zlib

import pytest
from transform_cases import (
    CHUNK,
    CHUNKED,
    KEY,
    OTHER_KEY,
    Source,
    forged_frame,
    noise,
    registry,
    split_stream,
    weights,
)

import tensorkeep as tk
from tensorkeep.transforms import Checksum, Encrypt, FloatPack, Lz4, Pipeline, ZStandard

DATA = weights(3 * CHUNK // 2 + 50).tobytes()
PLAIN = Pipeline([FloatPack()], chunk_size=CHUNK)
SECRET = Pipeline([FloatPack(), Encrypt(KEY)], chunk_size=CHUNK)


def refused(transform, stream, error, text=None):
    for decode in (
        transform.decode,
        lambda data: transform.transform_from(io.BytesIO(data)).read(),
        lambda data: transform.transform_from(Source(data)).read(),
    ):
        with pytest.raises(error, match=text):
            decode(stream)


@pytest.mark.parametrize("name", CHUNKED)
def test_every_flipped_bit_and_every_cut(name):
    stream = bytes(CHUNKED[name].encode(DATA[:40] + bytes(CHUNK if name == "all" else 0)))
    for at in range(len(stream)):
        flipped = bytearray(stream)
        flipped[at] ^= 1 << at % 8
        refused(CHUNKED[name], flipped, tk.ChecksumError, "checksum mismatch")
        refused(CHUNKED[name], stream[:at], tk.CorruptCheckpointError, "truncated")
    refused(CHUNKED[name], stream + b"x", tk.CorruptCheckpointError, "follow the end")


def test_damaged_zstd():
    stream = bytes(ZStandard().encode(noise(300)))
    for at in range(len(stream)):
        refused(ZStandard(), stream[:at], tk.CorruptCheckpointError, "truncated")
    refused(ZStandard(), stream[:99] + b"xx" + stream[101:], tk.CorruptCheckpointError, "checksum")


@pytest.mark.parametrize("transform", [PLAIN, SECRET], ids=["plain", "encrypted"])
def test_moved_and_dropped_chunks(transform):
    header, (a, b, c, d) = split_stream(transform.encode(DATA))
    for frames in ([b, a, c, d], [a, c, d], [a, a, c, d]):
        refused(transform, header + b"".join(frames), tk.CorruptCheckpointError, "out of order")
    refused(transform, header + a + b + c, tk.CorruptCheckpointError, "truncated")


def test_forgeries_with_right_crcs_fail_authentication():
    header, (a, b, c, d) = split_stream(SECRET.encode(DATA))
    _, foreign = split_stream(SECRET.encode(DATA))
    assert forged_frame(header, 1, CHUNK, b[20:]) == b
    for frames in (
        [a, forged_frame(header, 1, CHUNK, c[20:]), forged_frame(header, 2, CHUNK, b[20:]), d],
        [a, forged_frame(header, 1, CHUNK, b[20:], last=True)],
        [a, forged_frame(header, 1, 0, bytes(17), last=True)],
        [a, forged_frame(header, 1, CHUNK, b[20:-1] + bytes([b[-1] ^ 1])), c, d],
        [a, foreign[1], c, d],
    ):
        refused(SECRET, header + b"".join(frames), tk.CorruptCheckpointError, "authentication")

    # A reader that skips a frame must not believe what its header says.
    shifted = header + forged_frame(header, 0, CHUNK - 2, a[20:]) + b + c + d
    stream = SECRET.transform_from(io.BytesIO(shifted))
    stream.seek(CHUNK)
    for call in (lambda: stream.read(1), lambda: stream.seek(0, io.SEEK_END)):
        with pytest.raises(tk.CorruptCheckpointError, match="authentication"):
            call()


def with_header_byte(stream, at, value):
    header, frames = split_stream(stream)
    start = header[:at] + bytes([value]) + header[at + 1 : 11]
    changed = start + struct.pack("<I", zlib.crc32(start)) + header[15:]
    return changed + forged_frame(changed, 0, 3, frames[0][20:], last=True)


def test_the_header_is_checked_and_authenticated():
    stream = SECRET.encode(b"abc")
    assert SECRET.decode(with_header_byte(stream, 5, 12)) == b"abc"
    refused(SECRET, with_header_byte(stream, 5, 13), tk.CorruptCheckpointError, "authentication")
    refused(SECRET, with_header_byte(stream, 5, 60), tk.CorruptCheckpointError, r"2\^60")
    refused(SECRET, with_header_byte(stream, 4, 2), tk.UnsupportedFormatError, "version 2")


def test_keys_and_other_transforms():
    stream = Encrypt(KEY).encode(DATA)
    refused(Encrypt(OTHER_KEY), stream, tk.DecryptionKeyError, "key is wrong")
    refused(Lz4(), stream, tk.DecryptionKeyError, "no key")
    with pytest.raises(tk.DecryptionKeyError, match="no key"):
        registry(key=None).from_descriptor_list([SECRET.get_descriptor()])
    refused(Encrypt(KEY), Lz4().encode(DATA), tk.UnsupportedFormatError, "not encrypted")
    refused(Checksum(), Lz4().encode(DATA), tk.UnsupportedFormatError, "other transforms")
    refused(Lz4(), b"something else entirely", tk.UnsupportedFormatError, "not a stream")


def test_the_checksum_stage_catches_what_the_crc_is_made_to_miss():
    header, (frame,) = split_stream(Checksum().encode(b"abc"))
    forged = header + forged_frame(header, 0, 3, b"abd" + frame[23:], last=True)
    refused(Checksum(), forged, tk.CorruptCheckpointError, "XXH3")


def test_declared_sizes_are_checked_first():
    header, _ = split_stream(PLAIN.encode(b""))
    huge = forged_frame(header, 0, (1 << 31) - 1, b"\0", last=True)
    refused(PLAIN, header + huge, tk.CorruptCheckpointError, "impossible sizes")
    short = forged_frame(header, 0, 9, b"\0abc", last=True)
    refused(PLAIN, header + short, tk.CorruptCheckpointError, "3 bytes where 9")
    terabyte = b"\x28\xb5\x2f\xfd\xc0\x00" + struct.pack("<Q", 1 << 40) + b"\x01\0\0"
    refused(ZStandard(), terabyte, tk.CorruptCheckpointError, "damaged")
    for transform in (PLAIN, ZStandard()):
        stream = transform.encode(bytes(1 << 20))
        assert len(transform.decode(stream, max_size=1 << 20)) == 1 << 20
        with pytest.raises(tk.LimitExceededError):
            transform.decode(stream, max_size=(1 << 20) - 1)


def test_an_error_is_not_followed_by_data():
    header, (a, b, c, d) = split_stream(PLAIN.encode(DATA))
    stream = PLAIN.transform_from(Source(header + a + b[:-1] + bytes([b[-1] ^ 1]) + c + d))
    assert stream.read(CHUNK) == DATA[:CHUNK]
    for _ in range(2):
        with pytest.raises(tk.ChecksumError, match="chunk 1"):
            stream.read(1)
