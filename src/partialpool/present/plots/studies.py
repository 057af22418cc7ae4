"""The pictures of a meta-analysis, or of an audit of hospitals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import bdtrik, ndtri, pdtrik

from partialpool.analysis.heterogeneity import between_variance, heterogeneity
from partialpool.analysis.overview import amount_of_data, population_and_new, term_table
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.model.base import Term
from partialpool.numerics.arrays import Floats, Ints
from partialpool.present.plots.groups import axis_names, floats, in_units
from partialpool.present.plots.style import (
    ACCENT,
    FAINT,
    INK,
    POOLED,
    RAW,
    canvas,
    figure_of,
    label,
    legend,
    plain_log,
    showing,
    spaced,
)
from partialpool.present.text import number

_LIMITS = (0.95, "--"), (0.998, ":")
_NAMED, _DOTS = 8, 5000


@dataclass(frozen=True)
class _Line:
    """One of a forest. Only a heading has no ends."""

    name: str
    kind: str = "heading"
    ends: tuple[float, ...] = ()  # the lower end, the estimate and the upper end
    weight: float | None = None
    pooled: tuple[float, ...] = ()


def _subgroups(result: Result, term: Term, by: str | None) -> list[tuple[str, Ints]]:
    data = result.model.data
    own = data.factors[term.factor]
    if by is None:
        return [("", np.arange(len(own)))]
    known: dict[str, tuple[pl.Series, Floats | Ints]] = {
        data.factors[f].name: (data.factors[f].labels, data.linear.codes[f]) for f in own.enclosing
    }
    known |= {
        name: (data.design.levels[name], data.variables[v])
        for v, name in data.design.coding.categorical.items()
        if v in own.constant
    }
    if by not in known:
        raise InputError(
            f"Subgroups need {quoted(by)} in the formula, as a category of whole studies: '... ~ factor({by}) + (1 | {own.name})'."
        )
    labels, codes = known[by]
    return [
        (f"{by}: {name}", np.flatnonzero(codes[own.example] == i)) for i, name in enumerate(labels)
    ]


def _lines(result: Result, term: Term, level: float, by: str | None, order: str) -> list[_Line]:
    model, lines = result.model, []
    alone, pooled = (term_table(result, term, level, pooling) for pooling in ("none", "partial"))
    ends, shrunk = (
        table.select("lower", "estimate", "upper").to_numpy() for table in (alone, pooled)
    )
    weights = 1 / (floats(alone, "sd") ** 2 + between_variance(model, result.posterior.centre))
    weights, names = weights / np.nansum(weights), alone["group"]
    first_rows = np.unique(model.data.linear.codes[term.factor], return_index=True)[1]
    places = {"estimate": ends[:, 1], "data": first_rows, "label": np.arange(len(ends))}[order]

    def summaries(name: str, groups: Ints | None) -> list[_Line]:
        centre, new = population_and_new(result, term, level, groups)
        total = _Line(
            name,
            "mean",
            tuple(centre[2:]),
            float(np.nansum(weights if groups is None else weights[groups])),
        )
        return [total, _Line("a new study", "new", tuple(new[2:]))]

    for heading, groups in _subgroups(result, term, by):
        ordered = groups[np.argsort(places[groups], kind="stable")].tolist()
        studies = [
            _Line(names[j], "study", tuple(ends[j]), weights[j], tuple(shrunk[j])) for j in ordered
        ]
        lines += [_Line(heading), *studies, *summaries("mean", groups)] if by else studies
    varied = bool(model.data.factors[term.factor].constant)
    return [
        *lines,
        _Line(""),
        *summaries("mean of all" + ", as mixed" * varied, None)[: 1 if by else 2],
    ]


def _ratio_axis(ax: Axes) -> None:
    low, high = ax.get_xlim()
    if high / low < 4:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
    else:
        ax.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,), numticks=9)
        )
    ax.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def forest(
    result: Result,
    term: Term,
    level: float,
    by: str | None,
    order: str,
    ratios: bool,
    null: float | None,
    ax: Axes | None,
) -> Figure:
    lines, (groups, value) = _lines(result, term, level, by, order), axis_names(result, term)
    shown: Callable[..., Floats] = np.exp if ratios else np.asarray
    heaviest = max(line.weight or 0 for line in lines if line.kind == "study")
    spread = np.nanmedian([line.ends[2] - line.ends[0] for line in lines if line.ends])
    tau, share = heterogeneity(result, level)["median"][:2]

    def written(x: float) -> str:
        return (f"{x:.2f}" if 0.05 < x < 1000 else f"{x:.2g}") if ratios else number(x, 4 * spread)

    with canvas(ax, 1.6 + 0.235 * len(lines)) as axes:
        (main,) = axes
        main.set_xscale("log" if ratios else "linear")

        def beside(text: str, y: float, points: float, bold: bool) -> None:
            where = (1, y), (points, 0), ("axes fraction", "data"), "offset points"
            main.annotate(
                text,
                *where,
                ha="right",
                va="center",
                fontsize=8.5,
                weight="bold" if bold else None,
                annotation_clip=False,
            )

        cells = [[written(x) for x in shown(line.ends)] for line in lines]
        texts = [f"{own[1]} [{own[0]}, {own[2]}]" if own else "" for own in cells]
        right = 12 + 5.2 * max(20, *map(len, texts))
        beside(f"estimate [{100 * level:g}%]", -1, right, True)
        beside("weight", -1, right + 46, True)
        for y, (line, text) in enumerate(zip(lines, texts, strict=True)):
            beside(text, y, right, line.kind == "mean")
            beside(
                "" if line.weight is None else f"{line.weight:.1%}",
                y,
                right + 46,
                line.kind == "mean",
            )
            x = shown(line.ends)
            if line.kind == "study":
                main.plot(x[::2], [y, y], color=INK, lw=0.9)
                main.plot(
                    x[1], y, "s", color=INK, ms=2 + 6 * ((line.weight or 0) / heaviest) ** 0.5
                )
                main.plot(
                    shown(line.pooled),
                    [y + 0.36] * 3,
                    "o-",
                    color=POOLED,
                    lw=0.8,
                    ms=2.2,
                    markevery=[1],
                )
            elif line.kind == "mean":
                main.fill(x[[0, 1, 2, 1]], y + np.array([0, 0.33, 0, -0.33]), color=INK, lw=0)
            elif line.kind == "new":
                main.plot(x[::2], [y, y], color=ACCENT, lw=2.5, solid_capstyle="butt")
        main.axvline(float(ratios) if null is None else null, color=RAW, lw=0.8, zorder=0)
        main.set_yticks(range(len(lines)), [label(line.name, 28) for line in lines], fontsize=8.5)
        for tick, line in zip(main.get_yticklabels(), lines, strict=True):
            tick.set_fontweight("bold" if line.kind in ("heading", "mean") else "normal")
        main.tick_params(axis="y", length=0)
        main.spines["left"].set_visible(False)
        left = "Residual " * bool(result.model.data.factors[term.factor].constant)
        main.set(
            ylim=(len(lines) - 0.3, -1.5),
            xlabel=f"exp({value}), on a log scale" if ratios else value,
        )
        main.set_title(f"{left}τ = {tau:.2g}, I² = {share:.0%}", fontsize=9)
        if ratios:
            _ratio_axis(main)
        main.plot([], [], "s-", color=INK, lw=0.9, ms=4, label=f"each {groups} alone")
        main.plot([], [], "o-", color=POOLED, lw=0.8, ms=2.2, label="partially pooled")
        legend(axes, ax is None)
    return figure_of(axes)


def _count_limit(bounded: bool, chance: Floats | float, size: Floats, centre: float) -> Floats:
    """A quantile of the count, made continuous, for each unit of its size."""
    count = bdtrik(chance, size, centre) if bounded else pdtrik(chance, size * centre)
    return np.asarray(
        np.where((count > 1e-6) | (chance > 0.5), count + 0.5, 0).clip(0, size if bounded else None)
        / size
    )


def precision(result: Result, term: Term, ax: Axes | None) -> Figure:
    """What a group's own covariates explain is taken out, so that all share one centre."""
    table, likelihood = term_table(result, term, 0.95, "none"), result.model.likelihood
    raw, expected, (groups, value) = (
        floats(table, "unpooled"),
        floats(table, "pooled"),
        axis_names(result, term),
    )
    exact = term.quantity == "response" and likelihood.counts and not likelihood.own
    amounts, unit = amount_of_data(result, term)
    if not exact:
        amounts = (floats(table, "upper") - floats(table, "lower")) / (2 * ndtri(0.975))
    known = np.flatnonzero(np.isfinite(raw + amounts + expected) & (amounts > 0))
    if not len(known):
        raise InputError("No group's own rows determine its value, so there is nothing to draw.")
    raw, expected, amounts = raw[known], expected[known], amounts[known]
    centre = float(np.average(expected, weights=amounts if exact else amounts**-2))
    raw = raw * centre / expected if exact else raw - expected + centre
    grid = (
        np.geomspace(0.8 * amounts.min(), 1.25 * amounts.max(), 200)
        if exact
        else np.array([0, 1.08 * amounts.max()])
    )

    def limits(level: float, at: Floats) -> Floats:
        tails = np.array([[1 - level], [1 + level]]) / 2
        return (
            _count_limit(likelihood.bounded, tails, at, centre)
            if exact
            else centre + ndtri(tails) * at
        )

    low, high = limits(_LIMITS[-1][0], grid)
    low, high = (np.interp(amounts, grid, end) for end in (low, high))
    beyond = np.where(
        raw > centre,
        (raw - centre) / (high - centre + 1e-300),
        (centre - raw) / (centre - low + 1e-300),
    )
    farthest = np.argsort(-beyond)
    dots = np.union1d(spaced(len(raw), _DOTS), farthest[:200])

    def placed(amount: Floats, estimate: Floats) -> tuple[Floats, Floats]:
        return (amount, estimate) if exact else (estimate, amount)

    with canvas(ax, 4.4) as axes:
        (main,) = axes
        (main.fill_between if exact else main.fill_betweenx)(
            grid, *limits(0.95, grid), color=FAINT, alpha=0.5, lw=0
        )
        main.plot(*placed(grid, centre + 0 * grid), color=INK, lw=0.8, label="if all were alike")
        for level, style in _LIMITS:
            for i, end in enumerate(limits(level, grid)):
                main.plot(
                    *placed(grid, end),
                    style,
                    color=RAW,
                    lw=1,
                    label=None if i else f"{100 * level:g}% limits",
                )
        main.scatter(
            *placed(amounts[dots], raw[dots]),
            22 if len(dots) < 200 else 5,
            np.where(beyond[dots] > 1, ACCENT, POOLED),
            lw=0,
            zorder=3,
        )
        for j in (j for j in farthest[: _NAMED if len(raw) < 500 else 2] if beyond[j] > 1):
            x, y = placed(amounts[j], raw[j])
            side = -1 if not exact and x < centre else 1
            main.annotate(
                label(table["group"][int(known[j])], 22),
                (float(x), float(y)),
                (4 * side, 3),
                textcoords="offset points",
                ha="left" if side > 0 else "right",
                fontsize=7.5,
            )
        value += ", adjusted" * bool(np.ptp(expected) > 1e-6 * abs(centre))
        if exact:
            plain_log(main, np.unique(amounts))
            main.set(xlabel=f"{unit} in each {groups}", ylabel=value)
            main.set_ylim(
                -0.02 * raw.max(),
                1.15 * max(raw.max(), min(np.median(high), 3 * raw.max())) or None,
            )
        else:
            main.set(ylim=grid[::-1], xlabel=value, ylabel="standard error")
        in_units(main.yaxis if exact else main.xaxis, result, term)
        main.set_title(
            f"Each {groups}'s own estimate, by its precision{showing(len(dots), len(table))}"
        )
        legend(axes, ax is None)
    return figure_of(axes)
