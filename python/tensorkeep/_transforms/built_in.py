"""The transforms that run in Rust."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, cast

from tensorkeep import _native
from tensorkeep._errors import DecryptionKeyError
from tensorkeep._native import Chain, ChunkEncoder, ZstdDecoder, ZstdEncoder
from tensorkeep._transforms.protocol import (
    StreamTransformExtension,
    check_version,
    decode_by_stream,
    encode_by_stream,
    is_stream_transform,
    size_limit,
)
from tensorkeep._transforms.readers import ChunkReader, ZstdReader
from tensorkeep._transforms.streams import EncodingWriter, as_bytes, batch_size

KEY_SIZE = 32
_PUBLIC = "tensorkeep.transforms"

Resolve = Callable[[Sequence[str]], Sequence[Any]]


def checked_key(key: Any) -> bytes:
    if not isinstance(key, bytes | bytearray | memoryview):
        raise TypeError(f"a key is {KEY_SIZE} random bytes, not {type(key).__name__}")
    if len(copy := bytes(key)) != KEY_SIZE:
        raise ValueError(f"a key has {KEY_SIZE} bytes, not {len(copy)}")
    return copy


class Native(StreamTransformExtension):
    """A transform whose stream is checksummed chunks, which are coded in parallel."""

    def get_descriptor(self) -> str:
        return f"{self.registry_name()}/1"

    def _stage(self) -> tuple[str, int | None, bytes | None]:
        return self._stage_descriptor(), None, None

    def _stage_descriptor(self) -> str:
        """The descriptor of the built-in class, even if a subclass has another name."""
        base = next(kind for kind in BUILT_IN if isinstance(self, kind))
        return f"{base.registry_name()}/1"

    def _chain(self) -> Chain:
        return Chain([self._stage()], None)

    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        chain = self._chain()
        batch = max(batch_size() // chain.chunk_size, 2) * chain.chunk_size
        return cast(IO[bytes], EncodingWriter(output, ChunkEncoder(chain), batch))

    def transform_from(self, input: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], ChunkReader(input, self._chain()))

    def encode(self, buffer: Any) -> memoryview:
        return memoryview(ChunkEncoder(self._chain()).push(as_bytes(buffer), True, True))

    def decode(self, buffer: Any, *, max_size: int | None = None) -> memoryview:
        return memoryview(self._chain().decode(as_bytes(buffer), size_limit(max_size)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ZStandard(Native):
    """zstd on several threads. On its own it writes one ordinary frame, which torch's reads."""

    __module__ = _PUBLIC

    def __init__(self, level: int = 3) -> None:
        if not -131072 <= operator.index(level) <= 22:
            raise ValueError(f"zstd's levels go from -131072 to 22, not to {level}")
        self._level = level

    @staticmethod
    def is_available() -> bool:
        """Always true, since zstd is built in. torch's class of this name needs a package."""
        return True

    @staticmethod
    def registry_name() -> str:
        return "stream.zstd"

    @staticmethod
    def from_descriptor(version: str) -> ZStandard:
        check_version(ZStandard.registry_name(), version)
        return ZStandard()

    def _stage(self) -> tuple[str, int | None, bytes | None]:
        return self._stage_descriptor(), self._level, None

    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], EncodingWriter(output, ZstdEncoder(self._level), batch_size()))

    def transform_from(self, input: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], ZstdReader(input))

    def encode(self, buffer: Any) -> memoryview:
        return memoryview(ZstdEncoder(self._level).push(as_bytes(buffer), True, True))

    def decode(self, buffer: Any, *, max_size: int | None = None) -> memoryview:
        return memoryview(ZstdDecoder.decode(as_bytes(buffer), size_limit(max_size)))

    def __repr__(self) -> str:
        return f"ZStandard(level={self._level})"


class Lz4(Native):
    """LZ4: fast, and good only for data that repeats itself."""

    __module__ = _PUBLIC

    @staticmethod
    def registry_name() -> str:
        return "stream.lz4@tensorkeep"

    @staticmethod
    def from_descriptor(version: str) -> Lz4:
        check_version(Lz4.registry_name(), version)
        return Lz4()


class FloatPack(Native):
    """Lossless compression for weights. Without a `dtype`, it finds the elements from the data."""

    __module__ = _PUBLIC

    def __init__(self, dtype: Any = None) -> None:
        self._dtype = None if dtype is None else _native._as_dtype(dtype)

    @staticmethod
    def registry_name() -> str:
        return "stream.floatpack@tensorkeep"

    @staticmethod
    def from_descriptor(version: str) -> FloatPack:
        check_version(FloatPack.registry_name(), version)
        return FloatPack()

    def _stage(self) -> tuple[str, int | None, bytes | None]:
        dtype = self._dtype
        width = dtype and dtype.itemsize // (2 if dtype.is_complex else 1)
        return self._stage_descriptor(), width, None

    def __repr__(self) -> str:
        return f"FloatPack({self._dtype or ''})"


class Checksum(Native):
    """A 64-bit hash of each chunk. First in a pipeline, it also checks the work of later stages."""

    __module__ = _PUBLIC

    @staticmethod
    def registry_name() -> str:
        return "stream.checksum@tensorkeep"

    @staticmethod
    def from_descriptor(version: str) -> Checksum:
        check_version(Checksum.registry_name(), version)
        return Checksum()


