"""`http://` and `https://`: one file, to read."""

from __future__ import annotations

import re
from typing import Any

from tensorkeep._native import Location
from tensorkeep._remote.options import as_text, respelled, take_group, take_verify
from tensorkeep._remote.urls import Url

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def locate(url: Url, storage_options: dict[str, Any]) -> Location:
    return Location.web(url.text, *options_and_headers(storage_options))


def options_and_headers(storage_options: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    options = respelled(storage_options, {"ssl": "verify", "verify_ssl": "verify"})
    options = respelled(take_group(options, "client_kwargs"), {}) | options
    # The proxy variables are always honoured.
    options.pop("trust_env", None)
    take_verify(options)
    headers = as_text(take_group(options, "headers"))
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("the name of a header has a character that HTTP does not allow")
        if not value.isprintable():
            raise ValueError(f"the header {name!r} has a line break or another control code")
    return as_text(options), headers
