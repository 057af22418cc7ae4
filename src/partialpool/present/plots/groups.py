"""Pictures of the groups' own values."""

import textwrap
from collections.abc import Callable

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from scipy.special import expit, logit

from partialpool.analysis.answers.overview import (
    Standing,
    amount_of_data,
    population_and_new,
    term_table,
)
from partialpool.analysis.lives.knees import is_knee, knees
from partialpool.analysis.question.held import shown_at
from partialpool.inference.result import Result
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.present.plots.crowding import NAME, uncrowd
from partialpool.present.plots.style import (
    ACCENT,
    FAINT,
    INK,
    POOLED,
    RAW,
    canvas,
    entitle,
    figure_of,
    label,
    legend,
    plain_log,
    showing,
    spaced,
)
from partialpool.present.story import named_groups, unit_of, value_name
from partialpool.present.text import ends

_NAMED = 12  # groups that can be labelled inside a picture
_APART = 0.19  # of a row, from its middle to each of its two intervals
_SIDES = {-1: " ▼", 0: "", 1: " ▲"}


def floats(table: pl.DataFrame, name: str) -> Floats:
    return table[name].cast(pl.Float64).to_numpy()


def axis_names(result: Result, term: GroupValue) -> tuple[str, str]:
    """The axis labels for the groups, and for their value."""
    value = label(value_name(result, term), 45) + unit_of(result, term)[1]
    place = shown_at(result.engine, term)
    factor = label(result.engine.data.factors[term.factor].name, 30)
    return factor, f"{value}\nat {label(place)}" if place else value


def in_units(axis: Axis, result: Result, term: GroupValue) -> None:
    if (times := unit_of(result, term)[0]) != 1:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value * times:g}"))


def _keep_in_view(limits: Callable[..., object], main: Floats, others: Floats) -> None:
    """Wide unpooled intervals may run off the picture, rather than squeeze the rest."""
    low = np.nanmin(main)
    high = np.nanmax(main)
    span = (high - low) or abs(high) or 1.0
    others = others[np.isfinite(others)]
    low = max(others.min(initial=low), low - span)
    high = min(others.max(initial=high), high + span)
    limits(low - 0.03 * span, high + 0.03 * span)


def _mark_clipped(ax: Axes, y: Floats, table: pl.DataFrame, colour: str) -> None:
    """An arrow at the edge, for each interval that goes on beyond it."""
    left, right = ax.get_xlim()
    for edge, marker, clipped in (
        (left, "<", floats(table, "lower") < left),
        (right, ">", floats(table, "upper") > right),
    ):
        if clipped.any():
            x = np.full(clipped.sum(), edge)
            ax.plot(x, y[clipped], marker, color=colour, ms=4.5, clip_on=False, label="_clipped")


