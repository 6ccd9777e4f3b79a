"""`tensorkeep convert`."""

from __future__ import annotations

from typing import Any

import click

from tensorkeep._cli.storage import storage_options
from tensorkeep._cli.writing import write, writing_options
from tensorkeep._operations.conversion import Conversion
from tensorkeep._operations.locations import Path, shown

_EXAMPLES = """\b
Examples:
  tensorkeep convert model.pt model.safetensors --dtype bfloat16
  tensorkeep convert last.ckpt model.safetensors --prefix state_dict
  tensorkeep convert ddp.pt model.pt --rename '^module\\.=' --dry-run
  tensorkeep convert hf-model/ small/ --dtype bfloat16 --keep-dtype '*norm*'
"""


@click.command(epilog=_EXAMPLES)
@click.argument("source")
@click.argument("target")
@writing_options
@storage_options("source", "target", bases=("source_base", "base"))
def convert(source: Path, target: Path, **flags: Any) -> None:
    """Rewrite SOURCE as TARGET, streaming.

    TARGET's suffix picks the format: .safetensors, .tk, or otherwise torch's zip. It is replaced
    whole or not at all. A TARGET that ends in a slash is a folder, which also gets the config and
    tokenizer of a Hugging Face folder.

    The key opens an encrypted SOURCE; TARGET is encrypted only with --encrypt.
    """
    write(Conversion, "converting", [source], target, {"source": shown(source)}, **flags)
