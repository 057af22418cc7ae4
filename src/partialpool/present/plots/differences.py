"""Each group's own difference between two levels of a predictor."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from partialpool.present.plots.style import (
    INK,
    POOLED,
    RAW,
    canvas,
    entitle,
    figure_of,
    label,
    legend,
    showing,
)
from partialpool.present.text import ends

_MOST = 40  # groups, from both ends


def differences(table: pl.DataFrame, kind: str, unit: str, level: float) -> Figure:
    shown = ends(table.sort("median", descending=True), _MOST)
    lower, median, upper = shown.select("lower", "median", "upper").to_numpy().T
    clear = (lower > 0) | (upper < 0)
    y = np.arange(len(shown))
    with canvas(None, 1.7 + 0.22 * len(shown)) as axes:
        (main,) = axes
        main.axvline(0, color=INK, lw=0.8, ls="--")
        for rows, colour, face, name in (
            (clear, POOLED, POOLED, "clear"),
            (~clear, RAW, "white", "not clear"),
        ):
            if rows.any():
                main.hlines(y[rows], lower[rows], upper[rows], color=colour, lw=1.5)
                main.plot(median[rows], y[rows], "o", color=colour, mfc=face, ms=4.5, label=name)
        main.set_yticks(y, [label(group, 24) for group in shown["group"]], fontsize=9)
        main.tick_params(axis="y", length=0)
        compared = f"{label(table['level'][0], 20)} minus {label(table['base'][0], 20)}"
        main.set(ylim=(len(y) - 0.3, -0.7), xlabel=compared + unit)
        title = f"Each {label(kind, 30)}, with its {100 * level:g}% interval"
        entitle(main, title + showing(len(shown), len(table)))
        legend(axes, own_figure=True)
    return figure_of(axes)