def forest(
    result: Result,
    term: GroupValue,
    level: float,
    most: int,
    ax: Axes | None,
    standing: Standing | None = None,
) -> Figure:
    """With a `standing`, it marks the groups' average and those clearly apart, and shows those that are named."""
    pooled = term_table(result, term, level)
    alone = term_table(result, term, level, "none")
    alone = alone.with_columns(estimate=pl.coalesce("unpooled", "estimate"))
    ranked = np.argsort(-floats(pooled, "estimate"), kind="stable")
    places = np.array(spaced(len(pooled), most))
    if standing:
        named = named_groups(result, term, standing, level)
        places = np.union1d(places, np.flatnonzero(np.isin(ranked, named)))
    order = ranked[places]
    groups, value = axis_names(result, term)
    title = f"Each {groups}, with its {100 * level:g}% interval"
    names = [label(group, 30) for group in pooled["group"][order]]
    if len(order) < len(pooled):
        spacing = "from the whole range" if standing else "evenly spaced in rank"
        title = f"{len(order)} of {len(pooled):,} groups, {spacing}\n{100 * level:g}% intervals"
        names = [f"{name}, no. {place + 1:,}" for name, place in zip(names, places, strict=True)]
    if is_knee(result, term):
        forecast = knees(result, level).forecast[order]
        names = [f"{n} (forecast)" if f else n for n, f in zip(names, forecast, strict=True)]
    sides = standing.sides[order] if standing else np.zeros(len(order))
    names = [name + _SIDES[int(side)] for name, side in zip(names, sides, strict=True)]
    pooled = pooled[order]
    alone = alone[order]
    centre, new = population_and_new(result, term, level)
    y = np.arange(len(order))
    size = 4.5 if len(order) <= 25 else 3
    with canvas(ax, 2.0 + len(order) * (0.26 if len(order) <= 25 else 0.17)) as axes:
        (main,) = axes
        main.axvspan(centre[2], centre[4], color=FAINT, alpha=0.6, lw=0, label="population")
        in_units(main.xaxis, result, term)
        for table, shift, colour, face, name in (
            (alone, -_APART, RAW, "white", "unpooled"),
            (pooled, _APART, POOLED, POOLED, "partially pooled"),
        ):
            low, high = (floats(table, end) for end in ("lower", "upper"))
            main.hlines(y + shift, low, high, color=colour, lw=size / 3)
            main.plot(
                floats(table, "estimate"),
                y + shift,
                "o",
                color=colour,
                mfc=face,
                ms=size,
                label=name if table["estimate"].is_not_null().any() else None,
            )
        if standing:
            main.axvline(standing.average, color=INK, lw=0.8, ls="--", label="their average")
        below = len(order) + np.array([0.5, 1.7])
        main.hlines(below, [centre[2], new[2]], [centre[4], new[4]], color=[INK, ACCENT], lw=1.8)
        main.scatter([centre[3], new[3]], below, marker="D", c=[INK, ACCENT], s=22, zorder=3)
        main.set_yticks(
            [*y, *below],
            [*names, "population", "a new group"],
            fontsize=9 if size > 3 else 8,
        )
        for tick, side in zip(main.get_yticklabels(), sides, strict=False):
            tick.set_fontweight("bold" if side else "normal")
        main.tick_params(axis="y", length=0)
        entitle(main, title)
        main.set(ylim=(below[1] + 0.9, -0.9), xlabel=value)
        inner = np.concatenate([floats(pooled, "lower"), floats(pooled, "upper"), new[2:]])
        _keep_in_view(
            main.set_xlim, inner, alone.select("lower", "upper").cast(pl.Float64).to_numpy()
        )
        _mark_clipped(main, y - _APART, alone, RAW)
        legend(axes, own_figure=ax is None)
    return figure_of(axes)


def shrinkage(result: Result, term: GroupValue, ax: Axes | None) -> Figure:
    table = term_table(result, term, 0.95)
    amounts, unit = amount_of_data(result, term)
    shown = np.flatnonzero(amounts > 0)
    shown = shown[np.argsort(amounts[shown], kind="stable")][spaced(len(shown), 400)]
    raw = floats(table, "unpooled")[shown]
    pooled = floats(table, "estimate")[shown]
    x = amounts[shown]
    # Groups with equal amounts of data would hide each other, so they are spread sideways.
    distinct, first, which, counts = np.unique(
        x, return_index=True, return_inverse=True, return_counts=True
    )
    room = max(np.ptp(np.log(x)), 1) * min(0.25, 0.7 / len(counts))
    x = x * np.exp(
        room * (np.arange(len(x)) - first[which] - (counts[which] - 1) / 2) / counts[which]
    )
    groups, value = axis_names(result, term)
    size = 5 if len(x) <= 100 else 2.5
    with canvas(ax, 4.2) as axes:
        (main,) = axes
        main.axhline(
            population_and_new(result, term, 0.95)[0][3],
            color=INK,
            lw=0.8,
            ls="--",
            label="population",
        )
        main.vlines(x, raw, pooled, color=RAW, lw=size / 6, alpha=0.7)
        main.plot(x, raw, "o", color=RAW, mfc="white", ms=size, mew=size / 5, label="unpooled")
        main.plot(x, pooled, "o", color=POOLED, ms=size, label="partially pooled")
        if len(x) <= _NAMED:
            for group, across, up in zip(table["group"][shown], x, pooled, strict=True):
                main.annotate(
                    label(group, 18),
                    (across, up),
                    (4, 3),
                    textcoords="offset points",
                    fontsize=7.5,
                    gid=NAME,
                    in_layout=False,
                )
        main.set(xlabel=f"{unit} in each {groups}", ylabel=value)
        entitle(main, f"Groups with little data lean on the rest{showing(len(x), len(table))}")
        main.margins(x=0.08)
        in_units(main.yaxis, result, term)
        plain_log(main, distinct)
        legend(axes, own_figure=ax is None)
    return figure_of(axes) if ax else uncrowd(figure_of(axes))


