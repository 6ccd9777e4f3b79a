"""Checks `storage_options`, and spells them as the native clients do.

No message here repeats a value, which may be a secret.
"""

from __future__ import annotations

import datetime
import os
from collections.abc import Collection, Mapping
from typing import Any

StorageOptions = Mapping[str, Any] | None

# These say how to talk to a server, and so suit every store.
TRANSPORT_KEYS = frozenset(
    {
        "allow_http",
        "allow_invalid_certificates",
        "ca_bundle",
        "connect_timeout",
        "max_retries",
        "proxy_ca_certificate",
        "proxy_excludes",
        "proxy_url",
        "retry_timeout",
        "timeout",
        "user_agent",
    }
)
# These tune fsspec's own buffers, caches and connections.
_FSSPEC_TUNING = frozenset(
    {
        "asynchronous",
        "block_size",
        "blocksize",
        "cache_regions",
        "cache_timeout",
        "cache_type",
        "default_block_size",
        "default_cache_type",
        "default_fill_cache",
        "listings_expiry_time",
        "max_concurrency",
        "max_paths",
        "max_pool_connections",
        "skip_instance_cache",
        "use_listings_cache",
    }
)
_TRUTHS = dict.fromkeys(("true", "1", "yes", "y", "on"), True)
_TRUTHS |= dict.fromkeys(("false", "0", "no", "n", "off", ""), False)


def checked(options: Any, name: str = "storage_options") -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise TypeError(f"{name} must be a dict with text for keys, not {type(options).__name__}")
    return dict(options)


def respelled(options: Mapping[str, Any], spellings: Mapping[str, str]) -> dict[str, Any]:
    """In lower case and by their `spellings`, without those that are None or mean nothing here."""
    found: dict[str, Any] = {}
    for key, value in options.items():
        name = spellings.get(key.lower(), key.lower())
        if value is None or name in _FSSPEC_TUNING:
            continue
        if found.setdefault(name, value) != value:
            raise ValueError(f"storage_options gives {name!r} twice, with different values")
    return found


def take_group(options: dict[str, Any], key: str) -> dict[str, Any]:
    """Removes a nested dict of options, and returns it."""
    return checked(options.pop(key, None), f"the option {key!r}")


def take_flag(options: dict[str, Any], key: str) -> bool | None:
    if key not in options:
        return None
    if (truth := _TRUTHS.get(str(options.pop(key)).lower())) is None:
        raise ValueError(f"the option {key!r} must be true or false")
    return truth


def take_verify(options: dict[str, Any]) -> None:
    """Respells `verify`, which is a flag or the path of a file of certificates."""
    verify = options.pop("verify", True)
    if (truth := _TRUTHS.get(str(verify).lower())) is None:
        options["ca_bundle"] = verify
    elif not truth:
        options["allow_invalid_certificates"] = True


def as_text(options: Mapping[str, Any]) -> dict[str, str]:
    return {key: _text_of(key, value) for key, value in options.items()}


def _text_of(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(
        f"the option {key!r} must be text, a number or a flag, not {type(value).__name__}"
    )


def variables(prefix: str) -> dict[str, str]:
    """The environment's variables with this prefix, in lower case. An empty one counts as unset."""
    return {k.lower(): v for k, v in os.environ.items() if v and k.startswith(prefix)}


def is_switched_on(variable: str) -> bool:
    return _TRUTHS.get(os.environ.get(variable, "").lower(), False)


def without(options: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in keys}
