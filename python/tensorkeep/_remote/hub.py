"""`hf://[datasets/]org/repo[@revision]/path`: a repository on the Hugging Face Hub, to read."""

from __future__ import annotations

import os
import re
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from tensorkeep import _native
from tensorkeep._native import Location
from tensorkeep._remote.options import is_switched_on, respelled, take_group
from tensorkeep._remote.urls import Url
from tensorkeep._remote.web import options_and_headers

Kind = Literal["models", "datasets", "spaces"]

_KINDS: tuple[Kind, ...] = ("models", "datasets", "spaces")
_NAME = r"\w[\w.-]*"
# A revision ends at the next slash, except for the Hub's own references.
_REVISION = r"refs/pr/\d+|refs/convert/[^/]+|[^/]+"
_ADDRESS = re.compile(rf"({_NAME}(?:/{_NAME})?)(?:@({_REVISION}))?(?:/(.*))?", re.ASCII | re.DOTALL)


class Address(NamedTuple):
    kind: Kind
    repo: str
    revision: str | None
    path: str


def locate(url: Url, storage_options: dict[str, Any]) -> Location:
    address = address_of(url)
    options = respelled(storage_options, {"endpoint_url": "endpoint"})
    endpoint = options.pop("endpoint", os.environ.get("HF_ENDPOINT")) or "https://huggingface.co"
    revision = str(options.pop("revision", address.revision or "main"))
    if address.revision not in (None, revision):
        raise ValueError(f"storage_options names another revision than {url!r}")
    headers, token = take_group(options, "headers"), _token(options.pop("token", None))
    if token and "authorization" not in map(str.lower, headers):
        headers["Authorization"] = f"Bearer {token}"
    settings = options_and_headers(options | {"headers": headers})
    root = Location.hub(str(endpoint).rstrip("/"), address.kind, address.repo, revision, *settings)
    return root / address.path


def address_of(url: Url) -> Address:
    kind: Kind = next((kind for kind in _KINDS if url.rest.startswith(f"{kind}/")), "models")
    found = _ADDRESS.fullmatch(url.rest.removeprefix(f"{kind}/"))
    if not found or ".." in url.rest.split("/"):
        raise ValueError(f"expected hf://[datasets/]org/repo[@revision]/path, not {url!r}")
    repo, revision, path = found.groups()
    # The oldest repositories have no owner, so `gpt2/model.safetensors` is a file of one.
    if revision is None and path is None and "/" in repo and _is_named_as_file(repo):
        repo, path = repo.split("/")
    return Address(kind, repo, revision and unquote(revision), (path or "").lstrip("/"))


def _is_named_as_file(name: str) -> bool:
    suffixes = (suffix for format in _native.formats() for suffix in format.suffixes)
    return name.endswith((".json", *suffixes))


def _token(given: Any) -> str | None:
    """`True` asks for the stored token, and `False` for none."""
    word = str(given).lower()
    if word == "false" or (given is None and is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
        return None
    if given is not None and word != "true":
        return str(given).strip()
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or os.path.join(cache, "huggingface")
    path = os.environ.get("HF_TOKEN_PATH") or os.path.join(home, "token")
    try:
        with open(os.path.expanduser(path), encoding="ascii", errors="replace") as file:
            return file.read().strip()
    except OSError:
        if given is None:
            return None
    raise ValueError("token=True, but HF_TOKEN is not set and no token of the Hub is stored")
