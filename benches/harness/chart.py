"""Draws each race's ratio to its fastest peer."""

from collections.abc import Sequence
from pathlib import Path

from .measure import Result


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    races: dict[tuple[str, str], Result] = {}
    for result in sorted((r for r in results if "ratio" in r), key=lambda r: r["ratio"]):
        races.setdefault((result["row"], result["label"]), result)
    labels = [f"{race['label']}  (vs {race['peer']['name']})" for race in races.values()]
    ratios = [race["ratio"] for race in races.values()]

    figure = Figure(figsize=(10, 0.8 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fbb" if ratio >= 1 else "#c8452d" for ratio in ratios]
    bars = axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(
        bars, [f"{ratio:,.{2 if ratio < 10 else 0}f}x" for ratio in ratios], padding=3, size=8
    )
    axes.set_yticks(range(len(ratios)), labels, size=8)
    axes.set(xscale="log", xlabel="times faster than the fastest peer (best against best)")
    axes.set(xlim=(min(*ratios, 1) / 2.5, max(ratios) * 3), ylim=(-1, len(ratios)))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
