"""`tensorkeep inspect`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

import click

import tensorkeep as tk
from tensorkeep._cli import figures, outline
from tensorkeep._cli.display import echo_json, finite, progress_bar
from tensorkeep._cli.figures import Measured
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import json_option, moved_base_option
from tensorkeep._cli.storage import storage_options
from tensorkeep._cli.table import cropped, is_terminal, styled, terminal_width
from tensorkeep._cli.tree_table import tree_table
from tensorkeep._errors import first_few, printable
from tensorkeep._forks import without_collection
from tensorkeep._operations import wording
from tensorkeep._operations.folders import left_out_of
from tensorkeep._operations.folding import rows_of
from tensorkeep._operations.locations import Path, shown
from tensorkeep._operations.selecting import Selector
from tensorkeep._operations.subtrees import Subtree, subtrees_of
from tensorkeep._values import names
from tensorkeep._values.tensor_loader import naming_errors

_EXAMPLES = """\b
Examples:
  tensorkeep inspect model.safetensors
  tensorkeep inspect last.ckpt --depth 2
  tensorkeep inspect last.ckpt --select 'state_dict.*.bias' --stats
  tensorkeep inspect hf://openai-community/gpt2 --json
"""
# A terminal shows so many entries of the metadata.
_MOST_METADATA = 60


@click.command(epilog=_EXAMPLES)
@click.argument("source")
@click.option(
    "--depth", metavar="N", type=click.IntRange(min=0), help="Show only N parts of each name."
)
@click.option(
    "--select",
    metavar="PATTERN",
    multiple=True,
    help="Show only what matches this glob, or lies under it. Repeatable.",
)
@click.option(
    "--stats",
    is_flag=True,
    help="Read the tensors for their range, mean, deviation, NaNs, infinities and histogram.",
)
@click.option("--all", "shows_all", is_flag=True, help="On a terminal, fold and shorten nothing.")
@moved_base_option
@json_option
@key_options
@storage_options("source", bases=("base",))
def inspect(
    source: Path,
    depth: int | None,
    select: tuple[str, ...],
    stats: bool,
    shows_all: bool,
    base: Path | None,
    key: bytes | None,
    as_json: bool,
) -> None:
    """Show the tree of SOURCE, with the parameters and size of each subtree.

    Tied tensors count once. On a terminal, repeated layers are folded into one. The metadata, the
    classes that the file names and a delta's chain of bases follow the tree.
    """
    with tk.open(source, key=key, base=base) as checkpoint, without_collection():
        # This also refuses a tree whose shared values would have too many names.
        tensors = checkpoint.tensors
        root = subtrees_of(checkpoint.tree, Selector(select).some_among if select else None)
        measured = _measure(checkpoint, root) if stats else Measured()
        left_out = [member.name for member in left_out_of(source)]
        if as_json:
            kept = {node.name for node in root.walk()} if select else tensors
            chosen = {name: tensor for name, tensor in tensors.items() if name in kept}
            facts = _facts(checkpoint, chosen, left_out) | _totals(root, depth)
            return echo_json(facts | ({"stats": _figures(measured)} if stats else {}))
        name = styled(printable(shown(source)), "strong")
        lines = [f"{name}: {checkpoint.format}, {root.totals}{' selected' if select else ''}"]
        if is_terminal():
            rows = rows_of(root, depth, folds=not (stats or shows_all), shows_all=shows_all)
            lines += ["", *tree_table(rows, measured)]
        else:
            lines += outline.lines_of(root, depth, measured)
        lines += _sections(checkpoint, left_out, is_terminal() and not shows_all)
        click.echo("\n".join(lines + (_verdict(root, measured) if stats else [])))


def _measure(checkpoint: tk.Checkpoint, root: Subtree) -> Measured:
    with (
        progress_bar("reading") as progress,
        checkpoint._blaming(),
        naming_errors([checkpoint._parts[1]]),
    ):
        return Measured.below(root, progress)


def _facts(
    checkpoint: tk.Checkpoint, tensors: dict[str, tk.LazyTensor], left_out: list[str]
) -> dict[str, Any]:
    opened = checkpoint._parts[0]
    facts = {
        "format": checkpoint.format,
        "metadata": {key: _for_json(value) for key, value in checkpoint.metadata.items()},
        "nbytes": sum(tensor.nbytes for tensor in tensors.values() if tensor.has_data),
        "transforms": opened.transforms,
        "classes": checkpoint.classes,
        "tensors": {
            name: {"dtype": tensor.dtype.name, "shape": tensor.shape, "nbytes": tensor.nbytes}
            for name, tensor in tensors.items()
        },
    }
    rare = {"left_out": left_out, "bases": opened.bases}
    return facts | {name: value for name, value in rare.items() if value}


def _for_json(value: Any) -> Any:
    """GGUF's metadata has numbers, lists, and bytes where a string is not UTF-8."""
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return finite(value) if isinstance(value, float) else value


def _totals(root: Subtree, depth: int | None) -> dict[str, Any]:
    def described(node: Subtree) -> dict[str, int]:
        tensors, parameters, nbytes, _ = node.totals
        return {"tensors": tensors, "parameters": parameters, "nbytes": nbytes}

    holders = (node for node in root.walk(depth) if node.children and node.totals.tensors)
    return {
        "parameters": root.totals.parameters,
        "unique_nbytes": root.totals.nbytes,
        "subtrees": names.unique((n.name, described(n)) for n in holders if n is not root),
        "ties": names.unique((n.name, n.tied_to) for n in root.walk() if n.tied_to is not None),
    }


def _figures(measured: Measured) -> dict[str, Any]:
    return names.unique((node.name, figures.as_json(found)) for node, found in measured.items())


def _sections(checkpoint: tk.Checkpoint, left_out: list[str], shortens: bool) -> Iterator[str]:
    opened, room = checkpoint._parts[0], terminal_width() - 2
    metadata = [
        printable(f"{key}: {value if isinstance(value, str) else wording.brief(value)}")
        for key, value in checkpoint.metadata.items()
    ]
    classes = checkpoint.classes
    if shortens:
        if hidden := len(metadata[_MOST_METADATA:]):
            metadata[_MOST_METADATA:] = [f"… {hidden:,} more (--all)"]
        metadata = [cropped(line, room) for line in metadata]
        classes = textwrap.wrap(", ".join(map(printable, classes)), room, break_long_words=False)
    for title, lines in (
        ("bases, from the nearest to the whole checkpoint", opened.bases),
        ("metadata", metadata),
        ("transforms", opened.transforms),
        ("classes and functions", classes),
        ("files left out", left_out),
    ):
        if lines:
            yield "\n" * is_terminal() + styled(f"{title}:", "strong")
            yield from (f"  {printable(line)}" for line in lines)


def _verdict(root: Subtree, measured: Measured) -> list[str]:
    bad = [node.name for node, found in measured.items() if found.nans or found.infinities]
    text = styled("no NaN or infinity was found", "good")
    if bad:
        where = f"{wording.counted(len(bad), 'tensor')}: {first_few(bad, ', ')}"
        text = styled(printable(f"values are not finite in {where}"), "bad")
    if unread := sum(node.is_block_quantized for node in root.walk()):
        text += f"; not read: {wording.counted(unread, 'block-quantized tensor')}"
    return [""] * is_terminal() + [text]
