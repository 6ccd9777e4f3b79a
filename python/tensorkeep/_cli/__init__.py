"""The `tensorkeep` command."""

from __future__ import annotations

import io
import re
import signal
import sys
from typing import Any, NoReturn

import click

from tensorkeep._cli.commands import tensorkeep
from tensorkeep._cli.display import FAILURE, FAILURES, describe_failure, echo_json
from tensorkeep._errors import printable
from tensorkeep._remote.urls import without_secrets

_INTERRUPTED = 130


def _fail(cause: object, status: int = FAILURE) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    failure = describe_failure(cause)
    if "--json" in sys.argv:
        echo_json(failure)
    click.echo(f"tensorkeep: {printable(failure['error'])}", err=True)
    sys.exit(status)


def _without_secrets(message: str) -> str:
    """click quotes the arguments that it cannot place."""
    for argument in sys.argv[1:]:
        setting = re.match(r"[\w:.]+=", argument)
        safe = f"{setting[0]}..." if setting else without_secrets(argument)
        message = message.replace(argument, safe)
    return message


def _run() -> Any:
    """Ends quietly under `| head`. SIGPIPE is ignored until then: a lost connection sends it."""
    stdout = sys.stdout
    try:
        return tensorkeep.main(prog_name="tensorkeep", standalone_mode=False)
    except SystemExit:
        # On a broken pipe, click wraps the stream and exits with 1, which here means "they differ".
        if sys.stdout is not stdout:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.raise_signal(signal.SIGPIPE)
        raise


def main() -> NoReturn:
    # Print any name on any terminal.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(_run())
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", _INTERRUPTED)
    except click.ClickException as error:
        _fail(_without_secrets(error.format_message()))
    except FAILURES as error:
        _fail(error)
