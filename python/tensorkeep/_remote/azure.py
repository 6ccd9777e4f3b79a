"""`az://` and `abfs://`: Azure Blob Storage."""

from __future__ import annotations

import os
from typing import Any

from tensorkeep._native import Location
from tensorkeep._remote import buckets
from tensorkeep._remote.options import respelled, variables, without
from tensorkeep._remote.urls import Url

_SPELLINGS = {
    "account": "account_name",
    "key": "account_key",
    "access_key": "account_key",
    "master_key": "account_key",
    "sas_key": "sas_token",
    "bearer_token": "token",
    "authority_id": "tenant_id",
    "endpoint_url": "endpoint",
    "account_url": "endpoint",
    "identity_endpoint": "msi_endpoint",
    "connection_timeout": "connect_timeout",
    "read_timeout": "timeout",
}
# These open one account, where an identity may open many.
_ACCOUNT_SECRETS = {"account_key", "sas_token"}
_CREDENTIAL_KEYS = _ACCOUNT_SECRETS | {
    "client_id",
    "client_secret",
    "credential_type",
    "fabric_session_token",
    "federated_token_file",
    "msi_endpoint",
    "msi_resource_id",
    "object_id",
    "token",
    "use_azure_cli",
    "use_emulator",
}
_RESOLVED_HERE = _CREDENTIAL_KEYS | {
    "account_name",
    "anon",
    "connection_string",
    "endpoint",
    "skip_signature",
}
_CONNECTION_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_token",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def locate(url: Url, storage_options: dict[str, Any]) -> Location:
    authority, key = buckets.split(url)
    container, _, host = authority.partition("@")
    given = _respelled(storage_options)
    ambient, environment = _from_variables()
    if host := host or given.get("account_host", ""):
        account = host.partition(".")[0]
        if given.setdefault("account_name", account) != account and "@" in authority:
            raise ValueError(f"storage_options names another account than the URL's, {account!r}")
    given.pop("account_host", None)
    if "account_name" in given and ambient.get("account_name") not in (None, given["account_name"]):
        ambient = without(ambient, {*_ACCOUNT_SECRETS, "endpoint"})
    anonymous = buckets.take_anonymous(given)
    if anonymous or given.keys() & (_CREDENTIAL_KEYS - {"client_id"}):
        kept = {"client_id"} if given.keys() & {"client_secret", "federated_token_file"} else set()
        ambient = without(ambient, (_CREDENTIAL_KEYS - kept) | {"anon", "skip_signature"})
    ambient_anonymous = buckets.take_anonymous(ambient)

    options = ambient | given
    if "." in host:
        options.setdefault("endpoint", "https://" + host.replace(".dfs.", ".blob.", 1))
    if not options.keys() & {"account_name", "use_emulator"}:
        raise ValueError(
            f"{url!r} needs an account: give account_name or connection_string in storage_options, "
            "or set AZURE_STORAGE_ACCOUNT_NAME"
        )
    anonymous = ambient_anonymous if anonymous is None else anonymous
    signs = buckets.signing(anonymous, bool(options.keys() & _CREDENTIAL_KEYS))
    return buckets.root("az", container, environment, options, signs) / key


def _plain(name: str) -> str:
    name = name.lower().removeprefix("azure_").removeprefix("storage_")
    return _SPELLINGS.get(name, name)


def _respelled(options: dict[str, Any]) -> dict[str, Any]:
    found = respelled(options, {name.lower(): _plain(name) for name in options})
    # adlfs's `credential` is a key, a signature, or an object of Azure's own library.
    if (credential := found.pop("credential", None)) is not None:
        if not isinstance(credential, str):
            raise TypeError("for az://, credential must be an account key or a SAS token, as text")
        found["sas_token" if "sig=" in credential else "account_key"] = credential
    if (connection := found.pop("connection_string", None)) is not None:
        found = _parse_connection_string(str(connection)) | found
    return found


def _from_variables() -> tuple[dict[str, Any], dict[str, str]]:
    """The options that need resolving here, and the other variables."""
    environment = variables("AZURE_")
    found = {
        _plain(name): environment.pop(name)
        for name in sorted(environment)
        # Other services have a key, a token and an endpoint too.
        if _plain(name) in _RESOLVED_HERE and name not in ("azure_key", "azure_token")
    }
    if endpoint := os.environ.get("IDENTITY_ENDPOINT"):
        found.setdefault("msi_endpoint", endpoint)
    return _respelled(found), environment


def _parse_connection_string(text: str) -> dict[str, str]:
    pairs = (part.strip().partition("=") for part in text.split(";"))
    fields = {name.lower(): value for name, _, value in pairs}
    found = {option: fields[name] for name, option in _CONNECTION_FIELDS.items() if name in fields}
    if "endpoint" in found:
        found.setdefault("account_name", found["endpoint"].rpartition("://")[2].partition(".")[0])
    elif "account_name" in found:
        protocol = fields.get("defaultendpointsprotocol", "https")
        suffix = fields.get("endpointsuffix", "core.windows.net")
        found["endpoint"] = f"{protocol}://{found['account_name']}.blob.{suffix}"
    elif "use_emulator" not in found:
        raise ValueError("the Azure connection string has no AccountName and no BlobEndpoint")
    return found
