"""The subcommands."""

from __future__ import annotations

import time
from typing import Any

import click

import tensorkeep as tk
from tensorkeep._cli.display import echo_json, finite, progress_bar, size
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.outline import outline
from tensorkeep._cli.storage import storage_options
from tensorkeep._errors import printable
from tensorkeep._operations.diff import FolderDiff, compare
from tensorkeep._operations.folders import left_out_of
from tensorkeep._operations.formats import WRITABLE
from tensorkeep._operations.locations import Path, locate, shown
from tensorkeep._operations.verify import FolderReport
from tensorkeep.transforms import Encrypt, FloatPack

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
# These would otherwise get a torch zip under a misleading name.
_FOREIGN_SUFFIXES = (".gguf", ".h5", ".npy", ".npz", ".onnx", ".safetensor", ".gz", ".zst")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_MOVED_BASE = "Where the base of SOURCE is, if SOURCE is a delta and that has moved."
moved_base_option = click.option("--base", metavar="PATH", help=_MOVED_BASE)


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tk.__version__, message="tensorkeep %(version)s")
@click.pass_context
def tensorkeep(context: click.Context) -> None:
    """Convert, inspect, verify and compare checkpoints, without running their code."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@tensorkeep.command()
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
@click.option("--source-base", metavar="PATH", help=_MOVED_BASE)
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


def _if_any(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


@tensorkeep.command()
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


@tensorkeep.command()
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


@tensorkeep.command()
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
