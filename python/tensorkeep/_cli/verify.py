"""`tensorkeep verify`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import click

import tensorkeep as tk
from tensorkeep._cli.display import (
    FAILURE,
    FAILURES,
    describe_failure,
    echo_json,
    progress_bar,
    warnings_as_lines,
)
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import json_option, moved_base_option
from tensorkeep._cli.storage import storage_options
from tensorkeep._cli.table import styled
from tensorkeep._errors import printable
from tensorkeep._operations.formats import by_suffix
from tensorkeep._operations.locations import Path, locate, shown
from tensorkeep._operations.verify import FolderReport, NonFiniteError, VerifyReport

_EXAMPLES = """\b
Examples:
  tensorkeep verify model.safetensors
  tensorkeep verify last.ckpt --finite
  tensorkeep verify step-*.pt --finite
  tensorkeep verify s3://bucket/runs/a --json
"""


@click.command(epilog=_EXAMPLES)
@click.argument("source", nargs=-1, required=True)
@click.option("--finite", is_flag=True, help="Also fail on tensors that hold NaN or infinity.")
@moved_base_option
@json_option
@key_options
@storage_options("source", bases=("base",))
def verify(source: tuple[Path, ...], as_json: bool, **options: Any) -> int:
    """Check the structure and the checksums of each SOURCE, or of every checkpoint in that folder.

    The status is 2 if any fails.
    """
    check = functools.partial(_check, as_json=as_json, **options)
    if len(source) > 1:
        return _check_each(source, check, as_json)
    facts = check(source[0])
    if as_json:
        echo_json(facts)
    return 0


def _check(source: Path, /, *, as_json: bool, finite: bool, **options: Any) -> dict[str, Any]:
    """Prints the result unless it is wanted as JSON, and gives what that would say."""
    try:
        with warnings_as_lines(), progress_bar("verifying") as progress:
            report = tk.verify(source, finite=finite, _progress=progress, **options)
    except tk.CorruptCheckpointError as error:
        for name, cause in () if as_json else error.damaged.items():
            verdict = "not finite:" if isinstance(error, NonFiniteError) else "damaged:"
            click.echo(f"{styled(verdict, 'bad')} {printable(f'{name}: {cause}')}")
        raise
    if not as_json:
        summary, newline, files = str(report).partition("\n")
        summary += "; its floating-point tensors are finite" if finite else ""
        click.echo(f"{styled(printable(shown(source)), 'good')}: {summary}{newline}{files}")
    return _facts(report) | ({"finite": True} if finite else {})


def _facts(report: VerifyReport) -> dict[str, Any]:
    facts = {"ok": True, **report._asdict(), "has_checksums": report.has_checksums}
    if isinstance(report, FolderReport):
        facts |= {"checked": list(report.checked), "left_out": list(report.skipped)}
    return facts


def _check_each(
    sources: tuple[Path, ...], check: Callable[[Path], dict[str, Any]], as_json: bool
) -> int:
    """One source's failure does not keep the others from being checked."""
    if any(map(_is_stray_setting, sources)):
        raise click.UsageError("KEY=VALUE names no file; a setting needs --storage-option")
    results = []
    for source in sources:
        name = shown(source)
        try:
            results.append({"source": name, **check(source)})
        except FAILURES as error:
            results.append({"source": name, **describe_failure(error)})
            cause = results[-1]["error"].removeprefix(f"{name}: ")
            click.echo(f"tensorkeep: {printable(name)}: {printable(cause)}", err=True)
    failed = sum(not result["ok"] for result in results)
    if as_json:
        echo_json({"ok": not failed, "sources": results})
    elif failed:
        click.echo(styled(f"{failed} of {len(sources)} sources failed", "bad"))
    else:
        click.echo(styled(f"all {len(sources)} sources passed", "good"))
    return FAILURE if failed else 0


def _is_stray_setting(source: Path) -> bool:
    """Its value may be a secret, which an error about a missing file would print."""
    text = shown(source)
    return bool(re.match(r"[\w:.]+=", text)) and not by_suffix(text) and not locate(source).kind()
