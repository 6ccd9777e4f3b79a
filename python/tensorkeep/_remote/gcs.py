"""`gs://`: Google Cloud Storage."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from tensorkeep._native import Location
from tensorkeep._remote import buckets
from tensorkeep._remote.options import respelled, variables, without
from tensorkeep._remote.urls import Url

_SPELLINGS = {
    "endpoint": "base_url",
    "endpoint_url": "base_url",
    "service_account_path": "service_account",
    "requests_timeout": "timeout",
}
_CREDENTIAL_KEYS = {
    "application_credentials",
    "bearer_token",
    "service_account",
    "service_account_key",
    "service_account_path",
}
_CREDENTIAL_VARIABLES = {f"google_{key}" for key in _CREDENTIAL_KEYS}
# gcsfs takes these, and reading or writing an object needs none of them.
_NEEDLESS = ("project", "access", "consistency", "default_location")
_GCLOUD_FILE = "application_default_credentials.json"


def locate(url: Url, storage_options: dict[str, Any]) -> Location:
    bucket, key = buckets.split(url)
    plain = {name.lower().removeprefix("google_"): value for name, value in storage_options.items()}
    options = without(respelled(plain, _SPELLINGS), _NEEDLESS)
    options |= _meaning_of_token(options.pop("token", None))
    environment = variables("GOOGLE_")
    ambient = {"anon": environment.pop("google_skip_signature", None)}
    anonymous, uses_metadata = buckets.take_anonymous(options), options.pop("metadata", False)

    if anonymous or uses_metadata or options.keys() & _CREDENTIAL_KEYS:
        environment = without(environment, _CREDENTIAL_VARIABLES)
    else:
        if anonymous is None:
            anonymous = buckets.take_anonymous(respelled(ambient, {}))
        if not environment.keys() & _CREDENTIAL_VARIABLES:
            options |= _default_credentials()
    is_configured = bool(
        options.keys() & _CREDENTIAL_KEYS or environment.keys() & _CREDENTIAL_VARIABLES
    )

    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    if emulator and "base_url" not in options and "google_base_url" not in environment:
        options["base_url"] = emulator if "://" in emulator else f"http://{emulator}"
        anonymous = not is_configured if anonymous is None else anonymous
    signs = buckets.signing(anonymous, is_configured, "NO_GCE_CHECK")
    return buckets.root("gs", bucket, environment, options, signs) / key


def _meaning_of_token(token: Any) -> dict[str, Any]:
    """gcsfs's `token` is a method's name, a file, a service account's key or a bearer token."""
    if isinstance(token, Mapping):
        return {"service_account_key": json.dumps(dict(token))}
    if token is None or token == "google_default":
        return {}
    if token == "anon":
        return {"anon": True}
    if token == "cloud":
        return {"metadata": True, "anon": False}
    if token in ("browser", "cache") or not isinstance(token, str | os.PathLike):
        raise ValueError(
            "for gs://, token must be 'anon', 'google_default', 'cloud', the path of a JSON key, "
            "a service account's key as a dict, or an access token"
        )
    path = os.path.expanduser(token)
    if path.endswith(".json") or os.path.exists(path):
        return {"application_credentials": path}
    return {"bearer_token": token}


def _default_credentials() -> dict[str, str]:
    """object_store's own variable, or else what `gcloud auth application-default login` stored."""
    if path := os.environ.get("SERVICE_ACCOUNT"):
        return {"service_account": path} if os.path.isfile(path) else {}
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = os.path.join(folder, _GCLOUD_FILE)
    return {"application_credentials": path} if os.path.isfile(path) else {}
