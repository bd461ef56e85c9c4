"""The throughput ratios as a picture."""

import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

from .bench import LABELS

COLOURS = {"recipe": "#999999", "redis": "#D55E00", "postgres": "#0072B2", "sqlite": "#009E73"}


def draw(ratios, path):
    """`ratios`: for each kind of work and each variant, the ratio of every round."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    variants = list(next(iter(ratios.values())))
    width = 0.8 / len(variants)
    for place, variant in enumerate(variants):
        rounds = [work[variant] for work in ratios.values()]
        medians = [statistics.median(values) for values in rounds]
        below = [median - min(values) for median, values in zip(medians, rounds, strict=True)]
        above = [max(values) - median for median, values in zip(medians, rounds, strict=True)]
        centres = [group - 0.4 + (place + 0.5) * width for group in range(len(rounds))]
        bars = axes.bar(
            centres, medians, width * 0.9, yerr=[below, above], color=COLOURS[variant], label=LABELS[variant]
        )
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(ratios)), [work.replace(", ", "\n") for work in ratios])
    axes.set_ylabel("Throughput (plain Dramatiq = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(variants), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fence"}):
        figure.savefig(path, metadata={"Date": None})