class Encrypt(Native):
    """AES-256-GCM under a fresh subkey for each stream. `key` is 32 random bytes."""

    __module__ = _PUBLIC

    def __init__(self, key: bytes) -> None:
        self._key = Secret(checked_key(key))

    @staticmethod
    def registry_name() -> str:
        return "stream.encrypt@tensorkeep"

    @staticmethod
    def from_descriptor(version: str) -> Encrypt:
        """Always fails, since a descriptor holds no key: use `ExtensionRegistry(key)`."""
        return Encrypt._with_key(version, None)

    @staticmethod
    def _with_key(version: str, key: Secret | None) -> Encrypt:
        check_version(Encrypt.registry_name(), version)
        if key is None:
            raise DecryptionKeyError("it is encrypted, and no key was given")
        return Encrypt(key.bytes)

    def _stage(self) -> tuple[str, int | None, bytes | None]:
        return self._stage_descriptor(), None, self._key.bytes

    def __repr__(self) -> str:
        return "Encrypt(<key>)"


class Secret:
    """Keeps a key out of `vars()` dumps and the tracebacks that show them."""

    def __init__(self, key: bytes) -> None:
        self.bytes = key

    def __repr__(self) -> str:
        return "<key>"


class Pipeline(Native):
    """Stages, applied first to last to one chunk at a time, with the chunks in parallel.

    Any stream transform can be a stage. One that is written in Python gets a stream of its own for
    each chunk, and keeps the pipeline to one thread.
    """

    __module__ = _PUBLIC

    def __init__(self, stages: Iterable[Any], *, chunk_size: int | None = None) -> None:
        if is_stream_transform(stages):
            raise TypeError(f"expected a list of transforms, not one {type(stages).__name__}")
        given = list(stages)
        inner = (stage._chunk_size for stage in given if isinstance(stage, Pipeline))
        self._chunk_size: int | None = next(inner, None) if chunk_size is None else chunk_size
        if self._chunk_size is not None and not 0 < operator.index(self._chunk_size) < 1 << 32:
            raise ValueError(f"the chunk size must be from 4 KiB to 16 MiB, not {chunk_size}")
        self._stages: tuple[Any, ...] = tuple(_flattened(given))
        self._chain()

    @staticmethod
    def registry_name() -> str:
        return "stream.pipeline@tensorkeep"

    @staticmethod
    def from_descriptor(version: str) -> Pipeline:
        """For built-in stages that need no key. For others, use an `ExtensionRegistry`."""
        return Pipeline._resolved(version, _built_in_stages)

    @staticmethod
    def _resolved(version: str, resolve: Resolve) -> Pipeline:
        check_version(Pipeline.registry_name(), version)
        listed = version.partition(".")[2]
        names = [name.replace("%2B", "+").replace("%25", "%") for name in listed.split("+")]
        if any(name.startswith(Pipeline.registry_name() + "/") for name in names):
            raise ValueError("a pipeline's descriptor cannot name another pipeline")
        return Pipeline(resolve(names if listed else []))

    def get_descriptor(self) -> str:
        names = (stage.get_descriptor() for stage in self._stages)
        listed = "+".join(name.replace("%", "%25").replace("+", "%2B") for name in names)
        return f"{self.registry_name()}/1.{listed}"

    def _chain(self) -> Chain:
        return Chain([_specification(stage) for stage in self._stages], self._chunk_size)

    def __repr__(self) -> str:
        return f"Pipeline({list(self._stages)!r})"


def _flattened(stages: Iterable[Any]) -> Iterator[Any]:
    for stage in stages:
        if not is_stream_transform(stage):
            found = (
                f"the class {stage.__name__}" if isinstance(stage, type) else type(stage).__name__
            )
            raise TypeError(f"expected an instance of a stream transform, not {found}")
        is_nested = isinstance(stage, Pipeline) and is_native(stage)
        yield from stage._stages if is_nested else [stage]


def is_native(extension: Any) -> bool:
    """Whether Rust can run it: it is a built-in, or a subclass that keeps the coding as is."""
    base = next((kind for kind in BUILT_IN if isinstance(extension, kind)), None)
    defining = ("registry_name", "get_descriptor", "transform_to", "transform_from")
    return base is not None and all(
        getattr(type(extension), name) is getattr(base, name) for name in defining
    )


def _specification(stage: Any) -> tuple[Any, ...]:
    if is_native(stage):
        return tuple(stage._stage())
    descriptor = stage.get_descriptor()
    # Readers would take its output for that of the built-in stage, which has no framing.
    if descriptor.partition("/")[0].endswith("@tensorkeep"):
        raise ValueError(
            f"{type(stage).__name__} changes a built-in transform, so as a stage it needs a"
            f" registry_name of its own, not that of {descriptor!r}"
        )
    return descriptor, _ChunkCodec(stage)


class _ChunkCodec:
    """How Rust calls a stage that is written in Python."""

    def __init__(self, extension: Any) -> None:
        self._extension = extension

    def encode(self, chunk: bytes) -> bytes:
        return encode_by_stream(self._extension, chunk)

    def decode(self, chunk: bytes, most: int) -> bytes:
        return decode_by_stream(self._extension, chunk, most)


BUILT_IN: tuple[type[Native], ...] = (ZStandard, Lz4, FloatPack, Checksum, Encrypt, Pipeline)
BUILT_IN_BY_NAME = {kind.registry_name(): kind for kind in BUILT_IN}


def from_descriptor(
    descriptor: str, kinds: Mapping[str, Any], key: Secret | None, resolve_stages: Resolve
) -> Any:
    """The transform that a descriptor names, given the known classes by their registry names."""
    name, _, version = descriptor.partition("/")
    kind = kinds.get(name)
    if kind is None:
        raise ValueError(f"Unknown extension name={name!r}; register its class")
    if kind is Encrypt:
        return Encrypt._with_key(version, key)
    if kind is Pipeline:
        return Pipeline._resolved(version, resolve_stages)
    return kind.from_descriptor(version)


def _built_in_stages(descriptors: Sequence[str]) -> list[Any]:
    return [from_descriptor(name, BUILT_IN_BY_NAME, None, _built_in_stages) for name in descriptors]
