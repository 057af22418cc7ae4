"""A backtest: some groups' forecasts, over the rows that were held back."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.analysis.findings import Diagnosis
from partialpool.present.plots.style import (
    ACCENT,
    INK,
    POOLED,
    RAW,
    canvas,
    figure_of,
    grid_for,
    headline,
    label_panels,
    legend,
    showing,
    spaced,
)

_PANELS = 9
_POINTS = 300


def backtest(diagnosis: Diagnosis, ax: Axes | None) -> Figure:
    """The groups are evenly spaced from the worst forecast to the best."""
    detail = diagnosis.detail
    names = diagnosis.table.sort("rmse", descending=True, nulls_last=True)["group"]
    chosen = names.gather(spaced(len(names), _PANELS))
    rows, columns = grid_for(len(chosen))
    with canvas(ax, 1.4 + 1.7 * rows, rows, columns, sharex=True, sharey=True) as axes:
        for panel, name in zip(axes, chosen, strict=False):
            group_rows = detail.rows.filter(group=name).sort("x")
            group_rows = group_rows[spaced(len(group_rows), _POINTS)]
            later = group_rows.drop_nulls("median")
            panel.axvline(group_rows["cut"][0], color=RAW, lw=0.7, ls=":")
            reach = np.array([later["median"] - later["lower"], later["upper"] - later["median"]])
            forecast = f"forecast, {100 * detail.level:g}% interval"
            panel.errorbar(
                later["x"],
                later["median"],
                reach,
                color=POOLED,
                lw=1,
                elinewidth=3,
                alpha=0.45,
                label=forecast,
            )
            for marked, colour, face, text in (
                (group_rows.filter(pl.col("median").is_null()), RAW, RAW, "fitted"),
                (later.filter("inside"), INK, "white", "held back, inside"),
                (later.filter(~pl.col("inside")), ACCENT, ACCENT, "held back, outside"),
            ):
                panel.plot(
                    marked["x"], marked["y"], "o", color=colour, mfc=face, ms=3, mew=0.8, label=text
                )
        label_panels(axes, columns, chosen.to_list(), detail.x, detail.response)
        title = (
            f"Forecasts of later rows, from the worst to the best{showing(len(chosen), len(names))}"
        )
        headline(axes, title, own_figure=ax is None)
        legend(axes, own_figure=ax is None)
    return figure_of(axes)
