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
from harness.summary import headlines, summarise
from harness.table import render, table_of


def find_rows() -> list[Row]:
    for module in sorted(Path(__file__).with_name("rows").glob("[!_]*.py")):
        importlib.import_module(f"rows.{module.stem}")
    return list(ROWS.values())


def matches(row: Row, pattern: str) -> bool:
    return row.area == pattern or fnmatch(row.name, pattern)


def run_here(row: Row, runs: int, output: Path) -> None:
    """Adds each result to `output` as a line of JSON, so that a later failure keeps it."""
    with output.open("w") as lines:
        for result in measure(row, runs):
            print(json.dumps(result), file=lines, flush=True)


def run_apart(row: Row, runs: int) -> tuple[list[Result], int]:
    """The row's results, and the exit status of the process that measured them.

    Each row has its own process, since what earlier rows leave in the heap changes later times.
    """
    print(f"measuring {row.name}", file=sys.stderr)
    with scratch_directory() as directory:
        (output := directory / "results.jsonl").touch()
        command = [sys.executable, __file__, f"--runs={runs}", f"--output={output}"]
        done = subprocess.run([*command, f"--here={row.name}"], env=os.environ | row.env)
        *whole_lines, _ = output.read_text().split("\n")
        return list(map(json.loads, whole_lines)), done.returncode


def run_all(rows: list[Row], runs: int, output: Path | None) -> tuple[list[Result], list[str]]:
    """Shows and records each row as it finishes. Gives the results, and a line for each failure."""
    results, failures = [], []
    for row in rows:
        try:
            measured, status = run_apart(row, runs)
        except KeyboardInterrupt:
            failures.append(f"the run was stopped during {row.name}")
            break
        results += measured
        if output:
            (unfinished := output.with_name(output.name + ".new")).write_text(as_json(results))
            unfinished.replace(output)
        if measured:
            print(table_of(measured), end="\n\n", file=sys.stderr)
        if status:
            failures.append(f"{row.name} failed with exit status {status}")
            print(failures[-1], file=sys.stderr)
    return results, failures


def as_json(results: list[Result]) -> str:
    return json.dumps(results, indent=1)


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure tensorkeep beside its peers.")
    parser.add_argument("rows", nargs="*", help="row names, patterns such as 'cast*', or areas")
    parser.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    parser.add_argument("--runs", type=int, default=7, help="alternating runs (default: 7)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--output", type=Path, help="also keep the JSON in this file, row by row")
    parser.add_argument("--chart", type=Path, help="also print and draw the manual's summary")
    parser.add_argument("--check", action="store_true", help="fail if a 'must' is missed")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    rows = find_rows()
    if options.here:
        run_here(ROWS[options.here], options.runs, options.output)
        return 0
    for pattern in options.rows:
        if not any(matches(row, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}; see --list")
    rows = [row for row in rows if any(matches(row, p) for p in options.rows or ["*"])]
    if options.list:
        print("\n".join(f"{row.area}: {row.name}" for row in rows))
        return 0

    results, failures = run_all(rows, options.runs, options.output)
    print(as_json(results) if options.json else render(results))
    if options.chart and headlines(results):
        print(f"\n{summarise(results)}", file=sys.stderr)
        draw(results, options.chart)
    for failure in failures:
        print(failure, file=sys.stderr)
    has_missed = any(result["verdict"] == MISSED for result in results)
    return int(bool(failures) or (options.check and has_missed))


if __name__ == "__main__":
    sys.exit(main())