def intervals(result: Result, term: GroupValue, level: float, ax: Axes | None) -> Figure:
    tables = {
        "Unpooled": term_table(result, term, level, "none"),
        "Partially pooled": term_table(result, term, level),
    }
    raw = floats(tables["Unpooled"], "unpooled")
    shown = np.flatnonzero(np.isfinite(raw))
    shown = shown[np.argsort(raw[shown], kind="stable")]
    if len(shown) > 250:  # without the two ends, which would leave the rest in a corner
        shown = shown[spaced(len(shown), 252)[1:-1]]
    x = raw[shown]
    if len(np.unique(x)) < len(x):  # equal values would hide each other
        x = x + np.random.default_rng(0).uniform(-0.006, 0.006, len(x)) * np.ptp(x)
    few = len(x) <= 80
    value = axis_names(result, term)[1]
    with canvas(ax, 3.9, 1, 2, sharex=True, sharey=True) as axes:
        for panel, (name, table), colour in zip(axes, tables.items(), (RAW, POOLED), strict=True):
            low, middle, high = (
                floats(table, column)[shown] for column in ("lower", "estimate", "upper")
            )
            panel.vlines(
                x, low, high, color=colour, lw=1 if few else 0.5, alpha=0.8 if few else 0.5
            )
            panel.plot(
                x, middle, "o", color=INK if colour == RAW else colour, ms=3.5 if few else 1.5
            )
            if len(x):
                panel.axline((x[0], x[0]), slope=1, color=ACCENT, lw=0.9, ls="--")
            in_units(panel.xaxis, result, term)
            in_units(panel.yaxis, result, term)
            entitle(panel, name)
            panel.set(xlabel=textwrap.fill(f"observed {value}", 40))
        axes[0].set_ylabel(f"{100 * level:g}% interval{showing(len(x), len(raw))}")
    return figure_of(axes)


def _rank_axis(ax: Axes, total: int) -> None:
    """Among many groups both ends are stretched, since only they are shown."""
    if total <= 200:
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        return
    past = total + 1
    ax.set_xscale("function", functions=(lambda r: logit(r / past), lambda x: past * expit(x)))
    near = [10**power for power in range(0, 10, 1 + (total > 3000)) if 10**power < total / 5]
    ticks = [*near, total // 2, *(total - n for n in near[:0:-1]), total]
    ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks], fontsize=8.5)
    ax.set_xlim(0.6, total + 0.4)


def ranks(table: pl.DataFrame, title: str, most: int, ax: Axes | None) -> Figure:
    total = len(table)
    table = ends(table, most)
    y = np.arange(len(table))
    if total > most:  # a gap shows where groups are left out
        y[len(table) // 2 :] += 1
    with canvas(ax, 1.7 + 0.2 * len(table)) as axes:
        (main,) = axes
        main.hlines(y, floats(table, "lower"), floats(table, "upper"), color=POOLED, lw=1.4)
        main.plot(
            floats(table, "rank"),
            y,
            "o",
            color=POOLED,
            ms=4.5,
            label="expected rank, and its interval",
        )
        main.plot(
            floats(table, "raw_rank"), y, "o", color=RAW, mfc="white", ms=4.5, label="raw rank"
        )
        main.set_yticks(y, [label(group, 30) for group in table["group"]], fontsize=8.5)
        main.tick_params(axis="y", length=0)
        _rank_axis(main, total)
        entitle(main, label(title) + showing(len(table), total))
        main.set(ylim=(y[-1] + 0.8, -0.8), xlabel="rank")
        legend(axes, own_figure=ax is None)
    return figure_of(axes)
