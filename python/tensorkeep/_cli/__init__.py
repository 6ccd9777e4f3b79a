"""The `tensorkeep` command."""

from __future__ import annotations

import io
import os
import re
import signal
import sys
from typing import Any, NoReturn

import click

from tensorkeep._cli.commands import tensorkeep
from tensorkeep._cli.display import echo_json
from tensorkeep._errors import CheckpointError, CorruptCheckpointError, printable
from tensorkeep._remote.urls import without_secrets

# As for diff(1) and cmp(1), 1 is an answer ("they differ") and 2 is a failure.
_FAILURE = 2
_INTERRUPTED = 130


def _fail(message: object, status: int = _FAILURE) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if "--json" in sys.argv:
        damaged = message.damaged if isinstance(message, CorruptCheckpointError) else {}
        echo_json({"ok": False, "error": str(message), "damaged": damaged})
    click.echo(f"tensorkeep: {printable(str(message))}", err=True)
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
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error)
    except (CheckpointError, ValueError, TypeError, MemoryError, ImportError) as error:
        _fail(error)
