"""`tensorkeep inspect`."""

from __future__ import annotations

from typing import Any

import click

import tensorkeep as tk
from tensorkeep._cli.display import echo_json, size
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import json_option, moved_base_option
from tensorkeep._cli.outline import outline
from tensorkeep._cli.storage import storage_options
from tensorkeep._errors import printable
from tensorkeep._operations.folders import left_out_of
from tensorkeep._operations.locations import Path, shown


def _if_any(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


@click.command()
@click.argument("source")
@moved_base_option
@json_option
@key_options
@storage_options("source", bases=("base",))
def inspect(source: Path, base: Path | None, key: bytes | None, as_json: bool) -> None:
    """Show the tree of SOURCE, the classes that it names, and a delta's chain of bases."""
    with tk.open(source, key=key, base=base) as checkpoint:
        bases = checkpoint._parts[0].bases
        tensors, transforms = checkpoint.tensors, checkpoint._parts[0].transforms
        total = sum(tensor.nbytes for tensor in tensors.values() if tensor.has_data)
        left_out = [member.name for member in left_out_of(source)]
        if as_json:
            described = {
                name: {"dtype": tensor.dtype.name, "shape": tensor.shape, "nbytes": tensor.nbytes}
                for name, tensor in tensors.items()
            }
            facts = {"format": checkpoint.format, "metadata": checkpoint.metadata, "nbytes": total}
            names = {"transforms": transforms, "classes": checkpoint.classes}
            rare = _if_any(left_out=left_out, bases=bases)
            echo_json({**facts, **names, "tensors": described, **rare})
            return
        name = printable(shown(source))
        click.echo(f"{name}: {checkpoint.format}, {len(tensors)} tensors, {size(total)}")
        click.echo("\n".join(outline(checkpoint.tree)))
        metadata = [f"{key}: {value}" for key, value in checkpoint.metadata.items()]
        for title, lines in (
            ("bases, from the nearest to the whole checkpoint", bases),
            ("metadata", metadata),
            ("transforms", transforms),
            ("classes and functions", checkpoint.classes),
            ("files left out", left_out),
        ):
            if lines:
                click.echo("\n  ".join([f"{title}:", *map(printable, lines)]))
