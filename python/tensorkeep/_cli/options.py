"""The options that several commands take."""

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
MOVED_BASE = "Where the base of SOURCE is, if SOURCE is a delta and that has moved."
moved_base_option = click.option("--base", metavar="PATH", help=MOVED_BASE)
