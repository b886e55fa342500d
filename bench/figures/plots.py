# mypy: disable-error-code="import"
"""Draws the figures that the other parts have saved. Only this module needs more than the standard library."""

from itertools import product
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from pairs import GOAL as SCALING_GOAL
from part import LANES, MEMORIES, OPERATIONS, Options, PartError, Record, size_text

# Text stays text, which keeps the files small, and the same figures give the same file.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "weft", "font.size": 8, "legend.frameon": False}
VERDICT_COLOURS = {"met": "#0072b2", "met by the limit": "#56b4e9", "short": "#d55e00"}
FORCED = ("eager", "direct", "read", "fragments", "packed", "unpacked", "pull", "ring")


def ratios(records: list[Record]) -> Any:
    rows = [row for row in records if row["ratio"] is not None]
    if not rows:
        return None
    figure = Figure(figsize=(7, 1 + 0.22 * len(rows)), layout="constrained")
    axes: Any = figure.subplots()
    for verdict, colour in VERDICT_COLOURS.items():
        bars = {place: row["ratio"] - 1 for place, row in enumerate(rows) if row["verdict"] == verdict}
        if bars:
            axes.barh(list(bars), list(bars.values()), left=1, color=colour, label=verdict)
    axes.plot([row["goal"] for row in rows], range(len(rows)), "k|", markersize=11, markeredgewidth=2, label="goal")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["row"] for row in rows])
    axes.use_sticky_edges = False
    axes.set(xscale="log", xlabel="Weft over UCX; above 1, Weft is ahead", ylim=(len(rows) - 0.4, -0.6))
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.legend(loc="upper right")
    return figure


def draw_series(axes: Any, points: list[Record]) -> None:
    sizes = [point["size"] for point in points]
    axes.plot(sizes, [point["automatic"] for point in points], color="black", linewidth=2, label="automatic")
    for name in points[0]["forced"]:
        speeds = [point["forced"][name]["gb_per_s"] for point in points]
        axes.plot(sizes, speeds, color=f"C{FORCED.index(name)}", linewidth=0.8, label=name)
    limits = {point["size"]: point["limit"] for point in points if point["limit"]}
    axes.plot(list(limits), list(limits.values()), ":", color="grey", label="limit")
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(sizes[::5], [size_text(size) for size in sizes[::5]])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(labelleft=True)
    axes.minorticks_off()
    axes.legend(loc="lower right", fontsize=7, labelspacing=0.2)


def bandwidths(records: list[Record], lane: str) -> Any:
    if not any(point["lane"] == lane for point in records):
        return None
    figure = Figure(figsize=(9, 5), layout="constrained")
    panels: Any = figure.subplots(len(MEMORIES), len(OPERATIONS), sharey=True)
    for axes, (memory, test) in zip(panels.flat, product(MEMORIES, OPERATIONS), strict=True):
        points = [point for point in records if (point["lane"], point["test"], point["memory"]) == (lane, test, memory)]
        if points:
            axes.set_title(f"{lane} {OPERATIONS[test]}, {memory} memory")
            draw_series(axes, points)
        else:
            axes.set_axis_off()
    figure.supxlabel("bytes")
    figure.supylabel("GB/s")
    return figure


def scaling(records: list[Record]) -> Any:
    rows = [row for row in records if "skipped" not in row]
    counts = sorted({row["pairs"] for row in rows})
    if len(counts) < 2:
        return None
    figure = Figure(figsize=(4.5, 3), layout="constrained")
    axes: Any = figure.subplots()
    axes.plot(counts, counts, ":", color="grey", label="linear")
    axes.plot(counts, [SCALING_GOAL * count for count in counts], "--", color="grey", label="goal")
    for test in dict.fromkeys(row["test"] for row in rows):
        own = [row for row in rows if row["test"] == test]
        label = f"8-byte {OPERATIONS[test]}, from {own[0]['m_per_s']:.0f} M/s"
        axes.plot(counts, [row["share"] * row["pairs"] for row in own], "o-", label=label)
    axes.set(xticks=counts, xlabel="pairs of workers", ylabel="rate over that of one pair")
    axes.legend()
    return figure


def draw(options: Options) -> None:
    with matplotlib.rc_context(STYLE):
        figures = {"versus-ucx": ratios(options.load("versus")), "scaling": scaling(options.load("pairs"))}
        figures |= {f"sweep-{lane}": bandwidths(options.load("sweep"), lane) for lane in LANES}
        if not any(figures.values()):
            raise PartError(f"{options.results} has nothing to draw. Run versus, sweep or pairs first.")
        options.plots.mkdir(parents=True, exist_ok=True)
        for name, figure in figures.items():
            file = options.plots / f"{name}.svg"
            if figure:
                figure.savefig(file, metadata={"Date": None})
            print(f"{file}: {'drawn' if figure else 'left alone, for want of figures'}")
