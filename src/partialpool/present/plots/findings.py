"""Pictures of diagnoses: the funnel, checks, sensitivity and studies."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtri

from partialpool.analysis.findings import Diagnosis
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.backtest import backtest
from partialpool.present.plots.density import contours, funnel_mesh
from partialpool.present.plots.style import (
    ACCENT,
    FAINT,
    INK,
    MARKERS,
    POOLED,
    RAW,
    SERIES,
    canvas,
    entitle,
    few_ticks,
    figure_of,
    grid_for,
    headline,
    label,
    legend,
    spaced,
    wrapped,
)

_DOTS = 1500


def funnel(diagnosis: Diagnosis, ax: Axes | None) -> Figure:
    detail = diagnosis.detail
    x = detail.exact.values
    y = np.log10(detail.exact.scales)
    box = tuple(np.quantile(x, [0.005, 0.995])), tuple(np.quantile(y, [0.003, 0.999]))
    mesh = funnel_mesh(x, y, *box[1])
    with canvas(ax, 4, 1, 3, sharex=True, sharey=True) as axes:
        for panel, (form, trace), row in zip(
            axes, detail.traces.items(), diagnosis.table.to_dicts(), strict=True
        ):
            contours(panel, mesh, RAW)
            shown = spaced(len(trace.scales), _DOTS)
            diverging = trace.diverging
            panel.plot(
                trace.values[shown],
                np.log10(trace.scales[shown]),
                "o",
                color=POOLED,
                ms=1.3,
                mew=0,
                label="draws",
            )
            panel.plot(
                trace.values[diverging],
                np.log10(trace.scales[diverging]),
                "x",
                color=ACCENT,
                ms=4,
                label="divergences",
            )
            panel.axhline(
                np.log10(detail.neck),
                color=INK,
                lw=0.8,
                ls="--",
                label=f"the neck, exact share {row['exact_share']:.1%}",
            )
            entitle(panel, f"{form}\n{row['neck_share']:.1%} in the neck", 9)
            panel.set(xlim=box[0], ylim=box[1], xlabel=f"group {label(detail.group, 16)}")
            few_ticks(panel)
        axes[0].fill([], [], color=RAW, alpha=0.4, label="exact density")
        title = (
            "The funnel of MCMC. For a funnel plot of studies or hospitals, see plot.precision()"
        )
        headline(axes, title, own_figure=ax is None)
        axes[0].set_ylabel(f"log₁₀ {label(detail.parameter, 34)}")
        legend(axes, own_figure=ax is None)
    return figure_of(axes)


def _against_normal(ax: Axes, values: Floats, colour: str, name: str) -> None:
    """The middle is thinned; the tails are shown whole."""
    ordered = np.sort(values)
    n = len(values)
    kept = np.unique([*spaced(n, 300), *range(min(n, 50)), *range(max(n - 50, 0), n)])
    ax.plot(
        ndtri((kept + 0.5) / n),
        ordered[kept],
        "o",
        color=colour,
        ms=3.5 if n < 60 else 2,
        label=label(name, 22),
    )


def _sound_band(ax: Axes, n: int) -> None:
    """Where n ordered normal values all lie, about 19 times in 20."""
    k = np.unique([*spaced(n, 100), *range(min(n, 30)), *range(max(n - 30, 0), n)])
    tail = 0.025 / (1 + np.log(n) ** 2)  # of each ordered value
    ends = (ndtri(betaincinv(k + 1, n - k, chance)) for chance in (tail, 1 - tail))
    ax.fill_between(ndtri((k + 0.5) / n), *ends, color=FAINT, lw=0, zorder=0)


def checks(diagnosis: Diagnosis, ax: Axes | None) -> Figure:
    detail = diagnosis.detail
    curved = [
        name.removeprefix("curvature in ")
        for name in diagnosis.flagged
        if name.startswith("curvature in ")
    ]
    along = next(
        (
            (v.text, x)
            for v, x in detail.rows.variables.items()
            if getattr(v, "text", None) in curved
        ),
        None,
    )
    name, x = along or ("fitted value", detail.fitted)
    with canvas(ax, 3.5, 1, 2 + bool(detail.scores)) as axes:
        order = np.argsort(x, kind="stable")
        shown = order[spaced(len(x), _DOTS)]
        axes[0].axhline(0, color=INK, lw=0.8, ls="--")
        axes[0].plot(
            x[shown],
            detail.residuals[shown],
            "o",
            color=POOLED,
            ms=3.5 if len(x) < 60 else 2,
            mew=0,
            alpha=1 if len(x) < 300 else 0.5,
        )
        if len(x) >= 60:
            bins = np.array_split(order, min(12, len(x) // 20))
            axes[0].plot(
                [x[b].mean() for b in bins],
                [detail.residuals[b].mean() for b in bins],
                color=ACCENT,
                lw=1.6,
            )
        entitle(axes[0], "Any pattern?")
        axes[0].set(xlabel=label(name, 24), ylabel="residual, in SDs")
        few_ticks(axes[0], 3)
        _against_normal(axes[1], detail.residuals, POOLED, "rows")
        _sound_band(axes[1], len(detail.residuals))
        for i, (term, scores) in enumerate(list(detail.scores.items())[: len(SERIES)]):
            _sound_band(axes[2], len(scores))
            _against_normal(axes[2], scores, SERIES[i], term)
        for panel, title, what in zip(
            axes[1:],
            ("Wild rows?", "Wild groups?"),
            ("residual", "distance from the rest"),
            strict=False,
        ):
            panel.axline((0, 0), slope=1, color=INK, lw=0.8, ls="--")
            entitle(panel, title)
            panel.set(xlabel="expected of a normal", ylabel=f"{what}, in SDs")
        if len(detail.scores) > 1:
            axes[2].legend(frameon=False, fontsize=7.5, handletextpad=0, loc="upper left")
        headline(axes, "Residuals at one draw from the fit", own_figure=ax is None)
    return figure_of(axes)


def sensitivity(diagnosis: Diagnosis, ax: Axes | None) -> Figure:
    """The quantities of each kind that move most."""
    table = diagnosis.table.filter(pl.col("upper") > pl.col("lower"))
    moved = (
        table.group_by("kind", "quantity", maintain_order=True)
        .agg(pl.max("shift"))
        .sort("shift", descending=True, maintain_order=True)
    )
    names = [
        n
        for kind in ("scale", "coefficient", "group")
        for n in moved.filter(kind=kind)["quantity"].head(2)
    ]
    rows, columns = grid_for(len(names))
    priors = table["prior"].unique(maintain_order=True)
    with canvas(ax, 0.3 + rows * (0.9 + 0.24 * len(priors)), rows, columns, sharey=True) as axes:
        for panel, name in zip(axes, names, strict=False):
            by_prior = table.filter(quantity=name)
            y = [priors.to_list().index(prior) for prior in by_prior["prior"]]
            colours = [POOLED if place else INK for place in y]
            panel.hlines(y, by_prior["lower"], by_prior["upper"], color=colours, lw=1.5)
            panel.scatter(by_prior["median"], y, c=colours, s=18, zorder=3)
            panel.set_yticks(range(len(priors)), [label(prior, 26) for prior in priors])
            panel.set_ylim(len(priors) - 0.4, -0.6)
            entitle(panel, wrapped(label(name, 48), 24), 9)
            panel.tick_params(axis="y", length=0)
            panel.tick_params(axis="x", labelsize=8)
            few_ticks(panel, 3)
        for panel in axes[len(names) :]:
            panel.set_visible(False)
    return figure_of(axes)


def study(diagnosis: Diagnosis, ax: Axes | None) -> Figure:
    of_groups = diagnosis.table.filter(diagnosis.table["power"].is_null())
    table = of_groups if len(of_groups) else diagnosis.table
    by = None if table.columns[2] == "method" else table.columns[2]
    terms = list(table.partition_by("factor", "term", as_dict=True).items())[:4]
    with canvas(ax, 0.7 + 2.6 * len(terms), len(terms), 2) as axes:
        for i, ((factor, term), term_rows) in enumerate(terms):
            methods = term_rows.partition_by("method", as_dict=True)
            kinds = (
                [
                    label(kind or "all groups", 14)
                    for kind in term_rows[by].unique(maintain_order=True)
                ]
                if by
                else ["all groups"]
            )
            for panel, measure, unit in zip(
                axes[2 * i :], ("coverage", "rmse"), (100, 1), strict=False
            ):
                for m, ((method,), rows) in enumerate(methods.items()):
                    x = np.arange(len(kinds)) + 0.15 * (m - 1.5)
                    colour = (RAW, SERIES[2], ACCENT, POOLED)[m]
                    y, error = (
                        unit * rows[name].cast(pl.Float64).to_numpy()
                        for name in (measure, f"{measure}_error")
                    )
                    panel.errorbar(
                        x, y, 2 * error, fmt=MARKERS[m], color=colour, ms=5, lw=1.2, label=method
                    )
                panel.set_xticks(range(len(kinds)), kinds, rotation=45 if len(kinds) > 4 else 0)
                panel.set(
                    xlim=(-0.6, len(kinds) - 0.4),
                    ylim=(0, 102 if unit > 1 else None),
                    xlabel=label(by or ""),
                )
            axes[2 * i].axhline(100 * diagnosis.detail, color=INK, lw=0.8, ls="--")
            entitle(axes[2 * i], f"Coverage of {label(f'{term}|{factor}', 24)}")
            axes[2 * i].set(ylabel="% of intervals")
            entitle(axes[2 * i + 1], "Error")
            axes[2 * i + 1].set(ylabel="RMSE")
        legend(axes, own_figure=ax is None)
    return figure_of(axes)


PICTURES = {picture.__name__: picture for picture in (backtest, funnel, checks, sensitivity, study)}
