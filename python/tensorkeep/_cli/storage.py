"""`--storage-option`, with which a command's URLs become locations."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from tensorkeep._operations.locations import locate_all

Command = Callable[..., Any]


def storage_options(*arguments: str, bases: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Adds the option to a command whose one or two `arguments` are paths or URLs.

    The first may take several. `bases` names the option for each argument's base, which shares that
    argument's settings.
    """
    help = "A setting for a URL, e.g. endpoint=http://host:9000. Repeatable."
    if len(arguments) == 2:
        help += " {}:KEY=VALUE or {}:KEY=VALUE is for that side alone.".format(*arguments)

    def decorate(command: Command) -> Command:
        @click.option("--storage-option", "settings", metavar="KEY=VALUE", multiple=True, help=help)
        @functools.wraps(command)
        def with_locations(settings: tuple[str, ...], **options: Any) -> Any:
            common, own = _parse(settings, arguments)
            each = [common | side for side in own]
            given = [options[name] for name in bases] or [None] * len(arguments)
            first = options[arguments[0]]
            are_several = isinstance(first, tuple)
            sources = [(file, given[0]) for file in (first if are_several else [first])]
            other = (options[arguments[1]], given[1]) if len(arguments) == 2 else (None, None)
            shared = (each[0], each[-1]) if any(own) else common
            located, (second, second_base) = locate_all(sources, other, shared)
            files, their_bases = zip(*located, strict=True)
            options.update(
                zip(arguments, (files if are_several else files[0], second), strict=False)
            )
            options.update(zip(bases, (their_bases[0], second_base), strict=False))
            return command(**options)

        return with_locations

    return decorate


def _parse(
    settings: tuple[str, ...], sides: tuple[str, ...]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The options for all sides, and those for each. No message repeats a value."""
    found: dict[str, dict[str, Any]] = {side: {} for side in ("", *sides)}
    for setting in settings:
        name, has_value, value = setting.partition("=")
        side, _, key = name.rpartition(":")
        if not (has_value and key):
            raise click.UsageError("--storage-option takes KEY=VALUE")
        if side not in found:
            raise click.UsageError(f"--storage-option can be for {' or '.join(sides)} alone")
        found[side][key] = _value_of(key, value)
    return found[""], [found[side] for side in sides]


def _value_of(key: str, text: str) -> Any:
    """Text, except for flags, a port, and a JSON object such as `headers`."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if key == "port" and text.isdecimal():
        return int(text)
    if not text.startswith("{") or key.lower().endswith(("key", "secret", "password")):
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise click.UsageError(f"the value of --storage-option {key} is not valid JSON") from None
