"""Speedups over Inductor as a picture: a panel for each group, mode and thread count."""

from matplotlib.figure import Figure

from bench.results import grouped, heading, ratio

STYLES = {
    "eqsat": ("#0b62d6", "o"),
    "reference": ("#1a9850", "D"),
    "onnxruntime": ("#e08214", "s"),
    "openvino": ("#b2182b", "P"),
    "inductor-passes": ("#8073ac", "^"),
    "eager": ("#888888", "x"),
}
TICKS = [0.125, 0.25, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 40]


def draw(rows, path):
    rows = [row for row in rows if row["peer"] in STYLES and ratio(row, "inductor")]
    panels = grouped(rows, "group", "mode", "threads")
    if not panels:
        return
    heights = [len(grouped(members, "case")) + 1 for members in panels.values()]
    figure = Figure(figsize=(8, 0.8 + 0.3 * sum(heights) + 0.6 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    legend = {}
    for ax, (key, members) in zip(axes, panels.items()):
        cases = [case for (case,) in grouped(members, "case")]
        ax.set_xscale("log")
        ax.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
        ax.minorticks_off()
        ax.axvline(1, color="black", linewidth=0.8)
        ends = [1]
        for row in members:
            x, (color, marker) = ratio(row, "inductor"), STYLES[row["peer"]]
            y = cases.index(row["case"]) + (list(STYLES).index(row["peer"]) - 2) * 0.1
            ax.hlines(y, x["low"], x["high"], color=color)
            legend[row["peer"]] = ax.scatter(x["median"], y, color=color, marker=marker, zorder=3)
            ends += [x["low"], x["high"]]
        ax.set_yticks(range(len(cases)), cases)
        ax.set(xlim=(min(ends) / 1.15, max(ends) * 1.15), ylim=(len(cases) - 0.4, -0.6))
        ax.set_title(heading(*key), loc="left", fontsize=10)
        ax.grid(alpha=0.25)
    axes[-1].set_xlabel("speed relative to stock Inductor (median and quartiles)")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=130)
