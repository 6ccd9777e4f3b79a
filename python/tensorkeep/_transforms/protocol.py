"""The extension protocol of `torch.distributed.checkpoint`, without torch."""

from __future__ import annotations

import abc
import io
import sys
from typing import IO, Any, Self

from tensorkeep._errors import LimitExceededError
from tensorkeep._file_objects import FileWriter
from tensorkeep._transforms.streams import as_bytes, read_up_to

_TORCH_MODULE = "torch.distributed.checkpoint._extension"


class Extension(abc.ABC):
    """A change to how a checkpoint is stored, which a descriptor names for readers."""

    __module__ = "tensorkeep.transforms"

    @staticmethod
    @abc.abstractmethod
    def registry_name() -> str:
        """The descriptor's `name[@domain]`."""

    @staticmethod
    @abc.abstractmethod
    def from_descriptor(version: str) -> Extension:
        """The extension that reads what follows the descriptor's slash, or else `ValueError`."""

    @abc.abstractmethod
    def get_descriptor(self) -> str:
        """`name[@domain][/version]`, which is stored in the clear."""


class StreamTransformExtension(Extension):
    """An extension that transforms a stream of bytes."""

    __module__ = "tensorkeep.transforms"

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self:
        introduce_to_torch()
        return super().__new__(cls)

    @abc.abstractmethod
    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        """A stream that encodes into `output`. Closing it ends the data and closes `output`."""

    @abc.abstractmethod
    def transform_from(self, input: IO[bytes]) -> IO[bytes]:
        """A stream that decodes from `input`."""

    def encode(self, buffer: Any) -> memoryview:
        """The bytes that `transform_to` would write for a contiguous buffer, array or tensor."""
        return memoryview(encode_by_stream(self, as_bytes(buffer).tobytes()))

    def decode(self, buffer: Any, *, max_size: int | None = None) -> memoryview:
        """The inverse of `encode`. Raises `LimitExceededError` rather than pass `max_size`."""
        limit = size_limit(max_size)
        decoded = decode_by_stream(self, as_bytes(buffer), limit + 1)
        if len(decoded) > limit:
            raise LimitExceededError(f"the data decodes to more than the limit of {limit} bytes")
        return memoryview(decoded)


def introduce_to_torch() -> None:
    """Makes our extensions count as torch's, whose reader silently skips any others."""
    if theirs := getattr(sys.modules.get(_TORCH_MODULE), "StreamTransformExtension", None):
        theirs.register(StreamTransformExtension)


def is_stream_transform(extension: object) -> bool:
    needed = ("transform_to", "transform_from", "get_descriptor")
    return not isinstance(extension, type) and all(hasattr(extension, name) for name in needed)


def check_version(name: str, version: str) -> None:
    if version.partition(".")[0] != "1":
        raise ValueError(f"Unknown extension version={version!r} of {name}; this release reads 1")


def size_limit(max_size: int | None) -> int:
    if max_size is not None and max_size < 0:
        raise ValueError(f"max_size cannot be negative: {max_size}")
    return sys.maxsize if max_size is None else min(max_size, sys.maxsize)


class _Collector(io.BytesIO):
    def close(self) -> None:
        """Keeps the bytes, which an extension's `close` would otherwise throw away."""


def encode_by_stream(extension: Any, data: bytes) -> bytes:
    collector = _Collector()
    stream = extension.transform_to(collector)
    FileWriter(stream)(data)
    stream.close()
    return collector.getvalue()


def decode_by_stream(extension: Any, data: bytes | memoryview, most: int) -> bytes:
    return read_up_to(extension.transform_from(io.BytesIO(data)), most)
