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
    if _continues_series(source[-1], target):
        raise click.UsageError(
            f"{shown(target)} exists and is named like the sources, so it is not replaced; "
            "name the target last"
        )
    make = functools.partial(Average, weights=None if weights is None else _numbers(weights))
    write(make, "averaging", source, target, {"sources": list(map(shown, source))}, **flags)


def _continues_series(source: Path, target: Path) -> bool:
    """`average step-*.pt`, with the target forgotten, must not overwrite the last step."""
    first, second = (re.sub(r"[0-9]+", "0", shown(path)) for path in (source, target))
    return first == second and shown(source) != shown(target) and locate(target).kind() is not None


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise click.UsageError("--weights takes numbers with commas, such as 0.3,0.7") from None
