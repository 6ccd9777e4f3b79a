"""Tells URLs from paths, and makes them safe to show."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

# `simplecache::s3://…` is a chain of fsspec's, and counts by its first scheme.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)(::[^/]*)?://(.*)", re.DOTALL)
# `pathlib` turns the two slashes of a URL into one.
_FLATTENED_URL = re.compile(
    r"(s3a?|gc?s|az|abfss?|adl|hf|https?|s?ftp|ssh|smb|(?:web)?hdfs|oss|oci|dbfs|memory):/([^/].*)",
    re.DOTALL,
)
# A password may hold a slash, which a port number is followed by.
_USER = re.compile(r"\A(?:[^/?#]*@|[^/:\[]*:(?!\d*(?:[/?#]|\Z))[^@]*@)")

STORES = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "abfs": "az",
    "abfss": "az",
    "http": "web",
    "https": "web",
    "hf": "hub",
    "file": "local",
    # A bucket in this process's memory, which the tests use.
    "tensorkeep-memory": "in memory",
}
# In these, `?`, `#` and `@` are ordinary characters of a name.
_LITERAL_STORES = ("s3", "gs", "az", "hub", "local", "in memory")


class Url(NamedTuple):
    """`store` is a value of `STORES`, or "fsspec". `rest` is what follows the `://`."""

    store: str
    scheme: str
    rest: str
    text: str

    def __repr__(self) -> str:
        return without_secrets(self.text)


def parse(text: str) -> Url | None:
    if ":/" not in text:
        return None
    if flattened := _FLATTENED_URL.fullmatch(text):
        text = f"{flattened[1]}://{flattened[2]}"
    elif text.startswith("file:/") and not text.startswith("file://"):
        text = "file://" + text.removeprefix("file:")
    if not (found := _URL.fullmatch(text)):
        return None
    scheme = found[1].lower()
    store = "fsspec" if found[2] else STORES.get(scheme, "fsspec")
    return Url(store, scheme, found[3], text)


def is_universal_path(value: Any) -> bool:
    """Whether it is a `UPath`, which need not be an `os.PathLike`."""
    return hasattr(type(value), "storage_options") and hasattr(type(value), "joinpath")


def without_secrets(text: str) -> str:
    """A URL without its user, password and query. A path stays as it is."""
    if not (url := parse(text)):
        return text
    if url.store != "fsspec":
        return _link_without_secrets(url.text)
    return "::".join(map(_link_without_secrets, re.split(r"::(?![^\[]*\])", url.text)))


def _link_without_secrets(link: str) -> str:
    scheme, separator, rest = link.partition("://")
    if STORES.get(scheme.lower()) not in _LITERAL_STORES:
        rest = re.split(r"[?#]", _USER.sub("", rest), maxsplit=1)[0]
    elif has_password(rest):
        rest = _USER.sub("", rest)
    return scheme + separator + rest


def has_password(rest: str) -> bool:
    """Whether what follows a `://` starts with `user:password@`."""
    user = _USER.match(rest)
    return bool(user and ":" in user[0])
