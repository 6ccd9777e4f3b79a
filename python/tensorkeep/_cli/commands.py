"""The group of subcommands."""

import click

import tensorkeep as tk
from tensorkeep._cli.average import average
from tensorkeep._cli.convert import convert
from tensorkeep._cli.diff import diff
from tensorkeep._cli.inspect import inspect
from tensorkeep._cli.verify import verify


@click.group(
    commands=[average, convert, diff, inspect, verify],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(tk.__version__, message="tensorkeep %(version)s")
@click.pass_context
def tensorkeep(context: click.Context) -> None:
    """Convert, average, inspect, verify and compare checkpoints, without running their code."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())
