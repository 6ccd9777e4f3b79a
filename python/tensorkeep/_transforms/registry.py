"""From descriptors back to extensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkeep._transforms.built_in import BUILT_IN_BY_NAME, Secret, checked_key, from_descriptor


class ExtensionRegistry:
    """Knows the built-in transforms, and those that are registered. `key` is for `Encrypt`."""

    __module__ = "tensorkeep.transforms"

    def __init__(self, key: bytes | None = None) -> None:
        self._key = None if key is None else Secret(checked_key(key))
        self.extensions: dict[str, Any] = dict(BUILT_IN_BY_NAME)

    def register(self, cls: Any) -> None:
        """Adds a class with `registry_name` and `from_descriptor`, such as one of torch's."""
        self.extensions[cls.registry_name()] = cls

    def from_descriptor_list(self, descriptors: Sequence[str]) -> list[Any]:
        """One extension for each descriptor. An unknown name or major version is a `ValueError`."""
        return [
            from_descriptor(descriptor, self.extensions, self._key, self.from_descriptor_list)
            for descriptor in descriptors
        ]

    def __repr__(self) -> str:
        key = ", with a key" if self._key else ""
        return f"<ExtensionRegistry of {', '.join(self.extensions)}{key}>"
