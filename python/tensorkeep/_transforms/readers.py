"""The decoding streams."""

from __future__ import annotations

import bisect
import os
from typing import Any, NamedTuple

from tensorkeep._errors import CorruptCheckpointError
from tensorkeep._native import Chain, ChunkDecoder, ZstdDecoder
from tensorkeep._transforms.streams import Reader, batch_size, read_up_to

_PREFIX_SIZE = 15
_FRAME_HEADER_SIZE = 20
_ZSTD_INPUT_SIZE = 512 << 10


class _FrameStart(NamedTuple):
    """Where a frame starts."""

    number: int
    decoded: int
    stored: int


class ChunkReader(Reader):
    """Over a source that can seek, it decodes only the chunks that are read."""

    def __init__(self, source: Any, chain: Chain) -> None:
        super().__init__(source)
        self._chain = chain
        self._opened: ChunkDecoder | None = None
        # Each frame seen so far, and the one after. Without seeking, only the latter matters.
        self._places: list[_FrameStart] = []
        self._end: _FrameStart | None = None
        self._end_is_checked = False
        self._stored_size = 0

    def _fetch(self, offset: int, count: int) -> bytes:
        if self._origin is not None:
            # torch's views of a file read what lies beyond them, once they are moved there.
            count = min(count, self._stored_size - offset)
            self._source.seek(self._origin + min(offset, self._stored_size))
        return read_up_to(self._source, count)

    @property
    def _decoder(self) -> ChunkDecoder:
        if self._opened is None:
            if self._origin is not None:
                self._source.seek(0, os.SEEK_END)
                self._stored_size = self._source.tell() - self._origin
            header = self._fetch(0, _PREFIX_SIZE)
            header += self._fetch(_PREFIX_SIZE, ChunkDecoder.header_size(header) - _PREFIX_SIZE)
            self._opened = ChunkDecoder(self._chain, header)
            self._places = [_FrameStart(0, 0, len(header))]
        return self._opened

    def _step(self, place: _FrameStart) -> tuple[bytes, _FrameStart]:
        """The header of the frame at `place`, and the place after the frame."""
        header = self._fetch(place.stored, _FRAME_HEADER_SIZE)
        decoded, payload, is_last = self._decoder.frame(place.number, place.decoded, header)
        after = _FrameStart(
            place.number + 1, place.decoded + decoded, place.stored + len(header) + payload
        )
        if self._origin is None:
            self._places = [after]
        elif place == self._places[-1]:
            self._places.append(after)
        if is_last:
            self._end = after
        return header, after

    def _decode_run(self, first: _FrameStart, until: int) -> memoryview:
        """Decodes at least one frame, and goes on to the decoded offset `until`."""
        place, parts = first, []
        while place != self._end and (place == first or place.decoded < until):
            header, after = self._step(place)
            start = place.stored + len(header)
            parts += [header, self._fetch(start, after.stored - start)]
            place = after
        run = self._decoder.decode(first.number, first.decoded, b"".join(parts))
        if place == self._end:
            if self._fetch(place.stored, 1):
                raise CorruptCheckpointError("more bytes follow the end of the stream")
            self._end_is_checked = True
        return memoryview(run)

    def _locate(self, position: float) -> _FrameStart:
        """The frame that holds `position`, or else the end."""
        _ = self._decoder
        if self._origin is None:
            return self._places[-1]
        while self._end is None and self._places[-1].decoded <= position:
            self._step(self._places[-1])
        after = bisect.bisect_right(self._places, position, key=lambda place: place.decoded)
        if self._places[after - 1] == self._end and not self._end_is_checked:
            # A frame's header says where the data ends, but only its payload proves it.
            self._decode_run(self._places[-2], 0)
        return self._places[after - 1]

    def _decode_at(self, position: int, wanted: int) -> tuple[int, memoryview]:
        first = self._locate(position)
        if first == self._end:
            return position, memoryview(b"")
        return first.decoded, self._decode_run(first, position + min(wanted, batch_size()))

    def _size(self) -> int:
        return self._locate(float("inf")).decoded


class ZstdReader(Reader):
    """It cannot seek: a step back would cost a decode of all that comes before."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._origin = None
        self._decoder = ZstdDecoder()
        self._input = memoryview(b"")

    def _decode_at(self, position: int, wanted: int) -> tuple[int, memoryview]:
        while True:
            used, output = self._decoder.pull(self._input)
            self._input = self._input[used:]
            if len(output):
                return position, memoryview(output)
            if not self._input:
                self._input = memoryview(read_up_to(self._source, _ZSTD_INPUT_SIZE))
                if not self._input:
                    self._decoder.finish()
                    return position, self._input
