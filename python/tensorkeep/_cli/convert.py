"""`tensorkeep convert`."""

from __future__ import annotations

import time
from typing import Any

import click

import tensorkeep as tk
from tensorkeep._cli.display import echo_json, progress_bar, size
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import MOVED_BASE, json_option
from tensorkeep._cli.storage import storage_options
from tensorkeep._errors import printable
from tensorkeep._operations.formats import WRITABLE
from tensorkeep._operations.locations import Path, locate, shown
from tensorkeep.transforms import Encrypt, FloatPack

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
# These would otherwise get a torch zip under a misleading name.
_FOREIGN_SUFFIXES = (".gguf", ".h5", ".npy", ".npz", ".onnx", ".safetensor", ".gz", ".zst")


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--dtype", metavar="NAME", help="Cast floating-point tensors, e.g. to bfloat16.")
@click.option(
    "--select",
    metavar="PATTERN",
    multiple=True,
    help="Keep only tensors whose dotted name matches this glob, or lies under it. Repeatable.",
)
@click.option("--drop-non-tensors", is_flag=True, help="Keep only tensors, under dotted names.")
@click.option("--max-shard-size", metavar="SIZE", help="Write shards and an index, e.g. 5GB.")
@click.option("--format", type=click.Choice(WRITABLE), help="Override the target's suffix.")
@click.option("--durable/--no-durable", default=True, help="Wait for the disk (the default).")
@click.option("--compress", is_flag=True, help="Compress a .tk target, losslessly.")
@click.option("--encrypt", is_flag=True, help="Encrypt a .tk target with the key.")
@click.option("--base", metavar="PATH", help="Write a .tk delta against this checkpoint.")
@click.option("--source-base", metavar="PATH", help=MOVED_BASE)
@json_option
@key_options
@storage_options("source", "target", bases=("source_base", "base"))
def convert(
    source: Path,
    target: Path,
    select: tuple[str, ...],
    compress: bool,
    encrypt: bool,
    key: bytes | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Rewrite SOURCE as TARGET, streaming.

    TARGET's suffix picks the format: .safetensors, .tk, or otherwise torch's zip. It is replaced
    whole or not at all. The key opens an encrypted SOURCE; TARGET is encrypted only with --encrypt.
    """
    if options["format"] is None and shown(target).lower().endswith(_FOREIGN_SUFFIXES):
        raise click.UsageError(
            f"cannot write the format that {shown(target)} names; pick one with --format"
        )
    options["dtype"] = _DTYPE_ALIASES.get(options["dtype"], options["dtype"])
    transforms: list[Any] = [FloatPack()] if compress else []
    if encrypt:
        if key is None:
            raise click.UsageError("--encrypt needs --key-file or --key-env")
        transforms.append(Encrypt(key))
        key = key if _needs_key(source, options["source_base"]) else None
    options.update(key=key, transforms=transforms)
    started = time.perf_counter()
    with progress_bar("converting") as progress:
        tk.convert(source, target, select=select or None, _progress=progress, **options)
    seconds = time.perf_counter() - started
    is_encoded_file = (transforms or options["base"]) and locate(target).kind() == "file"
    written = (locate(target).size() or 0) if is_encoded_file else progress.done
    if as_json:
        echo_json(
            {"source": shown(source), "target": shown(target), "bytes": written, "seconds": seconds}
        )
    else:
        amount = size(progress.done) + (f" as {size(written)}" if is_encoded_file else "")
        click.echo(f"wrote {printable(shown(target))}: {amount} in {seconds:.2f} s", err=True)


def _needs_key(source: Path, base: Path | None) -> bool:
    try:
        tk.open(source, base=base).close()
    except tk.DecryptionKeyError:
        return True
    return False
