"""Shows results as a Markdown table."""

from collections.abc import Sequence

from .measure import Result

HEADINGS = ("Row", "Work", "tensorkeep", "Peer", "Floor", "Ratio", "Must", "Goal", "Verdict")


def render(results: Sequence[Result]) -> str:
    legend = "Times are best (median). The ratio is the peer's best over ours."
    return f"{table_of(results)}\n\n{legend}"


def table_of(results: Sequence[Result]) -> str:
    return markdown([HEADINGS, *(_race(r) if "ratio" in r else _figure(r) for r in results)])


def markdown(lines: list[tuple[str, ...]]) -> str:
    """The first line has the headings."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _race(result: Result) -> tuple[str, ...]:
    def times(summary: Result) -> str:
        text = f"{_number(summary['best'] * 1e3)} ({_number(summary['median'] * 1e3)}) ms"
        if result["amount"] is not None:
            text += f", {_number(result['amount'] / summary['best'])} {result['unit']}/s"
        return text

    allowance = f" + {result['allowance'] * 1e3:g} ms" if result["allowance"] else ""
    return (
        result["row"],
        result["label"],
        times(result["ours"]),
        f"{result['peer']['name']} {times(result['peer'])}",
        times(result["floor"]) if result["floor"] else "",
        f"{_number(result['ratio'])}x",
        "" if result["must"] is None else f"{result['must']:g}x{allowance}",
        "" if result["goal"] is None else f"{result['goal']:g}x",
        result["verdict"],
    )


def _figure(result: Result) -> tuple[str, ...]:
    def bound(value: float | None) -> str:
        return "" if value is None else f"{'>=' if result['higher_is_better'] else '<='} {value:g}"

    value = f"{_number(result['value'], digits=4)} {result['unit']}".rstrip()
    must, goal = bound(result["must"]), bound(result["goal"])
    return (result["row"], result["label"], value, "", "", "", must, goal, result["verdict"])


def _number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:#.{digits}g}"
