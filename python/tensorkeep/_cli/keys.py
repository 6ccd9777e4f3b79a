"""Keys come from a file or from the environment: a command line is visible to every user."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import click


def _parse(material: bytes, origin: str) -> bytes:
    if len(material) == 32:
        return material
    try:
        key = bytes.fromhex(material.decode("ascii"))
    except ValueError:
        key = b""
    if len(key) != 32:
        raise click.UsageError(f"{origin} must hold a key: 32 bytes, or 64 hexadecimal digits")
    return key


def _read(file: str | None, variable: str | None) -> bytes | None:
    """No message repeats an option's value, in case someone passed the key itself."""
    if file is not None and variable is not None:
        raise click.UsageError("give either --key-file or --key-env")
    if file is not None:
        try:
            with open(file, "rb") as stream:
                return _parse(stream.read(1024), "the key file")
        except OSError as error:
            raise click.UsageError(f"cannot read the key file: {error.strerror}") from None
    if variable is not None:
        if variable not in os.environ:
            raise click.UsageError("the variable that --key-env names is not set")
        return _parse(
            os.fsencode(os.environ[variable]) + b"\n", "the variable that --key-env names"
        )
    return None


def key_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--key-file` and `--key-env`, which reach the command as `key`."""

    @click.option(
        "--key-file", metavar="PATH", help="A file with the key: 32 bytes, raw or in hex."
    )
    @click.option("--key-env", metavar="NAME", help="An environment variable with the key in hex.")
    @functools.wraps(command)
    def with_key(key_file: str | None, key_env: str | None, **options: Any) -> Any:
        return command(key=_read(key_file, key_env), **options)

    return with_key
