"""`tensorkeep diff`."""

from __future__ import annotations

import click

from tensorkeep._cli.display import echo_json, finite, progress_bar
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import json_option
from tensorkeep._cli.storage import storage_options
from tensorkeep._operations.diff import FolderDiff, compare
from tensorkeep._operations.locations import Path


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--plain", type=click.Choice(["a", "b"]), help="The side that the key is not for.")
@json_option
@key_options
@storage_options("a", "b")
def diff(a: Path, b: Path, plain: str | None, key: bytes | None, as_json: bool) -> int:
    """Compare A with B. The status is 1 if they differ."""
    with progress_bar("comparing") as progress:
        keys = None if plain == "a" else key, None if plain == "b" else key
        found = compare(a, b, keys, progress, {})
    if as_json:
        changed = {
            name: change._asdict() | {"max_abs_difference": finite(change.max_abs_difference)}
            for name, change in found.changed.items()
        }
        facts = {"identical": found.identical, **found._asdict(), "changed": changed}
        echo_json(facts | ({"left_out": found.left_out} if isinstance(found, FolderDiff) else {}))
    else:
        click.echo(str(found))
    return 1 if found else 0
