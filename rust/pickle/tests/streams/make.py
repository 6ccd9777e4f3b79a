"""Writes one value with each of Python's pickle protocols, for `reading.rs`."""

import collections
import pickle
from pathlib import Path


class Point:
    def __init__(self) -> None:
        self.x = 1


shared = ["shared"]
cycle: list[object] = []
cycle.append(cycle)
VALUE = {
    "constants": (None, True, False, ()),
    "integers": [0, 255, 256, 65536, -1, 2**31, -(2**63), 2**64],
    "floats": [0.5, -1e300, float("inf")],
    "text": ["", "a\n\\b", "é€😀", "\ud800"],
    "bytes": b"\x00\xff",
    "tuples": [(1,), (1, 2), (1, 2, 3), (1, 2, 3, 4, 5, 6, 7)],
    "twice": [shared, shared],
    "cycle": cycle,
    "ordered": collections.OrderedDict(a=1),
    "set": {1},
    "object": Point(),
}

for protocol in range(6):
    Path(__file__).with_name(f"protocol-{protocol}.bin").write_bytes(pickle.dumps(VALUE, protocol))
