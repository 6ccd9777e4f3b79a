"""Keys come from a file or from the environment: a command line is visible to every user."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import click


def _from_hex(digits: str, complaint: str) -> bytes:
    try:
        key = bytes.fromhex(digits)
    except ValueError:
        key = b""
    if len(key) != 32:
        raise click.UsageError(complaint)
    return key


def _read(file: str | None, variable: str | None) -> bytes | None:
    """No message repeats an option's value, in case someone passed the key itself."""
    if file is not None and variable is not None:
        raise click.UsageError("give either --key-file or --key-env")
    if file is not None:
        try:
            with open(file, "rb") as stream:
                material = stream.read(1024)
        except OSError as error:
            raise click.UsageError(f"cannot read the key file: {error.strerror}") from None
        complaint = "the key file must hold a key: 32 bytes, or 64 hexadecimal digits"
        return material if len(material) == 32 else _from_hex(material.decode("latin-1"), complaint)
    if variable is not None:
        if variable not in os.environ:
            raise click.UsageError("the variable that --key-env names is not set")
        complaint = "the variable that --key-env names must hold a key: 64 hexadecimal digits"
        return _from_hex(os.environ[variable], complaint)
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
