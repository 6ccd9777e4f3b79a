"""The `tensorkeep` command."""

from __future__ import annotations

import io
import os
import signal
import sys
from typing import NoReturn

import click

from tensorkeep._cli.commands import tensorkeep
from tensorkeep._cli.display import echo_json
from tensorkeep._errors import CheckpointError, CorruptCheckpointError, printable

# As for diff(1) and cmp(1), 1 is an answer ("they differ") and 2 is a failure.
_FAILURE = 2
_INTERRUPTED = 130


def _fail(message: object, status: int = _FAILURE) -> NoReturn:
    if "--json" in sys.argv:
        damaged = message.damaged if isinstance(message, CorruptCheckpointError) else {}
        echo_json({"ok": False, "error": str(message), "damaged": damaged})
    click.echo(f"tensorkeep: {printable(str(message))}", err=True)
    sys.exit(status)


def main() -> NoReturn:
    # End quietly under `| head`, and print any name on any terminal.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(tensorkeep.main(prog_name="tensorkeep", standalone_mode=False))
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", _INTERRUPTED)
    except click.ClickException as error:
        _fail(error.format_message())
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error)
    except (CheckpointError, ValueError, TypeError, MemoryError) as error:
        _fail(error)
