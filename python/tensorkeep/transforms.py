"""Compression, checksums and encryption, for `.tk` files and `torch.distributed.checkpoint`."""

from tensorkeep._transforms.built_in import Checksum, Encrypt, FloatPack, Lz4, Pipeline, ZStandard
from tensorkeep._transforms.protocol import Extension, StreamTransformExtension
from tensorkeep._transforms.registry import ExtensionRegistry

__all__ = [
    "Checksum",
    "Encrypt",
    "Extension",
    "ExtensionRegistry",
    "FloatPack",
    "Lz4",
    "Pipeline",
    "StreamTransformExtension",
    "ZStandard",
]
