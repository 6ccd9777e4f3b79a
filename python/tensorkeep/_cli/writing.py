"""What `convert` and `average` share: their options, their run and its report."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import click

import tensorkeep as tk
from tensorkeep._cli.display import echo_json, progress_bar, size, warnings_as_lines
from tensorkeep._cli.keys import key_options
from tensorkeep._cli.options import MOVED_BASE, json_option
from tensorkeep._errors import printable
from tensorkeep._operations.conversion import Conversion, Preview
from tensorkeep._operations.formats import WRITABLE, by_suffix
from tensorkeep._operations.locations import Path, locate, shown
from tensorkeep._operations.numpy_files import NumpyFile
from tensorkeep.transforms import Encrypt, FloatPack

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
# These would otherwise get a torch zip under a misleading name.
_FOREIGN_SUFFIXES = (".gguf", ".h5", ".onnx", ".safetensor", ".gz", ".zst")


def _patterns(flag: str, does: str) -> Any:
    return click.option(flag, metavar="PATTERN", multiple=True, help=f"{does} Repeatable.")


_OPTIONS = [
    click.option("--prefix", metavar="NAME", default="", help="Take this part, and drop its name."),
    _patterns(
        "--select", "Keep only tensors whose dotted name matches this glob, or lies under it."
    ),
    _patterns("--exclude", "Leave out the tensors that match, as for --select."),
    click.option(
        "--rename",
        metavar="REGEX=TEXT",
        multiple=True,
        help="Replace what the regular expression matches in each name. Repeatable.",
    ),
    click.option("--dtype", metavar="NAME", help="Cast floating-point tensors, e.g. to bfloat16."),
    _patterns("--keep-dtype", "Do not cast the tensors that match, as for --select."),
    click.option("--drop-non-tensors", is_flag=True, help="Keep only tensors, under dotted names."),
    click.option("--dry-run", is_flag=True, help="Show the names, and write nothing."),
    click.option("--max-shard-size", metavar="SIZE", help="Write shards and an index, e.g. 5GB."),
    click.option("--format", type=click.Choice(WRITABLE), help="Override the target's suffix."),
    click.option("--durable/--no-durable", default=True, help="Wait for the disk (the default)."),
    click.option("--compress", is_flag=True, help="Compress a .tk target, losslessly."),
    click.option("--encrypt", is_flag=True, help="Encrypt a .tk target with the key."),
    click.option("--base", metavar="PATH", help="Write a .tk delta against this checkpoint."),
    click.option("--source-base", metavar="PATH", help=MOVED_BASE),
    json_option,
    key_options,
]


def writing_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def write(
    make: Callable[..., Conversion],
    label: str,
    sources: Sequence[Path],
    target: Path,
    facts: dict[str, Any],
    *,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """`facts` is what the JSON says of the sources."""
    options = _options_from(sources, target, **flags)
    facts = facts | {"target": shown(target)}
    started = time.perf_counter()
    with warnings_as_lines():
        conversion = make(sources, target, **options)
        if dry_run:
            return _show(conversion.preview(), facts, as_json)
        with progress_bar(label) as progress:
            conversion.run(progress)
    seconds = time.perf_counter() - started
    is_encoded_file = (options["transforms"] or options["base"]) and locate(target).kind() == "file"
    written = (locate(target).size() or 0) if is_encoded_file else progress.done
    if as_json:
        echo_json(facts | {"bytes": written, "seconds": seconds})
    else:
        amount = size(progress.done) + (f" as {size(written)}" if is_encoded_file else "")
        click.echo(f"wrote {printable(shown(target))}: {amount} in {seconds:.2f} s", err=True)


def _options_from(
    sources: Sequence[Path], target: Path, *, compress: bool, encrypt: bool, **options: Any
) -> dict[str, Any]:
    name = shown(target).lower()
    if numpy_file := NumpyFile.of(name, options["format"]):
        # What NumPy cannot hold is then an error, not a torch zip under a misleading name.
        options["format"] = numpy_file.format
    is_foreign = name.endswith(_FOREIGN_SUFFIXES) or by_suffix(name) not in (None, *WRITABLE)
    if options["format"] is None and is_foreign:
        raise click.UsageError(
            f"cannot write the format that {shown(target)} names; pick one with --format"
        )
    options["dtype"] = _DTYPE_ALIASES.get(options["dtype"], options["dtype"])
    options["select"] = options["select"] or None
    options["rename"] = list(map(_rule, options["rename"]))
    options["transforms"] = [FloatPack()] if compress else []
    if encrypt:
        if options["key"] is None:
            raise click.UsageError("--encrypt needs --key-file or --key-env")
        options["transforms"].append(Encrypt(options["key"]))
        if not any(_needs_key(source, options["source_base"]) for source in sources):
            options["key"] = None
    return options


def _rule(text: str) -> tuple[str, str]:
    """The last `=` divides it, since a regular expression may have one of its own."""
    pattern, divider, replacement = text.rpartition("=")
    if not divider:
        raise click.UsageError(r"--rename takes REGEX=TEXT, such as '^module\.='")
    return pattern, replacement


def _needs_key(source: Path, base: Path | None) -> bool:
    try:
        tk.open(source, base=base).close()
    except tk.DecryptionKeyError:
        return True
    return False


def _show(preview: Preview, facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        tensors = [tensor._asdict() for tensor in preview.tensors]
        return echo_json(
            facts | {"dry_run": True, "tensors": tensors, "copied": preview.companions}
        )
    for old, new, dtype, shape in preview.tensors:
        names = new if old == new else f"{old} -> {new}"
        click.echo(f"{printable(names)}: {dtype} {'' if shape is None else list(shape)}".rstrip())
    for name in preview.companions:
        click.echo(f"copy {printable(name)}")
    count = f"{len(preview.tensors)} tensor{'s' * (len(preview.tensors) != 1)}"
    click.echo(f"would write {count} to {printable(facts['target'])}", err=True)
