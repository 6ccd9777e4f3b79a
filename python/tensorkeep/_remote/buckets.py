"""What the three clouds' buckets have in common."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from tensorkeep._native import Location
from tensorkeep._remote.options import as_text, is_switched_on, take_flag
from tensorkeep._remote.urls import Url, has_password

Cloud = Literal["s3", "gs", "az"]
Credentials = Callable[[], tuple[str, str, str | None]]

_BUCKET_NAME = re.compile(r"[\w$][\w.:-]*", re.ASCII)
_BUCKET_KEY = re.compile(r"(aws_|google_|azure_)?(bucket|bucket_name|container_name)")
# A client reads these when it is made.
_CLIENT_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    *(f"{kind}_proxy" for kind in ("http", "https", "all", "no")),
    *(f"{kind}_PROXY" for kind in ("HTTP", "HTTPS", "ALL", "NO")),
)


def split(url: Url) -> tuple[str, str]:
    """The bucket and the key."""
    if has_password(url.rest):
        raise ValueError(f"{url!r}: credentials belong in storage_options, not in the URL")
    bucket, _, key = url.rest.partition("/")
    if not all(map(_BUCKET_NAME.fullmatch, bucket.split("@", 1 if url.store == "az" else 0))):
        raise ValueError(f"expected {url.scheme}://bucket/key, with the name of a bucket")
    return bucket, key.lstrip("/")


def take_anonymous(options: dict[str, Any]) -> bool | None:
    """Whether the options ask for unsigned requests. None if they do not say."""
    flags = take_flag(options, "anon"), take_flag(options, "skip_signature")
    return None if flags == (None, None) else any(flags)


def signing(anonymous: bool | None, is_configured: bool, no_metadata: str = "") -> str:
    """How requests are signed: "no", "yes", or "maybe" if the cloud's metadata address decides.

    `no_metadata` is the variable that forbids asking that address.
    """
    if anonymous:
        return "no"
    if is_configured:
        return "yes"
    if is_switched_on(no_metadata):
        return "no"
    return "maybe" if anonymous is None else "yes"


def root(
    cloud: Cloud,
    bucket: str,
    environment: Mapping[str, str],
    options: Mapping[str, Any],
    signs: str,
    credentials: Credentials | None = None,
) -> Location:
    """`options` win over the `environment`, in which a name that means nothing is skipped."""
    if any(str(options[key]) != bucket for key in options if _BUCKET_KEY.fullmatch(key)):
        raise ValueError(f"storage_options names another bucket than the URL's, {bucket!r}")
    settings = {k.upper(): v for k, v in environment.items() if not _BUCKET_KEY.fullmatch(k)}
    settings |= as_text({**options, "skip_signature": signs == "no"})
    variables = tuple(map(os.environ.get, _CLIENT_VARIABLES))
    return _root(cloud, bucket, tuple(settings.items()), credentials, signs == "maybe", variables)


@functools.lru_cache(maxsize=64)
def _root(
    cloud: Cloud,
    bucket: str,
    settings: tuple[tuple[str, str], ...],
    credentials: Credentials | None,
    may_be_anonymous: bool,
    _variables: tuple[str | None, ...],
) -> Location:
    """Locations that share a root share its connections and its temporary credentials."""
    return Location.bucket(cloud, bucket, dict(settings), credentials, may_be_anonymous)
