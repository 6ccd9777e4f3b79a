"""`tensorkeep diff`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import click

from tensorkeep._cli.display import echo_json, finite, progress_bar
from tensorkeep._cli.figures import number
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import json_option
from tensorkeep._cli.storage import storage_options
from tensorkeep._cli.table import Line, Table, Text, bar, is_terminal, styled
from tensorkeep._errors import printable
from tensorkeep._operations import wording
from tensorkeep._operations.changes import Change, FolderDiff, TensorChange
from tensorkeep._operations.diff import Comparison, compare
from tensorkeep._operations.locations import Path

_EXAMPLES = """\b
Examples:
  tensorkeep diff model.pt model.safetensors
  tensorkeep diff step-100.pt step-200.pt --select model
  tensorkeep diff gpu.pt cpu.pt --rtol 1e-5 --atol 1e-8
"""
# A terminal shows so many of each kind of difference.
_MOST_LINES = 20
_COLUMNS = {"change": ">", "": "<", "max |a-b|": ">", "differing": ">", "of": ">"}


@click.command(epilog=_EXAMPLES)
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, default=0.0, help="Allow differences of this fraction of |B|.")
@click.option("--atol", type=float, default=0.0, help="Allow differences of this much more.")
@click.option(
    "--select",
    metavar="PATTERN",
    multiple=True,
    help="Compare only what matches this glob, or lies under it. Repeatable.",
)
@click.option("--all", "shows_all", is_flag=True, help="On a terminal, list every difference.")
@click.option("--plain", type=click.Choice(["a", "b"]), help="The side that the key is not for.")
@json_option
@key_options
@storage_options("a", "b")
def diff(
    a: Path,
    b: Path,
    rtol: float,
    atol: float,
    select: tuple[str, ...],
    shows_all: bool,
    plain: str | None,
    key: bytes | None,
    as_json: bool,
) -> int:
    """Compare A with B. The status is 1 if they differ.

    Tensors are listed by their relative change, the largest first. That is the Euclidean norm of
    B - A, divided by that of A.
    """
    with progress_bar("comparing") as progress:
        keys = None if plain == "a" else key, None if plain == "b" else key
        compared = compare(a, b, keys, progress, {}, (rtol, atol), select or None)
    found = compared.diff
    if as_json:
        echo_json(_facts(compared))
    elif not found:
        verdict, newline, rest = str(found).partition("\n")
        verdict += " beyond the tolerance" if rtol or atol else ""
        click.echo(styled(verdict, "good") + newline + rest)
    elif is_terminal():
        click.echo("\n".join(_for_terminal(compared, None if shows_all else _MOST_LINES)))
    else:
        click.echo(f"{found}\n{compared.summary()}")
    return 1 if found else 0


def _facts(compared: Comparison) -> dict[str, Any]:
    found = compared.diff
    changed = {
        name: change._asdict()
        | {"max_abs_difference": finite(change.max_abs_difference)}
        | {"relative_change": finite(change.relative_change)}
        for name, change in found.changed.items()
    }
    facts = {"identical": found.identical, **found._asdict(), "changed": changed}
    facts |= {"compared_tensors": compared.tensors, "summary": compared.summary()}
    return facts | ({"left_out": found.left_out} if isinstance(found, FolderDiff) else {})


def _for_terminal(compared: Comparison, most: int | None) -> Iterator[str]:
    found = compared.diff
    measured = {n: c for n, c in found.changed.items() if isinstance(c, TensorChange)}
    others = {n: c for n, c in found.changed.items() if n not in measured}
    kinds = [
        _measured_lines(measured),
        [_described_line(name, change) for name, change in others.items()],
        [Line("", Text(printable(f"- {name}"), "gone"), {}) for name in found.only_in_a],
        [Line("", Text(printable(f"+ {name}"), "good"), {}) for name in found.only_in_b],
    ]
    lines = []
    for kind in kinds:
        lines += kind[:most]
        if most is not None and len(kind) > most:
            lines.append(Line("", Text(f"  … {len(kind) - most:,} more (--all)", "faint"), {}))
    yield from Table(lines, _COLUMNS, spare=("of", ""))
    for path in found.left_out if isinstance(found, FolderDiff) else ():
        yield printable(f"not compared: {path}")
    yield "\n" + styled(compared.summary(), "strong")


def _described_line(name: str, change: Change) -> Line:
    remark = Text(printable(change.description), "notable")
    return Line("", Text(printable(f"~ {name}")), {}, remark=remark)


def _measured_lines(changes: dict[str, TensorChange]) -> list[Line]:
    amounts = [change.relative_change or 0.0 for change in changes.values()]
    largest = max(filter(math.isfinite, amounts), default=0.0) or 1.0
    lines = []
    for (name, change), amount in zip(changes.items(), amounts, strict=True):
        distance = change.max_abs_difference or 0.0
        style = "" if math.isfinite(distance) else "bad"
        unbounded = number(amount) if style else "from 0"
        cells = {
            "change": Text(wording.percent(amount) if math.isfinite(amount) else unbounded, style),
            "": Text(bar(amount / largest) if math.isfinite(amount) else "", "bar"),
            "max |a-b|": Text(number(distance), style),
            "differing": Text(wording.percent((change.differing_elements or 0) / change.elements)),
            "of": Text(wording.count(change.elements), "faint"),
        }
        remark = Text(printable(change.remarks), "notable")
        lines.append(Line("", Text(printable(f"~ {name}"), style), cells, remark=remark))
    return lines
