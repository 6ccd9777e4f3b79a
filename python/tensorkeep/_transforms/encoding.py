"""Makes the options for writing and for reading agree, so that a run can read what it wrote."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def reconcile(
    transforms: Sequence[Any], key: bytes | None, registry: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The transforms to write through, and the `key` and `registry` to read with."""
    if not transforms and key is None and registry is None:
        return (), {}
    from tensorkeep._transforms.built_in import Encrypt, Pipeline, checked_key, is_native
    from tensorkeep._transforms.registry import ExtensionRegistry

    stages = Pipeline(transforms)._stages
    encrypting = [stage._key.bytes for stage in stages if isinstance(stage, Encrypt)]
    keys = {*encrypting, *([] if key is None else [checked_key(key)])}
    if isinstance(registry, ExtensionRegistry) and registry._key:
        keys.add(registry._key.bytes)
    if len(keys) > 1:
        raise ValueError("the keys of key=, registry= and Encrypt differ")
    key = next(iter(keys), None)
    if key is not None and not encrypting:
        transforms = [*transforms, Encrypt(key)]
    if registry is None and (custom := [stage for stage in stages if not is_native(stage)]):
        registry = ExtensionRegistry()
        for stage in custom:
            registry.register(type(stage))
    return tuple(transforms), {"key": key, "registry": registry}
