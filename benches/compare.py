"""Measures tensorkeep beside its peers, and prints a table. `harness` explains how to add a row."""

import argparse
import importlib
import json
import os
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

from harness import scratch_directory
from harness.chart import draw
from harness.measure import MISSED, Result, measure
from harness.rows import ROWS, Row
from harness.table import render


def find_rows() -> list[Row]:
    for module in sorted(Path(__file__).with_name("rows").glob("[!_]*.py")):
        importlib.import_module(f"rows.{module.stem}")
    return list(ROWS.values())


def matches(row: Row, pattern: str) -> bool:
    return row.area == pattern or fnmatch(row.name, pattern)


def run_apart(row: Row, runs: int) -> list[Result]:
    """In a process of its own, since what earlier rows leave in the heap changes later times."""
    print(f"measuring {row.name}", file=sys.stderr)
    with scratch_directory() as directory:
        output = directory / "results.json"
        command = [sys.executable, __file__, f"--runs={runs}", f"--output={output}"]
        subprocess.run([*command, f"--here={row.name}"], env=os.environ | row.env, check=True)
        return json.loads(output.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure tensorkeep beside its peers.")
    parser.add_argument("rows", nargs="*", help="row names, patterns such as 'cast*', or areas")
    parser.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    parser.add_argument("--runs", type=int, default=7, help="alternating runs (default: 7)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--output", type=Path, help="also write the JSON to this file")
    parser.add_argument("--chart", type=Path, help="also draw the ratios into this image")
    parser.add_argument("--check", action="store_true", help="fail if a 'must' is missed")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    rows = find_rows()
    if options.here:
        options.output.write_text(json.dumps(list(measure(ROWS[options.here], options.runs))))
        return 0
    for pattern in options.rows:
        if not any(matches(row, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}; see --list")
    rows = [row for row in rows if any(matches(row, p) for p in options.rows or ["*"])]
    if options.list:
        print("\n".join(f"{row.area}: {row.name}" for row in rows))
        return 0

    results = [result for row in rows for result in run_apart(row, options.runs)]
    if options.output:
        options.output.write_text(json.dumps(results, indent=1))
    if options.chart:
        draw(results, options.chart)
    print(json.dumps(results, indent=1) if options.json else render(results))
    return int(options.check and any(result["verdict"] == MISSED for result in results))


if __name__ == "__main__":
    sys.exit(main())
