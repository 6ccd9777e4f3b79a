"""Draws the ratios of the summary."""

from collections.abc import Sequence
from pathlib import Path

from .measure import Result
from .summary import headlines, times_as_fast


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    races = dict(sorted(headlines(results).items(), key=lambda item: item[1]["ratio"]))
    labels = [f"{title}  (vs {race['peer']['name']})" for title, race in races.items()]
    ratios = [race["ratio"] for race in races.values()]

    figure = Figure(figsize=(10, 0.8 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fbb" if ratio >= 1 else "#c8452d" for ratio in ratios]
    bars = axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, list(map(times_as_fast, races.values())), padding=3, size=8)
    axes.set_yticks(range(len(ratios)), labels, size=8)
    axes.set(xscale="log", xlabel="times faster than the fastest peer (best against best)")
    axes.set(xlim=(min(*ratios, 1) / 2.5, max(ratios) * 3), ylim=(-1, len(ratios)))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
