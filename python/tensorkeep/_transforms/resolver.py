"""Answers the native readers' questions from the caller's registry."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

from tensorkeep._errors import CheckpointError, IncompatibleError
from tensorkeep._native import Access, Chain
from tensorkeep._transforms.built_in import Pipeline, ZStandard, checked_key, is_native
from tensorkeep._transforms.protocol import is_stream_transform
from tensorkeep._transforms.registry import ExtensionRegistry
from tensorkeep._transforms.streams import as_bytes, read_up_to, sought


def access(key: bytes | None, registry: Any) -> Access:
    """The key and transforms for reading. Any key, even the registry's, requires encryption."""
    if key is None and isinstance(registry, ExtensionRegistry) and registry._key:
        key = registry._key.bytes
    key = None if key is None else checked_key(key)
    return Access(key, None if registry is None else Resolver(registry, key))


class Resolver:
    """Finds the transforms that a file names, among the built-ins and in a given registry."""

    def __init__(self, registry: Any, key: bytes | None) -> None:
        if not hasattr(registry, "from_descriptor_list") or isinstance(registry, type):
            raise TypeError(f"registry must be an ExtensionRegistry, not {type(registry).__name__}")
        self._theirs = registry
        self._ours = ExtensionRegistry(key)

    def _extensions(self, descriptors: Any) -> list[Any]:
        return [self._extension(descriptor) for descriptor in descriptors]

    def _extension(self, descriptor: str) -> Any:
        name, _, version = descriptor.partition("/")
        if name == Pipeline.registry_name():
            return Pipeline._resolved(version, self._extensions)
        registry = self._ours if name in self._ours.extensions else self._theirs
        (extension,) = registry.from_descriptor_list([descriptor])
        if not is_stream_transform(extension):
            raise ValueError(f"{descriptor!r} is not a stream transform")
        return extension

    def pipeline(self, descriptors: list[str]) -> Chain:
        with _unknown_as_incompatible():
            return Pipeline(self._extensions(descriptors))._chain()

    def stream(self, descriptor: str) -> Chain | Callable[[Any], Any] | None:
        """`None` for zstd, a chain for chunks, or else a function that opens a decoder."""
        with _unknown_as_incompatible():
            extension = self._extension(descriptor)
        if is_native(extension):
            return None if isinstance(extension, ZStandard) else extension._chain()
        return lambda encoded: functools.partial(
            read_up_to, extension.transform_from(_EncodedStream(encoded))
        )


@contextlib.contextmanager
def _unknown_as_incompatible() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        cause = f"it was written through an unknown transform: {error}"
        raise IncompatibleError(cause) from error


class _EncodedStream(io.RawIOBase):
    """An item's bytes, as the stream that an extension expects."""

    def __init__(self, encoded: Any) -> None:
        self._encoded = encoded
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        room = as_bytes(buffer)
        data = self._encoded.read_at(self._position, len(room))
        if data:
            room[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = sought(offset, whence, self._position, self._encoded.__len__)
        return self._position
