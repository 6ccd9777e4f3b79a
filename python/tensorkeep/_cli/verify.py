"""`tensorkeep verify`."""

from __future__ import annotations

import click

import tensorkeep as tk
from tensorkeep._cli.display import echo_json, progress_bar
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import json_option, moved_base_option
from tensorkeep._cli.storage import storage_options
from tensorkeep._errors import printable
from tensorkeep._operations.locations import Path, shown
from tensorkeep._operations.verify import FolderReport


@click.command()
@click.argument("source")
@moved_base_option
@json_option
@key_options
@storage_options("source", bases=("base",))
def verify(source: Path, base: Path | None, key: bytes | None, as_json: bool) -> None:
    """Check the structure and the checksums of SOURCE, or of every checkpoint in that folder."""
    try:
        with progress_bar("verifying") as progress:
            report = tk.verify(source, key=key, base=base, _progress=progress)
    except tk.CorruptCheckpointError as error:
        if not as_json:
            for name, cause in error.damaged.items():
                click.echo(printable(f"damaged: {name}: {cause}"))
        raise
    if as_json:
        facts = {"ok": True, **report._asdict(), "has_checksums": report.has_checksums}
        if isinstance(report, FolderReport):
            facts |= {"checked": list(report.checked), "left_out": list(report.skipped)}
        echo_json(facts)
    else:
        click.echo(f"{printable(shown(source))}: {report}")
