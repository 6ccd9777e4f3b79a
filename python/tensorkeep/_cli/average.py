"""`tensorkeep average`."""

from __future__ import annotations

import functools
import re
from typing import Any

import click

from tensorkeep._cli.storage import storage_options
from tensorkeep._cli.writing import write, writing_options
from tensorkeep._operations.average import Average
from tensorkeep._operations.locations import Path, locate, shown

_EXAMPLES = """\b
Examples:
  tensorkeep average step-*.pt mean.pt
  tensorkeep average base.pt tuned.pt mix.pt --weights 0.3,0.7
  tensorkeep average epoch-*.ckpt model.safetensors --prefix state_dict
  tensorkeep average run/checkpoint-* soup/ --dtype bfloat16
"""


@click.command(epilog=_EXAMPLES)
@click.argument("source", nargs=-1, required=True)
@click.argument("target")
@click.option("--weights", metavar="A,B,...", help="A weight for each source. The default is 1.")
@writing_options
@storage_options("source", "target", bases=("source_base", "base"))
def average(source: tuple[Path, ...], target: Path, weights: str | None, **flags: Any) -> None:
    """Write the mean of the SOURCEs to TARGET, streaming.

    Floating-point tensors are averaged, and all else comes from the last SOURCE. Their names and
    shapes must agree. The other options are those of `convert`.
    """
    if _looks_like_a_source(target, source) and locate(target).kind() is not None:
        raise click.UsageError(
            f"{shown(target)} exists and looks like one more source, so it is not replaced; "
            "name the target last"
        )
    make = functools.partial(Average, weights=None if weights is None else _numbers(weights))
    write(make, "averaging", source, target, {"sources": list(map(shown, source))}, **flags)


def _looks_like_a_source(target: Path, sources: tuple[Path, ...]) -> bool:
    """`average a.pt b.pt` and `average step-*.pt` lack a target, and must overwrite nothing."""
    name, others = shown(target), list(map(shown, sources))
    series = {re.sub(r"[0-9]+", "0", other) for other in others}
    # Lightning and Ultralytics keep `last.ckpt` or `last.pt` among the steps, where it sorts last.
    place = locate(target)
    is_beside = str(place.parent) == str(locate(sources[-1]).parent)
    is_last_step = is_beside and bool(re.fullmatch(r"last(-v[0-9]+)?\.\w+", place.name))
    is_alike = len(others) == 1 or is_last_step or re.sub(r"[0-9]+", "0", name) in series
    return is_alike and name not in others


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise click.UsageError("--weights takes numbers with commas, such as 0.3,0.7") from None
