"""Files of version 1 stay readable, and are what docs/tk-format.md says."""

import io
import json
import struct
import zlib

import pytest
from make_golden import FOLDER, STATE, STREAMS
from transform_cases import KEY, entries_of, split_stream

import tensorkeep as tk


@pytest.mark.parametrize("name", STREAMS)
def test_streams(name):
    transform, data = STREAMS[name]
    assert transform.decode((FOLDER / f"{name}.v1.stream").read_bytes()) == data


@pytest.mark.parametrize(("name", "key"), [("plain", None), ("encrypted", KEY)])
def test_files(name, key):
    with tk.open(FOLDER / f"{name}.v1.tk", key=key) as checkpoint:
        assert checkpoint.metadata == {"made": "once"} and checkpoint.tree["step"] == 7
        assert checkpoint.tree["none"].shape == (0,)
        assert checkpoint.tree["w"].numpy().tolist() == STATE["w"].tolist()


def test_a_file_by_the_specification():
    entries = entries_of((FOLDER / "plain.v1.tk").read_bytes())
    assert list(entries) == ["tensorkeep.json", "pickle", "metadata", "data/0", "data/1", "index"]
    assert json.loads(entries["tensorkeep.json"]) == {"version": 1, "transforms": []}
    header, (frame,) = split_stream(entries["data/0"])
    binding = b"\0" + entries["tensorkeep.json"] + b"\0data/0"
    assert header[:11] == b"\x89TKS\x01\x13\x00" + struct.pack("<I", zlib.crc32(binding))
    assert frame[20:] == STATE["w"].tobytes()
    index = json.loads(split_stream(entries["index"])[1][0][20:])
    assert index["data/0"] == {"size": 4800, "chunks": [[4800, zlib.crc32(frame[20:])]]}


def decode_rans(body, count):
    source, slots, symbol = io.BytesIO(body), [], 0
    while len(slots) < 4096:
        (frequency,) = source.read(1)
        if frequency == 0:
            symbol += source.read(1)[0]
        elif frequency >= 128:
            frequency = (frequency - 128) * 256 + source.read(1)[0]
        slots += [(symbol, rank, frequency) for rank in range(frequency)]
        symbol += 1
    words = [word for (word,) in struct.iter_unpack("<H", source.read()[:-256])]
    states, plane = list(struct.unpack("<64I", body[-256:])), bytearray(count)
    for at in reversed(range(count)):
        plane[at], rank, frequency = slots[states[at % 64] % 4096]
        state = frequency * (states[at % 64] >> 12) + rank
        states[at % 64] = state if state >= 1 << 15 else state << 16 | words.pop()
    assert not words and set(states) == {1 << 15}
    return plane


def test_floatpack_by_the_specification():
    _, (frame,) = split_stream((FOLDER / "floatpack-bfloat16.v1.stream").read_bytes())
    payload, count = io.BytesIO(frame[20:]), 8300
    width, phase, narrow, start, size = struct.unpack("<4BI", payload.read(8))
    assert (width, phase, narrow, size, payload.read(2)) == (2, 1, 1, 2 * count + 2, b"xy")
    modes, bodies = [], []
    for _ in range(width):
        mode, length = struct.unpack("<BI", payload.read(5))
        modes.append(mode)
        bodies.append(payload.read(length))
    assert modes == [2, 3]
    packed, quarter = bodies[0], count // 4
    low = [byte & 63 for byte in packed]
    low += [
        sum(byte >> 6 << 2 * n for n, byte in enumerate(packed[at::quarter]))
        for at in range(quarter)
    ]
    pairs = zip(low, decode_rans(bodies[1], count), strict=True)
    tops = [(high << 5 | low & 31) + start * 128 | low >> 5 << 15 for low, high in pairs]
    assert struct.pack(f"<{count}H", *tops) == STREAMS["floatpack-bfloat16"][1][1:-1]
