"""From descriptors back to extensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkeep._transforms.built_in import BUILT_IN, Encrypt, Pipeline, Secret, checked_key


class ExtensionRegistry:
    """Knows the built-in transforms, and those that are registered. `key` is for `Encrypt`."""

    __module__ = "tensorkeep.transforms"

    def __init__(self, key: bytes | None = None) -> None:
        self._key = None if key is None else Secret(checked_key(key))
        self.extensions: dict[str, Any] = {kind.registry_name(): kind for kind in BUILT_IN}

    def register(self, cls: Any) -> None:
        """Adds a class with `registry_name` and `from_descriptor`, such as one of torch's."""
        self.extensions[cls.registry_name()] = cls

    def from_descriptor_list(self, descriptors: Sequence[str]) -> list[Any]:
        """One extension for each descriptor. An unknown name or major version is a `ValueError`."""
        return [self._from_descriptor(descriptor) for descriptor in descriptors]

    def _from_descriptor(self, descriptor: str) -> Any:
        name, _, version = descriptor.partition("/")
        kind = self.extensions.get(name)
        if kind is None:
            raise ValueError(f"Unknown extension name={name!r}; register its class")
        if kind is Encrypt:
            return Encrypt._with_key(version, self._key)
        if kind is Pipeline:
            return Pipeline._resolved(version, self.from_descriptor_list)
        return kind.from_descriptor(version)

    def __repr__(self) -> str:
        key = ", with a key" if self._key else ""
        return f"<ExtensionRegistry of {', '.join(self.extensions)}{key}>"
