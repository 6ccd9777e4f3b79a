"""AWS profiles, SSO and assumed roles, which botocore resolves if it is installed."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

from tensorkeep import _forks
from tensorkeep._errors import printable, warn
from tensorkeep._remote.options import is_switched_on, variables

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}

Stamps = tuple[tuple[int, int, int] | None, ...]


def find(name: str | None, needs_credentials: bool, has_role: bool) -> Profile | None:
    """The profile of this name, or else the environment's. None if botocore has nothing to add.

    `has_role` says that variables name a role, which the native client can also assume alone.
    """
    files = tuple(os.path.expanduser(os.environ.get(*entry)) for entry in _FILES.items())
    stamps = _stamps(files)
    is_asked_for = needs_credentials and os.environ.get("AWS_PROFILE")
    if not (name or is_asked_for or any(stamps) or (needs_credentials and has_role)):
        return None
    if importlib.util.find_spec("botocore"):
        return _profile(name, files, stamps, tuple(variables("AWS_").items()))
    advice = "AWS profiles need botocore: pip install 'tensorkeep[aws]'"
    if name or is_asked_for:
        raise ImportError(advice)
    if needs_credentials and not has_role:
        warn(f"the files in ~/.aws are not read; {advice}")
    return None


@functools.lru_cache(maxsize=16)
def _profile(name: str | None, files: tuple[str, ...], *_what_it_depends_on: object) -> Profile:
    return Profile(name, files)


def _stamps(files: tuple[str, ...]) -> Stamps:
    def stamp(file: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(file)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    return tuple(map(stamp, files))


class Profile:
    """Calling it gives the current key, secret and token. `options` are its other settings."""

    def __init__(self, name: str | None, files: tuple[str, ...]) -> None:
        self._name, self._files = name, files
        self._turn = _forks.ProcessLock()
        self._resolved: tuple[int, Stamps, Any] | None = None
        with self._explaining():
            self.options = _options_of(self._new_session())

    def has_credentials(self) -> bool:
        with self._explaining():
            return self._credentials() is not None

    def __call__(self) -> tuple[str, str, str | None]:
        with self._explaining():
            if (credentials := self._credentials()) is None:
                raise PermissionError(errno.EACCES, f"{self} has no credentials any more")
            # botocore renews temporary credentials here, ahead of their expiry.
            current = credentials.get_frozen_credentials()
        return current.access_key, current.secret_key, current.token

    def __str__(self) -> str:
        return f"the AWS profile {self._name or os.environ.get('AWS_PROFILE', 'default')!r}"

    def _credentials(self) -> Any:
        """Resolved anew once a tool has rewritten the files, and in a forked child.

        The parent's hold a lock and connections that a child cannot use.
        """
        with self._turn.of_this_process():
            state = _forks.generation(), _stamps(self._files)
            if self._resolved is None or self._resolved[:2] != state:
                session = self._new_session()
                # The native client asks the metadata address itself.
                session.get_component("credential_provider").remove("iam-role")
                self._resolved = *state, session.get_credentials()
            return self._resolved[2]

    def _new_session(self) -> Any:
        return importlib.import_module("botocore.session").Session(profile=self._name)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """The causes are left out, since a parser's error quotes the line with the secret."""
        errors = importlib.import_module("botocore.exceptions")
        try:
            yield
        except (errors.ProfileNotFound, errors.ConfigParseError) as error:
            raise ValueError(printable(f"{self} cannot be used: {error}")) from None
        except (errors.ConnectionError, errors.HTTPClientError) as error:
            cause = printable(f"{self} got no credentials: {error}")
            raise OSError(errno.EIO, cause) from None
        except (errors.BotoCoreError, errors.ClientError, RuntimeError, ValueError) as error:
            cause = printable(f"{self} gave no credentials: {error}")
            raise PermissionError(errno.EACCES, cause) from None


def _options_of(session: Any) -> dict[str, str]:
    config = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(config.get("services"), {})
    own, endpoint = config.get("s3") or {}, (services.get("s3") or {}).get("endpoint_url")
    ignores_endpoints = config.get("ignore_configured_endpoint_urls", "").lower() == "true"
    ignores_endpoints |= is_switched_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
    options = {
        "region": config.get("region"),
        "endpoint": None if ignores_endpoints else endpoint or config.get("endpoint_url"),
        "ca_bundle": config.get("ca_bundle"),
        "addressing_style": own.get("addressing_style") if isinstance(own, dict) else None,
    }
    return {key: value for key, value in options.items() if value}
