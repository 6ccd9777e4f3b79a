"""`s3://`: Amazon S3, and the servers that speak its protocol."""

from __future__ import annotations

from typing import Any

from tensorkeep._native import Location
from tensorkeep._remote import aws_profiles, buckets
from tensorkeep._remote.options import (
    is_switched_on,
    respelled,
    take_flag,
    take_group,
    take_verify,
    variables,
    without,
)
from tensorkeep._remote.urls import Url

_SPELLINGS = {
    "key": "access_key_id",
    "username": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "region_name": "region",
    "default_region": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
    "read_timeout": "timeout",
    "serversideencryption": "server_side_encryption",
    "ssekmskeyid": "sse_kms_key_id",
    "bucketkeyenabled": "sse_bucket_key_enabled",
}
_STATIC_KEYS = {"access_key_id", "secret_access_key", "session_token"}
_ROLE_KEYS = {
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
}
# With less than one of these, the native client turns to the metadata address.
_WHOLE_CREDENTIALS = (
    {"access_key_id"},
    {"web_identity_token_file", "role_arn"},
    {"container_credentials_relative_uri"},
    {"container_credentials_full_uri", "container_authorization_token_file"},
)
# For each option, the variables that give it. The first one that is set counts.
_VARIABLES = {
    "access_key_id": ["aws_access_key_id"],
    "secret_access_key": ["aws_secret_access_key"],
    "session_token": ["aws_session_token", "aws_security_token", "aws_token"],
    "endpoint": ["aws_endpoint_url_s3", "aws_endpoint_url", "aws_endpoint"],
    "region": ["aws_region", "aws_default_region"],
    "ca_bundle": ["aws_ca_bundle"],
    "metadata_endpoint": ["aws_metadata_endpoint", "aws_ec2_metadata_service_endpoint"],
    "skip_signature": ["aws_skip_signature"],
    **{key: [f"aws_{key}"] for key in _ROLE_KEYS},
}


def locate(url: Url, storage_options: dict[str, Any]) -> Location:
    bucket, key = buckets.split(url)
    given = _respelled(storage_options)
    ambient, environment = _from_variables()
    profile, anonymous = given.pop("profile", None), buckets.take_anonymous(given)
    # Credentials come from one place: a key from here and a token from there never match.
    if profile or anonymous or given.keys() & (_STATIC_KEYS | _ROLE_KEYS):
        ambient = without(ambient, {*_STATIC_KEYS, *_ROLE_KEYS, "skip_signature"})
    ambient_anonymous = buckets.take_anonymous(ambient)
    anonymous = ambient_anonymous if anonymous is None else anonymous
    if not anonymous and given.keys() & _STATIC_KEYS:
        _check_pair(given, "storage_options")
    if "access_key_id" in ambient or "secret_access_key" in ambient:
        _check_pair(ambient, "the environment")
    options = ambient | given

    has_credentials = anonymous or "access_key_id" in options or given.keys() & _ROLE_KEYS
    has_role = bool(options.keys() & _ROLE_KEYS)
    credentials = None
    if profile or not has_credentials or "endpoint" not in options:
        found = aws_profiles.find(profile, not has_credentials, has_role)
        if found:
            options = found.options | options
            if not has_credentials and found.has_credentials():
                credentials = found

    _address(options, bucket)
    names = {*options, *(name.removeprefix("aws_") for name in environment)}
    is_configured = bool(credentials) or any(keys <= names for keys in _WHOLE_CREDENTIALS)
    signs = buckets.signing(anonymous, is_configured, "AWS_EC2_METADATA_DISABLED")
    return buckets.root("s3", bucket, environment, options, signs, credentials) / key


def _respelled(storage_options: dict[str, Any]) -> dict[str, Any]:
    """One flat table, from s3fs's nested ones too."""
    options = dict(storage_options)
    client, config = take_group(options, "client_kwargs"), take_group(options, "config_kwargs")
    headers = take_group(options, "s3_additional_kwargs")
    retries = take_group(config, "retries")
    if "total_max_attempts" in retries:
        retries["max_attempts"] = int(retries["total_max_attempts"]) - 1
    config["max_retries"] = retries.get("max_attempts")
    config["addressing_style"] = take_group(config, "s3").get("addressing_style")
    # botocore's marker for unsigned requests is an object, where the versions are text.
    if not isinstance(config.pop("signature_version", None) or "", str):
        config["anon"] = True
    for name in ("request_checksum_calculation", "response_checksum_validation", "tcp_keepalive"):
        config.pop(name, None)
    merged: dict[str, Any] = {}
    for group in (config, client, headers, options):
        plain = {key.lower().removeprefix("aws_"): value for key, value in group.items()}
        merged |= respelled(plain, _SPELLINGS)
    take_verify(merged)
    return merged


def _from_variables() -> tuple[dict[str, Any], dict[str, str]]:
    """The options that need resolving here, and the other variables."""
    environment, found = variables("AWS_"), {}
    for option, names in _VARIABLES.items():
        if values := [environment.pop(name) for name in names if name in environment]:
            found[option] = values[0]
    if is_switched_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        found.pop("endpoint", None)
    return found, environment


def _check_pair(options: dict[str, Any], source: str) -> None:
    for name in ("access_key_id", "secret_access_key"):
        if name not in options:
            raise ValueError(f"{source} has a part of the S3 credentials, but no {name}")


def _address(options: dict[str, Any], bucket: str) -> None:
    """Applies `use_ssl` and botocore's `addressing_style` to the endpoint."""
    default_scheme = "http" if take_flag(options, "use_ssl") is False else "https"
    is_virtual = options.pop("addressing_style", None) == "virtual"
    if is_virtual:
        options["virtual_hosted_style_request"] = True
    if endpoint := options.pop("endpoint", None):
        scheme, _, host = str(endpoint).rpartition("://")
        prefix = f"{bucket}." if is_virtual else ""
        options["endpoint"] = f"{scheme or default_scheme}://{prefix}{host}"
